"""metrics.jsonl and TensorBoard."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from syntaxjax.storage import append_record, read_records, write_records

METRICS = "metrics.jsonl"


class MetricsLog:
    def __init__(self, run: Path, resumed_step: int | None) -> None:
        """Drops what was logged after `resumed_step`, which is about to be logged again."""
        from tensorboardX import SummaryWriter

        self._path = run / METRICS
        first_new = 0 if resumed_step is None else resumed_step + 1
        kept = [record for record in read_records(self._path) if record["step"] < first_new]
        write_records(self._path, kept)
        # TensorBoard's folder is rebuilt from the log, so that the two always agree.
        for events in run.glob("tensorboard/events.out.tfevents.*"):
            events.unlink()
        self._board = SummaryWriter(str(run / "tensorboard"), flush_secs=10)
        for record in kept:
            self._plot(record)

    def write(self, step: int, values: Mapping[str, Any]) -> None:
        record = {"step": step, **values}
        append_record(self._path, record)
        self._plot(record)

    def _plot(self, record: Mapping[str, Any]) -> None:
        prefix = f"{record['probe']}/" if "probe" in record else ""
        for name, value in record.items():
            if name != "step" and isinstance(value, int | float):
                self._board.add_scalar(prefix + name, value, record["step"])

    def close(self) -> None:
        self._board.close()
