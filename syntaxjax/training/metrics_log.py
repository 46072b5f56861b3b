"""metrics.jsonl and TensorBoard."""

import contextlib
import logging
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from syntaxjax.remote import copy_folder, is_remote
from syntaxjax.storage import append_record, read_records, write_records
from syntaxjax.training import hosts

log = logging.getLogger(__name__)

METRICS = "metrics.jsonl"
_UPLOAD_SECONDS = 60


class MetricsLog:
    """That of a process which does not write."""

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        pass

    def secure(self) -> None:
        """Makes the lines so far outlive the machine, as a checkpoint of their step needs."""


class _WrittenLog(MetricsLog):
    def __init__(self, run: Path, folder: Path, resumed_step: int | None) -> None:
        """Writes in `folder`: the run's own, or a local one whose files are uploaded to it."""
        from tensorboardX.event_file_writer import EventsWriter

        self._run, self._folder, self._secured = run, folder, time.monotonic()
        first_new = 0 if resumed_step is None else resumed_step + 1
        kept = [record for record in read_records(run / METRICS) if record["step"] < first_new]
        write_records(folder / METRICS, kept)
        # TensorBoard's folder is rebuilt from the log, so that the two always agree.
        for events in run.glob("tensorboard/events.out.tfevents.*"):
            events.unlink()
        (folder / "tensorboard").mkdir(exist_ok=True)
        # SummaryWriter writes from a thread, whose death on a full disk would hang training.
        self._board = EventsWriter(str(folder / "tensorboard" / "events"))
        for record in kept:
            self._plot(record)

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        record = {"step": step, **values}
        append_record(self._folder / METRICS, record)
        self._plot(record)
        self._board.flush()
        if time.monotonic() - self._secured > _UPLOAD_SECONDS:
            try:
                self.secure()
            except Exception as error:  # it must succeed only before a checkpoint
                log.warning("The log could not be stored in %s: %s", self._run, error)

    def _plot(self, record: Mapping[str, Any]) -> None:
        from tensorboardX.proto.event_pb2 import Event

        event = Event(step=record["step"], wall_time=time.time())
        prefix = f"{record['probe']}/" if "probe" in record else ""
        for name, value in record.items():
            if name != "step" and isinstance(value, int | float):
                event.summary.value.add(tag=prefix + name, simple_value=value)
        self._board.write_event(event)

    def secure(self) -> None:
        self._secured = time.monotonic()
        self._board.flush()
        if is_remote(self._run):
            copy_folder(self._folder, self._run)
        else:
            with (self._run / METRICS).open("ab") as file:
                os.fsync(file.fileno())

    def close(self) -> None:
        self.secure()
        self._board.close()


@contextlib.contextmanager
def open_log(run: Path, resumed_step: int | None) -> Iterator[MetricsLog]:
    """Drops what was logged after `resumed_step`, which is about to be logged again."""
    with contextlib.ExitStack() as stack:
        opened = MetricsLog()
        with hosts.together():
            if hosts.is_primary():
                # An object in a bucket cannot be appended to.
                scratch = is_remote(run) and stack.enter_context(tempfile.TemporaryDirectory())
                opened = _WrittenLog(run, Path(scratch) if scratch else run, resumed_step)
                stack.callback(opened.close)
        yield opened
