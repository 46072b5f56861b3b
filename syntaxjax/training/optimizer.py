"""AdamW, LAMB, Muon and Adafactor; the rate's schedule; and averaging of the weights.

Each Optax chain has a learning rate of 1. The train step scales its updates by the step's rate,
which is an input of the compiled program.
"""

import collections
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from syntaxjax.config.keys import OptimizerKeys
from syntaxjax.losses.base import LOSS_PARAMS
from syntaxjax.models.architecture import Params

#: The learning rate of the update after a number of finished ones.
Schedule = Callable[[int], float]

#: Muon's updates are scaled to this root mean square, which is about that of Adam's.
_MUON_RMS = 0.2
_NEWTON_SCHULZ_STEPS = 5
_scale = jax.jit(optax.tree.scale)


@dataclasses.dataclass(frozen=True)
class Optimizer:
    tx: optax.GradientTransformation
    learning_rate: Schedule
    average_decay: float = 0.0  # of the weights' moving average; 0 keeps none

    @property
    def ema(self) -> optax.GradientTransformation:
        if not self.average_decay:
            return optax.identity()
        return optax.ema(self.average_decay, debias=False)

    def average(self, ema_state: Any, steps: int) -> Params | None:
        """After update n, the weights of update i count decay^(n - i), normalised to a sum of 1."""
        if not (self.average_decay and steps):
            return None
        # Optax's own correction is in float32, which is far off for a decay near 1.
        return _scale(1 / (1 - self.average_decay**steps), ema_state.ema)


def optimizer_of(keys: OptimizerKeys, steps: int) -> Optimizer:
    """That of a config, for a run of `steps`."""
    warmup = round(keys.warmup_fraction * steps) if keys.warmup_steps is None else keys.warmup_steps
    schedule = rate_schedule(
        peak=keys.learning_rate,
        warmup_steps=warmup,
        decay_steps=keys.decay_steps or steps,
        decay=keys.decay,
        cooldown_fraction=keys.cooldown_fraction,
    )
    if keys.kind == "adafactor":
        tx = adafactor()
    else:
        clip = optax.clip_by_global_norm(keys.clip_norm) if keys.clip_norm else optax.identity()
        tx = optax.chain(clip, {"adamw": _adamw, "lamb": _lamb, "muon": _muon}[keys.kind](keys))
    # Rounded as the devices round it, so that the average's weights sum to 1.
    return Optimizer(tx, schedule, average_decay=float(np.float32(keys.average_decay)))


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


def adafactor(multipliers: Mapping[str, float] | None = None) -> optax.GradientTransformation:
    """As transformers' at a set rate: all matrices are factored; no step scales with weights.

    `multipliers` scale the rates of top-level entries of the parameters.
    """
    factors = multipliers or {}

    def multiply(updates: Any, _: Any) -> Params:
        return {name: optax.tree.scale(factors.get(name, 1), updates[name]) for name in updates}

    factored = optax.adafactor(1.0, multiply_by_parameter_scale=False, min_dim_size_to_factor=2)
    return optax.chain(factored, optax.stateless(multiply))


def _adamw(keys: OptimizerKeys) -> optax.GradientTransformation:
    """Biases and norms have no weight decay."""
    return optax.adamw(
        learning_rate=1.0,
        b1=keys.beta1,
        b2=keys.beta2,
        eps=keys.epsilon,
        weight_decay=keys.weight_decay,
        mask=_is_matrix,
    )


def _lamb(keys: OptimizerKeys) -> optax.GradientTransformation:
    """You et al. (2020): each matrix W moves by rate * |W| along AdamW's direction.

    As in GPT-BERT, biases and norms take plain Adam steps, without decay.
    """
    return optax.chain(_adamw(keys), optax.masked(optax.scale_by_trust_ratio(), _is_matrix))


def _muon(keys: OptimizerKeys) -> optax.GradientTransformation:
    """Jordan et al. (2024): the blocks' matrices move along their orthogonalised momentum.

    Their rate is `muon_factor` times that of the rest, which stays on AdamW: embeddings, heads,
    biases, norms, and the losses' own parameters.
    """

    def label(path: jax.tree_util.KeyPath, weight: jax.Array) -> str:
        names = jax.tree_util.keystr(path, simple=True, separator="/").split("/")
        is_in_block = names[0] != LOSS_PARAMS and "blocks" in names
        return "muon" if is_in_block and weight.ndim == 2 else "adam"

    chain = optax.chain(
        _orthogonalised_momentum(keys.momentum),
        optax.stateless_with_tree_map(lambda x, _: _MUON_RMS * math.sqrt(max(x.shape)) * x),
        optax.add_decayed_weights(keys.weight_decay),
        optax.scale_by_learning_rate(keys.muon_factor),
    )
    # Checkpoints hold the state of `optax.contrib.muon`, which has an AdamW with no weights here.
    muon = optax.partition({"adam": optax.adamw(1.0), "muon": chain}, lambda _: "muon")
    return optax.partition(
        {"adam": _adamw(keys), "muon": muon}, lambda params: jax.tree.map_with_path(label, params)
    )


def _orthogonalised_momentum(beta: float) -> optax.GradientTransformation:
    """Nesterov's momentum, with Adam's correction of its bias, then orthogonalised."""

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        count = optax.safe_increment(state.count)
        momentum = optax.tree.update_moment(grads, state.mu, beta, order=1)
        ahead = optax.tree.update_moment(
            optax.tree.bias_correction(grads, beta, count),
            optax.tree.bias_correction(momentum, beta, count + 1),
            beta,
            order=1,
        )
        return _orthogonalised(ahead, state.ns_coeffs), state._replace(count=count, mu=momentum)

    return optax.GradientTransformation(optax.contrib.scale_by_muon().init, update)


def _orthogonalised(tree: Any, coefficients: jax.Array) -> Any:
    """Each matrix with its singular values brought near 1, by the Newton-Schulz iteration.

    Matrices of one shape, or its transpose, go as one batch, since one alone leaves a chip idle.
    """
    a, b, c = coefficients

    def iterate(_: jax.Array, x: jax.Array) -> jax.Array:
        gram = x @ x.mT
        return a * x + (b * gram + c * gram @ gram) @ x

    matrices, structure = jax.tree.flatten(tree)
    is_tall = [rows > columns for rows, columns in map(np.shape, matrices)]
    by_shape = collections.defaultdict(list)
    for index, matrix in enumerate(matrices):
        by_shape[min(matrix.shape), max(matrix.shape)].append(index)
    for indices in by_shape.values():
        x = jnp.stack([matrices[i].T if is_tall[i] else matrices[i] for i in indices])
        x /= jnp.linalg.norm(x, axis=(1, 2), keepdims=True) + 1e-8
        x = jax.lax.fori_loop(0, _NEWTON_SCHULZ_STEPS, iterate, x)
        for index, matrix in zip(indices, x, strict=True):
            matrices[index] = matrix.T if is_tall[index] else matrix
    return jax.tree.unflatten(structure, matrices)


def _is_matrix(params: Params) -> Any:
    return jax.tree.map(lambda weight: weight.ndim > 1, params)
