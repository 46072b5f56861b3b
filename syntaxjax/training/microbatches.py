"""Splitting a batch to save memory, in a way that changes nothing but rounding."""

from typing import Any, cast

import jax
import jax.numpy as jnp

from syntaxjax.models.batch import Batch
from syntaxjax.models.sharding import AXES, ROWS


def split_exactly(batch: Batch, keys: jax.Array, parts: int) -> tuple[Batch, jax.Array]:
    """[microbatches, rows, ...] -> [microbatches x parts, rows / parts, ...], with their keys.

    The parts of a microbatch share its key, and each has its number under `part`. From that,
    dropout draws for every row the mask that it would have drawn in the whole microbatch.
    """
    if parts == 1:
        return batch, keys
    count = len(keys) * parts
    split: Any = jax.tree.map(lambda x: x.reshape(count, -1, *x.shape[2:]), batch)
    numbers = jnp.arange(count, dtype=jnp.uint32) % parts
    split["part"] = jnp.broadcast_to(numbers[:, None], split["segments"].shape[:2])
    if jax.sharding.get_abstract_mesh().axis_names == AXES:  # every device works on every part
        split = jax.lax.with_sharding_constraint(split, jax.P(None, ROWS))
    return cast(Batch, split), jnp.repeat(keys, parts)
