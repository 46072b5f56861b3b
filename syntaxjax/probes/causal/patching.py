"""Activation patching: which states and heads carry what decides the next word?

Shape letters: N items, L layers, C columns, which are words or heads, A aligned positions, D width.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from syntaxjax.corpus.readers.files import Paths
from syntaxjax.errors import UserError, require_positive
from syntaxjax.eval_data.patching.items import PatchingTask
from syntaxjax.eval_data.patching.reader import read_tasks
from syntaxjax.eval_data.tables import NamedRows
from syntaxjax.inference.patching import Patch, Patcher, Patches
from syntaxjax.inference.scoring import scoring_of
from syntaxjax.probes.base import Headline, with_help
from syntaxjax.probes.causal import sites
from syntaxjax.probes.causal.sites import Sweep
from syntaxjax.probes.figure_files import figure_path
from syntaxjax.probes.results import Result, controlled, item_writer, pearson, read_as_written
from syntaxjax.runs.loading import Model, ModelLike, load_model
from syntaxjax.storage.paths import PathLike

#: An estimate is checked at all sites of the first few items, and at its largest sites on all.
_CHECKED_ITEMS, _CHECKED_SITES = 10, 5


@with_help(sites.SITE_HELP)
def activation_patching(
    model: ModelLike,
    data: Paths | NamedRows | None = None,
    *,
    limit: int | None = None,
    tasks: Sequence[str] = (),
    layers: Sequence[int] | None = None,
    heads: bool = False,
    gradient: bool = False,
    items: PathLike | None = None,
    figure: PathLike | None = None,
    control: bool = True,
    encoding: str = "utf-8",
) -> Result:
    """Replaces one word's state in the base by the source's, in each layer, and reads the effect.

    The state is the whole residual stream at the word's last token. The effect is the log odds
    of Arora et al. (2024): how far the patch raises log p(source_next) - log p(base_next), in
    nats. The headline is the mean over layers, and then tasks, at each layer's best word. That
    word is chosen on other items than those that it is scored on.

    Args:
        limit: Use the first N rows; by default all. Of a template, draw N items; by default 100.
        layers: 0 is the embeddings, and n the output of n blocks; by default all.
        heads: Also patch each head's output, at all words at once, in the blocks that read those
            layers.
        gradient: Estimate all patches from one gradient, and check some of them exactly.
        items: A JSON Lines file that gets the `log_odds` of each `row`, `layer` and `word`.
    """
    require_positive(limit=limit)
    path, read = figure_path(figure), read_tasks(data, tasks, encoding)
    if path:
        sites.require_few_tasks(read.tasks)
    chosen = [task.first(limit) for task in read.tasks]
    trained = load_model(model)
    layers = sites.chosen_layers(trained, layers)
    blocks = [layer for layer in layers if heads and layer < trained.architecture.layers]
    if heads and not blocks:
        raise UserError(f"No block reads layer {layers[0]}, the last. For heads, name a lower one.")

    def measure(model: Model) -> Result:
        if model is not trained:  # of the control, only the headline is kept
            return _summary([_measured(model, task, layers, [], gradient) for task in chosen])
        with item_writer(items, read.paths, ("row", "layer", "log_odds")) as write:
            measured = [_measured(model, task, layers, blocks, gradient) for task in chosen]
            for line in _item_lines(measured, layers, blocks, gradient) if items else ():
                write(line)
        values = _summary(measured) | {
            "method": "gradient patching" if gradient else "patching",
            "scoring": scoring_of(model, None, left_to_right=True),
            "layers": layers,
            **read.summary,
            "tasks": {x.words.task.name: _of_one_task(x) for x in measured},
            "words": [row for x in measured for row in x.word_rows],
        }
        return values | ({"heads": [row for x in measured for row in x.head_rows]} if heads else {})

    result = controlled(trained, measure, control, "log_odds")
    if path:
        sites.heat_map(result, figure=path)
    return read_as_written(trained, result)


class _Measured(NamedTuple):
    """One task."""

    words: Sweep
    heads: Sweep | None
    word_rows: list[Result]
    head_rows: list[Result]
    margins: np.ndarray  # [N]
    notes: Result


def _measured(
    model: Model, task: PatchingTask, layers: Sequence[int], blocks: Sequence[int], gradient: bool
) -> _Measured:
    patcher, size = Patcher(model, task.items, bool(blocks)), model.architecture.head_size
    notes = sites.tokenizer_notes(model, task.items, patcher.questions)

    def of_words(item: int, layer: int, difference_AD: np.ndarray) -> Iterator[Patch]:
        for word, column in enumerate(task.column_of(task.items[item])):
            yield Patch(column, [word], difference_AD[[word]])

    def of_heads(item: int, layer: int, difference_AD: np.ndarray) -> Iterator[Patch]:
        head_D = np.arange(difference_AD.shape[1]) // size
        for head in range(model.architecture.heads):
            yield Patch(head, range(len(difference_AD)), difference_AD * (head_D == head))

    values = patcher.log_odds("residual", layers, len(task.columns), of_words, gradient)
    words = Sweep.by_word(task, values)
    word_rows, heads, head_rows = list(words.word_rows(layers)), None, []
    if gradient:
        notes |= _check(patcher, "residual", layers, of_words, words, word_rows)
    if blocks:
        count = model.architecture.heads
        heads = Sweep(task, patcher.log_odds("heads", blocks, count, of_heads, gradient))
        head_rows = [
            {"task": task.name, "layer": blocks[index], "head": head, **heads.at(index, head)}
            for index, head in np.ndindex(len(blocks), count)
        ]
        if gradient:
            checked = _check(patcher, "heads", blocks, of_heads, heads, head_rows)
            notes |= {f"head_{key}": value for key, value in checked.items()}
    return _Measured(words, heads, word_rows, head_rows, patcher.margins, notes)


def _check(
    patcher: Patcher,
    site: str,
    layers: Sequence[int],
    patches: Patches,
    estimated: Sweep,
    rows: Sequence[Result],
) -> Result:
    """How the estimates compare with exact patches. The largest `rows` get `exact_log_odds`."""
    sizes = np.nan_to_num([abs(row["log_odds"]) for row in rows])
    largest = np.argsort(-sizes, kind="stable")[:_CHECKED_SITES].tolist()
    columns = estimated.values.shape[2]

    def some(item: int, layer: int, difference_AD: np.ndarray) -> Iterator[Patch]:
        for patch in patches(item, layer, difference_AD):
            if item < _CHECKED_ITEMS or layers.index(layer) * columns + patch.column in largest:
                yield patch

    is_absent = np.isnan(estimated.values)
    exact = np.where(is_absent, np.nan, patcher.log_odds(site, layers, columns, some))
    for index in largest:
        rows[index]["exact_log_odds"] = Sweep(estimated.task, exact).mean(*divmod(index, columns))
    is_checked = ~is_absent[:_CHECKED_ITEMS]
    guesses, truths = (x[:_CHECKED_ITEMS][is_checked] for x in (estimated.values, exact))
    error = np.abs(guesses - truths).max() if len(truths) else np.nan
    return {"gradient_pearson": pearson(guesses, truths), "gradient_largest_error": error}


def _summary(measured: Sequence[_Measured]) -> Result:
    tasks = [x.words.task for x in measured]
    best = sites.mean_over_tasks(tasks, [x.words.at_best_words() for x in measured])
    return sites.headline("log_odds", best, is_first=True) | {
        "accuracy": np.mean([np.heaviside(x.margins, 0).mean() for x in measured]),
        "items": sum(len(task.items) for task in tasks),
    }


def _of_one_task(measured: _Measured) -> Result:
    values = _summary([measured])
    del values["jackknife"]
    return values | measured.notes


def _item_lines(
    measured: Sequence[_Measured], layers: Sequence[int], blocks: Sequence[int], gradient: bool
) -> Iterator[Result]:
    mark = {"estimated": True} if gradient else {}
    for words, heads, *_ in measured:
        for number, item in enumerate(words.task.items):
            row: Result = {"row": number + 1}
            if words.task.is_generated:  # the user has no row to look up
                row |= {"task": words.task.name, "base": item.base.text, "source": item.source.text}
                row |= {"base_next": item.base.next_word, "source_next": item.source.next_word}
            by_word = words.values[number][:, words.task.column_of(item)]
            for (index, word), value in np.ndenumerate(by_word):
                yield row | {"layer": layers[index], "word": word + 1, "log_odds": value} | mark
            for (index, head), value in np.ndenumerate(heads.values[number]) if heads else ():
                yield row | {"layer": blocks[index], "head": head, "log_odds": value} | mark


class Patching(sites.SiteProbe):
    """Which states and heads carry what decides the next word."""

    name = "patching"
    measure = staticmethod(activation_patching)
    headline = Headline(key="log_odds", label="Patching: log odds (nats)", digits=2)

    def methods_sentences(self, result: Mapping[str, Any]) -> Iterator[str]:
        estimated = ", as estimated from the gradient" * (result["method"] != "patching")
        yield (
            f"Patching replaced a word's state by that of a contrasting prompt, in "
            f"{result['items']:,} items. We report the change in the log odds of that prompt's "
            f"next word{estimated}, as a mean over layers at each one's best word, which was "
            "chosen on other items."
        )
