"""A run's state and its update, placed on a mesh."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from syntaxjax.models.architecture import Params
from syntaxjax.models.axes import WeightAxes
from syntaxjax.models.batch import Batch
from syntaxjax.training.costs import matmul_flops
from syntaxjax.training.mesh import Mesh
from syntaxjax.training.optimizer import Optimizer
from syntaxjax.training.task import Scheduled, Turn
from syntaxjax.training.update import State, StepInputs, several_updates, update, update_in_turn

# By default the CPU compiler drops optimisation barriers before it fuses operations, which is
# what the layers' barriers are there to prevent.
_CPU_OPTIONS = {"xla_disable_hlo_passes": "cse_barrier_expander"}


def _no_losses(step: int) -> Scheduled:
    return {}


@dataclasses.dataclass(frozen=True)
class Program:
    turns: Sequence[Turn]  # the main task, then any alternate
    optimizer: Optimizer
    seed: int
    mesh: Mesh
    schedule: Callable[[int], Scheduled] = _no_losses

    def _create(self, pretrained: Params, seed: Any) -> State:
        # Dropout folds the step into this seed's key; initialisation takes a number of its own.
        key = jax.random.fold_in(jax.random.key(seed), 2**31)
        params = self.turns[0].task.initial_params(key) | pretrained
        moments = self.optimizer.at_rate(0.0).init(params)
        return State(jnp.int32(0), params, (moments, moments) if len(self.turns) > 1 else moments)

    @functools.cached_property
    def _axes(self) -> WeightAxes:
        return self.turns[0].task.weight_axes()

    @functools.cached_property
    def state_shapes(self) -> State:
        """With their shardings."""
        return self.mesh.placed_shapes(jax.eval_shape(self._create, {}, np.uint32(0)), self._axes)

    @property
    def _state_shardings(self) -> State:
        return jax.tree.map(lambda leaf: leaf.sharding, self.state_shapes)

    @property
    def parameters(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.state_shapes.params))

    def first_state(self, pretrained: Params) -> State:
        """Made already split, so that no device ever holds more than its share."""
        create = jax.jit(self._create, out_shardings=self._state_shardings)
        return create(self.mesh.place_weights(pretrained, self._axes), np.uint32(self.seed))

    @functools.cached_property
    def batch_shapes(self) -> list[Batch]:
        """Each turn's, as `Mesh.place` gives them."""

        def in_parts(rows: Any, parts: int) -> jax.ShapeDtypeStruct:
            shape = parts, len(rows) // parts, *rows.shape[1:]
            dtype = jax.dtypes.canonicalize_dtype(rows.dtype)
            return jax.ShapeDtypeStruct(shape, dtype, sharding=self.mesh.by_row)

        return [
            {name: in_parts(rows, parts) for name, rows in task.batch(0).items()}
            for task, parts in self.turns
        ]

    def stage(self, step: int) -> Hashable:
        """Which losses are on. Steps of one stage share a compiled update."""
        return tuple((name, *values) for name, values in self.schedule(step).items())

    def inputs(self, step: int) -> StepInputs:
        rate = np.float32(self.optimizer.learning_rate(step))
        return StepInputs(np.uint32(self.seed), rate, jax.tree.map(np.float32, self.schedule(step)))

    def call_inputs(self, steps: range, most: int) -> tuple[Any, ...]:
        """What follows the state and the batches, in a call that runs `steps` of one stage."""
        if most == 1:
            return (self.inputs(steps.start),)
        filled = [self.inputs(min(steps.start + n, steps[-1])) for n in range(most)]
        return jax.tree.map(lambda *each: np.stack(each), *filled), np.int32(len(steps))

    def scheduled_values(self, step: int) -> dict[str, float]:
        """For the log."""
        values = {"learning_rate": self.optimizer.learning_rate(step)}
        for loss, numbers in self.schedule(step).items():
            values |= {f"{loss}_{name}": float(value) for name, value in numbers.items()}
        return values

    def flops(self, step: int) -> int:
        """Of one step's matmuls, over all devices, with padding and any recomputation."""
        state, total = jax.eval_shape(self._create, {}, np.uint32(0)), 0
        if len(self.turns) > 1:
            state = state._replace(optimizer=state.optimizer[0])
        inputs = self.inputs(step)
        for (task, parts), batch in zip(self.turns, self.batch_shapes, strict=True):
            one = {k: jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype) for k, x in batch.items()}
            traced = jax.make_jaxpr(functools.partial(update, task, self.optimizer))
            total += parts * matmul_flops(traced(state, one, inputs).jaxpr)
            inputs = inputs._replace(scheduled={})  # the losses are the main task's
        return total

    def traced_update(self, step: int, most: int = 1) -> Any:
        """That of `step`'s stage, for up to `most` steps in a call.

        It is compiled ahead of the call, so a batch of another shape is an error, not a wait.
        """
        tasks, mesh = [turn.task for turn in self.turns], self.mesh
        function: Any = functools.partial(update_in_turn, tasks, self.optimizer)
        if most > 1:
            function = functools.partial(several_updates, function)
        batches = jax.tree.map(
            lambda x: x.update(shape=(most * len(x), *x.shape[1:])), self.batch_shapes
        )
        shardings = self._state_shardings, mesh.replicated
        options = _CPU_OPTIONS if mesh.platform == "cpu" else None
        with mesh.tracing():
            jitted = jax.jit(
                function, out_shardings=shardings, donate_argnums=0, compiler_options=options
            )
            inputs = self.call_inputs(range(step, step + 1), most)
            return jitted.trace(self.state_shapes, batches, *inputs)
