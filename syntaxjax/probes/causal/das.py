"""Distributed alignment search (Geiger et al., 2024), as CausalGym runs it (Arora et al., 2024).

Shape letters: N items, L layers, C words, A aligned positions, D width. K is 2: the task and its
control task.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import optimize, special

from syntaxjax.corpus.readers.files import Paths
from syntaxjax.errors import UserError, abridged, require_positive
from syntaxjax.eval_data.patching.items import Item, PatchingTask
from syntaxjax.eval_data.patching.reader import read_tasks
from syntaxjax.eval_data.tables import NamedRows
from syntaxjax.inference.batches import chunks, on_cpu, with_progress
from syntaxjax.inference.hidden_states import unit_rows
from syntaxjax.inference.next_words import next_word_questions
from syntaxjax.inference.patching import Group, Layout, Patch, Patcher, patched_hidden
from syntaxjax.inference.scoring import scoring_of
from syntaxjax.losses.cross_entropy import cross_entropy
from syntaxjax.models.architecture import Architecture, Params
from syntaxjax.models.transformer import Rows
from syntaxjax.probes.base import Headline, with_help
from syntaxjax.probes.causal import sites
from syntaxjax.probes.causal.sites import Sweep
from syntaxjax.probes.figure_files import figure_path
from syntaxjax.probes.results import Result, controlled, read_as_written, seeded
from syntaxjax.runs.loading import Model, ModelLike, load_model
from syntaxjax.storage.paths import PathLike, local_path

_METHODS = ("das", "probe", "mean", "random")
_ITEMS_IN_A_STEP, _WARM_UP = 4, 0.1
_CPU_TOKENS, _ACCELERATOR_TOKENS = 128, 1024  # in one batch; a step may take several


@with_help(sites.SITE_HELP)
def causal_direction(
    model: ModelLike,
    data: Paths | NamedRows | None = None,
    *,
    limit: int | None = None,
    tasks: Sequence[str] = (),
    layers: Sequence[int] | None = None,
    steps: int = 100,
    learning_rate: float = 5e-3,
    control_words: Sequence[str] = ("dog", "give"),
    directions: PathLike | None = None,
    figure: PathLike | None = None,
    control: bool = False,
    seed: int = 0,
    encoding: str = "utf-8",
) -> Result:
    """Finds, at each layer and word, the direction a that best carries what decides the next word.

    The base's state b becomes b + ((s - b) . a) a, where s is the source's. DAS fits the unit
    vector a to the source's next word. Its rivals are a logistic probe's direction, the difference
    of the two types' means, and a random one. The control task has arbitrary next words, and
    `selectivity` is the log odds less those of that task. All are scored as `activation_patching`
    scores, on items that share no prompt with those that they were fitted on.

    Args:
        limit: How many items to score; by default 100 of a template, or half of the rows.
        layers: 0 is the embeddings, and n the output of n blocks; by default all but 0.
        steps: Updates of DAS, each on 4 items.
        learning_rate: Adam's peak rate.
        control_words: The control task's next words, one for each type.
        directions: A new `.npz` file that gets the unit vectors, as [layers, words, width] arrays
            under `TASK/METHOD`.
        seed: The seed of the first directions, the random ones, and the order of the items.
    """
    require_positive(limit=limit, steps=steps, learning_rate=learning_rate)
    seeded(seed)  # checked before the slow part
    words = control_words.split(",") if isinstance(control_words, str) else control_words
    if len(words) != 2:
        raise UserError(f"control_words must be two words, as in dog,give, but has {len(words)}.")
    path, file = figure_path(figure), _directions_path(directions)
    read = read_tasks(data, tasks, encoding)
    if path:
        sites.require_few_tasks(read.tasks)
    splits = [_Split.of(task, limit, steps, words, seed) for task in read.tasks]
    trained = load_model(model)
    layers = sites.chosen_layers(trained, layers, first=1)

    def measure(model: Model) -> Result:
        # All are tokenized first, so that a wrong item is found before any fitting.
        patchers = [Patcher(model, split.with_control(split.test.items)) for split in splits]
        measured, arrays = [], dict[str, Any]()
        for split in splits:
            fitted = _fit(model, split, layers, steps, learning_rate, seed)
            measured.append(_measured(model, patchers.pop(0), split, layers, fitted))
            if file:
                arrays |= {f"{split.test.name}/{name}": x[0] for name, x in fitted.items()}
        if file and model is trained:
            np.savez(file, layers=layers, **arrays)
        return _summary(measured) | {
            "method": "DAS",
            "scoring": scoring_of(model, None, left_to_right=True),
            "layers": layers,
            "steps": steps,
            "control_words": list(words),
            **read.summary,
            "directions": [_of_method(measured, method) for method in _METHODS],
            "tasks": {x.split.test.name: _of_one_task(x) for x in measured},
            "words": [row for x in measured for row in _word_rows(x, layers)],
        }

    result = controlled(trained, measure, control, "log_odds", "selectivity")
    if path:
        sites.heat_map(result, figure=path)
    return read_as_written(trained, result)


def _directions_path(name: PathLike | None) -> Path | None:
    if not name:
        return None
    path = local_path(name)
    if path.suffix != ".npz" or path.exists():
        raise UserError(f"The directions' file is {name}. Name a new one that ends in .npz.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


class _Split(NamedTuple):
    train: list[Item]  # in the order of the updates, which go round again if these run out
    test: PatchingTask
    control_words: dict[str, str]  # by type

    @classmethod
    def of(
        cls, task: PatchingTask, limit: int | None, steps: int, words: Sequence[str], seed: int
    ) -> "_Split":
        """Every second pair can be scored. The rest are fitted on, unless they share a prompt."""
        types = sorted({side.type for item in task.items for side in (item.base, item.source)})
        if len(types) != 2:
            fix = "Give it two labels" if task.is_generated else "Add base_type and source_type"
            raise UserError(
                f"DAS needs two types of prompt, such as singular and plural, but the task "
                f"{task.name!r} has {len(types)}: {abridged(types)}. {fix}."
            )
        if alike := [item for item in task.items if item.base.type == item.source.type]:
            raise UserError(f"{alike[0].place}: base and source have one type. Remove the row.")
        scorable = set(list(dict.fromkeys(item.texts for item in task.items))[::2])
        candidates = [item for item in task.items if item.texts in scorable]
        test = PatchingTask(task.name, candidates, task.regions).first(limit)
        scored = {text for item in test.items for text in item.texts}
        width = len(test.columns)  # a longer item would have words that no direction is for
        rest = [x for x in task.items if scored.isdisjoint(x.texts) and len(x.base.ends) <= width]
        if not rest:
            raise UserError(
                f"The task {task.name!r} has no item left to fit on that shares no prompt with the "
                f"{len(test.items)} to score. Add items, or lower --limit."
            )
        order = seeded(seed).permutation(len(rest))[: steps * _ITEMS_IN_A_STEP]
        by_type = {type: f" {word.strip()}" for type, word in zip(types, words, strict=True)}
        return cls([rest[index] for index in order], test, by_type)

    def with_control(self, items: Sequence[Item]) -> list[Item]:
        """The items, and then the same with the control task's next words."""
        relabelled = [
            Item(
                "The control task's --control_words",
                *(x._replace(next_word=self.control_words[x.type]) for x in (base, source)),
            )
            for _, base, source in items
        ]
        return [*items, *relabelled]


def _fit(
    model: Model, split: _Split, layers: Sequence[int], steps: int, learning_rate: float, seed: int
) -> dict[str, np.ndarray]:
    """By method, [K, L, C, D] unit vectors. Only those of DAS depend on the next words."""
    questions = next_word_questions(model, split.with_control(split.train))
    questions = [x for x in questions if x.source_label >= 0]
    layout, columns = Layout.of(model, questions), len(split.test.columns)
    shape = 2, len(layers), columns, model.architecture.width
    fitted = {method: np.zeros(shape, np.float32) for method in _METHODS}
    # The control task has the same prompts, and so the same activations.
    held = max(1, 2 * layout.layers_held(model.architecture) // len(questions))
    for some in with_progress(list(chunks(layers, held)), "groups of layers"):
        group = Group(model, questions, layout, some)
        for layer in some:
            index, random = layers.index(layer), np.random.default_rng([seed, layer])
            start, fitted["random"][:, index] = unit_rows(random.normal(size=(2, *shape[2:])))
            das = _search(model, group, split, layer, start, steps, learning_rate)
            fitted["das"][:, index] = unit_rows(das)
            for column, (states, types) in enumerate(_states_by_column(group, split, layer)):
                if len(states):
                    difference = states[types].mean(axis=0) - states[~types].mean(axis=0)
                    fitted["mean"][:, index, column] = unit_rows(difference)
                    fitted["probe"][:, index, column] = unit_rows(_logistic(states, types))
    return fitted


def _search(
    model: Model,
    group: Group,
    split: _Split,
    layer: int,
    start_CD: np.ndarray,
    steps: int,
    learning_rate: float,
) -> np.ndarray:
    """[K, C, D]. Each direction has runs of its own, so fitting all at once changes none."""
    count, columns = len(split.train), len(start_CD)
    asked: list[list[int]] = [[] for _ in split.train]  # by item, with its control task's
    for number, question in enumerate(group.questions):
        asked[question.item % count].append(number)

    def patches(item: int, layer: int, difference_AD: np.ndarray) -> Iterator[Patch]:
        task, number = divmod(item, count)
        for word, column in enumerate(split.test.column_of(split.train[number])):
            yield Patch(task * columns + column, [word], difference_AD[[word]])

    vectors = jnp.asarray(np.tile(start_CD, (2, 1)), jnp.float32)
    opt_state, order = optax.adam(1.0).init(vectors), itertools.cycle(asked)
    architecture = model.architecture.replace(custom_gradients=False)  # those serve the weights
    tokens = _CPU_TOKENS if on_cpu() else _ACCELERATOR_TOKENS
    for step in with_progress(range(steps), "updates"):
        numbers = itertools.chain(*itertools.islice(order, _ITEMS_IN_A_STEP))
        runs = group.runs("residual", layer, patches, numbers)
        gradient = np.zeros(vectors.shape, np.float32)
        for _, batch in group.batches(runs, "residual", layer, tokens):
            with jax.default_matmul_precision("highest"):
                gradient += np.asarray(_gradient(architecture, model.params, batch, vectors))
        share = min((step + 1) / (_WARM_UP * steps), (steps - step) / ((1 - _WARM_UP) * steps), 1)
        vectors, opt_state = _update(vectors, opt_state, gradient, learning_rate * share)
    return np.asarray(vectors).reshape(2, columns, -1)


@functools.partial(jax.jit, static_argnums=0)
def _gradient(
    architecture: Architecture, params: Params, rows: Rows, vectors: jax.Array
) -> jax.Array:
    """Of the cross-entropy of the source's next word, by the [K x C, D] vectors."""

    def loss(vectors: jax.Array) -> jax.Array:
        a_BTD = (vectors / jnp.linalg.norm(vectors, axis=-1, keepdims=True))[rows["columns"]]
        change = jnp.sum(rows["change"] * a_BTD, axis=-1, keepdims=True) * a_BTD
        patched = {**rows, "change": change}
        network, hidden = patched_hidden(architecture, params, patched, "residual")
        return cross_entropy(network.logits(hidden), rows["source_label"]).sum() / _ITEMS_IN_A_STEP

    return jax.grad(loss)(vectors)


@jax.jit
def _update(
    vectors: jax.Array, opt_state: optax.OptState, gradient: jax.Array, rate: float
) -> tuple[Any, optax.OptState]:
    updates, opt_state = optax.adam(rate).update(gradient, opt_state)
    return optax.apply_updates(vectors, updates), opt_state


def _states_by_column(
    group: Group, split: _Split, layer: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The training items' [2 N, D] states, and [2 N] whether each has the second type."""
    first_question = {question.item: question for question in reversed(group.questions)}
    states: list[list[np.ndarray]] = [[] for _ in split.test.columns]
    types: list[list[bool]] = [[] for _ in split.test.columns]
    for number, item in enumerate(split.train):
        question = first_question[number]
        for prompt, side in ((item.base, question.base), (item.source, question.source)):
            aligned = group.aligned(side, "residual", layer)
            for word, column in enumerate(split.test.column_of(item)):
                if question.is_in_both[word]:
                    states[column].append(aligned[word])
                    types[column].append(prompt.type == max(split.control_words))
    for of_column, labels in zip(states, types, strict=True):
        yield np.array(of_column, np.float64), np.array(labels, bool)


def _logistic(states_ND: np.ndarray, types_N: np.ndarray) -> np.ndarray:
    """[D] the w of the least sum of log(1 + exp(-y (w . x + b))), plus |w|^2 / 2."""
    x = np.c_[states_ND - states_ND.mean(axis=0), np.ones(len(states_ND))]
    y, is_weight = 2.0 * types_N - 1, np.arange(x.shape[1]) < states_ND.shape[1]

    def loss_and_gradient(w: np.ndarray) -> tuple[float, np.ndarray]:
        margins, weights = y * (x @ w), w * is_weight
        loss = weights @ weights / 2 - special.log_expit(margins).sum()
        return loss, weights - (y * special.expit(-margins)) @ x

    return optimize.minimize(loss_and_gradient, 0.0 * is_weight, jac=True, method="L-BFGS-B").x[:-1]


class _Measured(NamedTuple):
    """One task. By method, its sweep and that of its control task."""

    split: _Split
    sweeps: dict[str, Sweep]
    controls: dict[str, Sweep]
    margins: np.ndarray  # [N]
    notes: Result


def _measured(
    model: Model,
    patcher: Patcher,
    split: _Split,
    layers: Sequence[int],
    fitted: Mapping[str, np.ndarray],
) -> _Measured:
    test, count, columns = split.test, len(split.test.items), len(split.test.columns)

    def patches(item: int, layer: int, difference_AD: np.ndarray) -> Iterator[Patch]:
        task, number = divmod(item, count)
        for word, column in enumerate(test.column_of(test.items[number])):
            for place, method in enumerate(_METHODS):
                a = fitted[method][task, layers.index(layer), column]
                yield Patch(place * columns + column, [word], (difference_AD[word] @ a) * a[None])

    values = patcher.log_odds("residual", layers, len(_METHODS) * columns, patches)
    sweeps, controls = (
        {
            method: Sweep.by_word(test, part)
            for method, part in zip(_METHODS, np.split(of_task, len(_METHODS), 2), strict=True)
        }
        for of_task in np.split(values, 2)
    )
    notes = sites.tokenizer_notes(model, test.items, patcher.questions)
    return _Measured(split, sweeps, controls, patcher.margins[:count], notes)


def _estimates(measured: Sequence[_Measured], method: str) -> list[Result]:
    """Of the log odds, the control task's, and the selectivity, which is taken at each site."""
    tasks = [x.split.test for x in measured]
    sweeps, controls = [x.sweeps[method] for x in measured], [x.controls[method] for x in measured]
    gaps = [Sweep(a.task, a.values - b.values) for a, b in zip(sweeps, controls, strict=True)]
    return [
        sites.mean_over_tasks(tasks, [sweep.at_best_words() for sweep in by_task])
        for by_task in (sweeps, controls, gaps)
    ]


def _summary(measured: Sequence[_Measured]) -> Result:
    log_odds, control, selectivity = _estimates(measured, "das")
    return {
        **sites.headline("log_odds", log_odds, is_first=True),
        "control_log_odds": control["mean"],
        **sites.headline("selectivity", selectivity),
        "accuracy": np.mean([np.heaviside(x.margins, 0).mean() for x in measured]),
        "items": sum(len(x.split.test.items) for x in measured),
        "items_fitted": sum(len(x.split.train) for x in measured),
    }


def _of_one_task(measured: _Measured) -> Result:
    values = _summary([measured])
    return {key: values[key] for key in values if not key.endswith("jackknife")} | measured.notes


def _of_method(measured: Sequence[_Measured], method: str) -> Result:
    log_odds, control, selectivity = _estimates(measured, method)
    return {
        "direction": method,
        "log_odds": log_odds["mean"],
        "interval": log_odds["interval"],
        "control_log_odds": control["mean"],
        "selectivity": selectivity["mean"],
        "selectivity_interval": selectivity["interval"],
    }


def _word_rows(measured: _Measured, layers: Sequence[int]) -> Iterator[Result]:
    rivals = {f"{method}_log_odds": measured.sweeps[method] for method in _METHODS[1:]}
    control = measured.controls["das"]
    return measured.sweeps["das"].word_rows(layers, control_log_odds=control, **rivals)


class CausalDirection(sites.SiteProbe):
    """Whether one direction carries what decides the next word (DAS)."""

    name = "das"
    measure = staticmethod(causal_direction)
    headline = Headline(
        key="log_odds",
        label="DAS: log odds (nats)",
        digits=2,
        control="control_log_odds",
        control_label="Control task",
    )
    further_headlines = (Headline(key="selectivity", label="DAS: selectivity (nats)", digits=2),)

    def methods_sentences(self, result: Mapping[str, Any]) -> Iterator[str]:
        first, second = result["control_words"]
        yield (
            f"Distributed alignment search fitted one direction at each layer and word, in "
            f"{result['steps']} updates, and was scored on {result['items']:,} unseen items. Its "
            f'control task had the next words "{first}" and "{second}".'
        )
