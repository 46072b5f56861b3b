"""Running base prompts with changed activations, from the layer of the change upwards.

Shape letters: N items, B rows, T tokens, M positions read in a row, A aligned positions,
D width (of all heads together, for the site `heads`).
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from syntaxjax.errors import UserError
from syntaxjax.eval_data.patching.items import Item
from syntaxjax.inference.batches import bucket_length, chunks, map_rows, on_cpu, with_progress
from syntaxjax.inference.next_words import Input, Question, next_word_questions, reads_causally
from syntaxjax.models.architecture import Architecture, Params
from syntaxjax.models.attention_mask import AttentionMask
from syntaxjax.models.edits import Edit, recorder, with_edits
from syntaxjax.models.networks import LanguageModel, bind
from syntaxjax.models.transformer import Rows, Transformer
from syntaxjax.runs.loading import Model

#: How many numbers of unpatched activations are held at once.
_STORED = 2**25
_CPU_TOKENS, _ACCELERATOR_TOKENS = 512, 8192  # in one batch
_SHARED_ROW = 128  # the fewest tokens in a row whose runs share prefixes


class Patch(NamedTuple):
    """Vectors that are added to the base's activations in one run."""

    column: int  # of the result
    where: Sequence[int]  # among the aligned positions, whose first ones are the words'
    vectors: np.ndarray  # [len(where), D]


#: From an item's number, a layer, and [A, D] the source's activations there minus the base's.
Patches = Callable[[int, int, np.ndarray], Iterable[Patch]]


class Run(NamedTuple):
    """One question's base, with vectors added at some of its tokens."""

    number: int  # of its question, in the group
    column: int
    change: dict[int, np.ndarray]  # by position

    @property
    def start(self) -> int:
        return min(self.change, default=0)


class Patcher:
    """Measures patches on a model's items. A group of items is held at a time, on one device."""

    def __init__(self, model: Model, items: Sequence[Item], heads: bool = False) -> None:
        self._model, self._heads, self._items = model, heads, len(items)
        self.questions = next_word_questions(model, items)
        self._layout = Layout.of(model, self.questions)
        size = self._layout.layers_held(model.architecture) // (model.architecture.layers + 1)
        self._chunks = list(chunks(self.questions, max(1, size)))
        self._held: dict[int, Group] = {}  # the last one, so that a small set is run only once
        #: [N] log p(base_next) - log p(source_next) without a patch. `log_odds` fills it in.
        self.margins = np.zeros(len(items))

    def _group(self, number: int) -> "Group":
        if number not in self._held:
            self._held.clear()
            layers, questions = range(self._model.architecture.layers + 1), self._chunks[number]
            self._held[number] = Group(self._model, questions, self._layout, layers, self._heads)
        return self._held[number]

    def log_odds(
        self,
        site: str,
        layers: Sequence[int],
        columns: int,
        patches: Patches,
        estimate: bool = False,
    ) -> np.ndarray:
        """[N, layers, columns] how far each patch raises log p(source_next) - log p(base_next).

        Args:
            site: `residual` or `heads`.
            layers: As `intervene` counts them for that site.
            columns: Those that get no patch are 0.
            patches: Gives those of an item in a layer.
            estimate: Take each patch's product with the gradient, and do not run it.
        """
        effects = np.zeros((self._items, len(layers), columns))
        self.margins = np.zeros(self._items)
        for number in with_progress(range(len(self._chunks)), "groups of items"):
            group = self._group(number)
            np.subtract.at(self.margins, [x.item for x in group.questions], group.unpatched)
            gradients = group.gradients(site) if estimate else None
            for index, layer in enumerate(layers):
                runs = group.runs(site, layer, patches)
                measured = (
                    _estimates(runs, gradients, layer)
                    if gradients is not None
                    else group.effects(runs, site, layer)
                )
                for run, effect in measured:
                    effects[group.questions[run.number].item, index, run.column] += effect
        return effects


def _require_usual_network(model: Model) -> None:
    network = bind(model.architecture, model.params)
    is_ours = network.hidden_at.__module__.startswith("syntaxjax.")
    if not is_ours or type(network.body).__call__ is not Transformer.__call__:
        raise UserError(
            f"The network of {model.unedited_name} runs its blocks in a way of its own, so a run "
            "cannot start at one of its layers. Use `intervene`."
        )


class Layout(NamedTuple):
    """The one shape of all batches, and how their scores are read."""

    longest: int  # input
    length: int  # of a row
    runs: int  # in a row. Several share their tokens before the patch, as a prefix tree.
    causal: bool
    is_paired: bool  # whether every question has two labels, so that no softmax is needed

    @classmethod
    def of(cls, model: Model, questions: Sequence[Question]) -> "Layout":
        _require_usual_network(model)
        architecture, causal = model.architecture, reads_causally(model)
        longest = max(len(side.tokens) for x in questions for side in (x.base, x.source))
        is_paired = all(min(x.base_label, x.source_label) >= 0 for x in questions)
        # Relative biases and local windows go by a token's place in the row, not by its position.
        # A user's network may mix neighbouring tokens in ways that no mask prevents.
        has_windows = any(map(architecture.is_local, range(architecture.layers)))
        goes_by_place = has_windows or architecture.positions == "relative"
        is_ours = (architecture.network or LanguageModel).__module__.startswith("syntaxjax.")
        if causal and is_ours and not goes_by_place:
            length = max(_SHARED_ROW, bucket_length(4 * longest, 8 * longest))
            return cls(longest, length, _SHARED_ROW // 3, causal, is_paired)
        length = bucket_length(longest, architecture.max_positions)
        return cls(longest, length, 1, causal, is_paired)

    def layers_held(self, architecture: Architecture) -> int:
        """How many layers of activations fit in memory, summed over all questions."""
        return _STORED // (2 * self.longest * architecture.width)


class Group:
    """Some questions, with their bases' and sources' unpatched activations in some layers."""

    def __init__(
        self,
        model: Model,
        questions: Sequence[Question],
        layout: Layout,
        layers: Sequence[int],
        heads: bool = False,
    ) -> None:
        self._model, self.questions, self._layout = model, questions, layout
        inputs = dict.fromkeys(side.tokens for x in questions for side in (x.base, x.source))
        rows = ((tokens, {"tokens": tokens, "causal": layout.causal}) for tokens in inputs)
        self._stored = {
            (tokens, site, layer): array[layer, : len(tokens)].copy()
            for tokens, sites in map_rows(_activations, model, rows, heads, shortest=layout.longest)
            for site, array in sites.items()
            for layer in layers
            if layer < len(array)
        }

    @functools.cached_property
    def unpatched(self) -> list[float]:
        """Each question's score. It needs the last layer."""
        runs = (Run(number, 0, {}) for number in range(len(self.questions)))
        return [x for _, x in self._scores(runs, "residual", self._model.architecture.layers)]

    def aligned(self, side: Input, site: str, layer: int) -> np.ndarray:
        """[A, D] the activations of a base or a source."""
        return self._stored[side.tokens, site, layer][list(side.aligned)]

    def runs(
        self, site: str, layer: int, patches: Patches, numbers: Iterable[int] | None = None
    ) -> Iterator[Run]:
        """Those that change something. A question's come together, the latest patch first."""
        for number in range(len(self.questions)) if numbers is None else numbers:
            item, base, source, *_ = self.questions[number]
            difference = self.aligned(source, site, layer) - self.aligned(base, site, layer)
            difference[~self.questions[number].is_in_both] = 0
            runs = []
            for column, where, vectors in patches(item, layer, difference):
                positions = [base.aligned[index] for index in where]
                change = {at: x for at, x in zip(positions, vectors, strict=True) if x.any()}
                if change:
                    runs.append(Run(number, column, change))
            yield from sorted(runs, key=lambda run: -run.start)

    def effects(self, runs: Iterable[Run], site: str, layer: int) -> Iterator[tuple[Run, float]]:
        for run, score in self._scores(runs, site, layer):
            yield run, score - self.unpatched[run.number]

    def gradients(self, site: str) -> dict[int, np.ndarray]:
        """By question, [layers, T, D] the gradient of its score."""
        layout = self._layout
        rows = (
            (number, _base_row(question) | {"causal": layout.causal})
            for number, question in enumerate(self.questions)
        )
        arguments = site, layout.is_paired
        return dict(map_rows(_gradients, self._model, rows, *arguments, shortest=layout.longest))

    def _scores(self, runs: Iterable[Run], site: str, layer: int) -> Iterator[tuple[Run, float]]:
        architecture, params = self._model.architecture, self._model.params
        tokens = _CPU_TOKENS if on_cpu() else _ACCELERATOR_TOKENS
        for rows, batch in self.batches(runs, site, layer, tokens):
            # Accelerators round float32 matmuls unless told not to.
            with jax.default_matmul_precision("highest"):
                scores = _patched_scores(architecture, params, batch, site, self._layout.is_paired)
            for row, of_row in zip(rows, np.asarray(scores).tolist(), strict=False):
                yield from zip(row, of_row, strict=False)

    def batches(
        self, runs: Iterable[Run], site: str, layer: int, tokens: int
    ) -> Iterator[tuple[list[list[Run]], Rows]]:
        """The runs in each row, and the arrays of `patched_hidden`, of about so many tokens."""
        count = max(1, tokens // self._layout.length)
        for rows in chunks(self._packed(runs), count):
            yield [[run for run, _ in row] for row in rows], self._batch(rows, count, site, layer)

    def _packed(self, runs: Iterable[Run]) -> Iterator[list[tuple[Run, int]]]:
        """Rows of runs, each with the first of its tokens that the row must hold.

        The tokens before a patch are unchanged, so it reads them from the run before it.
        """
        row: list[tuple[Run, int]] = []
        used = 0
        for run in runs:
            base = self.questions[run.number].base
            first = min(run.start, base.at) if row and row[-1][0].number == run.number else 0
            is_too_long = used + len(base.tokens) - first > self._layout.length
            if is_too_long or len(row) == self._layout.runs:
                yield row
                row, used, first = [], 0, 0
            row.append((run, first))
            used += len(base.tokens) - first
        if row:
            yield row

    def _batch(
        self, rows: Sequence[Sequence[tuple[Run, int]]], count: int, site: str, layer: int
    ) -> dict[str, Any]:
        architecture, (_, length, runs, causal, _) = self._model.architecture, self._layout
        by_token = ("tokens", "positions", "segments", "columns")
        batch: dict[str, Any] = {name: np.zeros((count, length), np.int32) for name in by_token}
        for name, unused in (("at", 0), ("base_label", -1), ("source_label", -1)):
            batch[name] = np.full((count, runs), unused, np.int32)
        batch["states"] = np.zeros((count, length, architecture.width), np.float32)
        batch["change"] = np.zeros((count, length, _width(architecture, site)), np.float32)
        if runs > 1:
            batch["visible"] = np.zeros((count, length, length), bool)

        for index, row in enumerate(rows):
            places, used = np.zeros(0, int), 0  # in the row, of each token of the current run
            for slot, (run, first) in enumerate(row):
                question = self.questions[run.number]
                size = len(question.base.tokens)
                own = np.arange(used, used + size - first)
                places, used = np.concatenate([places[:first], own]), used + len(own)
                batch["tokens"][index, own] = question.base.tokens[first:]
                batch["positions"][index, own] = range(first, size)
                batch["segments"][index, own] = 1
                states = self._stored[question.base.tokens, "residual", layer]
                batch["states"][index, own] = states[first:]
                for position, vector in run.change.items():
                    batch["change"][index, places[position]] = vector
                    batch["columns"][index, places[position]] = run.column
                if runs > 1:
                    batch["visible"][index, own[:, None], places] = np.tri(size)[first:]
                batch["at"][index, slot] = places[question.base.at]
                batch["base_label"][index, slot] = question.base_label
                batch["source_label"][index, slot] = question.source_label
        return {**batch, "layer": np.int32(layer), "causal": np.bool_(causal)}


def _estimates(
    runs: Iterable[Run], gradients: dict[int, np.ndarray], layer: int
) -> Iterator[tuple[Run, float]]:
    for run in runs:
        gradient_TD = gradients[run.number][layer]
        yield run, sum(float(vector @ gradient_TD[at]) for at, vector in run.change.items())


def _base_row(question: Question) -> dict[str, Any]:
    labels = {"base_label": question.base_label, "source_label": question.source_label}
    return {"tokens": question.base.tokens, "at": question.base.at, **labels}


@functools.partial(jax.jit, static_argnums=(0, 3))
def _activations(
    architecture: Architecture, params: Params, rows: Rows, heads: bool
) -> dict[str, jax.Array]:
    """By site, [B, layers, T, D]."""
    record, by_layer = recorder("heads")
    outputs = bind(architecture, with_edits(params, record) if heads else params).body(rows)
    arrays = {"residual": jnp.stack(outputs.layers, 1)}
    if heads:
        arrays["heads"] = jax.lax.collapse(jnp.stack([*by_layer.values()], 1), 3)
    return arrays


def patched_hidden(
    architecture: Architecture, params: Params, rows: Rows, site: str
) -> tuple[LanguageModel, jax.Array]:
    """The network, and [B, M, D] what its head reads at the rows' `at` [B, M].

    The run starts at `layer`, from `states` [B, T, D]. `change` [B, T, D] is added to those, or to
    the heads of the first block that is run. `visible` [B, T, T] replaces the usual mask.
    """

    def add(x_BTHd: jax.Array, layer: int, arrays: None) -> jax.Array:
        return x_BTHd + (layer == rows["layer"]) * rows["change"].reshape(x_BTHd.shape)

    states, mask = rows["states"], None
    if site == "heads":
        params = with_edits(params, Edit("heads", add))
    else:
        states += rows["change"]
    if "visible" in rows:
        positions = rows["positions"] if architecture.positions == "rotary" else None
        mask = AttentionMask(rows["visible"], positions=positions)
    network = bind(architecture, params)
    return network, network.hidden_from(rows, rows["layer"], states, mask)


@functools.partial(jax.jit, static_argnums=(0, 3, 4))
def _patched_scores(
    architecture: Architecture, params: Params, rows: Rows, site: str, is_paired: bool
) -> jax.Array:
    return _scores(*patched_hidden(architecture, params, rows, site), rows, is_paired)


@functools.partial(jax.jit, static_argnums=(0, 3, 4))
def _gradients(
    architecture: Architecture, params: Params, rows: Rows, site: str, is_paired: bool
) -> jax.Array:
    """[B, layers, T, D] of each row's score, by the site's activations."""

    def add(x: jax.Array, layer: int, added: jax.Array) -> jax.Array:
        return x + added[:, layer].reshape(x.shape)

    def total(added: jax.Array) -> jax.Array:
        network = bind(architecture, with_edits(params, Edit(site, add, added)))
        return _scores(network, network.hidden_at(rows, rows["at"]), rows, is_paired).sum()

    count, length = rows["tokens"].shape
    shape = count, architecture.layers + 1, length, _width(architecture, site)
    return jax.grad(total)(jnp.zeros(shape))


def _width(architecture: Architecture, site: str) -> int:
    return architecture.heads * architecture.head_size if site == "heads" else architecture.width


def _scores(network: LanguageModel, hidden: jax.Array, rows: Rows, is_paired: bool) -> jax.Array:
    """log p(`source_label`) - log p(`base_label`). A label of -1 counts as 0."""
    source, base = rows["source_label"], rows["base_label"]
    if is_paired and type(network).project is LanguageModel.project:
        # The softmax's sum cancels, so two rows of the output table are all that is needed.
        output = network.body.tokens if network.architecture.tie_embeddings else network.output
        table = output.embedding[...]
        return jnp.sum(network.edited_features(hidden) * (table[source] - table[base]), axis=-1)
    log_probabilities = jax.nn.log_softmax(network.logits(hidden))

    def of(labels: jax.Array) -> jax.Array:
        chosen = jnp.take_along_axis(log_probabilities, labels[..., None], axis=-1)
        return jnp.where(labels >= 0, chosen[..., 0], 0)

    return of(source) - of(base)
