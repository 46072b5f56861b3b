"""The train step: a pure function from a state and a batch to the next state and metrics."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from syntaxjax.losses.base import LossTerm
from syntaxjax.losses.combined import Losses
from syntaxjax.models.architecture import Architecture, Params
from syntaxjax.models.batch import Batch, count_tokens
from syntaxjax.models.networks import initial_params, weight_axes
from syntaxjax.models.sharding import WeightAxes
from syntaxjax.training.data import Pipeline
from syntaxjax.training.microbatches import split_exactly
from syntaxjax.training.optimizer import Optimizer

#: The metric that counts a step's tokens, without padding. It is not logged.
TOKENS = "_tokens"

Metrics = dict[str, jax.Array]
#: For each loss that is on at a step, its numbers by name, such as its weight.
Scheduled = Mapping[str, Mapping[str, ArrayLike]]


@dataclasses.dataclass(frozen=True)
class Task:
    """What is trained: a network with its loss, and the pipeline that feeds it."""

    pipeline: Pipeline
    architecture: Architecture
    losses: Losses = dataclasses.field(default_factory=Losses, kw_only=True)

    def initial_params(self, key: jax.Array) -> Params:
        return initial_params(self.architecture, key) | self.losses.initial_params(key)

    def weight_axes(self) -> WeightAxes:
        return weight_axes(self.architecture)

    def loss_terms(
        self,
        params: Params,
        batch: Batch,
        step: jax.Array,
        key: jax.Array | None,
        scheduled: Scheduled,
    ) -> dict[str, LossTerm]:
        """`key` seeds dropout, and is None in evaluation."""
        raise NotImplementedError


class State(NamedTuple):
    step: jax.Array  # finished updates
    params: Params
    opt_state: optax.OptState
    ema_state: optax.OptState  # of the weights' moving average; empty if none is kept


class StepInputs(NamedTuple):
    """What differs between seeds and arms. As inputs, they let those share one compilation."""

    seed: Any
    learning_rate: Any
    scheduled: Scheduled


def new_state(optimizer: Optimizer, params: Params) -> State:
    return State(jnp.int32(0), params, optimizer.tx.init(params), optimizer.ema.init(params))


def train_step(
    task: Task, optimizer: Optimizer, state: State, batch: Batch, inputs: StepInputs
) -> tuple[State, Metrics]:
    """One update, on a batch whose arrays are [microbatches, rows, ...]."""
    step_key = jax.random.fold_in(jax.random.key(inputs.seed), state.step)
    keys = jax.random.split(step_key, len(batch["segments"]))
    batch, keys = split_exactly(batch, keys, task.architecture.microbatches)

    def loss_terms(params: Params, microbatch: Batch, key: jax.Array) -> dict[str, LossTerm]:
        return task.loss_terms(params, microbatch, state.step, key, inputs.scheduled)

    grads, metrics = accumulate_gradients(loss_terms, state.params, batch, keys)
    updates, opt_state = optimizer.tx.update(grads, state.opt_state, state.params)
    params = optax.apply_updates(state.params, optax.tree.scale(inputs.learning_rate, updates))
    _, ema_state = optimizer.ema.update(params, state.ema_state)

    metrics |= {"gradient_norm": optax.tree.norm(grads), TOKENS: count_tokens(batch)}
    return State(state.step + 1, params, opt_state, ema_state), metrics


def accumulate_gradients(
    loss_terms: Callable[[Params, Batch, jax.Array], dict[str, LossTerm]],
    params: Params,
    batch: Batch,
    keys: jax.Array,
) -> tuple[Params, Metrics]:
    """The whole batch's gradients and metrics, from one microbatch at a time.

    Each term is divided by the whole batch's divisor, so the split does not change the result.
    """
    count = len(keys)

    def divisors_of(microbatch: Batch, key: jax.Array) -> dict[str, ArrayLike | None]:
        return {name: term.divisor for name, term in loss_terms(params, microbatch, key).items()}

    # Divisors depend on the batch alone, so the compiler removes the model from this pass.
    divisors = jax.tree.map(jnp.sum, jax.vmap(divisors_of)(batch, keys)) if count > 1 else None

    def loss_fn(params: Params, microbatch: Batch, key: jax.Array) -> tuple[jax.Array, Metrics]:
        return weighted_sum(loss_terms(params, microbatch, key), divisors)

    def grad_fn(index: ArrayLike) -> tuple[Params, Metrics]:
        microbatch, key = jax.tree.map(lambda x: x[index], (batch, keys))
        return jax.grad(loss_fn, has_aux=True)(params, microbatch, key)

    if count == 1:
        return grad_fn(0)
    # Microbatches at the end that are all padding are not run.
    is_filled = batch["segments"].reshape(count, -1).any(axis=1)
    end = jnp.max(is_filled * jnp.arange(count)) + 1
    zeros = optax.tree.zeros_like(jax.eval_shape(grad_fn, 0))
    return jax.lax.fori_loop(0, end, lambda i, total: optax.tree.add(total, grad_fn(i)), zeros)


def weighted_sum(
    terms: Mapping[str, LossTerm], divisors: Mapping[str, ArrayLike | None] | None = None
) -> tuple[jax.Array, Metrics]:
    """The loss, and each term's total / divisor. `divisors` replace the terms' own."""
    loss, metrics = jnp.float32(0), {}
    for name, term in terms.items():
        divisor = term.divisor if divisors is None else divisors[name]
        divisor = 1 if divisor is None else divisor
        metrics[name] = jnp.where(divisor == 0, 0, term.total / jnp.where(divisor == 0, 1, divisor))
        if term.weight is not None:
            loss += term.weight * metrics[name]
    return loss, {"loss": loss, **metrics}


def several_steps(
    step_fn: Callable[[State, Batch, StepInputs], tuple[State, Metrics]],
    state: State,
    batches: Batch,
    inputs: StepInputs,
    count: jax.Array,
) -> tuple[State, Metrics]:
    """The first `count` of N steps, in one dispatch.

    Inputs and metrics are [N], and batches [N x microbatches, rows, ...]. `count` is traced, so
    that one program runs every step, wherever the calls begin and end.
    """
    step_fn = jax.jit(step_fn)  # traced once, for the shapes and for the loop
    steps = len(inputs.seed)

    def arguments(index: ArrayLike) -> tuple[Batch, StepInputs]:
        batch = jax.tree.map(lambda x: x.reshape(steps, -1, *x.shape[1:])[index], batches)
        return batch, jax.tree.map(lambda x: x[index], inputs)

    def advance(index: jax.Array, carry: tuple[State, Metrics]) -> tuple[State, Metrics]:
        state, history = carry
        state, metrics = step_fn(state, *arguments(index))
        return state, {name: history[name].at[index].set(metrics[name]) for name in history}

    _, shapes = jax.eval_shape(step_fn, state, *arguments(0))
    history = {name: jnp.zeros(steps, shape.dtype) for name, shape in shapes.items()}
    return jax.lax.fori_loop(0, count, advance, (state, history))
