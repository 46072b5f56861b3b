"""How strong each syntactic loss is at a step. Steps count finished updates, from 0."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

_CURVES: dict[str, Callable[[jax.Array], jax.Array]] = {
    "constant": jnp.zeros_like,
    "linear": lambda u: u,
    "quad": jnp.square,
    "root": jnp.sqrt,
    "exp": lambda u: jnp.expm1(10 * u) / math.expm1(10),
    "log": lambda u: jnp.clip(1 + jnp.log(u + math.exp(-10)) / 10, 0, 1),
}
PACINGS = (*_CURVES, "step")


@dataclasses.dataclass(frozen=True)
class Pacing:
    """first + (last - first) f(u), where u rises from 0 to 1 between two fractions of the run."""

    first: float
    last: float = 0.0
    curve: str = "constant"
    steps: int = 1
    start_fraction: float = 0.0
    end_fraction: float = 1.0

    def __call__(self, step: ArrayLike) -> jax.Array:
        # Rounded, or 0.7 * 100 - 0.4 * 100 would floor to 29.
        start, end = (round(f * self.steps, 6) for f in (self.start_fraction, self.end_fraction))
        step = jnp.asarray(step)
        if self.curve == "step":
            progress = jnp.asarray(step >= end, jnp.float32)
        else:
            span = max(1, math.floor(round(end - start, 6)))
            progress = _CURVES[self.curve](jnp.clip((step - start) / span, 0, 1))
        return self.first + (self.last - self.first) * progress


@dataclasses.dataclass(frozen=True)
class Stages:
    """A weight that starts at `first`, and takes a new value at each (step, weight) change."""

    first: float
    changes: tuple[tuple[int, float], ...] = ()

    def __call__(self, step: ArrayLike) -> jax.Array:
        weight = jnp.float32(self.first)
        for start, value in self.changes:
            weight = jnp.where(jnp.asarray(step) >= start, value, weight)
        return weight

    def is_on(self, step: int) -> bool:
        weights = [self.first, *(value for start, value in self.changes if step >= start)]
        return weights[-1] != 0

    @property
    def is_ever_on(self) -> bool:
        return self.first != 0 or any(value != 0 for _, value in self.changes)
