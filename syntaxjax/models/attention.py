"""The one attention layer, for every family, with its two kinds of positions.

Shape letters: B rows, T keys, M queries, D width, H heads, d head width.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from syntaxjax.models import cpu_kernels
from syntaxjax.models.architecture import Architecture
from syntaxjax.models.attention_mask import AttentionMask
from syntaxjax.models.edits import NO_EDITS, Editor
from syntaxjax.models.fused_attention import fused_attention
from syntaxjax.models.layers import Linear, dropout, initial_std, norm_layer, take_positions
from syntaxjax.models.sharding import NARROWING, WIDENING


class KeysValues(NamedTuple):
    keys: jax.Array  # [B, T, H, d]
    values: jax.Array


@dataclasses.dataclass(frozen=True)
class Heads:
    """What an observer can read of one attention layer."""

    queries: jax.Array  # [B, M, H, d]
    keys: jax.Array  # [B, T, H, d]
    weights: jax.Array  # [B, H, M, T] float32, before dropout


#: Reduces one layer's heads to whatever is wanted. What it does not return is not kept.
Observer = Callable[[Heads], Any]


class Attention(nnx.Module):
    """Multi-head attention: attention_out(softmax(q.k / sqrt(d) + bias) v)."""

    def __init__(self, architecture: Architecture, rngs: nnx.Rngs, block: int = 0) -> None:
        self.architecture, self.is_local = architecture, architecture.is_local(block)
        self.query_divisor = block + 1 if architecture.scale_by_depth else 1
        width, head_size = architecture.width, architecture.head_size
        query_width = architecture.heads * head_size
        key_width = (architecture.key_value_heads or architecture.heads) * head_size
        std = initial_std(architecture, width)
        # Where scores are not divided by sqrt(d), the queries start that much smaller.
        query_std = std if architecture.scale_scores else std / math.sqrt(head_size)
        for_qkv = architecture.replace(bias=architecture.bias or architecture.qkv_bias)
        self.query = Linear(width, query_width, for_qkv, rngs, WIDENING, query_std)
        self.key = Linear(width, key_width, for_qkv, rngs, WIDENING, std)
        self.value = Linear(width, key_width, for_qkv, rngs, WIDENING, std)
        out_std = initial_std(architecture, query_width, is_output=True)
        self.attention_out = Linear(query_width, width, architecture, rngs, NARROWING, out_std)
        has_norms = architecture.qk_norm
        self.query_norm = norm_layer(architecture, rngs, head_size) if has_norms else None
        self.key_norm = norm_layer(architecture, rngs, head_size) if has_norms else None

    def keys_values(self, x_BTD: jax.Array, positions_BT: jax.Array | None = None) -> KeysValues:
        keys = self._by_head(self.key(x_BTD), self.key_norm, positions_BT)
        values = self._by_head(self.value(x_BTD))
        if (group := self.architecture.heads // keys.shape[2]) > 1:
            keys, values = keys.repeat(group, axis=2), values.repeat(group, axis=2)
        return KeysValues(keys, values)

    def attend(
        self,
        x: jax.Array,
        keys_values: KeysValues,
        mask: AttentionMask,
        seed: jax.Array | None,
        *,
        at: jax.Array | None = None,
        observe: Observer | None = None,
        edit: Editor = NO_EDITS,
    ) -> tuple[jax.Array, Any]:
        """[B, M, D] for the queries of `x`, and what `observe` returned. See `Block.__call__`."""
        architecture = self.architecture
        if at is not None and not observe:  # an observer needs every query
            x, mask, at = take_positions(x, at), mask.of_queries(at), None
        queries = self._by_head(self.query(x), self.query_norm, mask.positions)
        if self.query_divisor > 1:  # here, so that kernels and observers need not know of it
            queries = queries / self.query_divisor
        keys, values = keys_values
        if architecture.attention != "plain" and mask.segments is not None and not edit.edits:
            y_BMHd, observed = fused_attention(architecture, queries, keys, values, mask), None
            if observe:  # a kernel's log-sum-exp has no gradient, so it gets weights of its own
                observed = jax.checkpoint(
                    lambda q, k: observe(Heads(q, k, attention_weights(architecture, q, k, mask)))
                )(queries, keys)
        else:
            weights = attention_weights(architecture, queries, keys, mask)
            weights = edit("attention_weights", weights)
            if observe:  # so that the observer's gradient and dropout's are summed in one pass
                weights = cpu_kernels.barrier(weights, architecture)
            observed = observe(Heads(queries, keys, weights)) if observe else None
            weights = dropout(weights, architecture.attention_dropout, seed).astype(values.dtype)
            y_BMHd = jnp.einsum(
                "bhmt,bthd->bmhd", weights, values, precision=architecture.precision
            )
        y = take_positions(edit("heads", y_BMHd).reshape(*y_BMHd.shape[:2], -1), at)
        return edit("attention", self.attention_out(y)), observed

    def _by_head(
        self, x_BTD: jax.Array, norm: Any = None, positions_BT: jax.Array | None = None
    ) -> jax.Array:
        """[B, T, H, d], rotated if there are positions."""
        architecture = self.architecture
        x = x_BTD.reshape(*x_BTD.shape[:2], -1, architecture.head_size)
        x = norm(x).astype(x.dtype) if norm else x
        if positions_BT is None:
            return x
        base = architecture.local_rotary_base if self.is_local else architecture.rotary_base
        rotated = rotate(x, positions_BT, base, architecture.rotary_share)
        # Or the compiler would rotate while it transposes for attention, one number at a time.
        return cpu_kernels.barrier(rotated, architecture)


def attention_weights(
    architecture: Architecture, queries: jax.Array, keys: jax.Array, mask: AttentionMask
) -> jax.Array:
    """[B, H, M, T]: softmax(q.k / sqrt(d) + bias) over the visible keys, in float32."""
    scores = jnp.einsum(
        "bmhd,bthd->bhmt",
        queries,
        keys,
        precision=architecture.precision,
        preferred_element_type=jnp.float32,
    )
    if architecture.scale_scores:
        scores = scores / math.sqrt(queries.shape[-1])
    if mask.bias is not None:
        scores = scores + mask.bias
    scores = jnp.where(mask.visible[:, None], scores, jnp.finfo(jnp.float32).min)
    return cpu_kernels.softmax(scores)


def rotate(x_BTHd: jax.Array, positions_BT: jax.Array, base: float, share: float) -> jax.Array:
    """Rotary positions (Su et al., 2021). Of r rotated dimensions, i is paired with i + r / 2."""
    size = x_BTHd.shape[-1]
    pairs = int(size * share) // 2
    pair_frequencies = base ** (-np.arange(pairs, dtype=np.float32) / pairs)
    frequencies = np.pad(np.tile(pair_frequencies, 2), (0, size - 2 * pairs))
    return cpu_kernels.rotate_pairs(x_BTHd, positions_BT[:, :, None, None] * frequencies, pairs)


def position_buckets(offsets: np.ndarray, buckets: int, distance: int, causal: bool) -> np.ndarray:
    """The bucket of each key's position minus its query's: exact if near, logarithmic if far."""
    buckets = buckets if causal else buckets // 2
    gaps = np.maximum(-offsets, 0) if causal else np.abs(offsets)
    exact = buckets // 2
    share = np.log(np.maximum(gaps, 1) / exact) / np.log(distance / exact)
    far = np.minimum(exact + (share * (buckets - exact) + 1e-9).astype(int), buckets - 1)
    return np.where(gaps < exact, gaps, far) + (0 if causal else buckets * (offsets > 0))


class PositionBias(nnx.Module):
    """T5's relative positions: a learned number for each head and bucket, added to the scores."""

    def __init__(self, architecture: Architecture, rngs: nnx.Rngs, causal: bool = False) -> None:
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
