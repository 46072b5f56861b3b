"""All tuning for XLA's CPU compiler: faster forms of plain operations, and optimization barriers.

JAX has no forward mode through a `custom_vjp`, so `Architecture.custom_gradients` turns those off.
Shape letters: N rows, I inputs, O outputs.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import optimization_barrier

from syntaxjax.models.architecture import Architecture

#: For `jax.jit` on a CPU. By default the compiler drops optimization barriers before it fuses
#: operations, which is what the barriers here are meant to prevent.
COMPILER_OPTIONS = {"xla_disable_hlo_passes": "cse_barrier_expander"}

_Pair = tuple[jax.Array, jax.Array]


def barrier(x: jax.Array, architecture: Architecture) -> jax.Array:
    """Makes the CPU compiler write `x` and its gradient to memory, and not fuse them into a use."""
    is_needed = architecture.on_cpu and architecture.array_dtype == "float32"
    return optimization_barrier(x) if is_needed else x


def matmul(x_NI: jax.Array, weights_IO: jax.Array, architecture: Architecture) -> jax.Array:
    """x @ weights. With `x` as one 2-D matrix, the gradients are about 1.4 times as fast."""
    if multiply := _custom_matmul(architecture):
        return multiply(x_NI, weights_IO)
    return jnp.matmul(x_NI, weights_IO, precision=architecture.precision)


def matmul_transposed(
    x_NI: jax.Array, weights_OI: jax.Array, architecture: Architecture
) -> jax.Array:
    """x @ weights.T, in float32."""
    if multiply := _custom_matmul(architecture):
        return multiply(x_NI, optimization_barrier(weights_OI.T))
    return _einsum_in_float32("ni,oi->no", x_NI, weights_OI, precision=architecture.precision)


def _custom_matmul(architecture: Architecture) -> Callable[..., jax.Array] | None:
    """None where automatic gradients serve, as they do on accelerators."""
    by_dtype = {"bfloat16_products": bfloat16_matmul}
    if architecture.on_cpu:
        by_dtype["float32"] = float32_matmul
    return by_dtype.get(architecture.dtype) if architecture.custom_gradients else None


@jax.custom_vjp
def float32_matmul(x_NI: jax.Array, weights_IO: jax.Array) -> jax.Array:
    return x_NI @ weights_IO


def _float32_backward(inputs: _Pair, g_NO: jax.Array) -> _Pair:
    x_NI, weights_IO = inputs
    # XLA's fast CPU kernel takes no transposed left operand, so the narrower one is copied.
    # The copy must read from memory, and not work its values out again.
    x_NI, g_NO = optimization_barrier(x_NI), optimization_barrier(g_NO)
    dx_NI = g_NO @ weights_IO.T
    if x_NI.shape[1] <= g_NO.shape[1]:
        return dx_NI, optimization_barrier(x_NI.T) @ g_NO
    return dx_NI, optimization_barrier(optimization_barrier(g_NO.T) @ x_NI).T


float32_matmul.defvjp(lambda x, weights: (x @ weights, (x, weights)), _float32_backward)


@jax.custom_vjp
def bfloat16_matmul(x_NI: jax.Array, weights_IO: jax.Array) -> jax.Array:
    """x @ weights in float32, from operands rounded to bfloat16. Its gradients are made alike.

    This is the one form in which XLA gives a matmul to a CPU's bfloat16 instructions.
    """
    return _bfloat16_forward(x_NI, weights_IO)[0]


def _to_bfloat16(matrix: jax.Array) -> jax.Array:
    # Stored flat, or XLA would take a transposed copy for column-major, and go back to float32.
    return optimization_barrier(matrix.astype(jnp.bfloat16).reshape(-1)).reshape(matrix.shape)


def _einsum_in_float32(
    formula: str, *operands: jax.Array, precision: str | None = None
) -> jax.Array:
    return jnp.einsum(formula, *operands, precision=precision, preferred_element_type=jnp.float32)


def _bfloat16_forward(x_NI: jax.Array, weights_IO: jax.Array) -> tuple[jax.Array, _Pair]:
    inputs = _to_bfloat16(x_NI), _to_bfloat16(weights_IO)
    return _einsum_in_float32("ni,io->no", *inputs), inputs


def _bfloat16_backward(inputs: _Pair, g_NO: jax.Array) -> _Pair:
    x_NI, weights_IO = inputs
    g_NO = _to_bfloat16(g_NO)
    dx_NI = _einsum_in_float32("no,io->ni", g_NO, weights_IO)
    if x_NI.shape[1] <= g_NO.shape[1]:
        return dx_NI, _einsum_in_float32("in,no->io", _to_bfloat16(x_NI.T), g_NO)
    dweights_OI = _einsum_in_float32("on,ni->oi", _to_bfloat16(g_NO.T), x_NI)
    return dx_NI, optimization_barrier(dweights_OI).T


bfloat16_matmul.defvjp(_bfloat16_forward, _bfloat16_backward)


def _normal_cdf(x: jax.Array) -> jax.Array:
    return 0.5 * (1 + jax.lax.erf(x * math.sqrt(0.5)))


def plain_gelu(x: jax.Array) -> jax.Array:
    """x Phi(x). `jax.nn.gelu` goes through erfc, which is slower on a CPU."""
    return x * _normal_cdf(x)


@jax.custom_vjp
def gelu(x: jax.Array) -> jax.Array:
    """Only x is kept for the gradient."""
    return plain_gelu(x)


def _gelu_backward(x: jax.Array, g: jax.Array) -> tuple[jax.Array]:
    x, g = optimization_barrier((x, g))  # or the compiler would keep Phi(x) after all
    return (g * (_normal_cdf(x) + x * jnp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)),)


gelu.defvjp(lambda x: (gelu(x), x), _gelu_backward)


@jax.custom_jvp
def softmax(scores: jax.Array) -> jax.Array:
    """Over the last axis. Only the result is kept for the gradient."""
    powers = jnp.exp(scores - scores.max(axis=-1, keepdims=True))
    return powers * (1 / powers.sum(axis=-1, keepdims=True))


@softmax.defjvp
def _softmax_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> _Pair:
    weights, tangent = softmax(primals[0]), tangents[0]
    return weights, weights * (tangent - (weights * tangent).sum(axis=-1, keepdims=True))


def rotate_pairs(x: jax.Array, angles: jax.Array, pairs: int) -> jax.Array:
    """Turns dimensions i and i + pairs of the last axis together, for each i below `pairs`."""
    # Without the barrier, the compiler would compute these again for every head.
    cos, sin = optimization_barrier((jnp.cos(angles), jnp.sin(angles)))
    # A quarter turn of each pair, (a, b) -> (-b, a). As a matmul it is faster than as slices.
    turn = np.pad(np.kron([[0, 1], [-1, 0]], np.eye(pairs)), (0, x.shape[-1] - 2 * pairs))
    turned = jnp.matmul(x, turn.astype(x.dtype), precision="highest")
    return (x * cos + turned * sin).astype(x.dtype)


def random_bits(seed: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """A uint32 hash of each element's index, and of the first two numbers of `seed`.

    A third number n makes this the n-th of equal parts of an array, split along its first axis.

    On a CPU, drawing `jax.random`'s bits for every activation is a large share of an update. An
    integer hash fuses into the neighbouring operation, and is the same under any sharding.
    """
    index = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        index = index * jnp.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
    if len(seed) > 2:
        index += seed[2] * jnp.uint32(math.prod(shape) % 2**32)
    return _hash(_hash(index + seed[0]) ^ seed[1])


def _hash(bits: jax.Array) -> jax.Array:
    """Two xorshift-multiply rounds with MurmurHash3's constants; a bijection of 32 bits."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    return (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
