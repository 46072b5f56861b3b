"""A run's state and its update, placed on a mesh."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from syntaxjax.layers.transformer import Params
from syntaxjax.training.costs import matmul_flops
from syntaxjax.training.mesh import Mesh
from syntaxjax.training.optimizer import Optimizer
from syntaxjax.training.task import Batch, Task
from syntaxjax.training.update import State, several_updates, update, update_in_turn


class Turn(NamedTuple):
    """A task that gets one update in each step."""

    task: Task
    accumulate: int = 1


@dataclasses.dataclass(frozen=True)
class Program:
    turns: Sequence[Turn]  # the main task, then any alternate
    optimizer: Optimizer
    seed: int
    mesh: Mesh

    def _create(self, pretrained: Params) -> State:
        # Dropout folds the step into this seed's key; initialisation takes a number of its own.
        key = jax.random.fold_in(jax.random.key(self.seed), 2**31)
        params = self.turns[0].task.initial_params(key) | pretrained
        moments = self.optimizer.transformation.init(params)
        return State(jnp.int32(0), params, (moments, moments) if len(self.turns) > 1 else moments)

    @functools.cached_property
    def state_shapes(self) -> State:
        """With their shardings."""
        return self.mesh.placed_shapes(jax.eval_shape(self._create, {}))

    @property
    def parameters(self) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(self.state_shapes.params))

    def first_state(self, pretrained: Params) -> State:
        """Made already split, so that no device ever holds more than its share."""
        create = jax.jit(self._create, out_shardings=self.mesh.shardings(self.state_shapes))
        return create(self.mesh.place_weights(pretrained))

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

    def flops(self, stage: Hashable) -> int:
        """Of one step's matrix products, over all devices, with padding and any recomputation."""
        state, total = jax.eval_shape(self._create, {}), 0
        if len(self.turns) > 1:
            state = state._replace(optimizer=state.optimizer[0])
        for (task, parts), batch in zip(self.turns, self.batch_shapes, strict=True):
            one = {k: jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype) for k, x in batch.items()}
            step = functools.partial(update, task, self.optimizer, self.seed, stage)
            total += parts * matmul_flops(jax.make_jaxpr(step)(state, one).jaxpr)
        return total

    def traced_update(self, stage: Hashable, most: int = 1) -> Any:
        """Compiled ahead of the call, so a batch of another shape is an error, not a wait.

        With `most` above 1 it takes that many steps' batches, and the count of those to run.
        """
        tasks, mesh = [turn.task for turn in self.turns], self.mesh
        step: Any = functools.partial(update_in_turn, tasks, self.optimizer, self.seed, stage)
        arguments: list[Any] = [
            jax.tree.map(lambda x: x.update(shape=(most * len(x), *x.shape[1:])), self.batch_shapes)
        ]
        if most > 1:
            step = functools.partial(several_updates, step, most)
            arguments.append(jax.ShapeDtypeStruct((), jnp.int32))
        shardings = mesh.shardings(self.state_shapes), mesh.replicated
        with mesh.tracing():
            jitted = jax.jit(step, out_shardings=shardings, donate_argnums=0)
            return jitted.trace(self.state_shapes, *arguments)
