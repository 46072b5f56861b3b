"""Linear layers, tables, norms and activations. Each names the mesh axes of its weights."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from syntaxjax.errors import require_choice
from syntaxjax.models.architecture import Architecture
from syntaxjax.models.axes import FSDP, ROWS, TENSOR, Axes
from syntaxjax.models.layers.operations import gelu, plain_gelu, product, rounded_product
from syntaxjax.models.layers.sharding import split

INITIAL_STD = 0.02
#: The axes of a weight from the model's width to heads or feed-forward units, and back.
WIDENING, NARROWING = (FSDP, TENSOR), (TENSOR, FSDP)

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": plain_gelu,
    "gelu_new": functools.partial(jax.nn.gelu, approximate=True),
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
}


def activate(x: jax.Array, name: str, architecture: Architecture) -> jax.Array:
    require_choice("activation", name, ACTIVATIONS)
    return gelu(x) if name == "gelu" and architecture.custom_gradients else ACTIVATIONS[name](x)


def stored(x: jax.Array, architecture: Architecture) -> jax.Array:
    """`x`, which the compiler must write to memory, as it must its gradient.

    The residual stream's gradient is a sum over all later layers. XLA's CPU compiler would work
    out that whole sum again wherever it is used. Accelerators, in bfloat16, are left alone.
    """
    return jax.lax.optimization_barrier(x) if architecture.array_dtype == "float32" else x


def matrix_product(
    architecture: Architecture,
) -> Callable[[jax.Array, jax.Array], jax.Array] | None:
    """A product with gradients of its own, or None where the automatic ones serve.

    Accelerators train in bfloat16, and need no help with transposes.
    """
    by_dtype = {"float32": product, "bfloat16_products": rounded_product}
    return by_dtype.get(architecture.dtype) if architecture.custom_gradients else None


class Linear(nnx.Linear):
    """Multiplies as one 2-D matrix, for which XLA's CPU gradients are about 1.4 times as fast."""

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
        outputs = (matrix_product(self.architecture) or jnp.matmul)(flat, kernel)
        if self.bias is not None:
            outputs += self.bias[...].astype(self.dtype)
        outputs = outputs.reshape(*inputs.shape[:-1], -1)
        return split(outputs, ROWS, *[jax.P.UNCONSTRAINED] * (outputs.ndim - 1))


class TokenTable(nnx.Embed):
    """A vocabulary's embeddings. On a mesh, each device looks up its own rows' tokens."""

    def __init__(self, architecture: Architecture, rngs: nnx.Rngs, std: float) -> None:
        shape = architecture.vocab_size, architecture.width
        super().__init__(*shape, embedding_init=nnx.initializers.normal(std), rngs=rngs)

    def weight_axes(self) -> dict[str, Axes]:
        return {"embedding": NARROWING}

    def __call__(self, inputs: jax.Array, out_sharding: Any = None) -> jax.Array:
        return split(jnp.take(split(self.embedding[...], TENSOR), inputs, axis=0), ROWS)


def small_table(rows: int, width: int, rngs: nnx.Rngs, std: float = INITIAL_STD) -> nnx.Embed:
    """One that every device keeps whole."""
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
