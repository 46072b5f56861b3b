"""Dropout whose mask is a hash of each element's index.

On a CPU, drawing `jax.random`'s bits for every activation is a large share of an update. An
integer hash fuses into the neighbouring operation and is the same under any sharding.
"""

import jax
import jax.numpy as jnp


def dropout_seeds(key: jax.Array, *shape: int) -> jax.Array:
    """[*shape, 2]: one seed for each call of `dropout`."""
    return jax.random.bits(key, (*shape, 2), jnp.uint32)


def dropout(x: jax.Array, rate: float, seed: jax.Array | None) -> jax.Array:
    """Zeroes each element with probability `rate` and scales the rest by 1 / (1 - rate)."""
    if seed is None or rate == 0:
        return x
    index = jnp.zeros(x.shape, jnp.uint32)
    for axis, size in enumerate(x.shape):
        index = index * jnp.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, x.shape, axis)
    bits = _mix(_mix(index + seed[0]) ^ seed[1])
    return jnp.where(bits >= jnp.uint32(int(rate * 2**32)), x * (1 / (1 - rate)), 0)


def _mix(bits: jax.Array) -> jax.Array:
    """Two xorshift-multiply rounds with MurmurHash3's constants; a bijection of 32 bits."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    return (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
