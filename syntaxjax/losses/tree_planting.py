"""Tree planting (Yoshida et al., 2024): attention is trained to fall off with tree distance.

Shape letters: B rows, H chosen heads, T tokens, W words.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from syntaxjax.config.component import field
from syntaxjax.losses.base import LossInputs, LossTerm, Reads, WeightedLoss, between_words
from syntaxjax.losses.checks import (
    as_indices,
    causal_rows,
    one_if_words_match,
    require_axes,
    require_shape,
)
from syntaxjax.models.architecture import Params

_TINY = 1e-9  # keeps the logarithm finite where a head gives a word nothing


class TreePlanting(WeightedLoss):
    """Trains chosen heads to attend to the words that are near in the tree."""

    name = "tree_planting"

    block: int = field(-1, "The block whose heads are trained. 0 is the first, and -1 the last.")
    heads: int = field(1, "How many of its heads are trained, from the first.", above=0)

    def describe(self) -> str:
        return (
            f"Tree planting, weight {self.weight}, on {self.heads} of the heads of block "
            f"{self.block}."
        )

    def reads(self) -> Reads:
        return Reads(attention=[self.block], heads=range(self.heads), words=["distances"])

    def terms(self, params: Params, seen: LossInputs) -> LossTerm:
        attention, words = seen.attention[self.block], seen.words
        return tree_planting_loss(attention, words.ids, words.distances, seen.batch["causal"])


def tree_planting_loss(
    attention: ArrayLike, word_ids: ArrayLike, distances: ArrayLike, causal: ArrayLike
) -> LossTerm:
    """The mean over words u and heads of KL(S[u] || A[u]).

    A word u sees the other words v of its tree, and in a causal row the earlier ones only. Over
    those, S[u, v] is proportional to exp(-distance(u, v)), and A[u, v] to attention averaged over
    u's pieces and summed over v's. In a causal row, a token's attention is that of the position
    that predicts it, one to its left.

    Ids that do not fit the distances raise a `UserError`; under `jit` they give NaN.

    Args:
        attention: [B, H, T, T] the weights, after the softmax, of the heads to train.
        word_ids: [B, T] each token's word, rising from 0 with any gaps; -1 outside words.
        distances: [B, W, W] the number of arcs between two words; -1 unless one tree has both.
        causal: Whether a token sees earlier tokens only: one flag, or [B].

    Returns:
        The sum over the words that see another, and their number. Its `mean()` is the loss.
    """
    weights = jnp.asarray(attention)
    word_ids, distances = as_indices("word_ids", word_ids), as_indices("distances", distances)
    require_axes("attention", weights, "BHTT")
    require_axes("distances", distances, "BWW")
    (rows, _, length, _), words = weights.shape, distances.shape[1]
    require_shape("word_ids", word_ids, (rows, length))
    require_shape("distances", distances, (rows, words, words))
    farthest = distances.max(axis=2)
    factor = one_if_words_match(word_ids, "distances", farthest, farthest > 0)

    is_causal = causal_rows(causal, rows)
    weights = jnp.where(is_causal[:, None, None, None], jnp.roll(weights, 1, axis=2), weights)
    is_earlier = jnp.tri(words, k=-1, dtype=bool)
    sees = (distances > 0) & (is_earlier | ~is_causal[:, None, None])
    log_target = jax.nn.log_softmax(jnp.where(sees, -distances, -1e9))[:, None]
    by_word = between_words(weights, word_ids, words) + _TINY
    total = jnp.sum(by_word * sees[:, None], axis=3, keepdims=True)
    log_attention = jnp.log(by_word) - jnp.log(jnp.where(total > 0, total, 1))
    divergence = jnp.where(sees[:, None], jnp.exp(log_target) * (log_target - log_attention), 0)
    return LossTerm(factor * divergence.mean(axis=1).sum(), sees.any(axis=2).sum())
