"""AdamW, LAMB, Muon and Adafactor; the rate's schedule; and averaging of the weights."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from syntaxjax.losses.base import LOSS_PARAMS
from syntaxjax.models.architecture import Params

#: The learning rate of the update after a number of finished ones.
Schedule = Callable[[int], float]

#: Muon's updates are scaled to this root mean square, which is about that of Adam's.
_MUON_RMS = 0.2


class Optimizer(NamedTuple):
    """The rate is an input of the compiled update, so the transformation is made from it there."""

    at_rate: Callable[[Any], optax.GradientTransformation]
    learning_rate: Schedule


class Averaged(NamedTuple):
    """The state of an optimiser that also keeps a moving average of the weights."""

    inner: Any
    updates: jax.Array
    average: Params


def rate_schedule(
    peak: float,
    warmup_steps: int = 0,
    decay_steps: int = 1,
    decay: str = "constant",
    cooldown_fraction: float = 0.2,
) -> Schedule:
    """Update n (from 1) has rate peak * n / warm-up; then the rate falls to 0 after `decay_steps`.

    `wsd` stays at the peak, and falls linearly in the last `cooldown_fraction` of `decay_steps`.
    No update has a rate of 0, so even a one-step run learns.
    """

    def schedule(step: int) -> float:
        left = min(1, max(0, (decay_steps - step) / max(1, decay_steps - warmup_steps)))
        falling = {
            "linear": left,
            "cosine": (1 - math.cos(math.pi * left)) / 2,
            "constant": 1,
            "wsd": min(1, max(0, (decay_steps - step) / (cooldown_fraction * decay_steps))),
        }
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
            _clipping(clip_norm),
            optax.adamw(
                _constant(rate), beta1, beta2, epsilon, weight_decay=weight_decay, mask=_is_matrix
            ),
        )

    return Optimizer(at_rate, schedule)


def lamb(
    schedule: Schedule,
    beta1: float,
    beta2: float,
    epsilon: float,
    weight_decay: float,
    clip_norm: float,
) -> Optimizer:
    """You et al. (2020): each matrix W moves by rate * |W| along AdamW's direction.

    As in GPT-BERT, biases and norms take plain Adam steps, without decay.
    """

    def at_rate(rate: Any) -> optax.GradientTransformation:
        return optax.chain(
            _clipping(clip_norm),
            optax.scale_by_adam(beta1, beta2, epsilon),
            optax.add_decayed_weights(weight_decay, _is_matrix),
            optax.masked(optax.scale_by_trust_ratio(), _is_matrix),
            optax.scale_by_learning_rate(_constant(rate)),
        )

    return Optimizer(at_rate, schedule)


def muon(
    schedule: Schedule,
    beta1: float,
    beta2: float,
    epsilon: float,
    weight_decay: float,
    clip_norm: float,
    momentum: float,
    muon_factor: float,
) -> Optimizer:
    """Jordan et al. (2024): the blocks' matrices move along their orthogonalised momentum.

    Their rate is `muon_factor` times that of the rest, which stays on AdamW: embeddings, heads,
    biases, norms, and the losses' own parameters.
    """

    def rule_of(path: jax.tree_util.KeyPath, weight: jax.Array) -> str:
        names = jax.tree_util.keystr(path, simple=True, separator="/").split("/")
        is_in_block = names[0] != LOSS_PARAMS and "blocks" in names
        return "muon" if is_in_block and weight.ndim == 2 else "adam"

    def at_rate(rate: Any) -> optax.GradientTransformation:
        rules = {
            "adam": adamw(schedule, beta1, beta2, epsilon, weight_decay, 0).at_rate(rate),
            "muon": optax.contrib.muon(
                rate * muon_factor,
                beta=momentum,
                weight_decay=weight_decay,
                consistent_rms=_MUON_RMS,
            ),
        }
        by_rule = optax.partition(rules, lambda params: jax.tree.map_with_path(rule_of, params))
        return optax.chain(_clipping(clip_norm), by_rule)

    return Optimizer(at_rate, schedule)


def with_average(optimizer: Optimizer, decay: float) -> Optimizer:
    """After update n, the weights of update i count decay^(n - i), normalised to a sum of 1."""

    def at_rate(rate: Any) -> optax.GradientTransformation:
        inner = optimizer.at_rate(rate)

        def update(gradients: Any, state: Any, params: Any = None) -> tuple[Any, Averaged]:
            changes, moments = inner.update(gradients, state.inner, params)
            share = (1 - decay) / -jnp.expm1((state.updates + 1) * math.log(decay))
            newest = optax.apply_updates(params, changes)
            average = optax.incremental_update(newest, state.average, share)
            return changes, Averaged(moments, state.updates + 1, average)

        return optax.GradientTransformation(
            lambda params: Averaged(inner.init(params), jnp.int32(0), params), update
        )

    return Optimizer(at_rate, optimizer.learning_rate)


def _clipping(norm: float) -> optax.GradientTransformation:
    return optax.clip_by_global_norm(norm) if norm else optax.identity()


def _is_matrix(params: Params) -> Any:
    return jax.tree.map(lambda weight: weight.ndim > 1, params)


def _constant(rate: Any) -> optax.Schedule:
    """With a schedule, Optax's state has a count, which checkpoints hold."""
    return lambda count: rate
