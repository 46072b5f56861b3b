"""The state, and the pure update that every task shares."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from syntaxjax.layers.transformer import Params
from syntaxjax.training.optimizer import Optimizer
from syntaxjax.training.task import Batch, Task


class State(NamedTuple):
    step: jax.Array  # finished updates
    params: Params
    optimizer: Any


def update(
    task: Task, optimizer: Optimizer, seed: int, stage: Hashable, state: State, parts: Batch
) -> tuple[State, dict[str, jax.Array]]:
    """One step on a batch of shape [parts, rows, ...], whose parts are run one after another."""
    count = len(parts["segments"])
    keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), state.step), count)

    def counts_of(part: Batch, key: jax.Array) -> dict[str, Any]:
        terms = task.loss_terms(state.params, part, state.step, key, stage)
        return {name: term.divisor for name, term in terms.items()}

    # Counts depend on the batch alone, so the compiler removes the model from this pass.
    counts = jax.tree.map(jnp.sum, jax.vmap(counts_of)(parts, keys)) if count > 1 else None

    def share_of_loss(params: Params, part: Batch, key: jax.Array) -> tuple[jax.Array, Any]:
        loss, metrics = jnp.float32(0), {}
        for name, term in task.loss_terms(params, part, state.step, key, stage).items():
            divisor = term.divisor if counts is None else counts[name]
            metrics[name] = term.total / jnp.maximum(1 if divisor is None else divisor, 1)
            if term.weight is not None:
                loss += term.weight * metrics[name]
        return loss, {"loss": loss, **metrics}

    def accumulate(total: Any, part: tuple[Batch, jax.Array]) -> tuple[Any, Any]:
        gradients, metrics = gradient_of(state.params, *part)
        return jax.tree.map(jnp.add, total, gradients), metrics

    gradient_of = jax.grad(share_of_loss, has_aux=True)
    if count == 1:
        gradients, metrics = gradient_of(state.params, *jax.tree.map(lambda x: x[0], (parts, keys)))
    else:
        zeros = jax.tree.map(jnp.zeros_like, state.params)
        gradients, metrics = jax.lax.scan(accumulate, zeros, (parts, keys))
        metrics = jax.tree.map(jnp.sum, metrics)

    changes, moments = optimizer.transformation.update(gradients, state.optimizer, state.params)
    metrics |= task.scheduled_values(state.step, stage)
    metrics["gradient_norm"] = optax.tree.norm(gradients)
    metrics["learning_rate"] = optimizer.learning_rate(state.step)
    return State(state.step + 1, optax.apply_updates(state.params, changes), moments), metrics
