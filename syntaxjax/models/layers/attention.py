"""The one attention layer, for every family.

Shape letters: B rows, T keys, M queries, D width, H heads, d head width.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from syntaxjax.models.architecture import Architecture
from syntaxjax.models.axes import ROWS
from syntaxjax.models.layers.basic import (
    NARROWING,
    WIDENING,
    Linear,
    initial_std,
    norm_layer,
    stored,
    take_positions,
)
from syntaxjax.models.layers.dropout import dropout
from syntaxjax.models.layers.fused_attention import fused_attention
from syntaxjax.models.layers.operations import softmax
from syntaxjax.models.layers.positions import rotate
from syntaxjax.models.layers.sharding import split

#: Keys and values, each [B, T, H, d].
Memory = tuple[jax.Array, jax.Array]
#: The dropout seeds of a block. Each place that has dropout takes the next.
Seeds = Iterator[jax.Array | None]


@dataclasses.dataclass(frozen=True)
class Sight:
    """Which keys each query sees, and where they are."""

    visible: jax.Array  # [B, M, T]; B or M may be 1
    bias: jax.Array | None = None  # [H, M, T], of relative positions
    positions: jax.Array | None = None  # [B, T], for rotary positions
    # A fused kernel takes these two in place of `visible`.
    segments: jax.Array | None = None
    causal: bool | jax.Array = False

    def within(self, window: int) -> "Sight":
        """Only the keys that are at most `window` tokens from their query."""
        at = jnp.arange(self.visible.shape[-1])
        return Sight(self.visible & (abs(at[:, None] - at) <= window), self.bias, self.positions)

    def of_queries(self, at_BM: jax.Array) -> "Sight":
        """For a relative bias, `bias` becomes [B, H, M, T]."""
        bias = None if self.bias is None else self.bias[:, at_BM].swapaxes(0, 1)
        return Sight(take_positions(self.visible, at_BM), bias, self.positions)


@dataclasses.dataclass(frozen=True)
class Heads:
    """What an observer can read of one attention layer."""

    queries: jax.Array  # [B, M, H, d]
    keys: jax.Array  # [B, T, H, d]
    weights: jax.Array  # [B, H, M, T] float32, before dropout


#: Reduces one layer's heads to whatever is wanted. What it does not return is not kept.
Observer = Callable[[Heads], Any]


class Attention(nnx.Module):
    """A residual sublayer: x + attention(norm(x)), or norm(x + attention(x))."""

    def __init__(self, architecture: Architecture, rngs: nnx.Rngs, block: int = 0) -> None:
        self.architecture, is_local = architecture, architecture.is_local(block)
        self.rotary_base = architecture.local_rotary_base if is_local else architecture.rotary_base
        width, size = architecture.width, architecture.head_size
        inner = architecture.heads * size
        shared = (architecture.key_value_heads or architecture.heads) * size
        std = initial_std(architecture, width)
        # Where scores are not divided by sqrt(d), the queries start that much smaller.
        query_std = std if architecture.scale_scores else std / math.sqrt(size)
        of_inputs = architecture.replace(bias=architecture.bias or architecture.qkv_bias)
        self.query = Linear(width, inner, of_inputs, rngs, WIDENING, query_std)
        self.key = Linear(width, shared, of_inputs, rngs, WIDENING, std)
        self.value = Linear(width, shared, of_inputs, rngs, WIDENING, std)
        out_std = initial_std(architecture, inner, is_output=True)
        self.out = Linear(inner, width, architecture, rngs, NARROWING, out_std)
        self.norm = norm_layer(architecture, rngs) if block or architecture.first_norm else None
        self.query_norm = norm_layer(architecture, rngs, size) if architecture.qk_norm else None
        self.key_norm = norm_layer(architecture, rngs, size) if architecture.qk_norm else None

    def __call__(
        self,
        x_BTD: jax.Array,
        sight: Sight,
        seeds: Seeds,
        *,
        memory: Memory | Callable[[Memory], Memory] | None = None,
        at: jax.Array | None = None,
        observe: Observer | None = None,
        blocked: jax.Array | None = None,
    ) -> tuple[jax.Array, Any]:
        """The residual stream after this sublayer, and what `observe` returned.

        Args:
            x_BTD: The residual stream.
            sight: What each query sees.
            seeds: For dropout.
            memory: Another sequence's keys and values; or a function from the input's own to all
                that it attends to, as a cache is. By default the input attends to itself.
            at: [B, M] the positions to return; by default all.
            observe: Gets the heads for every query, whatever `at` is.
            blocked: [B, H, T] keys whose weights are zeroed after the softmax.
        """
        architecture = self.architecture
        normed = self.norm(x_BTD) if architecture.pre_norm and self.norm else x_BTD
        if not isinstance(memory, tuple):
            own = self.memory(normed, sight.positions)
            memory = memory(own) if memory else own
        # An observer needs every query; otherwise the chosen ones are enough.
        chosen_before, chosen_after = (None, at) if observe else (at, None)
        positions = sight.positions
        if chosen_before is not None:
            normed, sight = take_positions(normed, chosen_before), sight.of_queries(chosen_before)
            positions = None if positions is None else take_positions(positions, chosen_before)
        queries = self._by_head(self.query(normed), self.query_norm, positions)

        mixed, observed = self._mix(queries, memory, sight, next(seeds), observe, blocked)
        mixed = take_positions(mixed.reshape(*mixed.shape[:2], -1), chosen_after)
        x = take_positions(x_BTD, at) + dropout(self.out(mixed), architecture.dropout, next(seeds))
        x = stored(x, architecture)
        return split(self.norm(x) if self.norm and not architecture.pre_norm else x, ROWS), observed

    def memory(self, x_BTD: jax.Array, positions_BT: jax.Array | None = None) -> Memory:
        keys, values = (
            self._by_head(self.key(x_BTD), self.key_norm, positions_BT),
            self._by_head(self.value(x_BTD)),
        )
        if (group := self.architecture.heads // keys.shape[2]) == 1:
            return keys, values
        return keys.repeat(group, axis=2), values.repeat(group, axis=2)

    def _by_head(
        self, x_BTD: jax.Array, norm: Any = None, positions_BT: jax.Array | None = None
    ) -> jax.Array:
        """[B, T, H, d], rotated if there are positions."""
        x = x_BTD.reshape(*x_BTD.shape[:2], -1, self.architecture.head_size)
        x = norm(x).astype(x.dtype) if norm else x
        if positions_BT is None:
            return x
        return rotate(x, positions_BT, self.rotary_base, self.architecture.rotary_share)

    def _mix(
        self,
        queries: jax.Array,
        memory: Memory,
        sight: Sight,
        seed: jax.Array | None,
        observe: Observer | None,
        blocked: jax.Array | None,
    ) -> tuple[jax.Array, Any]:
        """[B, M, H, d] each head's weighted sum of values, and what `observe` returned."""
        architecture, (keys, values) = self.architecture, memory
        if architecture.attention != "plain" and sight.segments is not None:
            mixed = fused_attention(architecture, queries, *memory, sight.segments, sight.causal)
            if not observe:
                return mixed, None
            # A kernel's log-sum-exp has no gradient, so an observer gets weights of its own.
            look = jax.checkpoint(lambda q, k: observe(Heads(q, k, self._weights(q, k, sight))))
            return mixed, look(queries, keys)
        weights = self._weights(queries, keys, sight)
        if blocked is not None:
            weights = jnp.where(blocked[:, :, None], 0, weights)
        observed = observe(Heads(queries, keys, weights)) if observe else None
        weights = dropout(weights, architecture.attention_dropout, seed).astype(values.dtype)
        return jnp.einsum("bhmt,bthd->bmhd", weights, values), observed

    def _weights(self, queries: jax.Array, keys: jax.Array, sight: Sight) -> jax.Array:
        """softmax(q.k / sqrt(d) + bias) over the visible keys, in float32."""
        scores = jnp.einsum("bmhd,bthd->bhmt", queries, keys, preferred_element_type=jnp.float32)
        if self.architecture.scale_scores:
            scores = scores / math.sqrt(queries.shape[-1])
        if sight.bias is not None:
            scores = scores + sight.bias
        return softmax(jnp.where(sight.visible[:, None], scores, jnp.finfo(jnp.float32).min))
