"""Accuracy with some encoder heads kept from reading the prefix, beside two controls."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from numpy.random import Generator

from syntaxjax.models.architecture import Params
from syntaxjax.models.batch import HostBatch
from syntaxjax.models.edits import Edit, with_edits
from syntaxjax.models.encoder_decoder import Seq2SeqArchitecture, bind_t5
from syntaxjax.models.transformer import Rows
from syntaxjax.runs.loading import Model
from syntaxjax.step.packing import BatchLayout, Example

#: (layer, head), both from 0.
Head = tuple[int, int]

_EXAMPLES_PACKED_AT_ONCE = 128


class MaskingScores(TypedDict):
    """Exact match under each mask. Both controls mask as many heads as `masked` does."""

    examples: int
    heads: int
    unmasked: float
    masked: float
    random_heads: float  # any heads, at random keys
    other_lookup_heads: float | None  # on the prefix; None if there are too few


class HeadMasker:
    """Weights are zeroed after the softmax. `sample` holds the longest example to be scored."""

    def __init__(self, model: Model, sample: Sequence[Example], whole_head: bool = False) -> None:
        self._model, self._whole_head = model, whole_head
        self._layout = BatchLayout.fitted(sample, _EXAMPLES_PACKED_AT_ONCE)
        self._shape = model.t5.layers, model.t5.heads

    def compare(
        self,
        examples: Sequence[Example],
        heads: Collection[Head],
        others: Collection[Head],
        draws: int,
        generator: Generator,
    ) -> MaskingScores:
        """`others` are the other look-up heads. The controls are drawn anew for each example."""

        def accuracy(block: Callable[[Example], np.ndarray], repeats: int = 1) -> float:
            masks = (list(map(block, examples)) for _ in range(repeats))
            return float(np.mean([self.correct(examples, blocked) for blocked in masks]))

        def of_others(example: Example) -> np.ndarray:
            return self.some_of(example, others, len(heads), generator)

        return MaskingScores(
            examples=len(examples),
            heads=len(heads),
            unmasked=accuracy(lambda example: self.blocked(example, heads=())),
            masked=accuracy(lambda example: self.blocked(example, heads)),
            random_heads=accuracy(lambda e: self.at_random(e, len(heads), generator), draws),
            other_lookup_heads=accuracy(of_others, draws) if len(others) >= len(heads) else None,
        )

    def blocked(
        self, example: Example, heads: Collection[Head], keys: Sequence[int] | None = None
    ) -> np.ndarray:
        """[T, layers, H], at `keys` or else on the prefix."""
        blocked = np.zeros((example.input_length, *self._shape), bool)
        where = slice(len(example.prefix)) if keys is None else keys
        for layer, head in heads:
            blocked[slice(None) if self._whole_head else where, layer, head] = True
        return blocked

    def at_random(self, example: Example, count: int, generator: Generator) -> np.ndarray:
        """Blocks any `count` heads, at as many keys as the prefix has, but never the end token."""
        keys = generator.permutation(example.input_length - 1)[: len(example.prefix)]
        heads = generator.permutation(list(np.ndindex(self._shape)))[:count]
        return self.blocked(example, heads.tolist(), keys.tolist())

    def some_of(
        self, example: Example, pool: Collection[Head], count: int, generator: Generator
    ) -> np.ndarray:
        return self.blocked(example, generator.permutation(sorted(pool))[:count].tolist())

    def correct(self, examples: Sequence[Example], blocked: Sequence[np.ndarray]) -> np.ndarray:
        """Whether every teacher-forced argmax is right, which is greedy exact match on ids."""
        architecture, correct = self._model.t5, np.ones(len(examples), bool)
        for rows in self._layout.held_out_batches(examples, architecture.padding_id):
            params = with_edits(self._model.params, blocking_edit(rows, blocked))
            with jax.default_matmul_precision("highest"):
                chosen = np.asarray(_chosen(architecture, params, rows))
            correct[rows["example_ids"][(chosen != rows["labels"]) & (rows["labels"] >= 0)]] = False
        return correct


def blocking_edit(rows: HostBatch, blocked: Sequence[np.ndarray]) -> Edit:
    """For packed rows. `blocked` has [T, layers, H] for each example that they may hold."""
    segments, targets = rows["segments"], rows["target_segments"]
    blocked_BTLH = np.zeros((*segments.shape, *blocked[0].shape[1:]), bool)
    for row in range(len(segments)):
        for segment in range(1, segments[row].max() + 1):
            example = rows["example_ids"][row, targets[row] == segment][0]
            blocked_BTLH[row, segments[row] == segment] = blocked[example]
    return Edit("attention_weights", _zero_keys, blocked_BTLH)


def _zero_keys(weights_BHMT: jax.Array, layer: int, blocked_BTLH: jax.Array) -> jax.Array:
    return jnp.where(blocked_BTLH[:, :, layer].mT[:, :, None], 0, weights_BHMT)


@functools.partial(jax.jit, static_argnums=0)
def _chosen(architecture: Seq2SeqArchitecture, params: Params, rows: Rows) -> jax.Array:
    network = bind_t5(architecture, params)
    return network.logits(network.decode(network.encode(rows).final, rows)).argmax(axis=-1)
