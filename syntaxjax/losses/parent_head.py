"""The parent head, after LISA (Strubell et al., 2018): heads learn to attend to a word's parent.

Shape letters: B rows, H chosen heads, T tokens.
"""

import jax
import jax.numpy as jnp

from syntaxjax.config.component import field
from syntaxjax.losses.base import LossInputs, LossTerm, Reads, WeightedLoss, Words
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

    def reduce_attention(self, weights: jax.Array, words: Words) -> jax.Array:
        """[B, H, T] each word's attention to its parent; 0 if it has none."""
        is_parent = jax.nn.one_hot(words.heads, words.heads.shape[1])
        return jnp.sum(words.attention(weights) * is_parent[:, None], axis=3)

    def terms(self, params: Params, seen: LossInputs) -> LossTerm:
        """In a causal row, a word whose parent comes later cannot see it, and is left out."""
        parents_BT, is_causal = seen.words.heads, seen.batch["causal"][:, None] > 0
        is_later = parents_BT > jnp.arange(parents_BT.shape[1])
        counts = (parents_BT >= 0) & ~(is_later & is_causal)
        losses = -jnp.log(seen.attention[self.block] + _TINY).mean(axis=1)
        return LossTerm(jnp.sum(losses * counts), counts.sum())
