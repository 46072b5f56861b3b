"""Dropout, from seeds."""

import jax
import jax.numpy as jnp

from syntaxjax.models import cpu_kernels


def dropout_seeds(key: jax.Array, *shape: int) -> jax.Array:
    """[*shape, 2]: one seed for each call of `dropout`."""
    return jax.random.bits(key, (*shape, 2), jnp.uint32)


def dropout(x: jax.Array, rate: float, seed: jax.Array | None) -> jax.Array:
    """Zeroes each element with probability `rate` and scales the rest by 1 / (1 - rate)."""
    if seed is None or rate == 0:
        return x
    is_kept = cpu_kernels.random_bits(seed, x.shape) >= jnp.uint32(int(rate * 2**32))
    return jnp.where(is_kept, x * (1 / (1 - rate)), 0)
