"""The training loop: start or resume, update, log, watch, save."""

import contextlib
import dataclasses
import functools
import logging
import math
import sys
import time
from collections.abc import (
    Callable,
    Collection,
    Container,
    Generator,
    Hashable,
    Iterable,
    Iterator,
    Sequence,
)
from pathlib import Path
from typing import Any, NamedTuple

import grain
import jax
import numpy as np
from tqdm.auto import tqdm

from syntaxjax.errors import UserError
from syntaxjax.layers.transformer import Params
from syntaxjax.training import checkpoints, hosts
from syntaxjax.training.mesh import Mesh
from syntaxjax.training.metrics_log import open_log
from syntaxjax.training.optimizer import Optimizer
from syntaxjax.training.program import Program, Turn
from syntaxjax.training.stopping import stop_requests
from syntaxjax.training.task import Task
from syntaxjax.training.update import TOKENS, State

log = logging.getLogger(__name__)

_PREFETCH = grain.ReadOptions(num_threads=1, prefetch_buffer_size=8)


class Monitor(NamedTuple):
    """Something that looks at the parameters after certain steps, and gives lines for the log."""

    steps: Container[int]
    look: Callable[[int, Params], Iterable[dict[str, Any]]]


@dataclasses.dataclass(frozen=True)
class Plan:
    steps: int
    seed: int
    log_every: int
    checkpoint_steps: Container[int]  # the last step is always saved
    accumulate: int = 1
    keep_state: Collection[int] = ()
    pretrained: Params | None = None  # replaces the top-level entries that it has
    alternate: Turn | None = None  # gets an update after each of the main task's


def fit(
    task: Task,
    optimizer: Optimizer,
    plan: Plan,
    mesh: Mesh,
    run: Path,
    monitors: Sequence[Monitor] = (),
) -> Params:
    """Trains in the folder `run`, from its newest state if it has one."""
    turns = [Turn(task, plan.accumulate), *([plan.alternate] if plan.alternate else [])]
    program = Program(turns, optimizer, plan.seed, mesh)
    resumed = checkpoints.resumable_step(run)
    if resumed is None:
        state = program.first_state(plan.pretrained or {})
    else:
        state = checkpoints.load_state(run, resumed, program.state_shapes)
        log.info("%s step %d.", "Resuming from" if resumed < plan.steps else "Already at", resumed)
    first, stopping = resumed or 0, False
    has_weights = resumed in checkpoints.saved_steps(run / checkpoints.WEIGHTS)
    if first >= plan.steps and has_weights:
        return state.params

    with (
        open_log(run, resumed) as metrics_log,
        checkpoints.saver(run, resumed, plan.keep_state) as saver,
        contextlib.closing(_batches(turns, mesh, first, plan.steps)) as batches,
        stop_requests(mesh) as is_stop_requested,
        _progress_bar(first, plan.steps) as bar,
    ):

        def watch_and_save(step: int, saves: bool) -> None:
            for monitor in (each for each in monitors if step in each.steps):
                saver.wait()  # a probe may read an earlier checkpoint
                for values in monitor.look(step, state.params):
                    metrics_log.write(step, values)
            if saves:
                with hosts.together():
                    metrics_log.secure()
                saver.save(step, state, task.progress(step))

        if resumed is None:
            watch_and_save(first, saves=True)
        elif not has_weights:
            saver.save_weights(first, state.params, task.progress(first))

        updates: dict[Hashable, Any] = {}
        speed, unchecked = _Speed(), None
        for step, batch in enumerate(batches, first + 1):
            parts = [mesh.place(b, turn.accumulate) for b, turn in zip(batch, turns, strict=True)]
            if (stage := task.stage(step - 1)) not in updates:
                with speed.paused(state):
                    updates[stage] = program.traced_update(stage, parts).lower().compile()
            state, metrics = updates[stage](state, parts)
            bar.update()
            # The check lags one step, so that the devices always have work queued.
            if unchecked is not None:
                speed.tokens += _checked(step - 1, unchecked)[TOKENS]
            unchecked = metrics

            stopping = is_stop_requested() and step < plan.steps
            logs = step % plan.log_every == 0 or step == plan.steps
            saves = step in plan.checkpoint_steps or step == plan.steps or stopping
            if not (logs or saves or any(step in monitor.steps for monitor in monitors)):
                continue
            with speed.paused(state):
                values, unchecked = _checked(step, metrics), None
                speed.tokens += values.pop(TOKENS)
                if logs:
                    loss, rate = values["loss"], speed.restart()
                    values = {"loss": loss, **values, "tokens_per_second": rate}
                    metrics_log.write(step, values | task.progress(step))
                    bar.set_postfix_str(f"loss {loss:.3f}, {rate:,.0f} tokens/s", False)
                watch_and_save(step, saves)
            if stopping:
                break
    if stopping:
        log.info("Stopped and saved at step %d. Repeat the command to go on.", step)
        raise KeyboardInterrupt
    return state.params


def _batches(
    turns: Sequence[Turn], mesh: Mesh, first: int, steps: int
) -> Generator[list[dict[str, np.ndarray]]]:
    """Each step's batch for each turn, made ahead in a thread."""

    def of_step(step: int) -> list[dict[str, np.ndarray]]:
        if jax.process_count() == 1:
            return [task.batch(step) for task, _ in turns]
        return [task.batch(step, functools.partial(mesh.own_rows, parts=n)) for task, n in turns]

    if first >= steps:
        return
    ahead = grain.MapDataset.range(first, steps).map(of_step).to_iter_dataset(_PREFETCH)
    with contextlib.closing(iter(ahead)) as batches:
        yield from batches


def _progress_bar(first: int, steps: int) -> tqdm:
    return tqdm(
        desc="Training",
        total=steps,
        initial=first,
        unit="step",
        mininterval=1 if sys.stderr.isatty() else 60,  # a log file keeps every redraw
        miniters=1,
        disable=not hosts.is_primary(),
    )


def _checked(step: int, metrics: dict[str, jax.Array]) -> dict[str, float]:
    values = {name: float(value) for name, value in jax.device_get(metrics).items()}
    for name in ("loss", "gradient_norm", "alternate_loss", "alternate_gradient_norm"):
        if not math.isfinite(values.get(name, 0)):
            raise UserError(
                f"The {name.replace('_', ' ')} is {values[name]} at step {step}, so training "
                "stops; earlier checkpoints are kept. Try a lower learning rate."
            )
    return values


class _Speed:
    """Tokens per second of finished device work, without compiling, watching and saving."""

    def __init__(self) -> None:
        self.tokens, self._seconds, self._since = 0.0, 0.0, time.perf_counter()

    @contextlib.contextmanager
    def paused(self, pending: State) -> Iterator[None]:
        jax.block_until_ready(pending)
        self._seconds += time.perf_counter() - self._since
        yield
        self._since = time.perf_counter()

    def restart(self) -> float:
        rate = self.tokens / self._seconds
        self.tokens, self._seconds = 0.0, 0.0
        return rate
