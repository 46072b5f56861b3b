"""Cross-entropy: plain, uniformly smoothed, and with Syntactic Smoothing.

Each function gives one float32 loss per label, and 0 for a negative label (padding).
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from syntaxjax.errors import UserError


def cross_entropy(logits: ArrayLike, labels: ArrayLike) -> jax.Array:
    """logsumexp(z) - z_y for logits z [..., V] and labels y [...]."""
    return _mixed_cross_entropy(_float32(logits), jnp.asarray(labels), 0.0, 0.0)


def uniform_cross_entropy(
    logits: ArrayLike, labels: ArrayLike, alpha: ArrayLike, vocab_size: int | None = None
) -> jax.Array:
    """Cross-entropy against (1 - alpha) onehot(y) + alpha / V. Logits past V are padding."""
    logits = _float32(logits)
    size = vocab_size or logits.shape[-1]
    mean_logit = jnp.where(jnp.arange(logits.shape[-1]) < size, logits, 0).sum(axis=-1) / size
    return _mixed_cross_entropy(logits, jnp.asarray(labels), mean_logit, alpha)


def smoothed_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    pos_counts: ArrayLike,
    alpha: ArrayLike = 0.2,
    temperature: ArrayLike = 0.025,
) -> jax.Array:
    """Syntactic Smoothing (Diehl Martinez et al., 2024).

    The target is (1 - alpha) onehot(y) + alpha q, where q(j) is proportional to
    exp(cos(counts_y, counts_j) / temperature) over the other tokens that have counts. A label
    without counts, or without any such other token, stays one-hot. No V x V table is formed.

    Args:
        logits: [..., V].
        labels: [...] token ids. A negative one, such as -100, gets a loss of 0.
        pos_counts: [V, tags] raw counts of each token under each part of speech.
        alpha: The share of the target that goes to similar tokens; may be traced.
        temperature: Lower keeps that share on the most similar tokens.

    Returns:
        [...] float32 losses.

    >>> counts = jnp.array([[5, 0], [9, 0], [0, 7]])  # two nouns and a verb
    >>> logits = jnp.log(jnp.array([0.5, 0.25, 0.25]))
    >>> print(f"{smoothed_cross_entropy(logits, 0, counts, alpha=0.5):.4f}")  # (ln 2 + ln 4) / 2
    1.0397
    """
    logits, labels, counts = _float32(logits), jnp.asarray(labels), _float32(pos_counts)
    if counts.ndim != 2 or len(counts) != logits.shape[-1]:
        raise UserError(
            f"pos_counts has shape {counts.shape}, but needs one row for each of the "
            f"{logits.shape[-1]} logits. Add rows of zeros for a padded vocabulary."
        )
    similar, has_similar = _similar_tokens(jnp.maximum(labels, 0), counts, temperature)
    # `where`, because a caller may have set the logits of unused tokens to -inf.
    similar_logit = jnp.sum(similar * jnp.where(similar > 0, logits, 0), axis=-1)
    return _mixed_cross_entropy(logits, labels, similar_logit, jnp.where(has_similar, alpha, 0))


def _similar_tokens(
    labels: jax.Array, counts: jax.Array, temperature: ArrayLike
) -> tuple[jax.Array, jax.Array]:
    """q [..., V], and whether it is defined [...]."""
    norms = jnp.linalg.norm(counts, axis=-1, keepdims=True)
    counted = norms[:, 0] > 0
    profiles = counts / jnp.where(norms > 0, norms, 1)
    # Full precision: an error in the cosine is multiplied by 1 / temperature.
    cosines = jnp.einsum("...c,vc->...v", profiles[labels], profiles, precision="highest")
    receives = counted & (jnp.arange(len(counts)) != labels[..., None])
    similar = jax.nn.softmax(cosines / temperature, where=receives)
    return similar, counted[labels] & (jnp.sum(counted) > 1)


def _mixed_cross_entropy(
    logits: jax.Array, labels: jax.Array, other_logit: ArrayLike, alpha: ArrayLike
) -> jax.Array:
    """logsumexp(z) - ((1 - alpha) z_y + alpha other_logit)."""
    if logits.shape[:-1] != labels.shape:
        raise UserError(f"Logits of shape {logits.shape} do not fit labels of {labels.shape}.")
    # A masked sum has a dense gradient, where a gather would need a scatter.
    is_label = jnp.arange(logits.shape[-1]) == labels[..., None]
    label_logit = jnp.sum(jnp.where(is_label, logits, 0), axis=-1)
    losses = jax.nn.logsumexp(logits, axis=-1) - label_logit + alpha * (label_logit - other_logit)
    return jnp.where(labels < 0, 0, jnp.where(labels < logits.shape[-1], losses, jnp.nan))


def _float32(array: ArrayLike) -> jax.Array:
    return jnp.asarray(array, jnp.float32)
