"""The training loop: start or resume, update, log, evaluate, save.

One loop trains a run alone, or a stack of runs at once.
"""

import contextlib
import dataclasses
import functools
import itertools
import logging
import math
import sys
import time
from collections.abc import (
    Callable,
    Collection,
    Container,
    Hashable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from pathlib import Path
from typing import Any, NamedTuple

import grain
import jax
import numpy as np
from tqdm.auto import tqdm

from syntaxjax.config.keys import Config
from syntaxjax.errors import Diverged
from syntaxjax.models.architecture import Params
from syntaxjax.storage.paths import staged
from syntaxjax.training import checkpoints, hosts
from syntaxjax.training.interruptions import stop_requests, timer
from syntaxjax.training.logs import LogLine, open_log
from syntaxjax.training.memory import is_out_of_memory
from syntaxjax.training.stack import ArgumentMaker, OneRun, Stack, Update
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
    save_minutes: float = 10  # between further saves of the state alone; 0 is none
    callbacks: Sequence[Callback] = ()
    profile: tuple[int, ...] = ()  # the two steps between which to trace
    wandb: Config | None = None  # the run's, if it also logs to Weights & Biases

    def logs_at(self, step: int) -> bool:
        return step % self.log_every == 0 or step == self.steps

    def saves_at(self, step: int) -> bool:
        return step in self.checkpoint_steps or step in (0, self.steps)

    def pauses_at(self, step: int) -> bool:
        """Whether the host waits for the devices after this step, to log, evaluate or save."""
        evaluates = any(step in callback.steps for callback in self.callbacks)
        return self.logs_at(step) or self.saves_at(step) or evaluates


class Training(NamedTuple):
    """What `fit` takes."""

    trainer: Trainer
    settings: LoopSettings
    folder: Path
    pretrained: Params


def fit(trainer: Trainer, settings: LoopSettings, folder: Path, pretrained: Params) -> Params:
    """Trains in `folder`, from its newest state if it has one. Returns the last weights.

    In a new run, `pretrained` replaces top-level entries of the first parameters.
    """
    run = _Run(trainer, settings, folder, pretrained)
    state = _train([run], OneRun(trainer))
    if run.error:
        raise run.error
    assert state
    return trainer.weights(state)


def fit_stack(trainings: Sequence[Training], devices: Sequence[Any]) -> list[Exception | None]:
    """Trains runs that have one `stack_id` in one program. Returns what stopped each, if any."""
    runs = [_Run(*training) for training in trainings]
    stack = Stack([run.trainer for run in runs], devices)
    log.info("Training %d runs in one program, on %d device(s).", len(runs), len(stack.devices))
    _train(runs, stack)
    return [run.error for run in runs]


def stack_id(training: Training) -> Hashable:
    """Equal for runs that have the same steps left, and the same program at each of them."""
    trainer, settings, folder, _ = training
    steps = range(checkpoints.resumable_step(folder) or 0, settings.steps)
    if not steps or settings.profile:  # a profile is of one run
        return object()
    by_losses = itertools.groupby(steps, trainer.active_losses)
    switches = tuple((next(alike), losses) for losses, alike in by_losses)
    programs = tuple(map(trainer.program_id, trainer.first_steps_of_programs(steps)))
    return steps, switches, programs


class _Run:
    """One run's part in the loop: its folder, its log and its checkpoints."""

    def __init__(
        self, trainer: Trainer, settings: LoopSettings, folder: Path, pretrained: Params
    ) -> None:
        self.trainer, self.settings, self.folder = trainer, settings, folder
        self._pretrained, self._resumed = pretrained, checkpoints.resumable_step(folder)
        self.first_step = self._resumed or 0
        self.error: Exception | None = None
        self.files = contextlib.ExitStack()
        self._metrics: dict[str, float] = {}  # of the last step that was read
        self._tokens, self._logged_at = 0.0, 0.0  # for the speed since the last line of the log
        self.loss, self.tokens_per_second = math.nan, 0.0  # in that line

    @contextlib.contextmanager
    def failing_alone(self) -> Iterator[None]:
        """An error in here ends this run, and the others of its stack go on."""
        try:
            with contextlib.ExitStack() as on_error:
                on_error.push(self.files)
                yield
                on_error.pop_all()
        except Exception as error:  # a user's probe can raise anything
            if isinstance(error, jax.errors.JaxRuntimeError) or is_out_of_memory(error):
                raise  # the devices' fault, and not this run's
            self.error = error

    def start(self) -> State | None:
        """The first state, or None if the run has failed."""
        with self.failing_alone():
            return self._first_state()
        return None

    def _first_state(self) -> State:
        settings, folder, step = self.settings, self.folder, self.first_step
        if self._resumed is None:
            state = self.trainer.initial_state(self._pretrained)
        else:
            state = checkpoints.load_state(folder, step, self.trainer)
            log.info(
                "%s step %d.", "Resuming from" if step < settings.steps else "Already at", step
            )
        has_weights = self._resumed in checkpoints.saved_steps(folder / checkpoints.WEIGHTS)
        if step >= settings.steps and has_weights:
            return state

        self._log = self.files.enter_context(open_log(folder, self._resumed, settings.wandb))
        saver = checkpoints.saver(folder, self._resumed, settings.keep_state)
        self._saver = self.files.enter_context(saver)
        if self._resumed is None:
            self.evaluate_and_save(0, lambda: state)
        elif settings.saves_at(step) and not has_weights:
            self._save_weights(step, self.trainer.weights(state))
        return state

    def read(self, steps: range, metrics: Mapping[str, np.ndarray]) -> None:
        """Takes in the metrics of one call. Stops a run that has diverged."""
        by_step = {name: np.ravel(x)[: len(steps)].tolist() for name, x in metrics.items()}
        for index, step in enumerate(steps):
            for name in self.trainer.must_be_finite:
                if not math.isfinite(value := by_step[name][index]):
                    raise Diverged(
                        f"The {name.replace('_', ' ')} is {value} at step {step + 1}, so training "
                        "stops; earlier checkpoints are kept. Try a lower learning rate. In a loss "
                        "of your own, look for a square root, logarithm or division at 0."
                    )
        self._tokens += sum(by_step.pop(TOKENS))
        self._metrics = {name: float(values[-1]) for name, values in by_step.items()}

    def log_step(self, step: int, seconds: float) -> None:
        """`seconds` is how long the devices have worked."""
        self.loss = self._metrics["loss"]
        self.tokens_per_second = self._tokens / (seconds - self._logged_at)
        self._tokens, self._logged_at = 0.0, seconds
        line = {
            "loss": self.loss,
            **self._metrics,
            **self.trainer.scheduled_values(step - 1),
            "tokens_per_second": self.tokens_per_second,
            **self.trainer.task.pipeline.progress(step),
        }
        self._log.write(step, line)

    def evaluate_and_save(
        self, step: int, get_state: Callable[[], State], stops: bool = False, is_due: bool = False
    ) -> None:
        """A save that `is_due` by the clock keeps no weights, so no result depends on the clock."""
        callbacks = [callback for callback in self.settings.callbacks if step in callback.steps]
        saves_weights = stops or self.settings.saves_at(step)
        if not (callbacks or saves_weights or is_due):
            return
        state = get_state()
        weights = self.trainer.weights(state)
        for callback in callbacks:
            self._saver.wait()  # a probe may read an earlier checkpoint
            for line in callback.evaluate(step, weights):
                self._log.write(step, line)
        if saves_weights or is_due:
            with hosts.together():
                self._log.secure()
            # So only the newest state can lack its weights, and resuming from it saves them again.
            self._saver.wait()
            if saves_weights:
                self._save_weights(step, weights)
            self._saver.save_state(step, state)

    def _save_weights(self, step: int, weights: Params) -> None:
        self._saver.save_weights(step, weights, self.trainer.task.pipeline.progress(step))


def _train(runs: Sequence[_Run], stack: OneRun | Stack) -> State | None:
    """Starts the runs, trains them to their end or to a signal, and waits for their last saves."""
    with contextlib.ExitStack() as held:
        for run in runs:
            held.push(run.files)
        with stop_requests(runs[0].trainer.mesh) as is_stop_requested:
            state = stack.join(run.start() for run in runs)
            if state is None or runs[0].first_step >= runs[0].settings.steps:
                return state
            state, step = _loop(runs, stack, state, is_stop_requested)
            is_stopped = not all(run.error for run in runs) and is_stop_requested()
        for run in reversed(runs):
            with run.failing_alone():
                run.files.close()
    if is_stopped and not all(run.error for run in runs):
        log.info("Stopped and saved at step %d. Repeat the command to go on.", step)
        raise KeyboardInterrupt
    return state


def _loop(
    runs: Sequence[_Run], stack: OneRun | Stack, state: State, is_stop_requested: Callable[[], bool]
) -> tuple[State, int]:
    """Returns the last state and its step. The runs agree in all that is read from the first."""
    trainer, settings, step = runs[0].trainer, runs[0].settings, runs[0].first_step
    minutes = min(filter(None, (run.settings.save_minutes for run in runs)), default=0)
    is_save_due = timer(trainer.mesh, minutes)

    def read(steps: range, metrics: Metrics) -> None:
        of_each = stack.metrics_of_each(metrics)
        for index, run in _going(runs):
            with run.failing_alone():
                run.read(steps, of_each[index])

    with (
        stack.argument_maker() as call_arguments,
        contextlib.closing(_prefetched_calls(runs, call_arguments)) as calls,
        _progress_bar(runs) as bar,
        _profile_window(runs[0].folder, settings.profile) as profile_from,
    ):
        updates: dict[Hashable, Update] = {}
        stopwatch, unread = _Stopwatch(), None
        for steps, arguments in calls:
            step, losses = steps.stop, trainer.active_losses(steps.start)
            if losses not in updates:
                with stopwatch.paused(state):
                    updates[losses] = stack.compile(steps.start)
            profile_from(steps.start, state)
            state, metrics = updates[losses](state, *arguments)
            bar.update(len(steps))
            # Metrics are read one call late, so that the devices always have work queued.
            if unread:
                read(*unread)
            unread = steps, metrics

            stops, is_due = is_stop_requested(), is_save_due()
            if stops or is_due or any(run.settings.pauses_at(step) for run in runs):
                with stopwatch.paused(state):
                    read(*unread)
                    unread = None
                    for index, run in _going(runs):
                        with run.failing_alone():
                            if run.settings.logs_at(step):
                                run.log_step(step, stopwatch.seconds)
                            own_state = functools.partial(stack.state_of, state, index)
                            run.evaluate_and_save(step, own_state, stops, is_due)
                    bar.set_postfix_str(_status(runs), refresh=False)
            if stops or not _going(runs):
                break
    return state, step


def _going(runs: Sequence[_Run]) -> list[tuple[int, _Run]]:
    """With their numbers. One that has failed stays in the program, so that none is compiled."""
    return [(index, run) for index, run in enumerate(runs) if not run.error]


def _prefetched_calls(
    runs: Sequence[_Run], call_arguments: ArgumentMaker
) -> grain.DatasetIterator[tuple[range, tuple[Any, ...]]]:
    """The steps that each call runs, and its arguments, which a thread makes ahead."""
    trainer, settings, first = runs[0].trainer, runs[0].settings, runs[0].first_step

    def ends_call(step: int) -> bool:
        return (
            step % trainer.updates_per_call == 0
            or any(run.settings.pauses_at(step) for run in runs)
            or step in settings.profile
            or trainer.active_losses(step) != trainer.active_losses(step - 1)
        )

    ends = filter(ends_call, range(first + 1, settings.steps + 1))
    spans = [range(start, stop) for start, stop in itertools.pairwise([first, *ends])]
    calls = grain.MapDataset.source(spans).map(lambda steps: (steps, call_arguments(steps)))
    return iter(calls.to_iter_dataset(_PREFETCH))


def _progress_bar(runs: Sequence[_Run]) -> tqdm:
    return tqdm(
        desc="Training" if len(runs) == 1 else f"Training {len(runs)} runs",
        total=runs[0].settings.steps,
        initial=runs[0].first_step,
        unit="step",
        mininterval=1 if sys.stderr.isatty() else 60,  # a log file keeps every redraw
        miniters=1,
        disable=not hosts.is_primary(),
    )


def _status(runs: Sequence[_Run]) -> str:
    """The range of the runs' last logged losses, and their speed together."""
    logged = [run for _, run in _going(runs) if run.tokens_per_second]
    if not logged:
        return ""
    losses = sorted(run.loss for run in logged)
    span = f"{losses[0]:.3f}" + (f" to {losses[-1]:.3f}" if len(losses) > 1 else "")
    status = f"loss {span}, {sum(run.tokens_per_second for run in logged):,.0f} tokens/s"
    failed = len(runs) - len(_going(runs))
    return f"{status}, {failed} failed" if failed else status


class _Stopwatch:
    """The seconds of finished device work, without compiling, evaluating and saving."""

    def __init__(self) -> None:
        self.seconds, self._since = 0.0, time.perf_counter()

    @contextlib.contextmanager
    def paused(self, pending: State) -> Iterator[None]:
        jax.block_until_ready(pending)
        self.seconds += time.perf_counter() - self._since
        yield
        self._since = time.perf_counter()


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
