"""A run's log, metrics.jsonl, and its plots in TensorBoard and Weights & Biases."""

import collections
import contextlib
import logging
import os
import tempfile
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from syntaxjax.config.keys import Config
from syntaxjax.errors import UserError
from syntaxjax.storage.paths import cache_folder, copy_folder, is_remote, without_folders
from syntaxjax.storage.records import (
    append_record,
    read_json,
    read_records,
    write_json,
    write_records,
)
from syntaxjax.training import hosts

log = logging.getLogger(__name__)

METRICS = "metrics.jsonl"
#: The last held-out loss, by groups of rows.
HELD_OUT_GROUPS = "held_out.json"
JACKKNIFE_GROUPS = 41  # a prime, so that the groups do not follow a template that repeats
_WANDB_RECORD = "wandb.json"
_UPLOAD_SECONDS = 60

#: A line of a run's log: numbers by name, or a probe's result.
LogLine = Mapping[str, Any]


def series_of(record: LogLine) -> Any:
    """Equal for a probe's lines, or held-out lines, that were measured alike."""
    return record.get("series", record.get("dev_targets"))


class TensorBoard:
    """Its folder is rebuilt from the log each time, so that the two always agree."""

    needs_history = True

    def __init__(self, run: Path, folder: Path) -> None:
        from tensorboard.summary.writer.record_writer import RecordWriter

        for events in run.glob("tensorboard/events.out.tfevents.*"):
            events.unlink()
        (folder / "tensorboard").mkdir(exist_ok=True)
        path = folder / "tensorboard" / f"events.out.tfevents.{time.time():.0f}"
        # The usual writers work in a thread, whose death on a full disk would hang training.
        self._writer = RecordWriter(path.open("wb"))
        self._write(file_version="brain.Event:2")

    def plot(self, step: int, values: Mapping[str, float]) -> None:
        points = [{"tag": name, "simple_value": value} for name, value in values.items()]
        self._write(step=step, summary={"value": points})

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


def _shareable(value: Any) -> Any:
    """A config's values without their local folders."""
    if isinstance(value, Mapping):
        return {key: _shareable(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_shareable(item) for item in value]
    return without_folders(value) if isinstance(value, str) else value


class Wandb:
    """One run there for each run here, however often it is resumed."""

    def __init__(self, run: Path, config: Config) -> None:
        import wandb

        if not (run / _WANDB_RECORD).is_file():
            write_json(run / _WANDB_RECORD, {"id": uuid.uuid4().hex[:16]})
        # A study's runs are called ARM/seed_N, and are grouped by their arm.
        arm = run.parent.name if run.name == f"seed_{config.seed}" else None
        try:
            self._run = wandb.init(
                id=read_json(run / _WANDB_RECORD)["id"],
                resume="allow",
                reinit="create_new",
                dir=cache_folder("wandb") if is_remote(run) else run,
                project=config.wandb.project,
                entity=config.wandb.entity or None,
                mode="offline" if config.wandb.offline else None,
                name=f"{arm}/{run.name}" if arm else run.name,
                group=arm,
                config=_shareable(config.as_record()),
                # The command line, the program's place and its output all hold local paths.
                settings=wandb.Settings(
                    console="off", disable_git=True, save_code=False, x_disable_meta=True
                ),
            )
        except wandb.Error as error:
            raise UserError(
                f"Weights & Biases did not start: {error} Run `wandb login`, or set wandb.offline."
            ) from None
        self._run.define_metric("*", step_metric="step")
        self.needs_history = not self._run.resumed

    def plot(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({"step": step, **values})

    def close(self) -> None:
        self._run.finish()


class MetricsLog:
    """That of a process which does not write."""

    def write(self, step: int, values: LogLine) -> None:
        pass

    def secure(self) -> None:
        """Makes the lines so far outlive the machine, as a checkpoint of their step needs."""


class _WrittenLog(MetricsLog):
    def __init__(
        self, run: Path, folder: Path, resumed_step: int | None, wandb: Config | None
    ) -> None:
        """Writes in `folder`: the run's own, or a local one whose files are uploaded to it."""
        self._run, self._folder, self._secured = run, folder, time.monotonic()
        first_new = 0 if resumed_step is None else resumed_step + 1
        kept = [record for record in read_records(run / METRICS) if record["step"] < first_new]
        write_records(folder / METRICS, kept)
        self._series_by_probe: dict[str, list[Any]] = collections.defaultdict(list)
        self._boards: list[TensorBoard | Wandb] = [TensorBoard(run, folder)]
        if wandb:
            self._boards.append(Wandb(run, wandb))
        for record in kept:
            self._plot(record, [board for board in self._boards if board.needs_history])

    def write(self, step: int, values: LogLine) -> None:
        record = {"step": step, **values}
        append_record(self._folder / METRICS, record)
        self._plot(record, self._boards)
        if time.monotonic() - self._secured > _UPLOAD_SECONDS:
            try:
                self.secure()
            except Exception as error:  # it must succeed only before a checkpoint
                log.warning("The log could not be stored in %s: %s", self._run, error)

    def _plot(self, record: LogLine, boards: Sequence[TensorBoard | Wandb]) -> None:
        """What is measured on other data than before gets a new curve."""
        probe, series = record.get("probe", ""), series_of(record)
        known = self._series_by_probe[probe]
        if series is not None and series not in known:
            known.append(series)
        prefix = f"{probe}/" if probe else ""
        suffix = f" ({known.index(series) + 1})" if series in known[1:] else ""
        values = {
            prefix + name + suffix: value
            for name, value in record.items()
            if name != "step" and isinstance(value, int | float)
        }
        for board in boards:
            board.plot(record["step"], values)

    def secure(self) -> None:
        self._secured = time.monotonic()
        if is_remote(self._run):
            copy_folder(self._folder, self._run)
        else:
            with (self._run / METRICS).open("ab") as file:
                os.fsync(file.fileno())

    def close(self) -> None:
        self.secure()
        for board in self._boards:
            board.close()


@contextlib.contextmanager
def open_log(
    run: Path, resumed_step: int | None, wandb: Config | None = None
) -> Iterator[MetricsLog]:
    """Drops what was logged after `resumed_step`, which is about to be logged again."""
    with contextlib.ExitStack() as stack:
        opened = MetricsLog()
        with hosts.together():
            if hosts.is_primary():
                # An object in a bucket cannot be appended to.
                scratch = is_remote(run) and stack.enter_context(tempfile.TemporaryDirectory())
                opened = _WrittenLog(run, Path(scratch) if scratch else run, resumed_step, wandb)
                stack.callback(opened.close)
        yield opened


def log_if_new(run: Path, step: int, lines: Iterable[LogLine], wandb: Config | None) -> None:
    """Adds the lines that were measured on other data, or otherwise, than the log's last were."""
    logged = [line for line in read_records(run / METRICS) if line["step"] == step]
    last = {line.get("probe"): series_of(line) for line in logged if series_of(line)}
    new = [line for line in lines if series_of(line) != last.get(line.get("probe"))]
    if any(hosts.exchange("new" if new else "")):
        with open_log(run, step, wandb) as metrics_log:
            for line in new:
                metrics_log.write(step, line)
