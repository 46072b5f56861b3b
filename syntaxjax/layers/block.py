"""Self-attention and the transformer block.

Shape letters: B rows, T tokens, M chosen positions, D width, H heads.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from syntaxjax.layers.architecture import Architecture
from syntaxjax.layers.dropout import dropout
from syntaxjax.layers.fused_attention import fused_attention, visibility
from syntaxjax.layers.operations import gelu, product, softmax
from syntaxjax.layers.sharding import ROWS, TENSOR, split

#: Reduces one layer's attention weights [B, H, T, T], before dropout, to whatever is wanted.
Observer = Callable[[jax.Array], Any]

INITIAL_STD = 0.02
DROPOUT_SITES = 3


ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": gelu,
    "gelu_new": functools.partial(jax.nn.gelu, approximate=True),
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
}


class Linear(nnx.Linear):
    """Multiplies as one 2-D matrix, for which XLA's CPU gradients are about 1.4 times as fast."""

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        flat, kernel = (
            x.astype(self.dtype) for x in (inputs.reshape(-1, inputs.shape[-1]), self.kernel[...])
        )
        # Accelerators train in bfloat16, and need no help with transposes.
        outputs = product(flat, kernel) if kernel.dtype == jnp.float32 else flat @ kernel
        if self.bias is not None:
            outputs += self.bias[...].astype(self.dtype)
        outputs = outputs.reshape(*inputs.shape[:-1], -1)
        return split(outputs, ROWS, *[jax.P.UNCONSTRAINED] * (outputs.ndim - 1))


class Table(nnx.Embed):
    """A vocabulary's embeddings. On a mesh, each device looks up its own rows' tokens."""

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        return split(jnp.take(split(self.embedding[...], TENSOR), inputs, axis=0), ROWS)


def linear(
    inputs: int, outputs: int, architecture: Architecture, rngs: nnx.Rngs, std: float = INITIAL_STD
) -> Linear:
    return Linear(
        inputs,
        outputs,
        dtype=jnp.dtype(architecture.dtype),
        kernel_init=nnx.initializers.normal(std),
        rngs=rngs,
    )


def layer_norm(architecture: Architecture, rngs: nnx.Rngs) -> nnx.LayerNorm:
    # The fast variance, E[x^2] - E[x]^2, loses digits on large activations.
    return nnx.LayerNorm(
        architecture.width,
        epsilon=architecture.norm_epsilon,
        use_fast_variance=False,
        dtype=jnp.float32,
        rngs=rngs,
    )


def attention_weights(queries: jax.Array, keys: jax.Array, visible: jax.Array) -> jax.Array:
    """softmax(q.k / sqrt(d)) in float32, [B, H, M, T].

    Args:
        queries: [B, M, H, d].
        keys: [B, T, H, d].
        visible: [B, M, T], true where the query may attend to the key.
    """
    scores = jnp.einsum("bmhd,bthd->bhmt", queries, keys, preferred_element_type=jnp.float32)
    scores = scores / math.sqrt(queries.shape[-1])
    return softmax(jnp.where(visible[:, None], scores, jnp.finfo(jnp.float32).min))


def take_positions(x: jax.Array, positions_BM: jax.Array | None) -> jax.Array:
    """[B, T, ...] -> [B, M, ...]; everything if `positions_BM` is None."""
    return x if positions_BM is None else jax.vmap(lambda row, at: row[at])(x, positions_BM)


class Block(nnx.Module):
    def __init__(self, architecture: Architecture, rngs: nnx.Rngs) -> None:
        self.architecture = architecture
        width, hidden = architecture.width, architecture.feedforward
        # GPT-2 starts the writes to its residual stream smaller, the deeper it is.
        std = INITIAL_STD / math.sqrt(2 * architecture.layers if architecture.causal else 1)
        self.query = linear(width, width, architecture, rngs)
        self.key = linear(width, width, architecture, rngs)
        self.value = linear(width, width, architecture, rngs)
        self.attention_out = linear(width, width, architecture, rngs, std)
        self.attention_norm = layer_norm(architecture, rngs)
        self.feedforward_in = linear(width, hidden, architecture, rngs)
        self.feedforward_out = linear(hidden, width, architecture, rngs, std)
        self.feedforward_norm = layer_norm(architecture, rngs)

    def __call__(
        self,
        x_BTD: jax.Array,
        segments_BT: jax.Array,
        seeds: jax.Array | None,
        at_BM: jax.Array | None,
        observe: Observer | None,
    ) -> tuple[jax.Array, Any]:
        """The output at positions `at_BM` (all if None), and what `observe` returned."""
        architecture = self.architecture
        pre_norm, rate = architecture.pre_norm, architecture.dropout
        seed = [None] * DROPOUT_SITES if seeds is None else list(seeds)

        normed = self.attention_norm(x_BTD) if pre_norm else x_BTD
        mixed, observed = self._attend(normed, segments_BT, seed[0], at_BM, observe)
        x = take_positions(x_BTD, at_BM) + dropout(self.attention_out(mixed), rate, seed[1])
        x = split(x if pre_norm else self.attention_norm(x), ROWS)

        hidden = self.feedforward_in(self.feedforward_norm(x) if pre_norm else x)
        hidden = ACTIVATIONS[architecture.activation](hidden)
        x = x + dropout(self.feedforward_out(hidden), rate, seed[2])
        return split(x if pre_norm else self.feedforward_norm(x), ROWS), observed

    def _attend(
        self,
        x_BTD: jax.Array,
        segments_BT: jax.Array,
        seed: jax.Array | None,
        at_BM: jax.Array | None,
        observe: Observer | None,
    ) -> tuple[jax.Array, Any]:
        architecture = self.architecture

        def by_head(x: jax.Array) -> jax.Array:
            return x.reshape(*x.shape[:2], architecture.heads, -1)

        # An observer needs every query; otherwise the chosen ones are enough.
        before, after = (None, at_BM) if observe else (at_BM, None)
        queries = by_head(self.query(take_positions(x_BTD, before)))
        keys, values = by_head(self.key(x_BTD)), by_head(self.value(x_BTD))
        visible = take_positions(visibility(segments_BT, architecture.causal), before)
        if architecture.attention == "plain" or before is not None:
            weights = attention_weights(queries, keys, visible)
            observed = observe(weights) if observe else None
            weights = dropout(weights, architecture.attention_dropout, seed)
            mixed = jnp.einsum("bhmt,bthd->bmhd", weights.astype(values.dtype), values)
        else:
            mixed = fused_attention(architecture, queries, keys, values, segments_BT)
            # A kernel's log-sum-exp has no gradient, so an observer gets weights of its own.
            observed = observe and jax.checkpoint(
                lambda q, k: observe(attention_weights(q, k, visible))
            )(queries, keys)
        return take_positions(mixed.reshape(*mixed.shape[:2], -1), after), observed
