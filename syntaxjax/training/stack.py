"""What the loop advances with each call: one run, or a stack of runs that share a program.

Every array of a stack has a first axis of runs. The step is one run's, under `jax.vmap`, so no
number of one run reaches another. Devices split that axis, and never talk to each other.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from syntaxjax.training.batch_workers import batch_maker, usual_workers
from syntaxjax.training.compiled import compile_once
from syntaxjax.training.mesh import place
from syntaxjax.training.train_step import Metrics, State
from syntaxjax.training.trainer import Trainer

#: A call's steps -> what `Trainer.call_arguments` gives.
ArgumentMaker = Callable[[range], tuple[Any, ...]]
#: (state, *`call_arguments`) -> the next state, and the metrics.
Update = Callable[..., tuple[State, Metrics]]

_RUNS = "runs"


class OneRun:
    """It has no axis of runs, and its trainer's mesh may split its rows and weights."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer

    def join(self, states: Iterable[State | None]) -> State | None:
        (state,) = states
        return state

    def state_of(self, state: State, index: int) -> State:
        return state

    def metrics_of_each(self, metrics: Metrics) -> list[dict[str, np.ndarray]]:
        return [jax.device_get(metrics)]

    def argument_maker(self) -> contextlib.AbstractContextManager[ArgumentMaker]:
        return contextlib.nullcontext(self._trainer.call_arguments)

    def compile(self, step: int) -> Update:
        trainer, mesh = self._trainer, self._trainer.mesh
        compiled = compile_once(trainer.trace(step), mesh.grid)
        constants = [place(array, mesh.replicated) for array in trainer.program(step).constants]

        def update(state: State, batch: Any, *inputs: Any) -> tuple[State, Metrics]:
            return compiled(state, constants, mesh.place_batch(batch), *inputs)

        return update


class Stack:
    """Runs whose trainers each have one device, and have the same `program_id` at each step."""

    def __init__(self, trainers: Sequence[Trainer], devices: Sequence[Any]) -> None:
        self._trainers = trainers
        self._runs_per_device = math.ceil(len(trainers) / len(devices))
        self.devices = devices[: math.ceil(len(trainers) / self._runs_per_device)]
        self._mesh = jax.sharding.Mesh(np.array(self.devices), (_RUNS,))
        self._by_run = jax.NamedSharding(self._mesh, jax.P(_RUNS))

    def _stacked(self, trees: Sequence[Any]) -> Any:
        """Copies of the last run fill the last device. Nothing reads what they give."""
        missing = self._runs_per_device * len(self.devices) - len(trees)
        return jax.tree.map(lambda *arrays: np.stack(arrays), *trees, *[trees[-1]] * missing)

    def join(self, states: Iterable[State | None]) -> State | None:
        """Another run's state stands in for that of one which could not start."""
        on_host = [jax.device_get(state) for state in states]  # one device may not hold them all
        if not (started := [state for state in on_host if state]):
            return None
        stacked = self._stacked([state or started[0] for state in on_host])
        return jax.device_put(stacked, self._by_run)

    def state_of(self, state: State, index: int) -> State:
        """One run's, where its own trainer would have it."""
        number, position = divmod(index, self._runs_per_device)

        def on_its_device(array: jax.Array) -> jax.Array:
            shards = array.addressable_shards
            return next(shard.data for shard in shards if shard.device == self.devices[number])

        own = _take(jax.tree.map(on_its_device, state), position)
        return jax.device_put(own, self._trainers[index].state_shardings)

    def metrics_of_each(self, metrics: Metrics) -> list[dict[str, np.ndarray]]:
        on_host = jax.device_get(metrics)
        return [
            {name: values[index] for name, values in on_host.items()}
            for index in range(len(self._trainers))
        ]

    @contextlib.contextmanager
    def argument_maker(self) -> Iterator[ArgumentMaker]:
        first = self._trainers[0]
        pipelines = [task.pipeline for trainer in self._trainers for task in trainer.tasks]
        workers = usual_workers(first.mesh.platform)
        with batch_maker(pipelines, first.updates_per_call, workers) as make_batches:

            def call_arguments(steps: range) -> tuple[Any, ...]:
                batches = iter(make_batches(steps))
                of_each = [
                    trainer.call_arguments(steps, [next(batches) for _ in trainer.tasks])
                    for trainer in self._trainers
                ]
                return self._stacked(of_each)

            yield call_arguments

    def trace(self, step: int) -> jax.stages.Traced:
        """The program for the losses that are on at `step`."""
        first = self._trainers[0]
        function, constants = first.program(step)
        runs = self._runs_per_device * len(self.devices)

        def stacked_shape(x: Any) -> jax.ShapeDtypeStruct:
            dtype = jax.dtypes.canonicalize_dtype(x.dtype)
            return jax.ShapeDtypeStruct((runs, *x.shape), dtype, sharding=self._by_run)

        def of_one_device(state: State, *arguments: Any) -> tuple[State, Metrics]:
            constants, batch, inputs, *count = arguments
            # All runs do as many steps. With a number for each, the loop would copy every state.
            same_count = [of_each[0] for of_each in count]
            of_one_run = jax.vmap(lambda *own: function(*own, *same_count))
            return of_one_run(state, constants, batch, inputs)

        by_run = jax.P(_RUNS)
        split = jax.shard_map(
            of_one_device, mesh=self._mesh, in_specs=by_run, out_specs=by_run, check_vma=False
        )
        jitted = jax.jit(
            split,
            out_shardings=self._by_run,
            donate_argnums=0,
            keep_unused=True,
            compiler_options=first.compiler_options,
        )
        example = first.state_shapes, constants, *first.call_arguments(range(step, step + 1))
        return jitted.trace(*jax.tree.map(stacked_shape, example))

    def compile(self, step: int) -> Update:
        compiled = compile_once(self.trace(step), self._mesh)
        of_each = [trainer.program(step).constants for trainer in self._trainers]
        constants = jax.device_put(self._stacked(of_each), self._by_run)

        def update(state: State, *arguments: Any) -> tuple[State, Metrics]:
            return compiled(state, constants, *jax.device_put(arguments, self._by_run))

        return update


@jax.jit
def _take(state: State, position: int) -> State:
    return jax.tree.map(lambda array: array[position], state)
