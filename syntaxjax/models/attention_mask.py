"""Which keys each query may attend to. Shape letters: B rows, T keys, M queries, H heads."""

import dataclasses

import jax
import jax.numpy as jnp

from syntaxjax.models.layers import take_positions


@dataclasses.dataclass(frozen=True)
class AttentionMask:
    """Which keys each query sees, and where they are."""

    visible: jax.Array  # [B, M, T]; B or M may be 1
    bias: jax.Array | None = None  # [H, M, T], of relative positions
    positions: jax.Array | None = None  # [B, T], for rotary positions
    queries: jax.Array | None = None  # [B, M] their places among the keys; by default all of those
    # These three say what `visible` says, for a fused kernel. None is used without `segments`.
    segments: jax.Array | None = None
    causal: bool | jax.Array = False
    window: int = 0

    def within(self, window: int) -> "AttentionMask":
        """Only the keys that are at most `window` tokens from their query."""
        at = jnp.arange(self.visible.shape[-1])
        queries = at if self.queries is None else self.queries
        is_near = abs(queries[..., None] - at) <= window
        return dataclasses.replace(self, visible=self.visible & is_near, window=window)

    def of_queries(self, at_BM: jax.Array) -> "AttentionMask":
        """For some of the queries: `bias` becomes [B, H, M, T], and `positions` [B, M]."""
        return AttentionMask(
            visible=take_positions(self.visible, at_BM),
            bias=None if self.bias is None else self.bias[:, at_BM].swapaxes(0, 1),
            positions=None if self.positions is None else take_positions(self.positions, at_BM),
            queries=at_BM,
        )


def segment_mask(segments_BT: jax.Array, causal: bool | jax.Array) -> jax.Array:
    """[B, T, T], true where a query may attend to a key. `causal` is for all rows, or is [B]."""
    visible = segments_BT[:, :, None] == segments_BT[:, None, :]
    if causal is False:
        return visible
    sees_later = jnp.logical_not(jnp.reshape(causal, (-1, 1, 1)))
    return visible & (jnp.tri(visible.shape[-1], dtype=bool) | sees_later)
