"""The parent head, after LISA (Strubell et al., 2018): heads learn to attend to a word's parent.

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
    one_if_valid,
    one_if_words_match,
    require_axes,
    require_shape,
)
from syntaxjax.models.architecture import Params

_TINY = 1e-9  # keeps the logarithm finite where a head gives the parent nothing


class ParentHead(WeightedLoss):
    """The mean over arcs and chosen heads of -log attention from a word to its parent."""

    name = "parent_head"

    block: int = field(-2, "The block whose heads are trained. 0 is the first, and -1 the last.")
    heads: int = field(1, "How many of its heads are trained, from the first.", above=0)

    def describe(self) -> str:
        return (
            f"A parent head (after LISA), weight {self.weight}, on {self.heads} of the heads of "
            f"block {self.block}."
        )

    def reads(self) -> Reads:
        return Reads(attention=[self.block], heads=range(self.heads), words=["heads"])

    def terms(self, params: Params, seen: LossInputs) -> LossTerm:
        attention, words = seen.attention[self.block], seen.words
        return parent_head_loss(attention, words.ids, words.heads + 1, seen.batch["causal"])


def parent_head_loss(
    attention: ArrayLike, word_ids: ArrayLike, parents: ArrayLike, causal: ArrayLike
) -> LossTerm:
    """The mean over arcs and heads of -log A[word, its parent].

    A[u, v] is attention averaged over u's pieces and summed over v's. In a causal row, a word
    whose parent comes later cannot see it, and is left out.

    An id or a parent that names no word raises a `UserError`; under `jit` it gives NaN.

    Args:
        attention: [B, H, T, T] the weights, after the softmax, of the heads to train.
        word_ids: [B, T] each token's word, rising from 0 with any gaps; -1 outside words.
        parents: [B, W] each word's parent, counted from 1 as in CoNLL-U; 0 or -1 for no arc.
        causal: Whether a token sees earlier tokens only: one flag, or [B].

    Returns:
        The sum over the arcs, and their number. Its `mean()` is the loss.

    >>> even = jnp.full((1, 1, 2, 2), 0.5)  # two words, of which the second is the root
    >>> print(f"{parent_head_loss(even, [[0, 1]], [[2, 0]], causal=False).mean():.4f}")  # ln 2
    0.6931
    """
    attention = jnp.asarray(attention)
    word_ids, parents = as_indices("word_ids", word_ids), as_indices("parents", parents)
    require_axes("attention", attention, "BHTT")
    require_axes("parents", parents, "BW")
    (rows, _, length, _), words = attention.shape, parents.shape[1]
    require_shape("word_ids", word_ids, (rows, length))
    require_shape("parents", parents, (rows, words))
    factor = _one_if_arcs_are_valid(word_ids, parents)

    heads_BW = parents - 1  # counted from 0, as the words are
    is_parent = jax.nn.one_hot(heads_BW, words)[:, None]
    to_parents_BHW = jnp.sum(between_words(attention, word_ids, words) * is_parent, axis=3)
    losses = -jnp.log(to_parents_BHW + _TINY).mean(axis=1)
    is_hidden = (heads_BW > jnp.arange(words)) & causal_rows(causal, rows)[:, None]
    counts = (heads_BW >= 0) & ~is_hidden
    return LossTerm(factor * jnp.sum(losses * counts), counts.sum())


def _one_if_arcs_are_valid(word_ids_BT: jax.Array, parents_BW: jax.Array) -> jax.Array:
    """See `one_if_valid`."""
    words_match = one_if_words_match(word_ids_BT, "parents", parents_BW, parents_BW > 0)
    has_no_arc = (parents_BW == -1) | (parents_BW == 0)
    names_word = (parents_BW[:, :, None] == word_ids_BT[:, None, :] + 1).any(axis=2)
    names_itself = parents_BW == 1 + jnp.arange(parents_BW.shape[1])
    rule = "must be another word of its row, counted from 1; or 0 or -1 for no arc"
    is_valid = has_no_arc | (names_word & ~names_itself)
    return words_match * one_if_valid("parents", parents_BW, is_valid, rule).min()
