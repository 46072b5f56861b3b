"""The trainer puts a task's state and batches on a mesh, and compiles its train and eval steps."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from syntaxjax.models import cpu_kernels
from syntaxjax.models.architecture import Params
from syntaxjax.models.batch import Batch, HostBatch
from syntaxjax.models.sharding import WeightAxes
from syntaxjax.training.data import Pipeline
from syntaxjax.training.mesh import Mesh
from syntaxjax.training.optimizer import Optimizer
from syntaxjax.training.train_step import (
    TOKENS,
    Metrics,
    State,
    StepInputs,
    Task,
    new_state,
    several_steps,
    train_step,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trainer:
    task: Task
    optimizer: Optimizer
    seed: int
    mesh: Mesh
    loss_schedule: Callable[[int], Mapping[str, Mapping[str, float]]] = lambda step: {}
    updates_per_call: int = 1  # at most

    #: Training stops if one of these metrics is not finite.
    must_be_finite: ClassVar[tuple[str, ...]] = ("loss", "gradient_norm")

    @property
    def tasks(self) -> list[Task]:
        return [self.task]

    # The state

    def initial_state(self, pretrained: Params) -> State:
        """Made already split over the mesh. `pretrained` replaces top-level entries."""
        create = jax.jit(self._create_state, out_shardings=self._state_shardings)
        return create(self.mesh.place_weights(pretrained, self._axes), np.uint32(self.seed))

    def _create_state(self, pretrained: Params, seed: np.uint32) -> State:
        # Dropout folds the step into this seed's key; initialisation takes a number of its own.
        key = jax.random.fold_in(jax.random.key(seed), 2**31)
        return new_state(self.optimizer, self.task.initial_params(key) | pretrained)

    @functools.cached_property
    def _axes(self) -> WeightAxes:
        return self.task.weight_axes()

    @functools.cached_property
    def state_shapes(self) -> State:
        """With their shardings."""
        shapes = jax.eval_shape(self._create_state, {}, np.uint32(0))
        return self.mesh.placed_shapes(shapes, self._axes)

    @property
    def _state_shardings(self) -> State:
        return jax.tree.map(lambda leaf: leaf.sharding, self.state_shapes)

    @property
    def parameter_count(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.state_shapes.params))

    def weights(self, state: State) -> Params:
        """What is saved as the model, and measured: the moving average, if one is kept."""
        return self.optimizer.average(state.ema_state, int(state.step)) or state.params

    # The inputs of a step

    def batch(self, step: int) -> Any:
        """What `step_fn` reads, still on the host. Arrays are [microbatches, rows, ...]."""
        return self._microbatches(self.task.pipeline, step)

    def _microbatches(self, pipeline: Pipeline, step: int) -> HostBatch:
        count = pipeline.microbatches
        local_rows = functools.partial(self.mesh.local_rows, microbatches=count)
        batch = pipeline.batch(step, local_rows if jax.process_count() > 1 else None)
        return {name: rows.reshape(count, -1, *rows.shape[1:]) for name, rows in batch.items()}

    def inputs(self, step: int) -> StepInputs:
        return StepInputs(
            seed=np.uint32(self.seed),
            learning_rate=np.float32(self.optimizer.learning_rate(step)),
            scheduled=jax.tree.map(np.float32, self.loss_schedule(step)),
        )

    def call_arguments(self, steps: range) -> tuple[Any, ...]:
        """The batch and what follows it, for the compiled call that runs `steps`."""
        if self.updates_per_call == 1:
            return self.batch(steps.start), self.inputs(steps.start)
        batches, inputs = list(map(self.batch, steps)), list(map(self.inputs, steps))
        unused = self.updates_per_call - len(steps)  # they fill the shape, and are not run
        return (
            jax.tree.map(lambda *x: np.concatenate(x), *batches, *batches[-1:] * unused),
            jax.tree.map(lambda *x: np.stack(x), *inputs, *inputs[-1:] * unused),
            np.int32(len(steps)),
        )

    def scheduled_values(self, step: int) -> dict[str, float]:
        """For the log."""
        values = {"learning_rate": self.optimizer.learning_rate(step)}
        for loss, numbers in self.loss_schedule(step).items():
            values |= {f"{loss}_{name}": float(value) for name, value in numbers.items()}
        return values

    # The compiled step

    def step_fn(self, state: State, batch: Any, inputs: StepInputs) -> tuple[State, Metrics]:
        return train_step(self.task, self.optimizer, state, batch, inputs)

    def active_losses(self, step: int) -> Hashable:
        """Steps at which the same losses are on share a compiled program."""
        return tuple((name, *values) for name, values in self.loss_schedule(step).items())

    def trace(self, step: int) -> jax.stages.Traced:
        """The program for the losses that are on at `step`.

        It is compiled ahead of the call, so a batch of another shape is an error, not a wait.
        """
        function: Callable[..., tuple[State, Metrics]] = self.step_fn
        if self.updates_per_call > 1:
            function = functools.partial(several_steps, function)
        batch, *inputs = self.call_arguments(range(step, step + 1))
        options = cpu_kernels.COMPILER_OPTIONS if self.mesh.platform == "cpu" else None
        with self.mesh.tracing():
            jitted = jax.jit(
                function,
                out_shardings=(self._state_shardings, self.mesh.replicated),
                donate_argnums=0,
                compiler_options=options,
            )
            return jitted.trace(self.state_shapes, self.mesh.batch_shapes(batch), *inputs)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AlternatingTrainer(Trainer):
    """STEP's: each update is followed by one on another task, which has its own optimiser state."""

    alternate: Task

    must_be_finite = (*Trainer.must_be_finite, "alternate_loss", "alternate_gradient_norm")

    @property
    def tasks(self) -> list[Task]:
        return [self.task, self.alternate]

    def _create_state(self, pretrained: Params, seed: np.uint32) -> State:
        state = super()._create_state(pretrained, seed)
        return state._replace(opt_state=(state.opt_state, state.opt_state))

    def batch(self, step: int) -> Any:
        return [self._microbatches(task.pipeline, step) for task in self.tasks]

    def step_fn(self, state: State, batch: Any, inputs: StepInputs) -> tuple[State, Metrics]:
        main_opt_state, alternate_opt_state = state.opt_state
        main, metrics = super().step_fn(state._replace(opt_state=main_opt_state), batch[0], inputs)

        # The step's number and the moving average advance once, with the second update.
        between = state._replace(params=main.params, opt_state=alternate_opt_state)
        inputs = inputs._replace(seed=inputs.seed ^ np.uint32(2**31), scheduled={})
        last, more = train_step(self.alternate, self.optimizer, between, batch[1], inputs)

        metrics[TOKENS] += more.pop(TOKENS)
        metrics |= {f"alternate_{name}": value for name, value in more.items()}
        return last._replace(opt_state=(main.opt_state, last.opt_state)), metrics


def held_out_loss(
    trainer: Trainer, batches: Callable[[], Iterable[HostBatch]]
) -> Callable[[int, Params], Iterator[dict[str, float]]]:
    """For a `Callback`: the task's own terms, without dropout, each divided once by all targets."""
    task, mesh = trainer.task, trainer.mesh

    @functools.partial(jax.jit, out_shardings=mesh.replicated)
    def totals(params: Params, batch: Batch) -> tuple[dict[str, jax.Array], jax.Array]:
        """Each term's total and divisor, and the number of labels."""
        terms = task.loss_terms(params, batch, step=jnp.int32(0), key=None, scheduled={})
        sums = {name: jnp.float32([term.total, term.divisor]) for name, term in terms.items()}
        return sums, jnp.sum(batch["labels"] >= 0)

    # Compiled now, so that a resumed run does not pause to compile later.
    with mesh.tracing():
        first = mesh.place_rows(next(iter(batches())))
        compiled = totals.lower(trainer.state_shapes.params, first).compile()

    def evaluate(step: int, params: Params) -> Iterator[dict[str, float]]:
        sums: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(2))
        targets = 0
        started = (compiled(params, mesh.place_rows(batch)) for batch in batches())
        # Each batch is read after the next has started, so that host and device work at once.
        for result, _ in itertools.pairwise(itertools.chain(started, [None])):
            of_batch, count = jax.device_get(result)
            targets += int(count)
            for name, values in of_batch.items():
                sums[name] += values
        if targets:
            means = {f"dev_{name}": float(total / n) for name, (total, n) in sums.items() if n}
            yield means | {"dev_targets": targets}

    return evaluate
