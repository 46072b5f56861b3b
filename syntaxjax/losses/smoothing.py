"""Syntactic Smoothing, and its control, uniform label smoothing."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from syntaxjax.config.component import field
from syntaxjax.errors import UserError
from syntaxjax.losses.base import Loss, LossInputs, LossTerm, Reads
from syntaxjax.losses.checks import as_indices, one_if_valid, require_shape
from syntaxjax.losses.cross_entropy import mixed_cross_entropy, one_if_in_vocabulary
from syntaxjax.models.architecture import Params

_TOKENS_AT_ONCE = 256
_CURVES: dict[str, Callable[[float], float]] = {
    "constant": lambda u: 0.0,
    "linear": lambda u: u,
    "quad": lambda u: u**2,
    "root": math.sqrt,
    "exp": lambda u: math.expm1(10 * u) / math.expm1(10),
    "log": lambda u: min(1, max(0, 1 + math.log(u + math.exp(-10)) / 10)),
}


class Smoothing(Loss):
    """Trains on a smoothed target in place of the one-hot one."""

    name = "smoothing"
    replaces = ("cross_entropy",)

    kind: str = field(
        "none", "`syntactic`, or its control `uniform`.", choices=("none", "uniform", "syntactic")
    )
    alpha: float = field(
        0.2, "The share of the target that other tokens get.", at_least=0, at_most=1
    )
    temperature: float = field(
        0.025, "A lower one gives alpha to the most similar tokens only.", above=0
    )
    pacing: str = field("constant", "How alpha moves during the run.", choices=(*_CURVES, "step"))
    final_alpha: float = field(0.0, "Where pacing takes alpha.", at_least=0, at_most=1)
    start_fraction: float = field(
        0.0, "The share of the run after which alpha starts to move.", at_least=0, at_most=1
    )
    end_fraction: float = field(
        1.0, "The share of the run after which alpha has arrived.", at_least=0, at_most=1
    )

    def is_used(self) -> bool:
        return self.kind != "none"

    def check(self, config: Any) -> None:
        if self.start_fraction >= self.end_fraction:
            raise UserError("smoothing.start_fraction must be below smoothing.end_fraction.")

    def idle_keys(self) -> dict[str, str]:
        paced = ("final_alpha", "start_fraction", "end_fraction")
        idle = dict.fromkeys(paced, "smoothing.pacing is constant")
        return idle if self.pacing == "constant" else {}

    def describe(self) -> str:
        name = "Syntactic Smoothing" if self.kind == "syntactic" else "Uniform label smoothing"
        if self.pacing == "constant":
            return f"{name}, alpha {self.alpha}."
        return f"{name}, alpha {self.alpha}, paced to {self.final_alpha} ({self.pacing})."

    def schedule(self, step: int, steps: int) -> dict[str, float]:
        """alpha + (final - alpha) f(u), where u rises from 0 to 1 between the two fractions."""
        # Rounded, or 0.7 * 100 - 0.4 * 100 would floor to 29.
        start, end = round(self.start_fraction * steps, 6), round(self.end_fraction * steps, 6)
        if self.pacing == "step":
            moved = float(step >= end)
        else:
            span = max(1, math.floor(round(end - start, 6)))
            moved = _CURVES[self.pacing](min(1, max(0, (step - start) / span)))
        return {"alpha": self.alpha + (self.final_alpha - self.alpha) * moved}

    def reads(self) -> Reads:
        return Reads(logits=True)

    def needs(self) -> list[str]:
        return ["tags"] if self.kind == "syntactic" else []

    def reduce_logits(
        self, logits: jax.Array, labels: jax.Array, scheduled: Mapping[str, jax.Array]
    ) -> jax.Array:
        alpha = scheduled["alpha"]
        if self.kind == "uniform":
            vocab_size = self.context.architecture.vocab_size
            return uniform_cross_entropy(logits, labels, alpha, vocab_size)
        # As `smoothed_cross_entropy`. Here the softmax's maximum is known beforehand, and its sum
        # divides last, so one array as large as the logits is written, and only once.
        profiles, highest = self._profiles_and_highest_cosines
        cosines, receives = _cosines(labels, profiles)
        gaps = cosines - jnp.asarray(highest)[jnp.maximum(labels, 0), None]
        powers = jnp.where(receives, jnp.exp(gaps * np.float32(1 / self.temperature)), 0)
        total = powers.sum(axis=-1)
        similar_logit = jnp.sum(powers * logits, axis=-1) / jnp.where(total == 0, 1, total)
        return mixed_cross_entropy(logits, labels, similar_logit, jnp.where(total == 0, 0, alpha))

    @functools.cached_property
    def _profiles_and_highest_cosines(self) -> tuple[np.ndarray, np.ndarray]:
        """With a row for each logit."""
        architecture, counts = self.context.architecture, self.context.pos_counts
        padding = architecture.vocab_size + architecture.vocab_padding - len(counts)
        profiles = _profiles(np.pad(counts, ((0, padding), (0, 0))).astype(np.float32))
        return profiles, _highest_cosines(profiles)

    def terms(self, params: Params, seen: LossInputs) -> dict[str, LossTerm]:
        return {"smoothed_cross_entropy": seen.mean_over_labels(seen.logits)}


def uniform_cross_entropy(
    logits: ArrayLike, labels: ArrayLike, alpha: ArrayLike, vocab_size: int | None = None
) -> jax.Array:
    """Cross-entropy against (1 - alpha) onehot(y) + alpha / V. Logits past V are padding."""
    logits, labels = jnp.asarray(logits, jnp.float32), as_indices("labels", labels)
    size = vocab_size or logits.shape[-1]
    mean_logit = logits[..., :size].mean(axis=-1)
    losses = mixed_cross_entropy(logits, labels, mean_logit, alpha)
    return losses * one_if_in_vocabulary(labels, size)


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

    A value out of its range raises a `UserError`; under `jit` it gives NaN.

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
    logits, labels = jnp.asarray(logits, jnp.float32), as_indices("labels", labels)
    counts = jnp.asarray(pos_counts, jnp.float32)
    alpha, temperature = jnp.asarray(alpha), jnp.asarray(temperature)
    require_shape("labels", labels, logits.shape[:-1])
    require_shape("alpha", alpha, (), labels.shape)
    require_shape("temperature", temperature, ())
    if counts.ndim != 2 or len(counts) != logits.shape[-1]:
        raise UserError(
            f"pos_counts has shape {counts.shape}, but needs one row for each of the "
            f"{logits.shape[-1]} logits. Add rows of zeros for a padded vocabulary."
        )
    is_count = jnp.isfinite(counts) & (counts >= 0)
    factor = (
        one_if_valid("pos_counts", counts, is_count, "a count is 0 or more").min()
        * one_if_valid("alpha", alpha, (alpha >= 0) & (alpha <= 1), "must be from 0 to 1")
        * one_if_valid("temperature", temperature, temperature > 0, "must be above 0")
    )
    cosines, receives = _cosines(labels, _profiles(counts))
    similar = jax.nn.softmax(cosines / temperature, where=receives)
    # `where`, because a caller may have set the logits of unused tokens to -inf.
    similar_logit = jnp.sum(similar * jnp.where(similar > 0, logits, 0), axis=-1)
    alpha = jnp.where(receives.any(axis=-1), alpha, 0)
    return factor * mixed_cross_entropy(logits, labels, similar_logit, alpha)


def _profiles(counts: Any) -> Any:
    """The rows of a NumPy or JAX array, scaled to length 1. One without counts stays 0."""
    norms = (counts**2).sum(axis=1, keepdims=True) ** 0.5
    return counts / (norms + (norms == 0))


def _cosines(labels: jax.Array, profiles: Any) -> tuple[jax.Array, jax.Array]:
    """[..., V] each label's cosine with each token, and whether that token gets a share of it."""
    own = jnp.asarray(profiles)[jnp.maximum(labels, 0)]
    # Unlike a matmul, a sum over the few tags fuses with what reads it, and is float32 on any chip.
    products = (own[..., tag, None] * column for tag, column in enumerate(profiles.T))
    is_other = jnp.arange(len(profiles)) != labels[..., None]
    have_counts = own.any(axis=-1, keepdims=True) & profiles.any(axis=1)
    return functools.reduce(jnp.add, products), is_other & have_counts


def _highest_cosines(profiles: np.ndarray) -> np.ndarray:
    """[V] each token's highest cosine with another."""
    distinct, of_token, copies = np.unique(
        profiles, axis=0, return_inverse=True, return_counts=True
    )
    highest = np.ones(len(distinct), np.float32)
    lone = np.flatnonzero(copies == 1)
    for start in range(0, len(lone), _TOKENS_AT_ONCE):
        rows = lone[start : start + _TOKENS_AT_ONCE]
        cosines = distinct[rows] @ distinct.T
        cosines[np.arange(len(rows)), rows] = 0
        highest[rows] = cosines.max(axis=1)
    return highest[of_token.ravel()]
