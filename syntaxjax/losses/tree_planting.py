"""Tree planting (Yoshida et al., 2024): attention is trained to fall off with tree distance.

For a word u, the target over the words v that it sees is S(u, v), proportional to
exp(-distance(u, v)). W(u, v) is the attention between the words, renormalised over the same v.

Shape letters: B rows, H chosen heads, T tokens.
"""

import jax
import jax.numpy as jnp

from syntaxjax.config.component import field
from syntaxjax.losses.base import LossInputs, LossTerm, Reads, WeightedLoss
from syntaxjax.models.architecture import Params

_TINY = 1e-9  # keeps the logarithm finite where a head gives a word nothing


class TreePlanting(WeightedLoss):
    """The mean over words and chosen heads of KL(S || W)."""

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
        """A word sees the other words of its tree, and in a causal row the earlier ones only."""
        weights, causal = seen.attention[self.block], seen.batch["causal"] > 0
        # In a causal row, a token's attention is that of the position that predicts it.
        weights = jnp.where(causal[:, None, None, None], jnp.roll(weights, 1, axis=2), weights)
        distances_BTT = seen.words.distances  # -1 between positions that are not words of one tree
        is_earlier = jnp.tri(distances_BTT.shape[1], k=-1, dtype=bool)
        sees = (distances_BTT > 0) & (is_earlier | ~causal[:, None, None])
        log_target = jax.nn.log_softmax(jnp.where(sees, -distances_BTT, -1e9))[:, None]
        attention = seen.words.attention(weights) + _TINY
        total = jnp.sum(attention * sees[:, None], axis=3, keepdims=True)
        log_attention = jnp.log(attention) - jnp.log(jnp.where(total > 0, total, 1))
        divergence = jnp.where(sees[:, None], jnp.exp(log_target) * (log_target - log_attention), 0)
        return LossTerm(divergence.mean(axis=1).sum(), sees.any(axis=2).sum())
