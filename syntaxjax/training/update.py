"""The state, and the pure update that every task shares."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from syntaxjax.layers.transformer import Params
from syntaxjax.training.optimizer import Optimizer
from syntaxjax.training.task import Batch, Task

#: The metric that counts a step's tokens, without padding. It is not logged.
TOKENS = "_tokens"


class State(NamedTuple):
    step: jax.Array  # finished updates
    params: Params
    optimizer: Any


def update(
    task: Task, optimizer: Optimizer, seed: int, stage: Hashable, state: State, parts: Batch
) -> tuple[State, dict[str, jax.Array]]:
    """One step on a batch of shape [parts, rows, ...], whose parts are run one after another.

    Parts at the end that are all padding are not run.
    """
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

    def of_part(index: Any) -> tuple[Params, dict[str, jax.Array]]:
        part, key = jax.tree.map(lambda x: x[index], (parts, keys))
        return jax.grad(share_of_loss, has_aux=True)(state.params, part, key)

    if count == 1:
        gradients, metrics = of_part(0)
    else:
        filled = parts["segments"].reshape(count, -1).any(axis=1)
        gradients, metrics = jax.lax.fori_loop(
            0,
            jnp.max(filled * jnp.arange(count)) + 1,
            lambda index, total: jax.tree.map(jnp.add, total, of_part(index)),
            jax.tree.map(jnp.zeros_like, jax.eval_shape(of_part, 0)),
        )

    changes, moments = optimizer.transformation.update(gradients, state.optimizer, state.params)
    metrics |= task.scheduled_values(state.step, stage)
    segments = [parts[name] for name in parts if name.endswith("segments")]
    metrics[TOKENS] = jnp.stack([jnp.sum(each > 0) for each in segments]).sum()
    metrics["gradient_norm"] = optax.tree.norm(gradients)
    metrics["learning_rate"] = optimizer.learning_rate(state.step)
    return State(state.step + 1, optax.apply_updates(state.params, changes), moments), metrics


def update_in_turn(
    tasks: Sequence[Task],
    optimizer: Optimizer,
    seed: int,
    stage: Hashable,
    state: State,
    parts: Sequence[Batch],
) -> tuple[State, dict[str, jax.Array]]:
    """One step: an update on a task, then one on its alternate, if any, with its own moments."""
    if len(tasks) == 1:
        return update(tasks[0], optimizer, seed, stage, state, parts[0])
    moments, other_moments = state.optimizer
    first, metrics = update(
        tasks[0], optimizer, seed, stage, state._replace(optimizer=moments), parts[0]
    )
    between = State(state.step, first.params, other_moments)
    second, more = update(tasks[1], optimizer, seed ^ 2**31, None, between, parts[1])
    metrics[TOKENS] += more.pop(TOKENS)
    metrics |= {f"alternate_{name}": more[name] for name in more if name != "learning_rate"}
    return second._replace(optimizer=(first.optimizer, second.optimizer)), metrics


def several_updates(
    one: Callable[[State, Sequence[Batch]], tuple[State, dict[str, jax.Array]]],
    most: int,
    state: State,
    parts: Sequence[Batch],
    count: jax.Array,
) -> tuple[State, dict[str, jax.Array]]:
    """The first `count` of `most` steps, on batches joined along their parts. Metrics are [most].

    `count` is traced, so that one program runs every step, wherever the calls begin and end.
    """
    one = jax.jit(one)  # traced once, for the shapes and for the loop

    def parts_of(index: Any) -> Sequence[Batch]:
        return jax.tree.map(lambda x: x.reshape(most, -1, *x.shape[1:])[index], parts)

    def advance(index: jax.Array, carried: tuple[State, Any]) -> tuple[State, Any]:
        state, metrics = one(carried[0], parts_of(index))
        return state, jax.tree.map(lambda all_, new: all_.at[index].set(new), carried[1], metrics)

    _, shapes = jax.eval_shape(one, state, parts_of(0))
    history = jax.tree.map(lambda x: jnp.zeros(most, x.dtype), shapes)
    return jax.lax.fori_loop(0, count, advance, (state, history))
