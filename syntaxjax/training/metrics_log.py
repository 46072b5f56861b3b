"""A run's log, metrics.jsonl."""

import contextlib
import logging
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from syntaxjax.storage.buckets import copy_folder, is_remote
from syntaxjax.storage.records import append_record, read_records, write_records
from syntaxjax.training import hosts
from syntaxjax.training.boards import Curves, LogLine, TensorBoard, Wandb, WandbOptions, series_of

log = logging.getLogger(__name__)

METRICS = "metrics.jsonl"
_UPLOAD_SECONDS = 60


class MetricsLog:
    """That of a process which does not write."""

    def write(self, step: int, values: LogLine) -> None:
        pass

    def secure(self) -> None:
        """Makes the lines so far outlive the machine, as a checkpoint of their step needs."""


class _WrittenLog(MetricsLog):
    def __init__(
        self, run: Path, folder: Path, resumed_step: int | None, wandb: WandbOptions | None
    ) -> None:
        """Writes in `folder`: the run's own, or a local one whose files are uploaded to it."""
        self._run, self._folder, self._secured = run, folder, time.monotonic()
        first_new = 0 if resumed_step is None else resumed_step + 1
        kept = [record for record in read_records(run / METRICS) if record["step"] < first_new]
        write_records(folder / METRICS, kept)
        self._curves = Curves()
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
        values = self._curves.of(record)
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
    run: Path, resumed_step: int | None, wandb: WandbOptions | None = None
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


def log_if_new(run: Path, step: int, lines: Sequence[LogLine], wandb: WandbOptions | None) -> None:
    """Adds the lines that were measured on other data, or otherwise, than the log's last were."""
    logged = [line for line in read_records(run / METRICS) if line["step"] == step]
    last = {line.get("probe"): series_of(line) for line in logged if series_of(line)}
    new = [line for line in lines if series_of(line) != last.get(line.get("probe"))]
    if any(hosts.exchange("new" if new else "")):
        with open_log(run, step, wandb) as metrics_log:
            for line in new:
                metrics_log.write(step, line)
