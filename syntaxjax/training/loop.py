"""The training loop: start or resume, update, log, watch, save."""

import contextlib
import dataclasses
import functools
import logging
import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import grain
import jax
import jax.numpy as jnp
from tqdm.auto import tqdm

from syntaxjax.errors import UserError
from syntaxjax.layers.transformer import Params
from syntaxjax.training import checkpoints
from syntaxjax.training.mesh import DataParallel
from syntaxjax.training.metrics_log import MetricsLog
from syntaxjax.training.optimizer import Optimizer
from syntaxjax.training.task import Batch, Task
from syntaxjax.training.update import State, update_in_turn

log = logging.getLogger(__name__)

_PREFETCH = grain.ReadOptions(num_threads=1, prefetch_buffer_size=8)


class Monitor(NamedTuple):
    """Something that looks at the parameters after certain steps, and gives lines for the log."""

    steps: Container[int]
    look: Callable[[int, Params], Iterable[dict[str, Any]]]


class Alternate(NamedTuple):
    """A task that gets an update after each of the main task's."""

    task: Task
    accumulate: int


@dataclasses.dataclass(frozen=True)
class Plan:
    steps: int
    seed: int
    log_every: int
    checkpoint_steps: Container[int]  # the last step is always saved
    accumulate: int = 1
    keep_state: Collection[int] = ()
    pretrained: Params | None = None  # replaces the top-level entries that it has
    alternate: Alternate | None = None


def fit(
    task: Task,
    optimizer: Optimizer,
    plan: Plan,
    mesh: DataParallel,
    run: Path,
    monitors: Sequence[Monitor] = (),
) -> Params:
    """Trains in the folder `run`, from its newest state if it has one."""
    resumed = checkpoints.resumable_step(run)
    state = _first_state(task, optimizer, plan, mesh, run, resumed)
    first = int(state.step)
    if resumed is not None:
        log.info("%s step %d.", "Resuming from" if first < plan.steps else "Already at", first)
        if first >= plan.steps:
            return state.params

    turns = [(task, plan.accumulate), *([plan.alternate] if plan.alternate else [])]
    tasks, splits = zip(*turns, strict=True)
    steps = grain.MapDataset.range(first, plan.steps).map(lambda n: [t.batch(n) for t in tasks])
    with (
        contextlib.closing(MetricsLog(run, resumed)) as metrics_log,
        checkpoints.saver(run, resumed, plan.keep_state) as saver,
        contextlib.closing(iter(steps.to_iter_dataset(_PREFETCH))) as batches,
        _stop_requests() as stop,
        _progress_bar(first, plan.steps) as bar,
    ):

        def watch(step: int) -> None:
            for monitor in monitors:
                for values in monitor.look(step, state.params) if step in monitor.steps else ():
                    metrics_log.write(step, values)

        if resumed is None:
            watch(first)
            saver.save(first, state, task.progress(first))

        programs: dict[Hashable, Any] = {}
        speed, unchecked = _Speed(), None
        for step, batch in enumerate(batches, first + 1):
            parts, stage = list(map(mesh.place, batch, splits)), task.stage(step - 1)
            if stage not in programs:
                with speed.paused(state):
                    programs[stage] = _compile(
                        tasks, optimizer, plan.seed, stage, mesh, state, parts
                    )
            state, metrics = programs[stage](state, parts)
            speed.tokens += sum(map(_tokens, batch))
            bar.update()
            # The check lags one step, so that the devices always have work queued.
            if unchecked is not None:
                _require_finite(step - 1, unchecked)
            unchecked = metrics

            stopping = stop.is_set() and step < plan.steps
            logs = step % plan.log_every == 0 or step == plan.steps
            saves = step in plan.checkpoint_steps or step == plan.steps or stopping
            if not (logs or saves or any(step in monitor.steps for monitor in monitors)):
                continue
            with speed.paused(state):
                _require_finite(step, metrics)
                if logs:
                    values = {name: float(value) for name, value in jax.device_get(metrics).items()}
                    rate = speed.restart()
                    metrics_log.write(
                        step,
                        {
                            "loss": values["loss"],
                            **values,
                            "tokens_per_second": rate,
                            **task.progress(step),
                        },
                    )
                    bar.set_postfix_str(f"loss {values['loss']:.3f}, {rate:,.0f} tokens/s", False)
                watch(step)
                if saves:
                    saver.save(step, state, task.progress(step))
            if stopping:
                break
    if stopping:
        log.info("Stopped and saved at step %d. Repeat the command to go on.", step)
        raise KeyboardInterrupt
    return state.params


def _tokens(batch: Batch) -> int:
    return sum(int((batch[name] > 0).sum()) for name in batch if name.endswith("segments"))


def _progress_bar(first: int, steps: int) -> tqdm:
    seconds = 1 if sys.stderr.isatty() else 60  # a log file keeps every redraw
    return tqdm(
        desc="Training", total=steps, initial=first, unit="step", mininterval=seconds, miniters=1
    )


def _first_state(
    task: Task, optimizer: Optimizer, plan: Plan, mesh: DataParallel, run: Path, resumed: int | None
) -> State:
    def create(pretrained: Params) -> State:
        # Dropout folds the step into this seed's key; initialisation takes a number of its own.
        params = (
            task.initial_params(jax.random.fold_in(jax.random.key(plan.seed), 2**31)) | pretrained
        )
        moments = optimizer.transformation.init(params)
        return State(jnp.int32(0), params, (moments, moments) if plan.alternate else moments)

    if resumed is not None:
        return checkpoints.load_state(run, resumed, jax.eval_shape(create, {}), mesh.replicated)
    pretrained = jax.device_put(plan.pretrained or {}, mesh.replicated)
    return jax.jit(create, out_shardings=mesh.replicated)(pretrained)


def _compile(
    tasks: Sequence[Task],
    optimizer: Optimizer,
    seed: int,
    stage: Hashable,
    mesh: DataParallel,
    state: State,
    parts: Sequence[Batch],
) -> Any:
    """Compiled ahead of the call: a batch of another shape is an error, not a silent wait."""
    step = functools.partial(update_in_turn, tasks, optimizer, seed, stage)
    jitted = jax.jit(step, out_shardings=mesh.replicated, donate_argnums=0)
    return jitted.lower(state, parts).compile()


def _require_finite(step: int, metrics: dict[str, jax.Array]) -> None:
    for name in ("loss", "gradient_norm", "alternate_loss", "alternate_gradient_norm"):
        if not math.isfinite(metrics.get(name, 0)):
            raise UserError(
                f"The {name.replace('_', ' ')} is {float(metrics[name])} at step {step}, so "
                "training stops; earlier checkpoints are kept. Try a lower learning rate."
            )


class _Speed:
    """Tokens per second of finished device work, without compiling, watching and saving."""

    def __init__(self) -> None:
        self.tokens, self._seconds, self._since = 0, 0.0, time.perf_counter()

    @contextlib.contextmanager
    def paused(self, pending: State) -> Iterator[None]:
        jax.block_until_ready(pending)
        self._seconds += time.perf_counter() - self._since
        yield
        self._since = time.perf_counter()

    def restart(self) -> float:
        rate = self.tokens / self._seconds
        self.tokens, self._seconds = 0, 0.0
        return rate


@contextlib.contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """The first SIGTERM or Ctrl-C sets the event. A second one acts as it usually does."""
    requested = threading.Event()
    on_main = threading.current_thread() is threading.main_thread()
    usual = {s: signal.getsignal(s) for s in (signal.SIGINT, signal.SIGTERM) if on_main}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def request(*_: object) -> None:
        requested.set()
        restore()

    for number in usual:
        signal.signal(number, request)
    try:
        yield requested
    finally:
        restore()
