"""Checks of a loss's arguments. A wrong value is an error, or NaN where it is traced."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from syntaxjax.errors import UserError


def require_shape(name: str, array: ArrayLike, *shapes: tuple[int, ...]) -> None:
    """It must have one of the shapes exactly. One that only broadcasts is usually a mistake."""
    if (found := np.shape(array)) not in shapes:
        wanted = " or ".join(map(str, dict.fromkeys(shapes)))
        raise UserError(f"{name} has the shape {found}, but needs {wanted}.")


def as_indices(name: str, values: ArrayLike) -> jax.Array:
    """As int32, since arithmetic on a narrower or unsigned type would wrap around."""
    array = jnp.asarray(values)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise UserError(f"{name} must hold integers, but holds {array.dtype}.")
    return array.astype(jnp.int32)


def one_if_valid(name: str, values: jax.Array, is_valid: jax.Array, rule: str) -> jax.Array:
    """A factor for a loss: 1 for each valid value, and else NaN, which spoils the gradient too.

    Outside `jit` the values are known, so an invalid one is refused, with the `rule` it breaks.
    """
    if not isinstance(is_valid, jax.core.Tracer) and not is_valid.all():
        at = np.argwhere(~np.asarray(is_valid))[0].tolist()
        value = jax.lax.stop_gradient(values)[tuple(at)]
        raise UserError(f"{name}{at or ''} is {value}, but {rule}.")
    return jnp.where(is_valid, jnp.float32(1), jnp.nan)
