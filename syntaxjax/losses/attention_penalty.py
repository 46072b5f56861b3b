"""The attention-syntax penalty (Chen et al., 2024).

For words u and v, A[u, v] is attention averaged over u's pieces and summed over v's. The penalty
of an arc is the largest A[dependent, parent] over all layers and heads, plus the largest
A[parent, dependent].

Shape letters: L layers, B rows, H heads, T tokens, W words.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from syntaxjax.config.component import field
from syntaxjax.errors import require_choice
from syntaxjax.losses.base import LossInputs, LossTerm, Reads, WeightedLoss, Words
from syntaxjax.models.architecture import Params

_KINDS = ("max", "uniform")
_DIRECTIONS = {
    "both": slice(0, 2),
    "dependent_to_parent": slice(0, 1),
    "parent_to_dependent": slice(1, 2),
}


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
        return arc_attention(weights, words.ids, words.heads + 1)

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
    word_ids, parents = jnp.asarray(word_ids), jnp.asarray(parents)
    visible = jnp.asarray(mask, bool)
    visible = visible[:, None, :] if visible.ndim == 2 else visible

    @jax.checkpoint
    def of_layer(layer: tuple[jax.Array, jax.Array]) -> jax.Array:
        scores = jnp.einsum("bmhd,bthd->bhmt", *layer, preferred_element_type=jnp.float32)
        scores = scores / math.sqrt(layer[0].shape[-1])
        weights = jax.nn.softmax(jnp.where(visible[:, None], scores, jnp.finfo(jnp.float32).min))
        return arc_attention(weights, word_ids, parents)

    arcs = jax.lax.map(of_layer, (jnp.asarray(queries), jnp.asarray(keys)))
    return penalty_of_arcs(arcs, kind, direction)


def word_membership(word_ids_BT: jax.Array, words: int) -> jax.Array:
    """[B, T, W]: 1 where the token is a piece of the word."""
    return jax.nn.one_hot(word_ids_BT, words, dtype=jnp.float32)


def word_attention(weights_BHTT: jax.Array, word_ids_BT: jax.Array, words: int) -> jax.Array:
    """A, [B, H, W, W]. What goes to special tokens is dropped, without renormalising."""
    member = word_membership(word_ids_BT, words)
    mean = member / jnp.maximum(member.sum(axis=1, keepdims=True), 1)
    return jnp.einsum("biu,bhij,bjv->bhuv", mean, weights_BHTT, member, precision="highest")


def arc_attention(
    weights_BHTT: jax.Array, word_ids_BT: jax.Array, parents_BW: jax.Array
) -> jax.Array:
    """[B, H, 2, W]: A[u, parent of u] and A[parent of u, u] for each word u; 0 without an arc.

    These are masked row and column sums, so A itself is never formed.
    """
    member = word_membership(word_ids_BT, parents_BW.shape[1])
    word_of_token = jnp.maximum(word_ids_BT, 0)
    pieces_BT = jnp.take_along_axis(member.sum(axis=1), word_of_token, axis=1)
    share_BT = 1 / jnp.maximum(pieces_BT, 1)
    parent_BT = jnp.take_along_axis(parents_BW, word_of_token, axis=1) - 1
    has_arc_BT = (word_ids_BT >= 0) & (parent_BT >= 0)
    # [b, i, j]: token j is a piece of the parent of token i's word.
    to_parent = has_arc_BT[:, :, None] & (parent_BT[:, :, None] == word_ids_BT[:, None, :])
    upward = jnp.where(to_parent, share_BT[:, :, None], 0)
    downward = jnp.where(to_parent.mT, share_BT[:, :, None], 0)
    by_token = jnp.stack(
        [jnp.sum(weights_BHTT * upward[:, None], 3), jnp.sum(weights_BHTT * downward[:, None], 2)],
        2,
    )
    return jnp.einsum("bhrt,btw->bhrw", by_token, member, precision="highest")


def penalty_of_arcs(arcs_LBH2W: jax.Array, kind: str, direction: str) -> jax.Array:
    """[B]: each arc and direction reduced over layers and heads, then all of them summed."""
    require_choice("kind", kind, _KINDS)
    require_choice("direction", direction, _DIRECTIONS)
    reduce = jnp.max if kind == "max" else jnp.sum
    return reduce(arcs_LBH2W, axis=(0, 2))[:, _DIRECTIONS[direction]].sum(axis=(1, 2))
