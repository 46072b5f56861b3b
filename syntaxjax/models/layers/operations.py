"""Operations with derivatives of their own, which are faster or keep less than automatic ones.

JAX has no forward mode through a `custom_vjp`, so `Architecture.custom_gradients` turns those off.
"""

import math

import jax
import jax.numpy as jnp


@jax.custom_vjp
def product(x_NI: jax.Array, weights_IO: jax.Array) -> jax.Array:
    """x @ weights."""
    return x_NI @ weights_IO


def _product_gradients(inputs: tuple[jax.Array, ...], g_NO: jax.Array) -> tuple[jax.Array, ...]:
    # XLA's fast CPU kernel takes no transposed left operand, so the narrower one is copied.
    (x_NI, weights_IO), copied = inputs, jax.lax.optimization_barrier
    x_NI, g_NO = copied(x_NI), copied(g_NO)  # read from memory, not worked out again for the copy
    if x_NI.shape[1] <= g_NO.shape[1]:
        return g_NO @ weights_IO.T, copied(x_NI.T) @ g_NO
    return g_NO @ weights_IO.T, copied(copied(g_NO.T) @ x_NI).T


product.defvjp(lambda x, weights: (x @ weights, (x, weights)), _product_gradients)


@jax.custom_vjp
def rounded_product(x_NI: jax.Array, weights_IO: jax.Array) -> jax.Array:
    """x @ weights in float32, from operands rounded to bfloat16. Its gradients are made alike.

    This is the one form in which XLA gives a product to a CPU's bfloat16 instructions.
    """
    return _rounded_forward(x_NI, weights_IO)[0]


def _rounded(matrix: jax.Array) -> jax.Array:
    # Stored flat, or XLA would take a transposed copy for column-major, and go back to float32.
    flat = matrix.astype(jnp.bfloat16).reshape(-1)
    return jax.lax.optimization_barrier(flat).reshape(matrix.shape)


def _summed_in_float32(formula: str, *operands: jax.Array) -> jax.Array:
    return jnp.einsum(formula, *operands, preferred_element_type=jnp.float32)


def _rounded_forward(
    x_NI: jax.Array, weights_IO: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    inputs = _rounded(x_NI), _rounded(weights_IO)
    return _summed_in_float32("ni,io->no", *inputs), inputs


def _rounded_gradients(inputs: tuple[jax.Array, ...], g_NO: jax.Array) -> tuple[jax.Array, ...]:
    (x_NI, weights_IO), g_NO = inputs, _rounded(g_NO)
    of_x = _summed_in_float32("no,io->ni", g_NO, weights_IO)
    if x_NI.shape[1] <= g_NO.shape[1]:
        return of_x, _summed_in_float32("in,no->io", _rounded(x_NI.T), g_NO)
    transposed = _summed_in_float32("on,ni->oi", _rounded(g_NO.T), x_NI)
    return of_x, jax.lax.optimization_barrier(transposed).T


rounded_product.defvjp(_rounded_forward, _rounded_gradients)


def _normal_cdf(x: jax.Array) -> jax.Array:
    # `jax.nn.gelu` goes through erfc, which is slower on a CPU.
    return 0.5 * (1 + jax.lax.erf(x * math.sqrt(0.5)))


def plain_gelu(x: jax.Array) -> jax.Array:
    """x Phi(x)."""
    return x * _normal_cdf(x)


@jax.custom_vjp
def gelu(x: jax.Array) -> jax.Array:
    """Only x is kept for the gradient."""
    return plain_gelu(x)


def _gelu_gradient(x: jax.Array, g: jax.Array) -> tuple[jax.Array]:
    x, g = jax.lax.optimization_barrier((x, g))  # or the compiler would keep Phi(x) after all
    return (g * (_normal_cdf(x) + x * jnp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)),)


gelu.defvjp(lambda x: (gelu(x), x), _gelu_gradient)


@jax.custom_jvp
def softmax(scores: jax.Array) -> jax.Array:
    """Over the last axis. Only the result is kept for the gradient."""
    powers = jnp.exp(scores - scores.max(axis=-1, keepdims=True))
    return powers * (1 / powers.sum(axis=-1, keepdims=True))


@softmax.defjvp
def _softmax_change(
    scores: tuple[jax.Array], changes: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    weights = softmax(*scores)
    return weights, weights * (changes[0] - (weights * changes[0]).sum(axis=-1, keepdims=True))
