"""Cross-entropy: one float32 loss for each label, and 0 for a negative label (padding)."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from syntaxjax.losses.checks import as_indices, one_if_valid, require_shape


def cross_entropy(logits: ArrayLike, labels: ArrayLike) -> jax.Array:
    """logsumexp(z) - z_y for logits z [..., V] and labels y [...]."""
    return mixed_cross_entropy(jnp.asarray(logits, jnp.float32), as_indices("labels", labels), 0, 0)


def mixed_cross_entropy(
    logits: jax.Array, labels: jax.Array, other_logit: ArrayLike, alpha: ArrayLike
) -> jax.Array:
    """logsumexp(z) - ((1 - alpha) z_y + alpha other_logit)."""
    require_shape("labels", labels, logits.shape[:-1])
    # A masked sum has a dense gradient, where a gather would need a scatter.
    is_label = jnp.arange(logits.shape[-1]) == labels[..., None]
    label_logit = jnp.sum(jnp.where(is_label, logits, 0), axis=-1)
    losses = jax.nn.logsumexp(logits, axis=-1) - label_logit + alpha * (label_logit - other_logit)
    return jnp.where(labels < 0, 0, losses) * one_if_in_vocabulary(labels, logits.shape[-1])


def one_if_in_vocabulary(labels: jax.Array, size: int) -> jax.Array:
    return one_if_valid("labels", labels, labels < size, f"the vocabulary ends at {size - 1}")
