"""AdamW and Adafactor, with warm-up and decay."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import optax

#: The learning rate of the update after a number of finished ones.
Schedule = Callable[[int], float]


class Optimizer(NamedTuple):
    """The rate is an input of the compiled update, so the transformation is made from it there."""

    at_rate: Callable[[Any], optax.GradientTransformation]
    learning_rate: Schedule


def rate_schedule(
    peak: float, warmup_steps: int = 0, decay_steps: int = 1, decay: str = "constant"
) -> Schedule:
    """Update n (from 1) has rate peak * n / warm-up; then the rate falls to 0 after `decay_steps`.

    No update has a rate of 0, so even a one-step run learns.
    """

    def schedule(step: int) -> float:
        left = min(1, max(0, (decay_steps - step) / max(1, decay_steps - warmup_steps)))
        falling = {"linear": left, "cosine": (1 - math.cos(math.pi * left)) / 2, "constant": 1}
        return peak * min((step + 1) / max(1, warmup_steps), falling[decay])

    return schedule


def adafactor(schedule: Schedule, multipliers: Mapping[str, float] | None = None) -> Optimizer:
    """As transformers' at a set rate: all matrices are factored; no step scales with weights.

    `multipliers` scale the rates of top-level entries of the parameters.
    """

    def multiplied(changes: Any, _: Any) -> Any:
        factors = multipliers or {}
        return {name: optax.tree.scale(factors.get(name, 1), changes[name]) for name in changes}

    def at_rate(rate: Any) -> optax.GradientTransformation:
        factored = optax.adafactor(
            _constant(rate), multiply_by_parameter_scale=False, min_dim_size_to_factor=2
        )
        return optax.chain(factored, optax.stateless(multiplied))

    return Optimizer(at_rate, schedule)


def adamw(
    schedule: Schedule,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    weight_decay: float = 0.0,
    clip_norm: float = 1.0,
) -> Optimizer:
    """Biases and LayerNorm have no weight decay, and a `clip_norm` of 0 turns clipping off."""

    def at_rate(rate: Any) -> optax.GradientTransformation:
        return optax.chain(
            optax.clip_by_global_norm(clip_norm) if clip_norm else optax.identity(),
            optax.adamw(
                _constant(rate),
                beta1,
                beta2,
                epsilon,
                weight_decay=weight_decay,
                mask=lambda params: jax.tree.map(lambda weight: weight.ndim > 1, params),
            ),
        )

    return Optimizer(at_rate, schedule)


def _constant(rate: Any) -> optax.Schedule:
    """With a schedule, Optax's state has a count, which checkpoints hold."""
    return lambda count: rate
