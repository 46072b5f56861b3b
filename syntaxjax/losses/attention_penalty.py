"""The attention-syntax penalty (Chen et al., 2024).

For words u and v, A[u, v] is attention averaged over u's pieces and summed over v's. The penalty
of an arc is the largest A[dependent, parent] over all layers and heads, plus the largest
A[parent, dependent].

Shape letters: L layers, B rows, H heads, T tokens, W words.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from syntaxjax.config.component import field
from syntaxjax.errors import UserError, require_choice
from syntaxjax.losses.base import LossInputs, LossTerm, Reads, WeightedLoss, Words
from syntaxjax.losses.checks import as_indices, one_if_valid, require_shape
from syntaxjax.models.architecture import Params

_CPU_SLICES = 8
_KINDS = ("max", "uniform")
_DIRECTIONS = {
    "both": slice(0, 2),
    "dependent_to_parent": slice(0, 1),
    "parent_to_dependent": slice(1, 2),
}

_Pair = tuple[jax.Array, jax.Array]


class AttentionPenalty(WeightedLoss):
    """Penalises, or rewards, attention along the arcs of the tree."""

    name = "attention_penalty"

    weight: float = field(0.0, "Positive suppresses syntactic attention, negative promotes it.")
    kind: str = field(
        "max",
        "An arc's penalty is its `max` over layers and heads; `uniform` sums them.",
        choices=_KINDS,
    )
    direction: str = field(
        "both", "Which way attention must run to count.", choices=tuple(_DIRECTIONS)
    )
    normalize: str = field(
        "example",
        "The mean for each `example` or each `arc`, or the `sum`.",
        choices=("example", "arc", "sum"),
    )

    def describe(self) -> str:
        values = {name: getattr(self, name) for name in sorted(self.fields())}
        given = [f"{name} {value}" for name, value in values.items() if value not in (None, (), [])]
        return f"Attention-syntax penalty (a positive weight suppresses): {', '.join(given)}."

    def reads(self) -> Reads:
        return Reads(attention=range(self.context.architecture.layers), words=["heads"])

    def reduce_attention(self, weights: jax.Array, words: Words) -> jax.Array:
        return arc_attention(weights, words.ids, words.heads + 1, self.context.architecture.on_cpu)

    def terms(self, params: Params, seen: LossInputs) -> LossTerm:
        by_row = penalty_of_arcs(jnp.stack([*seen.attention.values()]), self.kind, self.direction)
        divisors = {
            "example": seen.batch["segments"].max(axis=1).sum(),
            "arc": jnp.sum(seen.words.heads >= 0),
            "sum": None,
        }
        return LossTerm(by_row.sum(), divisors[self.normalize])


def attention_penalty(
    queries: ArrayLike | Sequence[ArrayLike],
    keys: ArrayLike | Sequence[ArrayLike],
    word_ids: ArrayLike,
    parents: ArrayLike,
    mask: ArrayLike,
    *,
    kind: str = "max",
    direction: str = "both",
) -> jax.Array:
    """The penalty of each row, summed over its arcs, from the queries and keys of a model.

    Weights are softmax(q.k / sqrt(d)). They are recomputed for the gradient one layer at a time
    and never stored, so the model itself may use a fused attention kernel.

    An arc to a word that was cut off the row is dropped. An id or a parent that names no word
    raises a `UserError`; under `jit` it gives its row NaN.

    Args:
        queries: [L, B, T, H, d], or a list of each layer's [B, T, H, d].
        keys: Likewise.
        word_ids: [B, T] each token's word, from 0; -1 for special tokens and padding.
        parents: [B, W] each word's parent, counted from 1 as in CoNLL-U; 0 or -1 for no arc.
        mask: [B, T] true for the keys that are not padding, or [B, T, T] true where a query
            sees a key (packed rows, causal models).
        kind: `max` over layers and heads, or `uniform` for their sum.
        direction: `both`, `dependent_to_parent` or `parent_to_dependent`.

    Returns:
        [B] float32 penalties. Add `weight * penalties.mean()` to the loss.

    >>> zeros = jnp.zeros((1, 1, 2, 1, 4))  # two words that attend evenly
    >>> attention_penalty(zeros, zeros, [[0, 1]], [[2, 0]], [[True, True]]).tolist()
    [1.0]
    """
    queries, keys, mask = jnp.asarray(queries), jnp.asarray(keys), jnp.asarray(mask)
    word_ids, parents = as_indices("word_ids", word_ids), as_indices("parents", parents)
    if queries.ndim != 5:
        raise UserError(f"queries has the shape {queries.shape}, but needs [L, B, T, H, d].")
    _, rows, length, _, _ = queries.shape
    require_shape("keys", keys, queries.shape)
    require_shape("word_ids", word_ids, (rows, length))
    require_shape("parents", parents, (rows, *parents.shape[-1:]))
    require_shape("mask", mask, (rows, length), (rows, length, length))
    factor = _one_if_rows_are_valid(word_ids, parents, mask)
    visible = (mask[:, None, :] if mask.ndim == 2 else mask) != 0

    @jax.checkpoint
    def of_layer(layer: tuple[jax.Array, jax.Array]) -> jax.Array:
        scores = jnp.einsum("bmhd,bthd->bhmt", *layer, preferred_element_type=jnp.float32)
        # With the factor here too, a wrong row's gradient is NaN even if it has no arcs.
        scores = scores * (factor[:, None, None, None] / math.sqrt(layer[0].shape[-1]))
        weights = jax.nn.softmax(jnp.where(visible[:, None], scores, jnp.finfo(jnp.float32).min))
        return arc_attention(weights, word_ids, parents)

    return factor * penalty_of_arcs(jax.lax.map(of_layer, (queries, keys)), kind, direction)


def _one_if_rows_are_valid(word_ids: jax.Array, parents: jax.Array, mask: jax.Array) -> jax.Array:
    """[B]. See `one_if_valid`."""
    words = parents.shape[1]
    numbers = jnp.arange(1, words + 1)
    # A word without tokens was cut off if it has a parent or is the first root. Else it is padding.
    is_first_root = (parents == 0) & (jnp.cumsum(parents == 0, axis=1) == 1)
    is_word = word_membership(word_ids, words).any(axis=1) | (parents > 0) | is_first_root
    names_word = jnp.any((parents[:, :, None] == numbers) & is_word[:, None], axis=2)
    is_unmasked = mask != 0 if mask.ndim == 2 else mask.any(axis=2)
    factors = [
        one_if_valid(
            "word_ids",
            word_ids,
            (word_ids >= -1) & (word_ids < words),
            f"must be -1 or one of the {words} words that parents has, counted from 0",
        ),
        one_if_valid(
            "parents",
            parents,
            (parents == -1) | (parents == 0) | (names_word & (parents != numbers)),
            "must be another word of its row, counted from 1; or 0 or -1 for no arc",
        ),
        one_if_valid("mask", mask, (mask == 0) | (mask == 1), "must be true or false"),
        one_if_valid(
            "word_ids",
            word_ids,
            (word_ids < 0) | is_unmasked,
            "the mask makes that token padding. It must be true for real tokens",
        ),
    ]
    return jnp.hstack([factor.reshape(len(parents), -1) for factor in factors]).min(axis=1)


def word_membership(word_ids_BT: jax.Array, words: int) -> jax.Array:
    """[B, T, W]: 1 where the token is a piece of the word."""
    return jax.nn.one_hot(word_ids_BT, words, dtype=jnp.float32)


def word_attention(weights_BHTT: jax.Array, word_ids_BT: jax.Array, words: int) -> jax.Array:
    """A, [B, H, W, W]. What goes to special tokens is dropped, without renormalising."""
    member = word_membership(word_ids_BT, words)
    mean = member / jnp.maximum(member.sum(axis=1, keepdims=True), 1)
    return jnp.einsum("biu,bhij,bjv->bhuv", mean, weights_BHTT, member, precision="highest")


def arc_attention(
    weights_BHTT: jax.Array, word_ids_BT: jax.Array, parents_BW: jax.Array, on_cpu: bool = False
) -> jax.Array:
    """[B, H, 2, W]: A[u, parent of u] and A[parent of u, u] for each word u; 0 without an arc.

    These are masked row and column sums, so A itself is never formed.
    """
    member = word_membership(word_ids_BT, parents_BW.shape[1])
    parent_BT = jnp.sum(jnp.where(member > 0, parents_BW[:, None], 0), axis=2) - 1
    parent_BT = jnp.where(parent_BT < 0, -2, parent_BT)  # -1 would match the tokens of no word
    upward, downward = (_sums_in_slices if on_cpu else _sums)(weights_BHTT, word_ids_BT, parent_BT)
    # The mean is over the pieces of the word that attends.
    own_pieces = jnp.sum(word_ids_BT[:, :, None] == word_ids_BT[:, None, :], axis=2)
    parents_pieces = jnp.sum(parent_BT[:, :, None] == word_ids_BT[:, None, :], axis=2)
    pieces = jnp.stack([own_pieces, jnp.maximum(parents_pieces, 1)], axis=1)
    by_token = jnp.stack([upward, downward], axis=2) / pieces[:, None]
    return jnp.einsum("bhrt,btw->bhrw", by_token, member, precision="highest")


def _masked(
    weights_BHTT: jax.Array, word_ids_BT: jax.Array, parent_BT: jax.Array, part: slice
) -> _Pair:
    """The weights to each token's parent, and those from it, for a parent's pieces in `part`."""
    words = word_ids_BT[:, None, part]
    upward = jnp.where(parent_BT[:, None, :, None] == words[:, :, None], weights_BHTT[..., part], 0)
    downward = jnp.where(words[..., None] == parent_BT[:, None, None], weights_BHTT[:, :, part], 0)
    return upward, downward


def _sums(weights_BHTT: jax.Array, word_ids_BT: jax.Array, parent_BT: jax.Array) -> _Pair:
    """[B, H, T] each token's attention to its parent's pieces, and their attention to it."""
    upward, downward = _masked(weights_BHTT, word_ids_BT, parent_BT, slice(None))
    return upward.sum(axis=3), downward.sum(axis=2)


@jax.custom_jvp
def _sums_in_slices(weights_BHTT: jax.Array, word_ids_BT: jax.Array, parent_BT: jax.Array) -> _Pair:
    """The same, for a CPU. There a sum's operand is written to memory, so this makes it smaller."""
    length = word_ids_BT.shape[1]
    size = length // math.gcd(length, _CPU_SLICES)
    parts = (slice(start, start + size) for start in range(0, length, size))
    masked = (_masked(weights_BHTT, word_ids_BT, parent_BT, part) for part in parts)
    upward, downward = (functools.reduce(jnp.add, slices) for slices in zip(*masked, strict=True))
    barrier = jax.lax.optimization_barrier  # or the additions would join the sum
    return barrier(upward).sum(axis=3), barrier(downward).sum(axis=2)


@_sums_in_slices.defjvp
def _sums_jvp(
    primals: tuple[jax.Array, ...], tangents: tuple[jax.Array, ...]
) -> tuple[_Pair, _Pair]:
    """The sums are linear in the weights, and their gradient is faster without slices."""
    return _sums_in_slices(*primals), _sums(tangents[0], *primals[1:])


def penalty_of_arcs(arcs_LBH2W: jax.Array, kind: str, direction: str) -> jax.Array:
    """[B]: each arc and direction reduced over layers and heads, then all of them summed."""
    require_choice("kind", kind, _KINDS)
    require_choice("direction", direction, _DIRECTIONS)
    reduce = jnp.max if kind == "max" else jnp.sum
    return reduce(arcs_LBH2W, axis=(0, 2))[:, _DIRECTIONS[direction]].sum(axis=(1, 2))
