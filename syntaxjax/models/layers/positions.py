"""Positions that act inside attention: a relative bias, and rotation."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from syntaxjax.models.architecture import Architecture


def position_buckets(offsets: np.ndarray, buckets: int, distance: int, causal: bool) -> np.ndarray:
    """The bucket of each key's position minus its query's: exact if near, logarithmic if far."""
    buckets = buckets if causal else buckets // 2
    gaps, exact = np.maximum(-offsets, 0) if causal else np.abs(offsets), buckets // 2
    share = np.log(np.maximum(gaps, 1) / exact) / np.log(distance / exact)
    far = np.minimum(exact + (share * (buckets - exact) + 1e-9).astype(int), buckets - 1)
    return np.where(gaps < exact, gaps, far) + (0 if causal else buckets * (offsets > 0))


class PositionBias(nnx.Module):
    def __init__(self, architecture: Architecture, causal: bool, rngs: nnx.Rngs) -> None:
        self.architecture, self.causal = architecture, causal
        # Far larger than T5's own start: from scratch, heads then tell positions apart at once.
        shape = architecture.position_buckets, architecture.heads
        self.embedding = nnx.Param(2 * jax.random.normal(rngs.params(), shape))

    def __call__(self, length: int) -> jax.Array:
        """[H, length, length], by query and key."""
        settings = self.architecture.position_buckets, self.architecture.position_distance
        buckets = position_buckets(np.arange(1 - length, length + 1), *settings, self.causal)
        by_offset = self.embedding[...][buckets].T
        # Rows one shorter than the tiled pattern shift it by one each, so no T x T gather.
        shifted = jnp.tile(by_offset, length)[:, : length * (2 * length - 1)]
        return shifted.reshape(-1, length, 2 * length - 1)[:, :, length - 1 :]


def rotate(x_BTHd: jax.Array, positions_BT: jax.Array, base: float, share: float) -> jax.Array:
    """Rotary positions (Su et al., 2021). Of r rotated dimensions, i is paired with i + r / 2."""
    size = x_BTHd.shape[-1]
    half = int(size * share) // 2
    pair_frequencies = base ** (-np.arange(half, dtype=np.float32) / half)
    frequencies = np.pad(np.tile(pair_frequencies, 2), (0, size - 2 * half))
    angles = positions_BT[:, :, None, None] * frequencies
    # Without the barrier, the compiler would compute these again for every head.
    cos, sin = jax.lax.optimization_barrier((jnp.cos(angles), jnp.sin(angles)))
    # A quarter turn of each pair, (a, b) -> (-b, a). As a matmul it is faster than as slices.
    turn = np.pad(np.kron([[0, 1], [-1, 0]], np.eye(half)), (0, size - 2 * half))
    turned = jnp.matmul(x_BTHd, turn.astype(x_BTHd.dtype), precision="highest")
    return (x_BTHd * cos + turned * sin).astype(x_BTHd.dtype)
