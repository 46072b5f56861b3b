"""T5's attention, feed-forward and position bias.

Shape letters: B rows, T keys, M queries, D width, H heads, d head width.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from syntaxjax.layers.block import ACTIVATIONS, Linear
from syntaxjax.layers.dropout import dropout
from syntaxjax.layers.operations import softmax
from syntaxjax.layers.sharding import ROWS, split
from syntaxjax.seq2seq.architecture import T5Architecture

#: Keys and values, each [B, H, T, d].
Memory = tuple[jax.Array, jax.Array]


def _projection(
    inputs: int, outputs: int, architecture: T5Architecture, rngs: nnx.Rngs, scale: float = 1
) -> Linear:
    initialiser = nnx.initializers.normal(scale / math.sqrt(inputs))
    dtype = jnp.dtype(architecture.dtype)
    return Linear(inputs, outputs, use_bias=False, dtype=dtype, kernel_init=initialiser, rngs=rngs)


def rms_norm(architecture: T5Architecture, rngs: nnx.Rngs) -> nnx.RMSNorm:
    epsilon = architecture.norm_epsilon
    return nnx.RMSNorm(architecture.width, epsilon=epsilon, dtype=jnp.float32, rngs=rngs)


def position_buckets(offsets: np.ndarray, buckets: int, distance: int, causal: bool) -> np.ndarray:
    """The bucket of each key's position minus its query's: exact if near, logarithmic if far."""
    buckets = buckets if causal else buckets // 2
    gaps, exact = np.maximum(-offsets, 0) if causal else np.abs(offsets), buckets // 2
    share = np.log(np.maximum(gaps, 1) / exact) / np.log(distance / exact)
    far = np.minimum(exact + (share * (buckets - exact) + 1e-9).astype(int), buckets - 1)
    return np.where(gaps < exact, gaps, far) + (0 if causal else buckets * (offsets > 0))


class PositionBias(nnx.Module):
    def __init__(self, architecture: T5Architecture, causal: bool, rngs: nnx.Rngs) -> None:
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


class Attention(nnx.Module):
    """T5 does not divide scores by sqrt(d); its queries start that much smaller."""

    def __init__(self, architecture: T5Architecture, rngs: nnx.Rngs) -> None:
        self.architecture = architecture
        width, inner = architecture.width, architecture.heads * architecture.head_width
        self.norm = rms_norm(architecture, rngs)
        self.query = _projection(width, inner, architecture, rngs, architecture.head_width**-0.5)
        self.key = _projection(width, inner, architecture, rngs)
        self.value = _projection(width, inner, architecture, rngs)
        self.out = _projection(inner, width, architecture, rngs)

    def _by_head(self, x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:2], self.architecture.heads, -1).swapaxes(1, 2)

    def memory(self, x_BTD: jax.Array) -> Memory:
        return self._by_head(self.key(x_BTD)), self._by_head(self.value(x_BTD))

    def __call__(
        self,
        x_BMD: jax.Array,
        memory: Memory | Callable[[Memory], Memory],
        bias_BHMT: jax.Array,
        seeds: jax.Array | None = None,
        blocked_BHT: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """The residual stream after this layer, and the attention weights before dropout.

        For self-attention, `memory` is a function of the input's own keys and values. Weights
        onto `blocked` keys are zeroed after the softmax, and the rest are not renormalised.
        """
        architecture, normed = self.architecture, self.norm(x_BMD)
        keys, values = memory(self.memory(normed)) if callable(memory) else memory
        queries = self._by_head(self.query(normed))
        scores = jnp.einsum("bhmd,bhtd->bhmt", queries, keys, preferred_element_type=jnp.float32)
        weights = softmax(scores + bias_BHMT)
        if blocked_BHT is not None:
            weights = jnp.where(blocked_BHT[:, :, None], 0, weights)
        seed = (None, None) if seeds is None else seeds
        kept = dropout(weights, architecture.attention_dropout, seed[0]).astype(values.dtype)
        mixed = jnp.einsum("bhmt,bhtd->bmhd", kept, values).reshape(*x_BMD.shape[:2], -1)
        written = dropout(self.out(mixed), architecture.dropout, seed[1])
        return split(x_BMD + written, ROWS), weights


def masked_bias(visible_BMT: jax.Array, bias_HMT: jax.Array | float = 0.0) -> jax.Array:
    return jnp.where(visible_BMT[:, None], bias_HMT, -1e30)


class FeedForward(nnx.Module):
    def __init__(self, architecture: T5Architecture, rngs: nnx.Rngs) -> None:
        self.architecture = architecture
        width, hidden = architecture.width, architecture.feedforward
        self.norm = rms_norm(architecture, rngs)
        self.activated = _projection(width, hidden, architecture, rngs)
        if architecture.gated:
            self.gated = _projection(width, hidden, architecture, rngs)
        self.out = _projection(hidden, width, architecture, rngs)

    def __call__(self, x: jax.Array, seeds: jax.Array | None = None) -> jax.Array:
        architecture, normed = self.architecture, self.norm(x)
        seed = (None, None) if seeds is None else seeds
        hidden = ACTIVATIONS[architecture.activation](self.activated(normed))
        hidden = hidden * self.gated(normed) if architecture.gated else hidden
        hidden = dropout(hidden, architecture.dropout, seed[0])
        return split(x + dropout(self.out(hidden), architecture.dropout, seed[1]), ROWS)
