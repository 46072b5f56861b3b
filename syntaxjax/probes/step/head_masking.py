"""Accuracy with some encoder heads kept from reading the prefix, beside two controls."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import numpy as np

from syntaxjax.models.architecture import Params
from syntaxjax.models.encoder_decoder import Seq2SeqArchitecture, bind_t5
from syntaxjax.models.layers.transformer import Rows
from syntaxjax.runs.loading import Model
from syntaxjax.step.examples.packing import Example, Layout

#: (layer, head), both from 0.
Head = tuple[int, int]

_EXAMPLES_PACKED_AT_ONCE = 128


class HeadMasker:
    """Weights are zeroed after the softmax. `sample` holds the longest example to be scored."""

    def __init__(self, model: Model, sample: Sequence[Example], whole_head: bool = False) -> None:
        self._model, self._whole_head = model, whole_head
        self._layout = Layout.fitted(sample, _EXAMPLES_PACKED_AT_ONCE)
        self._shape = model.t5.layers, model.t5.heads

    def compare(
        self,
        examples: Sequence[Example],
        heads: Collection[Head],
        others: Collection[Head],
        draws: int,
        generator: np.random.Generator,
    ) -> dict[str, Any]:
        """Both controls mask as many heads, drawn anew for each example.

        One takes any heads, at random keys. The other takes some of `others`, on the prefix, and
        is None if they are too few.
        """
        everywhere, elsewhere = list(np.ndindex(self._shape)), sorted(others)

        def some(pool: Sequence[Any], count: int) -> list[Any]:
            return [pool[index] for index in generator.permutation(len(pool))[:count]]

        def at_random(example: Example) -> np.ndarray:
            keys = some(range(example.input_length - 1), len(example.prefix))
            return self.blocked(example, some(everywhere, len(heads)), keys)

        def of_others(example: Example) -> np.ndarray:
            return self.blocked(example, some(elsewhere, len(heads)))

        def mean(block: Callable[[Example], np.ndarray], repeats: int = 1) -> float:
            masked = ([e._replace(blocked=block(e)) for e in examples] for _ in range(repeats))
            return float(np.mean([self.correct(each) for each in masked]))

        return {
            "examples": len(examples),
            "heads": len(heads),
            "unmasked": mean(functools.partial(self.blocked, heads=())),
            "masked": mean(functools.partial(self.blocked, heads=heads)),
            "random_heads": mean(at_random, draws),
            "other_lookup_heads": mean(of_others, draws) if len(others) >= len(heads) else None,
        }

    def blocked(
        self, example: Example, heads: Collection[Head], keys: Sequence[int] | None = None
    ) -> np.ndarray:
        """[T, layers, H], at `keys` or else on the prefix."""
        blocked = np.zeros((example.input_length, *self._shape), bool)
        where = slice(len(example.prefix)) if keys is None else keys
        for layer, head in heads:
            blocked[slice(None) if self._whole_head else where, layer, head] = True
        return blocked

    def correct(self, examples: Sequence[Example]) -> np.ndarray:
        """Whether every teacher-forced argmax is right, which is greedy exact match on ids."""
        architecture, correct = self._model.t5, np.ones(len(examples), bool)
        for rows in self._layout.filled_parts(examples, architecture.padding_id):
            with jax.default_matmul_precision("highest"):
                chosen = np.asarray(_chosen(architecture, self._model.params, rows))
            correct[rows["example_ids"][(chosen != rows["labels"]) & (rows["labels"] >= 0)]] = False
        return correct


@functools.partial(jax.jit, static_argnums=0)
def _chosen(architecture: Seq2SeqArchitecture, params: Params, rows: Rows) -> jax.Array:
    network = bind_t5(architecture, params)
    return network.logits(network.decode(network.encode(rows).final, rows)).argmax(axis=-1)
