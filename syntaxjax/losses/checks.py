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


def require_axes(name: str, array: jax.Array, letters: str) -> None:
    """It must have an axis for each letter, and axes with the same letter must be equally long."""
    sizes = dict(zip(letters, array.shape, strict=False))
    if array.shape != tuple(sizes.get(letter) for letter in letters):
        raise UserError(f"{name} has the shape {array.shape}, but needs [{', '.join(letters)}].")


def causal_rows(causal: ArrayLike, rows: int) -> jax.Array:
    """[B] booleans from one flag, or from one for each row."""
    require_shape("causal", causal, (), (rows,))
    return jnp.broadcast_to(jnp.asarray(causal) > 0, (rows,))


def as_indices(name: str, values: ArrayLike) -> jax.Array:
    """As int32, since arithmetic on a narrower or unsigned type would wrap around."""
    array = jnp.asarray(values)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise UserError(f"{name} must hold integers, but holds {array.dtype}.")
    return array.astype(jnp.int32)


def one_if_words_match(
    word_ids_BT: jax.Array, name: str, annotation_BW: jax.Array, is_annotated_BW: jax.Array
) -> jax.Array:
    """One factor, as in `one_if_valid`: the ids and the annotation `name` number words alike."""
    words = annotation_BW.shape[1]
    in_range = one_if_valid(
        "word_ids",
        word_ids_BT,
        (word_ids_BT >= -1) & (word_ids_BT < words),
        f"must be -1 or one of the {words} words that {name} has, counted from 0",
    )
    has_pieces = (word_ids_BT[:, :, None] == jnp.arange(words)).any(axis=1)
    have_tokens = one_if_valid(
        name,
        annotation_BW,
        has_pieces | ~is_annotated_BW,
        "word_ids gives that word no token. Number the words alike in both, and pad with -1",
    )
    return in_range.min() * have_tokens.min()


def one_if_valid(name: str, values: jax.Array, is_valid: jax.Array, rule: str) -> jax.Array:
    """A factor for a loss: 1 for each valid value, and else NaN, which spoils the gradient too.

    Outside `jit` the values are known, so an invalid one is refused, with the `rule` it breaks.
    """
    if not isinstance(is_valid, jax.core.Tracer) and not is_valid.all():
        at = np.argwhere(~np.asarray(is_valid))[0].tolist()
        value = jax.lax.stop_gradient(values)[tuple(at)]
        raise UserError(f"{name}{at or ''} is {value}, but {rule}.")
    return jnp.where(is_valid, jnp.float32(1), jnp.nan)
