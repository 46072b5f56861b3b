"""Where a run's log is plotted: TensorBoard, and Weights & Biases if a config asks for it."""

import collections
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

from syntaxjax.errors import UserError
from syntaxjax.storage.buckets import cache_folder, is_remote
from syntaxjax.storage.records import read_json, write_json

_WANDB_RECORD = "wandb.json"

#: A line of a run's log: numbers by name, or a probe's result.
LogLine = Mapping[str, Any]


class WandbOptions(TypedDict):
    """Arguments of `wandb.init`."""

    project: str
    entity: str | None
    mode: Any
    name: str
    group: str | None
    config: dict[str, Any]


class Curves:
    """Names a record's numbers. What is measured on other data than before gets a new curve."""

    def __init__(self) -> None:
        self._series: dict[str, list[Any]] = collections.defaultdict(list)

    def of(self, record: LogLine) -> dict[str, float]:
        source, series = record.get("probe", ""), series_of(record)
        suffix = ""
        if series is not None:
            known = self._series[source]
            if series not in known:
                known.append(series)
            suffix = f" ({known.index(series) + 1})" if series != known[0] else ""
        prefix = f"{source}/" if source else ""
        return {
            prefix + name + suffix: value
            for name, value in record.items()
            if name != "step" and isinstance(value, int | float)
        }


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


class Wandb:
    """One run there for each run here, however often it is resumed."""

    def __init__(self, run: Path, options: WandbOptions) -> None:
        import wandb

        if not (run / _WANDB_RECORD).is_file():
            write_json(run / _WANDB_RECORD, {"id": uuid.uuid4().hex[:16]})
        try:
            self._run = wandb.init(
                id=read_json(run / _WANDB_RECORD)["id"],
                resume="allow",
                reinit="create_new",
                dir=cache_folder("wandb") if is_remote(run) else run,
                **options,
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
