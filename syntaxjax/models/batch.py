"""The arrays of a batch. Shape letters: B rows, T tokens, M scored positions."""

from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np

#: A batch while the host builds it. It has the keys of `Batch`.
HostBatch = dict[str, np.ndarray]


class Batch(TypedDict, total=False):
    """Rows that each hold several examples. A batch has the keys that its task needs."""

    tokens: jax.Array  # [B, T] as the model sees them, so some may be masked
    segments: jax.Array  # [B, T] the example in the row, from 1; 0 at padding
    positions: jax.Array  # [B, T] from 0 in each example
    causal: jax.Array  # [B] whether the row's tokens see earlier tokens only
    part: jax.Array  # [B] which part of a batch these rows are, if it was split to save memory

    labels: jax.Array  # [B, M] what is predicted; -1 in unused slots
    scored: jax.Array  # [B, M] the positions that predict the labels; by default all
    row_weights: jax.Array  # [B] the weight of each row's labels in the mean loss

    # [B, T] annotation. But for `word_ids`, it lies at each word's first piece.
    word_ids: jax.Array  # the position of the word's first piece; -1 outside words
    parents: jax.Array  # 1 + the position of the parent's first piece; 0 for none
    tags: jax.Array  # -1 for none
    relations: jax.Array  # -1 for none
    roots: jax.Array  # 1 at the root of a tree
    shared_brackets: jax.Array  # those that hold the word and the one before; -1 for none

    # T5's
    prefix: jax.Array  # [B, T] a row of the prefix table to embed, or -1 for the token
    target_tokens: jax.Array  # [B, M] the decoder's input
    target_segments: jax.Array  # [B, M]
    example_ids: jax.Array  # [B, M] the example that each label belongs to
    dropped: jax.Array  # [B, 1] sums to the number of examples that were drawn and not used

    # A classifier's, with M examples in a row
    token_types: jax.Array  # [B, T]
    at: jax.Array  # [B, M] the position at which the head reads each example
    used: jax.Array  # [B, M] 1 in the slots that hold an example


def count_tokens(batch: Batch) -> jax.Array:
    """The tokens that the model reads, without padding."""
    return jnp.sum(batch["segments"] > 0) + jnp.sum(batch.get("target_segments", 0) > 0)
