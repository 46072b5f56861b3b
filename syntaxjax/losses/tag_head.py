"""The tag head: an auxiliary prediction of each word's tag, or of its relation to its parent.

Shape letters: B rows, T tokens, D width.
"""

import jax
import jax.numpy as jnp

from syntaxjax.config.component import field
from syntaxjax.losses.base import LossInputs, LossTerm, Reads, WeightedLoss
from syntaxjax.losses.cross_entropy import cross_entropy
from syntaxjax.models.architecture import Params


class TagHead(WeightedLoss):
    """The cross-entropy of a linear classifier on each word's mean hidden state."""

    name = "tag_head"

    layer: int = field(-2, "The layer that it reads. 0 is the embeddings, and -1 the last.")
    target: str = field("tags", "What it predicts.", choices=("tags", "relations"))

    def describe(self) -> str:
        return f"A head that predicts {self.target} from layer {self.layer}, weight {self.weight}."

    def reads(self) -> Reads:
        return Reads(hidden=[self.layer], words=[self.target])

    def initial_params(self, key: jax.Array) -> Params:
        classes = len(getattr(self.context, self.target))
        kernel = 0.02 * jax.random.normal(key, (self.context.architecture.width, classes))
        return {"kernel": kernel, "bias": jnp.zeros(classes)}

    def terms(self, params: Params, seen: LossInputs) -> LossTerm:
        """States are scaled to a root mean square of 1, since their size grows during training."""
        states_BTD = seen.words.mean(seen.hidden[self.layer])
        labels_BT = getattr(seen.words, self.target)  # -1 where there is no word, or no annotation
        scaled = states_BTD * jax.lax.rsqrt(jnp.mean(states_BTD**2, axis=2, keepdims=True) + 1e-8)
        losses = cross_entropy(scaled @ params["kernel"] + params["bias"], labels_BT)
        return LossTerm(losses.sum(), jnp.sum(labels_BT >= 0))
