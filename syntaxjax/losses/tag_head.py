"""The tag head: an auxiliary prediction of each word's tag, or of its relation to its parent.

Shape letters: B rows, T tokens, W words, D width, C classes.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from syntaxjax.config.component import field
from syntaxjax.losses.base import LossInputs, LossTerm, Reads, WeightedLoss, word_shares
from syntaxjax.losses.checks import (
    as_indices,
    one_if_valid,
    one_if_words_match,
    require_axes,
    require_shape,
)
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
        states, tags = seen.hidden[self.layer], getattr(seen.words, self.target)
        return tag_head_loss(states, seen.words.ids, tags, params["kernel"], params["bias"])


def tag_head_loss(
    states: ArrayLike, word_ids: ArrayLike, tags: ArrayLike, kernel: ArrayLike, bias: ArrayLike
) -> LossTerm:
    """The mean over words of -log softmax(h / rms(h) @ kernel + bias)[tag].

    h is the mean of a word's pieces' states. It is scaled to a root mean square of 1, since its
    size grows during training.

    An id or a tag out of its range raises a `UserError`; under `jit` it gives NaN.

    Args:
        states: [B, T, D] one layer's hidden states.
        word_ids: [B, T] each token's word, rising from 0 with any gaps; -1 outside words.
        tags: [B, W] each word's tag or relation, from 0; -1 for none.
        kernel: [D, C] the classifier's weights, which you train with your model's.
        bias: [C].

    Returns:
        The sum over the words that have a tag, and their number. Its `mean()` is the loss.
    """
    states, kernel, bias = jnp.asarray(states), jnp.asarray(kernel), jnp.asarray(bias)
    word_ids, tags = as_indices("word_ids", word_ids), as_indices("tags", tags)
    require_axes("states", states, "BTD")
    require_axes("tags", tags, "BW")
    require_axes("kernel", kernel, "DC")
    (rows, length, width), words, classes = states.shape, tags.shape[1], kernel.shape[1]
    require_shape("word_ids", word_ids, (rows, length))
    require_shape("tags", tags, (rows, words))
    require_shape("kernel", kernel, (width, classes))
    require_shape("bias", bias, (classes,))
    factor = one_if_words_match(word_ids, "tags", tags, tags >= 0)
    factor *= one_if_valid("tags", tags, tags < classes, f"kernel has {classes} classes").min()

    by_word = word_shares(word_ids, words) @ states
    scaled = by_word * jax.lax.rsqrt(jnp.mean(by_word**2, axis=2, keepdims=True) + 1e-8)
    losses = cross_entropy(scaled @ kernel + bias, tags)
    return LossTerm(factor * losses.sum(), jnp.sum(tags >= 0))
