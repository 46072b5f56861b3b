"""The words of a batch, with their tags and trees, as a loss sees them.

Shape letters: B rows, T tokens.
"""

import math
from collections.abc import Collection

import jax
import jax.numpy as jnp

from syntaxjax.errors import UserError
from syntaxjax.models.batch import Batch


class Words:
    """Annotation aligned with a batch's tokens. A word's entries are at its first piece.

    Everything else is -1: later pieces, special tokens, padding, and what is not annotated. An arc
    is lost if a row ends inside it, or if one of its words has no piece of its own.

    Args:
        batch: Packed rows.
        asked: The annotation that the loss named in `Reads(words=...)`.
    """

    def __init__(self, batch: Batch, asked: Collection[str]) -> None:
        self._batch, self._asked = batch, asked

    @property
    def ids(self) -> jax.Array:
        """[B, T] for every piece of a word, the position of that word's first piece."""
        if "word_ids" not in self._batch:
            raise UserError("This objective's batches have no words for a loss to read.")
        return self._batch["word_ids"]

    @property
    def is_word(self) -> jax.Array:
        """[B, T] true at each word's first piece."""
        return self.ids == jnp.arange(self.ids.shape[1])

    @property
    def tags(self) -> jax.Array:
        """[B, T] indices into the loss's `context.tags`."""
        self._require("tags")
        return self._batch["tags"]

    @property
    def relations(self) -> jax.Array:
        """[B, T] indices into the loss's `context.relations`."""
        self._require("relations")
        return self._batch["relations"]

    @property
    def heads(self) -> jax.Array:
        """[B, T] the position of the parent's first piece; -1 for a root."""
        self._require("heads")
        return self._batch["parents"] - 1

    @property
    def depths(self) -> jax.Array:
        """[B, T] the number of arcs up to the root."""
        self._require("depths")
        ancestors = self._ancestors()
        is_rooted = (ancestors * self._batch["roots"][:, None, :]).any(axis=2)
        return jnp.where(is_rooted, ancestors.sum(axis=2) - 1, -1).astype(jnp.int32)

    @property
    def distances(self) -> jax.Array:
        """[B, T, T] the number of arcs between two words of one tree."""
        self._require("distances")
        ancestors = self._ancestors()
        shared, counts = ancestors @ ancestors.mT, ancestors.sum(axis=2)
        distances = counts[:, :, None] + counts[:, None, :] - 2 * shared
        return jnp.where(shared > 0, distances, -1).astype(jnp.int32)

    def mean(self, x_BTD: jax.Array) -> jax.Array:
        """[B, T, D] at each word's first piece, the mean of `x` over its pieces; 0 elsewhere."""
        return self._shares() @ x_BTD

    def attention(self, weights_BHTT: jax.Array) -> jax.Array:
        """[B, H, T, T] between words: the mean over a word's pieces, summed over the other's."""
        shares = self._shares()[:, None]
        return shares @ weights_BHTT @ (shares > 0).mT.astype(weights_BHTT.dtype)

    def _shares(self) -> jax.Array:
        """[b, word, token] is 1 / n if the token is one of the word's n pieces."""
        member = jax.nn.one_hot(self.ids, self.ids.shape[1], axis=1)
        return member / jnp.maximum(member.sum(axis=2, keepdims=True), 1)

    def _ancestors(self) -> jax.Array:
        """[b, i, j] is 1 if word j is word i or one of its ancestors."""
        length = self.ids.shape[1]
        to_parent = jax.nn.one_hot(self._batch["parents"] - 1, length)
        is_in_tree = to_parent.any(axis=2) | to_parent.any(axis=1) | (self._batch["roots"] > 0)
        reached = to_parent + jnp.eye(length) * is_in_tree[:, :, None]
        for _ in range(math.ceil(math.log2(length))):  # each pass doubles the paths' length
            reached = jnp.minimum(reached @ reached, 1)
        return reached

    def _require(self, annotation: str) -> None:
        if annotation not in self._asked:
            raise UserError(
                f"A loss reads words.{annotation} without asking for it. Return "
                f'Reads(words=["{annotation}"]) from its reads().'
            )
