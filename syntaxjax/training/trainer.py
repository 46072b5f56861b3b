"""The trainer puts a task's state and batches on a mesh, and compiles its train and eval steps."""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from syntaxjax.models import cpu_kernels
from syntaxjax.models.architecture import Params
from syntaxjax.models.batch import Batch, HostBatch
from syntaxjax.models.sharding import WeightAxes
from syntaxjax.training.compiled import compile_once, program_id, shared_traces
from syntaxjax.training.constants import with_constants_as_inputs
from syntaxjax.training.data import batches_of_call
from syntaxjax.training.logs import JACKKNIFE_GROUPS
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

Result = TypeVar("Result")

_HELD_OUT_BYTES = 2**23


class Program(NamedTuple):
    """What one call runs: `function(state, constants, *call_arguments)`."""

    function: Callable[..., tuple[State, Metrics]]
    constants: list[np.ndarray]  # the arrays that the model and the losses close over


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trainer:
    task: Task
    optimizer: Optimizer
    seed: int
    mesh: Mesh
    loss_schedule: Callable[[int], Mapping[str, Mapping[str, float]]] = lambda step: {}
    updates_per_call: int = 1  # at most
    #: Trainers that are known to differ in their seed alone have one key, and share their traces.
    sharing_key: Hashable = None

    #: Training stops if one of these metrics is not finite.
    must_be_finite: ClassVar[tuple[str, ...]] = ("loss", "gradient_norm")

    @property
    def tasks(self) -> list[Task]:
        return [self.task]

    def traced_once(self, name: Hashable, trace: Callable[[], Result]) -> Result:
        """What `trace` gave when this trainer, or one with its key, first asked under `name`."""
        if name not in self._traces:
            self._traces[name] = trace()
        return self._traces[name]

    @functools.cached_property
    def _traces(self) -> dict[Hashable, Any]:
        if self.sharing_key is None:
            return {}
        # A run is fitted to its devices after it has got its key.
        return shared_traces((self.sharing_key, *(task.architecture for task in self.tasks)))

    # The state

    def initial_state(self, pretrained: Params) -> State:
        """Made already split over the mesh. `pretrained` replaces top-level entries."""
        create = jax.jit(self._jitted_create, out_shardings=self.state_shardings, keep_unused=True)
        arguments = self.mesh.place_weights(pretrained, self._axes), np.uint32(self.seed)
        name = "initial state", jax.tree.structure(pretrained)
        traced = self.traced_once(name, lambda: create.trace(*arguments))
        return compile_once(traced, self.mesh.grid)(*arguments)

    def _create_state(self, pretrained: Params, seed: np.uint32) -> State:
        # Dropout folds the step into this seed's key; initialisation takes a number of its own.
        key = jax.random.fold_in(jax.random.key(seed), 2**31)
        return new_state(self.optimizer, self.task.initial_params(key) | pretrained)

    @functools.cached_property
    def _jitted_create(self) -> Callable[[Params, np.uint32], State]:
        """`_create_state`, traced once for the shapes and for the arrays."""
        return jax.jit(self._create_state)

    @functools.cached_property
    def _axes(self) -> WeightAxes:
        return self.task.weight_axes()

    @functools.cached_property
    def state_shapes(self) -> State:
        """With their shardings."""
        trace = functools.partial(jax.eval_shape, self._jitted_create, {}, np.uint32(0))
        return self.mesh.placed_shapes(self.traced_once("state", trace), self._axes)

    @property
    def state_shardings(self) -> State:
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
        return self.combine_batches(self._batches_by_task(range(step, step + 1), updates=1))

    def _batches_by_task(self, steps: range, updates: int) -> list[HostBatch]:
        batches = []
        for pipeline in (task.pipeline for task in self.tasks):
            local_rows = functools.partial(self.mesh.local_rows, microbatches=pipeline.microbatches)
            of_this_host = local_rows if jax.process_count() > 1 else None
            batches.append(batches_of_call(pipeline, steps, updates, of_this_host))
        return batches

    def combine_batches(self, by_task: Sequence[HostBatch]) -> Any:
        return by_task[0]

    def inputs(self, step: int) -> StepInputs:
        return StepInputs(
            seed=np.uint32(self.seed),
            learning_rate=np.float32(self.optimizer.learning_rate(step)),
            scheduled=jax.tree.map(np.float32, self.loss_schedule(step)),
        )

    def call_arguments(self, steps: range, by_task: Sequence[HostBatch] = ()) -> tuple[Any, ...]:
        """The batch and what follows it, for the compiled call that runs `steps`.

        `by_task` is each task's `batches_of_call`, if those have been made elsewhere.
        """
        batch = self.combine_batches(by_task or self._batches_by_task(steps, self.updates_per_call))
        if self.updates_per_call == 1:
            return batch, self.inputs(steps.start)
        inputs = list(map(self.inputs, steps))
        inputs += inputs[-1:] * (self.updates_per_call - len(steps))  # these are not run
        return batch, jax.tree.map(lambda *x: np.array(x), *inputs), np.int32(len(steps))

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

    def program(self, step: int) -> Program:
        """For the losses that are on at `step`."""
        name = "program", self.active_losses(step)
        return self.traced_once(name, lambda: self._new_program(step))

    def _new_program(self, step: int) -> Program:
        # On one device the layers need no mesh, and a stack will give the step a mesh of its own.
        with self.mesh.tracing() if self.mesh.size > 1 else contextlib.nullcontext():
            example = self.state_shapes, self.mesh.batch_shapes(self.batch(step)), self.inputs(step)
            one_step, constants = with_constants_as_inputs(self.step_fn, *example)
        is_one_step = self.updates_per_call == 1  # the program may outlive this trainer's data

        def function(state: State, constants: Any, *arguments: Any) -> tuple[State, Metrics]:
            step_fn = functools.partial(one_step, constants)
            if is_one_step:
                return step_fn(state, *arguments)
            return several_steps(step_fn, state, *arguments)

        return Program(function, constants)

    @property
    def compiler_options(self) -> dict[str, Any] | None:
        return cpu_kernels.COMPILER_OPTIONS if self.mesh.platform == "cpu" else None

    def trace(self, step: int) -> jax.stages.Traced:
        """The program for the losses that are on at `step`, on this run's mesh.

        It is compiled ahead of the call, so a batch of another shape is an error, not a wait.
        """
        return self.traced_once(("step", self.active_losses(step)), lambda: self._new_trace(step))

    def _new_trace(self, step: int) -> jax.stages.Traced:
        function, constants = self.program(step)
        whole = [
            jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=self.mesh.replicated) for x in constants
        ]
        batch, *inputs = self.call_arguments(range(step, step + 1))
        with self.mesh.tracing():
            jitted = jax.jit(
                function,
                out_shardings=(self.state_shardings, self.mesh.replicated),
                donate_argnums=0,
                keep_unused=True,
                compiler_options=self.compiler_options,
            )
            return jitted.trace(self.state_shapes, whole, self.mesh.batch_shapes(batch), *inputs)

    def program_id(self, step: int) -> Hashable:
        """Equal for trainers whose programs at `step` differ in nothing but their inputs."""
        return program_id(self.trace(step).lower())

    def first_steps_of_programs(self, steps: range) -> list[int]:
        """For each set of losses that is on during `steps`, the first step at which it is."""
        return sorted({self.active_losses(step): step for step in reversed(steps)}.values())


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

    def combine_batches(self, by_task: Sequence[HostBatch]) -> Any:
        return list(by_task)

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


class HeldOutLoss(NamedTuple):
    line: dict[str, float]  # for the log; empty if there are no targets
    #: [groups, 2]: the cross-entropy's total and divisor in each group of rows. They say how much
    #: the loss depends on the choice of text.
    groups: np.ndarray


def held_out_loss(
    trainer: Trainer, batches: Callable[[], Iterable[HostBatch]]
) -> Callable[[Params], HeldOutLoss]:
    """The task's own terms, without dropout, each divided once by all targets."""
    task, mesh = trainer.task, trainer.mesh

    @functools.partial(jax.jit, out_shardings=mesh.replicated, keep_unused=True)
    def totals(params: Params, batch: Batch) -> tuple[dict[str, jax.Array], jax.Array, jax.Array]:
        """Each term's total and divisor; the cross-entropy's by row; and the number of labels."""

        def with_rows_scaled(scale: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
            scaled: Batch = {**batch, "row_weights": scale * batch.get("row_weights", 1.0)}
            terms = task.loss_terms(params, scaled, step=jnp.int32(0), key=None, scheduled={})
            sums = {name: jnp.float32([term.total, term.divisor]) for name, term in terms.items()}
            return sums.get("cross_entropy", jnp.zeros(2)), sums

        # A sum's derivative by a row's scale is that row's part. The network does not depend on
        # the scale, so this needs no backward pass through it.
        by_row, sums = jax.jacrev(with_rows_scaled, has_aux=True)(jnp.ones(len(batch["labels"])))
        return sums, by_row.T, jnp.sum(batch["labels"] >= 0)

    # Compiled now, so that a resumed run does not pause to compile later.
    with mesh.tracing():
        first = mesh.place_rows(next(iter(batches())))
        trace = functools.partial(totals.trace, trainer.state_shapes.params, first)
        name = "held out", *(rows.shape for rows in jax.tree.leaves(first))
        compiled = compile_once(trainer.traced_once(name, trace), mesh.grid)

    # Labelling the rows takes longer than an accelerator takes to score them, so a few are kept.
    most = _HELD_OUT_BYTES // sum(rows.nbytes for rows in jax.tree.leaves(first))
    kept = list(itertools.islice(batches(), most + 1))
    if len(kept) > most:
        kept = []

    def evaluate(params: Params) -> HeldOutLoss:
        sums: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(2))
        rows, targets = [], 0
        started = (compiled(params, mesh.place_rows(batch)) for batch in kept or batches())
        # Each batch is read after the next has started, so that host and device work at once.
        for result, _ in itertools.pairwise(itertools.chain(started, [None])):
            of_batch, by_row, count = jax.device_get(result)
            targets += int(count)
            rows.append(by_row[by_row[:, 1] > 0])
            for name, values in of_batch.items():
                sums[name] += values
        means = {f"dev_{name}": float(total / n) for name, (total, n) in sums.items() if n}
        scored = np.concatenate(rows, dtype=np.float64)
        count = min(JACKKNIFE_GROUPS, len(scored))
        groups = [scored[n::count].sum(axis=0) for n in range(count)]
        line = means | {"dev_targets": targets} if targets else {}
        return HeldOutLoss(line, np.reshape(groups, (-1, 2)))

    return evaluate
