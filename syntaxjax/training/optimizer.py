"""AdamW with warm-up and decay."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

DECAYS = ("linear", "cosine", "constant")


class Optimizer(NamedTuple):
    transformation: optax.GradientTransformation
    learning_rate: Callable[[jax.Array], jax.Array]


def adamw(
    learning_rate: float,
    warmup_steps: int,
    decay_steps: int,
    decay: str = "linear",
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    weight_decay: float = 0.0,
    clip_norm: float = 1.0,
) -> Optimizer:
    """Update n (from 1) has rate peak * n / warm-up; then the rate falls to 0 after `decay_steps`.

    No update has a rate of 0, so even a one-step run learns. Biases and LayerNorm have no weight
    decay, and a `clip_norm` of 0 turns clipping off.
    """

    def schedule(step: jax.Array) -> jax.Array:
        left = jnp.clip((decay_steps - step) / max(1, decay_steps - warmup_steps), 0, 1)
        cosine = (1 - jnp.cos(jnp.pi * left)) / 2
        falling = {"linear": left, "cosine": cosine, "constant": jnp.ones_like(left)}
        return learning_rate * jnp.minimum((step + 1) / max(1, warmup_steps), falling[decay])

    transformation = optax.chain(
        optax.clip_by_global_norm(clip_norm) if clip_norm else optax.identity(),
        optax.adamw(
            schedule,
            beta1,
            beta2,
            epsilon,
            weight_decay=weight_decay,
            mask=lambda params: jax.tree.map(lambda weight: weight.ndim > 1, params),
        ),
    )
    return Optimizer(transformation, schedule)
