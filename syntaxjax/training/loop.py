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
    Mapping,
    Sequence,
)
from pathlib import Path
from typing import Any, NamedTuple

import grain
import jax
import numpy as np
from tqdm.auto import tqdm

from syntaxjax.errors import UserError
from syntaxjax.models.architecture import Params
from syntaxjax.storage.records import read_records
from syntaxjax.training import checkpoints, hosts
from syntaxjax.training.boards import series_of
from syntaxjax.training.mesh import Mesh
from syntaxjax.training.metrics_log import METRICS, open_log
from syntaxjax.training.profiling import profile_window
from syntaxjax.training.program import Program
from syntaxjax.training.stopping import stop_requests
from syntaxjax.training.task import Turn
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
    log_every: int
    checkpoint_steps: Container[int]  # the last step is always saved
    keep_state: Collection[int] = ()
    pretrained: Params | None = None  # replaces the top-level entries that it has
    updates_per_call: int = 1  # at most
    profile: tuple[int, ...] = ()  # the two steps between which to trace
    watches_again: bool = False  # whether the monitors look at a run that was already finished
    wandb: Mapping[str, Any] | None = None  # arguments of `wandb.init`, to log there too


def fit(program: Program, plan: Plan, run: Path, monitors: Sequence[Monitor] = ()) -> Params:
    """Trains in the folder `run`, from its newest state if it has one."""
    turns, task, mesh = program.turns, program.turns[0].task, program.mesh
    resumed = checkpoints.resumable_step(run)
    if resumed is None:
        state = program.first_state(plan.pretrained or {})
    else:
        state = checkpoints.load_state(run, resumed, program)
        log.info("%s step %d.", "Resuming from" if resumed < plan.steps else "Already at", resumed)
    first, stopping = resumed or 0, False
    has_weights = resumed in checkpoints.saved_steps(run / checkpoints.WEIGHTS)
    if first >= plan.steps and has_weights:
        if plan.watches_again:
            _watch_again(run, first, state.weights, monitors, plan.wandb)
        return state.weights

    def is_due(step: int) -> bool:
        """Whether the host logs, saves or watches after this step."""
        logs = step % plan.log_every == 0 or step == plan.steps
        return logs or step in plan.checkpoint_steps or any(step in m.steps for m in monitors)

    def ends_call(step: int) -> bool:
        changes = program.stage(step) != program.stage(step - 1)
        return changes or is_due(step) or step in plan.profile

    most = plan.updates_per_call
    ends = [n for n in range(first + 1, plan.steps + 1) if n % most == 0 or ends_call(n)]
    with (
        open_log(run, resumed, plan.wandb) as metrics_log,
        checkpoints.saver(run, resumed, plan.keep_state) as saver,
        contextlib.closing(_batches(turns, mesh, [first, *ends], most)) as batches,
        stop_requests(mesh) as is_stop_requested,
        _progress_bar(first, plan.steps) as bar,
        profile_window(run, plan.profile) as reach,
    ):

        def watch_and_save(step: int, saves: bool) -> None:
            for monitor in (each for each in monitors if step in each.steps):
                saver.wait()  # a probe may read an earlier checkpoint
                for values in monitor.look(step, state.weights):
                    metrics_log.write(step, values)
            if saves:
                with hosts.together():
                    metrics_log.secure()
                saver.save(step, state, task.progress(step))

        if resumed is None:
            watch_and_save(first, saves=True)
        elif not has_weights:
            saver.save_weights(first, state.weights, task.progress(first))

        updates: dict[Hashable, Any] = {}
        speed, unchecked = _Speed(), None
        for steps, batch in batches:
            step = steps.stop
            parts = [mesh.place(b, most * n) for b, (_, n) in zip(batch, turns, strict=True)]
            if (stage := program.stage(steps.start)) not in updates:
                with speed.paused(state):
                    updates[stage] = program.traced_update(steps.start, most).lower().compile()
            reach(steps.start, state)
            state, metrics = updates[stage](state, parts, *program.call_inputs(steps, most))
            bar.update(len(steps))
            # The check lags one call, so that the devices always have work queued.
            if unchecked is not None:
                speed.tokens += _checked(*unchecked)[TOKENS]
            unchecked = steps, metrics

            stopping = is_stop_requested() and step < plan.steps
            if not (stopping or is_due(step)):
                continue
            with speed.paused(state):
                values, unchecked = _checked(steps, metrics), None
                speed.tokens += values.pop(TOKENS)
                if step % plan.log_every == 0 or step == plan.steps:
                    loss, rate = values["loss"], speed.restart()
                    values = {"loss": loss, **values, **program.scheduled_values(step - 1)}
                    values["tokens_per_second"] = rate
                    metrics_log.write(step, values | task.progress(step))
                    bar.set_postfix_str(f"loss {loss:.3f}, {rate:,.0f} tokens/s", False)
                watch_and_save(
                    step, stopping or step in plan.checkpoint_steps or step == plan.steps
                )
            if stopping:
                break
    if stopping:
        log.info("Stopped and saved at step %d. Repeat the command to go on.", step)
        raise KeyboardInterrupt
    return state.weights


def _watch_again(
    run: Path,
    step: int,
    params: Params,
    monitors: Sequence[Monitor],
    wandb: Mapping[str, Any] | None,
) -> None:
    """Logs what the monitors now measure on other data, or otherwise, than they last did."""
    lines = [line for line in read_records(run / METRICS) if line["step"] == step]
    last = {line.get("probe"): series_of(line) for line in lines if series_of(line)}
    seen = [values for monitor in monitors for values in monitor.look(step, params)]
    new = [values for values in seen if series_of(values) != last.get(values.get("probe"))]
    if any(hosts.exchange("new" if new else "")):
        with open_log(run, step, wandb) as metrics_log:
            for values in new:
                metrics_log.write(step, values)


def _batches(
    turns: Sequence[Turn], mesh: Mesh, bounds: Sequence[int], most: int
) -> Generator[tuple[range, list[dict[str, np.ndarray]]]]:
    """Each call's steps, and each turn's batches for `most` steps, made ahead in a thread."""

    def joined(turn: Turn, steps: range) -> dict[str, np.ndarray]:
        own = functools.partial(mesh.own_rows, parts=turn.accumulate)
        made = [turn.task.batch(step, own if jax.process_count() > 1 else None) for step in steps]
        made += made[-1:] * (most - len(made))  # to fill the shape; these are not run
        return {name: np.concatenate([each[name] for each in made]) for name in made[0]}

    def of_call(index: int) -> tuple[range, list[dict[str, np.ndarray]]]:
        steps = range(bounds[index], bounds[index + 1])
        return steps, [joined(turn, steps) for turn in turns]

    if len(bounds) < 2:
        return
    ahead = grain.MapDataset.range(len(bounds) - 1).map(of_call).to_iter_dataset(_PREFETCH)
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


def _checked(steps: range, metrics: dict[str, jax.Array]) -> dict[str, float]:
    """Those of the call's last step, with the tokens of all its steps."""
    series = {
        name: np.ravel(x)[: len(steps)].tolist() for name, x in jax.device_get(metrics).items()
    }
    for index, step in enumerate(steps):
        for name in ("loss", "gradient_norm", "alternate_loss", "alternate_gradient_norm"):
            if name in series and not math.isfinite(value := series[name][index]):
                raise UserError(
                    f"The {name.replace('_', ' ')} is {value} at step {step + 1}, so training "
                    "stops; earlier checkpoints are kept. Try a lower learning rate. In a loss of "
                    "your own, look for a square root, logarithm or division at 0."
                )
    return {name: float(each[-1]) for name, each in series.items()} | {TOKENS: sum(series[TOKENS])}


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
