"""The training loop: start or resume, update, log, evaluate, save."""

import contextlib
import dataclasses
import itertools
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
import numpy as np
from tqdm.auto import tqdm

from syntaxjax.config.keys import Config
from syntaxjax.errors import UserError
from syntaxjax.models.architecture import Params
from syntaxjax.storage.paths import staged
from syntaxjax.training import checkpoints, hosts
from syntaxjax.training.logs import LogLine, open_log
from syntaxjax.training.mesh import Mesh
from syntaxjax.training.train_step import TOKENS, Metrics, State
from syntaxjax.training.trainer import Trainer

log = logging.getLogger(__name__)

_PREFETCH = grain.ReadOptions(num_threads=1, prefetch_buffer_size=8)


class Callback(NamedTuple):
    """Evaluates the weights after certain steps, and gives lines for the log."""

    steps: Container[int]
    evaluate: Callable[[int, Params], Iterable[LogLine]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoopSettings:
    steps: int
    log_every: int
    checkpoint_steps: Container[int]  # the first and last are always saved
    keep_state: Collection[int] = ()  # steps whose optimiser state is never removed
    callbacks: Sequence[Callback] = ()
    profile: tuple[int, ...] = ()  # the two steps between which to trace
    wandb: Config | None = None  # the run's, if it also logs to Weights & Biases

    def logs_at(self, step: int) -> bool:
        return step % self.log_every == 0 or step == self.steps

    def saves_at(self, step: int) -> bool:
        return step in self.checkpoint_steps or step == self.steps

    def pauses_at(self, step: int) -> bool:
        """Whether the host waits for the devices after this step, to log, evaluate or save."""
        evaluates = any(step in callback.steps for callback in self.callbacks)
        return self.logs_at(step) or self.saves_at(step) or evaluates


def fit(trainer: Trainer, settings: LoopSettings, run: Path, pretrained: Params) -> Params:
    """Trains in the folder `run`, from its newest state if it has one. Returns the last weights.

    In a new run, `pretrained` replaces top-level entries of the first parameters.
    """
    progress = trainer.task.pipeline.progress
    resumed = checkpoints.resumable_step(run)
    first = resumed or 0
    has_weights = resumed in checkpoints.saved_steps(run / checkpoints.WEIGHTS)
    if resumed is None:
        state = trainer.initial_state(pretrained)
    else:
        state = checkpoints.load_state(run, resumed, trainer)
        log.info("%s step %d.", "Resuming from" if first < settings.steps else "Already at", first)
    if first >= settings.steps and has_weights:
        return trainer.weights(state)

    with (
        open_log(run, resumed, settings.wandb) as metrics_log,
        checkpoints.saver(run, resumed, settings.keep_state) as saver,
        contextlib.closing(_prefetched_calls(trainer, settings, first)) as calls,
        _stop_requests(trainer.mesh) as is_stop_requested,
        _progress_bar(first, settings.steps) as bar,
        _profile_window(run, settings.profile) as profile_from,
    ):

        def evaluate_and_save(step: int, state: State, saves: bool) -> None:
            callbacks = [callback for callback in settings.callbacks if step in callback.steps]
            weights = trainer.weights(state) if saves or callbacks else {}
            for callback in callbacks:
                saver.wait()  # a probe may read an earlier checkpoint
                for line in callback.evaluate(step, weights):
                    metrics_log.write(step, line)
            if saves:
                with hosts.together():
                    metrics_log.secure()
                saver.save_weights(step, weights, progress(step))
                saver.save_state(step, state)

        if resumed is None:
            evaluate_and_save(0, state, saves=True)
        elif not has_weights:
            saver.save_weights(first, trainer.weights(state), progress(first))

        compiled: dict[Hashable, jax.stages.Compiled] = {}
        speed, unread, stopping = _Speed(), None, False
        for steps, (batch, *inputs) in calls:
            step, losses = steps.stop, trainer.active_losses(steps.start)
            if losses not in compiled:
                with speed.paused(state):
                    compiled[losses] = trainer.trace(steps.start).lower().compile()
            profile_from(steps.start, state)
            state, metrics = compiled[losses](state, trainer.mesh.place_batch(batch), *inputs)
            bar.update(len(steps))
            # Metrics are read one call late, so that the devices always have work queued.
            if unread:
                speed.tokens += _read_metrics(trainer, *unread)[TOKENS]
            unread = steps, metrics

            stopping = is_stop_requested() and step < settings.steps
            if not (stopping or settings.pauses_at(step)):
                continue
            with speed.paused(state):
                values, unread = _read_metrics(trainer, steps, metrics), None
                speed.tokens += values.pop(TOKENS)
                if settings.logs_at(step):
                    loss, rate = values["loss"], speed.restart()
                    values = {"loss": loss, **values, **trainer.scheduled_values(step - 1)}
                    metrics_log.write(step, {**values, "tokens_per_second": rate, **progress(step)})
                    bar.set_postfix_str(f"loss {loss:.3f}, {rate:,.0f} tokens/s", refresh=False)
                evaluate_and_save(step, state, saves=stopping or settings.saves_at(step))
            if stopping:
                break
    if stopping:
        log.info("Stopped and saved at step %d. Repeat the command to go on.", step)
        raise KeyboardInterrupt
    return trainer.weights(state)


def _prefetched_calls(
    trainer: Trainer, settings: LoopSettings, first: int
) -> grain.DatasetIterator[tuple[range, tuple[Any, ...]]]:
    """The steps that each call runs, and its arguments, which a thread makes ahead."""

    def ends_call(step: int) -> bool:
        return (
            step % trainer.updates_per_call == 0
            or settings.pauses_at(step)
            or step in settings.profile
            or trainer.active_losses(step) != trainer.active_losses(step - 1)
        )

    ends = filter(ends_call, range(first + 1, settings.steps + 1))
    spans = [range(start, stop) for start, stop in itertools.pairwise([first, *ends])]
    calls = grain.MapDataset.source(spans).map(lambda steps: (steps, trainer.call_arguments(steps)))
    return iter(calls.to_iter_dataset(_PREFETCH))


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


def _read_metrics(trainer: Trainer, steps: range, metrics: Metrics) -> dict[str, float]:
    """Those of a call's last step, with the tokens of all its steps. Stops a run that diverged."""
    by_step = {
        name: np.ravel(x)[: len(steps)].tolist() for name, x in jax.device_get(metrics).items()
    }
    for index, step in enumerate(steps):
        for name in trainer.must_be_finite:
            if not math.isfinite(value := by_step[name][index]):
                raise UserError(
                    f"The {name.replace('_', ' ')} is {value} at step {step + 1}, so training "
                    "stops; earlier checkpoints are kept. Try a lower learning rate. In a loss of "
                    "your own, look for a square root, logarithm or division at 0."
                )
    last = {name: float(values[-1]) for name, values in by_step.items()}
    return last | {TOKENS: sum(by_step[TOKENS])}


class _Speed:
    """Tokens per second of finished device work, without compiling, evaluating and saving."""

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


@contextlib.contextmanager
def _stop_requests(mesh: Mesh) -> Iterator[Callable[[], bool]]:
    """Gives a function to call once a step: whether SIGTERM or Ctrl-C has reached any process.

    A second Ctrl-C acts as it usually does. A second SIGTERM does not, since a scheduler and a
    wrapper script may each send one.
    """
    requested = threading.Event()
    on_main = threading.current_thread() is threading.main_thread()
    usual = {
        number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if on_main
    }
    answer: Any = False

    def request(*_: object) -> None:
        requested.set()
        signal.signal(signal.SIGINT, usual[signal.SIGINT])

    def is_requested_anywhere() -> bool:
        """As of the step before, so that the devices always have work queued."""
        nonlocal answer
        earlier, answer = answer, mesh.on_any_host(requested.is_set())
        return bool(earlier)

    for number in usual:
        signal.signal(number, request)
    try:
        yield requested.is_set if jax.process_count() == 1 else is_requested_anywhere
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)


@contextlib.contextmanager
def _profile_window(run: Path, window: tuple[int, ...]) -> Iterator[Callable[[int, Any], None]]:
    """Gives a function to call before each dispatch, with the finished steps and the state.

    The updates after step `window[0]`, up to step `window[1]`, are traced into RUN/profile.
    """
    with contextlib.ExitStack() as trace:

        def profile_from(step: int, pending: Any) -> None:
            if step not in window:
                return
            jax.block_until_ready(pending)
            if step == window[0]:
                trace.callback(log.info, "The profile is in %s.", run / "profile")
                trace.enter_context(
                    jax.profiler.trace(trace.enter_context(staged(run / "profile")))
                )
            else:
                trace.close()

        yield profile_from
