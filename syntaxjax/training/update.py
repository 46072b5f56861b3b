"""The state, and the pure update that every task shares."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from syntaxjax.losses.base import LossTerm
from syntaxjax.models.architecture import Params
from syntaxjax.models.batch import Batch
from syntaxjax.training.optimizer import Averaged, Optimizer
from syntaxjax.training.task import Scheduled, Task

#: The metric that counts a step's tokens, without padding. It is not logged.
TOKENS = "_tokens"

Metrics = dict[str, jax.Array]


class State(NamedTuple):
    step: jax.Array  # finished updates
    params: Params
    optimizer: Any

    @property
    def weights(self) -> Params:
        """What is saved as the model, and measured: the average, if one is kept."""
        # With two tasks in turn, each has moments of its own, and the second's are the newer.
        for moments in (self.optimizer, self.optimizer[-1]):
            if isinstance(moments, Averaged):
                return moments.average
        return self.params


class StepInputs(NamedTuple):
    """What differs between seeds and arms. As inputs, they let those share one compilation."""

    seed: Any
    learning_rate: Any
    scheduled: Scheduled


def update(
    task: Task, optimizer: Optimizer, state: State, parts: Batch, inputs: StepInputs
) -> tuple[State, Metrics]:
    """One step on a batch of shape [parts, rows, ...], whose parts are run one after another."""
    count = len(parts["segments"])
    keys = jax.random.split(jax.random.fold_in(jax.random.key(inputs.seed), state.step), count)

    def terms_of(params: Params, part: Batch, key: jax.Array) -> dict[str, LossTerm]:
        return task.loss_terms(params, part, state.step, key, inputs.scheduled)

    def divisors_of(part: Batch, key: jax.Array) -> dict[str, Any]:
        return {name: term.divisor for name, term in terms_of(state.params, part, key).items()}

    # Divisors depend on the batch alone, so the compiler removes the model from this pass.
    divisors = jax.tree.map(jnp.sum, jax.vmap(divisors_of)(parts, keys)) if count > 1 else None

    def gradients_of(index: Any) -> tuple[Params, Metrics]:
        part, key = jax.tree.map(lambda x: x[index], (parts, keys))
        loss = lambda params: weighted_sum(terms_of(params, part, key), divisors)  # noqa: E731
        return jax.grad(loss, has_aux=True)(state.params)

    gradients, metrics = _sum_over_parts(gradients_of, parts)
    transformation = optimizer.at_rate(inputs.learning_rate)
    changes, moments = transformation.update(gradients, state.optimizer, state.params)
    segments = [parts[name] for name in parts if name.endswith("segments")]
    metrics[TOKENS] = jnp.stack([jnp.sum(each > 0) for each in segments]).sum()
    metrics["gradient_norm"] = optax.tree.norm(gradients)
    return State(state.step + 1, optax.apply_updates(state.params, changes), moments), metrics


def weighted_sum(
    terms: Mapping[str, LossTerm], divisors: Mapping[str, Any] | None = None
) -> tuple[jax.Array, Metrics]:
    """The loss, and each term's quotient. `divisors` are the whole batch's, if this is a part."""
    loss, metrics = jnp.float32(0), {}
    for name, term in terms.items():
        divisor = term.divisor if divisors is None else divisors[name]
        divisor = 1 if divisor is None else divisor
        metrics[name] = jnp.where(divisor == 0, 0, term.total / jnp.where(divisor == 0, 1, divisor))
        if term.weight is not None:
            loss += term.weight * metrics[name]
    return loss, {"loss": loss, **metrics}


def _sum_over_parts(of_part: Callable[[Any], Any], parts: Batch) -> Any:
    """Parts at the end that are all padding are not run."""
    count = len(parts["segments"])
    if count == 1:
        return of_part(0)
    is_filled = parts["segments"].reshape(count, -1).any(axis=1)
    return jax.lax.fori_loop(
        0,
        jnp.max(is_filled * jnp.arange(count)) + 1,
        lambda index, total: jax.tree.map(jnp.add, total, of_part(index)),
        jax.tree.map(jnp.zeros_like, jax.eval_shape(of_part, 0)),
    )


def update_in_turn(
    tasks: Sequence[Task],
    optimizer: Optimizer,
    state: State,
    parts: Sequence[Batch],
    inputs: StepInputs,
) -> tuple[State, Metrics]:
    """One step: an update on a task, then one on its alternate, if any, with its own moments."""
    if len(tasks) == 1:
        return update(tasks[0], optimizer, state, parts[0], inputs)
    moments, other_moments = state.optimizer
    first, metrics = update(
        tasks[0], optimizer, state._replace(optimizer=moments), parts[0], inputs
    )
    between = State(state.step, first.params, other_moments)
    other_inputs = StepInputs(inputs.seed ^ jnp.uint32(2**31), inputs.learning_rate, {})
    second, more = update(tasks[1], optimizer, between, parts[1], other_inputs)
    metrics[TOKENS] += more.pop(TOKENS)
    metrics |= {f"alternate_{name}": value for name, value in more.items()}
    return second._replace(optimizer=(first.optimizer, second.optimizer)), metrics


def several_updates(
    one: Callable[[State, Sequence[Batch], StepInputs], tuple[State, Metrics]],
    state: State,
    parts: Sequence[Batch],
    inputs: StepInputs,
    count: jax.Array,
) -> tuple[State, Metrics]:
    """The first `count` of N steps. Inputs and metrics are [N]; batches are joined by their parts.

    `count` is traced, so that one program runs every step, wherever the calls begin and end.
    """
    one, most = jax.jit(one), len(inputs.seed)  # traced once, for the shapes and for the loop

    def of_step(index: Any) -> tuple[Sequence[Batch], StepInputs]:
        batches = jax.tree.map(lambda x: x.reshape(most, -1, *x.shape[1:])[index], parts)
        return batches, jax.tree.map(lambda x: x[index], inputs)

    def advance(index: jax.Array, carried: tuple[State, Any]) -> tuple[State, Any]:
        state, metrics = one(carried[0], *of_step(index))
        return state, jax.tree.map(lambda all_, new: all_.at[index].set(new), carried[1], metrics)

    _, shapes = jax.eval_shape(one, state, *of_step(0))
    history = jax.tree.map(lambda x: jnp.zeros(most, x.dtype), shapes)
    return jax.lax.fori_loop(0, count, advance, (state, history))
