"""Linear layers, tables, norms, activations and dropout. Each names its weights' mesh axes."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from syntaxjax.errors import require_choice
from syntaxjax.models import cpu_kernels
from syntaxjax.models.architecture import Architecture
from syntaxjax.models.sharding import NARROWING, ROWS, TENSOR, Axes, sharding_constraint

INITIAL_STD = 0.02
ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": cpu_kernels.plain_gelu,
    "gelu_new": functools.partial(jax.nn.gelu, approximate=True),
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
}


def activate(x: jax.Array, name: str, architecture: Architecture) -> jax.Array:
    require_choice("activation", name, ACTIVATIONS)
    if name == "gelu" and architecture.custom_gradients:
        return cpu_kernels.gelu(x)
    return ACTIVATIONS[name](x)


class Linear(nnx.Linear):
    """x @ kernel + bias. `axes` are the mesh axes that split the kernel."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        architecture: Architecture,
        rngs: nnx.Rngs,
        axes: Axes = (None, None),
        std: float = INITIAL_STD,
    ) -> None:
        super().__init__(
            inputs,
            outputs,
            use_bias=architecture.bias,
            dtype=jnp.dtype(architecture.array_dtype),
            kernel_init=nnx.initializers.normal(std),
            rngs=rngs,
        )
        self.axes = axes
        self.architecture = architecture

    def weight_axes(self) -> dict[str, Axes]:
        return {"kernel": self.axes, "bias": (TENSOR,) if self.axes[1] == TENSOR else (None,)}

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        flat = inputs.reshape(-1, inputs.shape[-1]).astype(self.dtype)
        kernel = self.kernel[...].astype(self.dtype)
        outputs = cpu_kernels.matmul(flat, kernel, self.architecture)
        if self.bias is not None:
            outputs += self.bias[...].astype(self.dtype)
        outputs = outputs.reshape(*inputs.shape[:-1], -1)
        return sharding_constraint(outputs, ROWS, *[jax.P.UNCONSTRAINED] * (outputs.ndim - 1))


class TokenTable(nnx.Embed):
    """A vocabulary's embeddings. On a mesh, each device looks up its own rows' tokens."""

    def __init__(self, architecture: Architecture, rngs: nnx.Rngs, std: float) -> None:
        shape = architecture.vocab_size, architecture.width
        super().__init__(*shape, embedding_init=nnx.initializers.normal(std), rngs=rngs)

    def weight_axes(self) -> dict[str, Axes]:
        return {"embedding": NARROWING}

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        table = sharding_constraint(self.embedding[...], TENSOR)
        return sharding_constraint(jnp.take(table, inputs, axis=0), ROWS)


def small_table(rows: int, width: int, rngs: nnx.Rngs, std: float = INITIAL_STD) -> nnx.Embed:
    """A table of embeddings that every device keeps whole."""
    return nnx.Embed(rows, width, embedding_init=nnx.initializers.normal(std), rngs=rngs)


def norm_layer(
    architecture: Architecture, rngs: nnx.Rngs, width: int = 0
) -> nnx.LayerNorm | nnx.RMSNorm:
    width, epsilon = width or architecture.width, architecture.norm_epsilon
    if architecture.norm == "rms":
        return nnx.RMSNorm(width, epsilon=epsilon, dtype=jnp.float32, rngs=rngs)
    # The fast variance, E[x^2] - E[x]^2, loses digits on large activations.
    return nnx.LayerNorm(
        width,
        epsilon=epsilon,
        use_bias=architecture.norm_bias,
        use_fast_variance=False,
        dtype=jnp.float32,
        rngs=rngs,
    )


def initial_std(architecture: Architecture, inputs: int, is_output: bool = False) -> float:
    """`is_output` marks the layer through which a sublayer writes to the residual stream."""
    if architecture.initialisation == "fan_in":
        return 1 / math.sqrt(inputs)
    if architecture.initialisation == "by_depth" and is_output:
        return INITIAL_STD / math.sqrt(2 * architecture.layers)
    return INITIAL_STD


def take_positions(x: jax.Array, positions_BM: jax.Array | None) -> jax.Array:
    """[B, T, ...] -> [B, M, ...]; everything if `positions_BM` is None."""
    return x if positions_BM is None else jax.vmap(lambda row, at: row[at])(x, positions_BM)


def dropout_seeds(key: jax.Array, *shape: int) -> jax.Array:
    """[*shape, 2]: one seed for each call of `dropout`."""
    return jax.random.bits(key, (*shape, 2), jnp.uint32)


def dropout(x: jax.Array, rate: float, seed: jax.Array | None) -> jax.Array:
    """Zeroes each element with probability `rate` and scales the rest by 1 / (1 - rate)."""
    if seed is None or rate == 0:
        return x
    is_kept = cpu_kernels.random_bits(seed, x.shape) >= jnp.uint32(int(rate * 2**32))
    return jnp.where(is_kept, x * (1 / (1 - rate)), 0)
