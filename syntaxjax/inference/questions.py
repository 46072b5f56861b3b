"""The log-probabilities of the labels that `Objective.questions` asks for.

Shape letters: B rows, T tokens, M labels in a row.
"""

import collections
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import jax
import numpy as np

from syntaxjax.inference.batches import map_rows, on_cpu
from syntaxjax.inference.packed_scores import SHORT, score_segments, score_short_trees, score_trees
from syntaxjax.inference.packing import PackedRow, prefix_trees, side_by_side
from syntaxjax.losses.cross_entropy import cross_entropy
from syntaxjax.models.architecture import Architecture, Params
from syntaxjax.models.cpu_kernels import COMPILER_OPTIONS
from syntaxjax.models.networks import LanguageModel, bind, network_class
from syntaxjax.models.transformer import Rows
from syntaxjax.objectives.base import ModelInput
from syntaxjax.runs.loading import Model

Key = TypeVar("Key")

_TOKENS_AT_ONCE = 2**17
_CPU_OPTIONS = COMPILER_OPTIONS | {"xla_cpu_prefer_vector_width": 512}


def answers(
    model: Model, questions: Iterable[tuple[Key, ModelInput]]
) -> Iterator[tuple[Key, np.ndarray]]:
    """Each question's key, with float64 log-probabilities of its `label` or `labels`, in any order.

    Questions share rows where the network allows it, which changes an answer in its last digits.
    """
    architecture = model.architecture
    network = network_class(architecture)
    # A user's network may mix neighbouring tokens in ways that no mask prevents.
    is_shipped = network.__module__.startswith("syntaxjax.")
    can_pack = is_shipped and network.hidden_at is LanguageModel.hidden_at
    # Relative biases and local windows go by a token's place in the row, not by its position.
    has_windows = any(map(architecture.is_local, range(architecture.layers)))
    takes_trees = can_pack and architecture.positions != "relative" and not has_windows

    for chunk in _chunks(questions):
        kinds = collections.defaultdict(list)
        for key, row in chunk:
            causal = bool(row.get("causal", model.objective.causal))
            kinds[frozenset(row), causal].append((key, row))
        for (arrays, causal), alike in kinds.items():
            names = arrays - {"causal"}
            if names == {"tokens", "labels"} and causal and takes_trees:
                short = [(key, row) for key, row in alike if len(row["tokens"]) <= SHORT]
                long = [(key, row) for key, row in alike if len(row["tokens"]) > SHORT]
                yield from _packed(_short_trees, score_short_trees, model, short, causal)
                yield from _packed(prefix_trees, score_trees, model, long, causal)
            elif names == {"tokens", "at", "label"} and can_pack:
                yield from _packed(side_by_side, score_segments, model, alike, causal)
            else:
                yield from _one_in_a_row(model, alike)


def asked_positions(question: ModelInput) -> np.ndarray | list[int]:
    """The places of its answers in the output of `log_probabilities`."""
    return (np.asarray(question["labels"]) >= 0).nonzero()[0] if "labels" in question else [0]


def _chunks(questions: Iterable[tuple[Key, ModelInput]]) -> Iterator[list[tuple[Key, ModelInput]]]:
    chunk, tokens = [], 0
    for key, row in questions:
        chunk.append((key, row))
        tokens += len(row["tokens"])
        if tokens >= _TOKENS_AT_ONCE:
            yield chunk
            chunk, tokens = [], 0
    yield chunk


def _short_trees(inputs: Sequence[ModelInput]) -> Iterator[PackedRow]:
    """A long row wastes less at its two ends, but a few rows would not fill several chips."""
    return prefix_trees(inputs, 512 if on_cpu() else 256)


def _packed(
    pack: Callable[[Sequence[ModelInput]], Iterator[PackedRow]],
    score: Callable[..., jax.Array],
    model: Model,
    questions: Sequence[tuple[Key, ModelInput]],
    causal: bool,
) -> Iterator[tuple[Key, np.ndarray]]:
    if not questions:
        return
    packed = pack([row for _, row in questions])
    rows = ((inputs, {**arrays, "causal": causal}) for inputs, arrays in packed)
    again = []
    for inputs, values in map_rows(_compiled(score), model, rows):
        values = values.astype(np.float64)
        if math.isfinite(values.sum()):
            yield from ((questions[number][0], values[slots]) for number, slots in inputs)
        else:  # a sum has overflowed, or a NaN has spread through attention to its whole row
            again += [questions[number] for number, _ in inputs]
    if again:
        yield from _one_in_a_row(model, again)


def _one_in_a_row(
    model: Model, questions: Iterable[tuple[Key, ModelInput]]
) -> Iterator[tuple[Key, np.ndarray]]:
    rows = (((key, asked_positions(row)), row) for key, row in questions)
    for (key, asked), values in map_rows(log_probabilities, model, rows):
        yield key, values[asked].astype(np.float64)


@functools.cache
def _compiled(score: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    options = _CPU_OPTIONS if on_cpu() else None
    return jax.jit(score, static_argnums=0, compiler_options=options)


@functools.partial(jax.jit, static_argnums=0)
def score_at(architecture: Architecture, params: Params, rows: Rows) -> jax.Array:
    """[B] log-probability of each row's `label` at its position `at`."""
    network = bind(architecture, params)
    hidden = network.hidden_at(rows, rows["at"])
    return -cross_entropy(network.logits(hidden), rows["label"])


@functools.partial(jax.jit, static_argnums=0)
def log_probabilities(architecture: Architecture, params: Params, rows: Rows) -> jax.Array:
    """[B, T] of the rows' `labels`, with 0 where there is none; or [B, 1] of their `label`."""
    if "labels" not in rows:
        return score_at(architecture, params, rows)[:, None]
    network = bind(architecture, params)
    return -cross_entropy(network.logits(network.body(rows).final), rows["labels"])
