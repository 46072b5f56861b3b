"""The one store of results. Tables, curves, `track`, `compare` and reference rows all ask here."""

import contextlib
import functools
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

from syntaxjax.errors import UserError
from syntaxjax.evaluation.measurement import LazyModel, Measurement
from syntaxjax.probes.records import PROBES, ProbeRecord, read_results
from syntaxjax.runs.run import Run
from syntaxjax.storage.records import append_record, read_records, write_records
from syntaxjax.storage.results import RESULTS, Inputs

log = logging.getLogger(__name__)


class ResultStore:
    """The results in one folder. A failure is never stored, so it is tried again the next time.

    Args:
        folder: A run's `probes/`, a tracked series' folder or a report's. None is a store that
            starts empty and is not saved.
        run: The run whose results these are, if they are a run's.
        saves: False keeps new results in memory only.
    """

    def __init__(self, folder: Path | None, run: Run | None = None, saves: bool = True) -> None:
        self._folder, self._run, self._saves = folder, run, saves
        self._is_mended = False

    @classmethod
    def of_run(cls, run: Run, saves: bool = True) -> "ResultStore":
        return cls(run.path / PROBES, run, saves)

    @functools.cached_property
    def records(self) -> list[ProbeRecord]:
        """Oldest first."""
        return read_results(self._folder, self._run) if self._folder else []

    def measure_or_load(
        self, measurement: Measurement, model: LazyModel, others: Sequence["ResultStore"] = ()
    ) -> ProbeRecord:
        """The result for these weights, this data and these settings, measured only if it is new.

        `others` are the stores of other arms. One may hold the same untrained control already.
        """
        inputs = measurement.inputs(model)
        if record := self._find(model.step, inputs):
            return record
        name, step = model.loaded.name, "" if model.step is None else f", step {model.step}"
        log.info("Measuring %s on %s%s.", inputs.probe, name, step)
        same_control = None
        if untrained := measurement.untrained_id(model):
            same_control = _find_control(inputs, untrained, [self, *others])
        return self.add(measurement.run(model, same_control))

    def _find(self, step: int | None, inputs: Inputs) -> ProbeRecord | None:
        """If the weights have been removed, the latest result of that step is theirs."""
        wanted = step, inputs.series, inputs.data
        for record in reversed(self.records):
            is_alike = (record.step, record.series, record.inputs.data) == wanted
            if is_alike and inputs.weights in (None, record.inputs.weights):
                return record
        return None

    def add(self, record: ProbeRecord) -> ProbeRecord:
        self.records.append(record)
        if self._folder and self._saves:
            file = self._folder / RESULTS
            if not self._is_mended and file.is_file() and not file.read_bytes().endswith(b"\n"):
                write_records(file, read_records(file))  # an interruption left half a line
            self._is_mended = True
            self._folder.mkdir(exist_ok=True)
            append_record(file, record.as_line())
        return record

    def save_all(self, records: Iterable[ProbeRecord]) -> None:
        """Adds those that `results.jsonl` lacks, so that a script need read no other file."""
        lines = read_records(self._folder / RESULTS) if self._folder else []
        saved = [line["inputs"] for line in lines if "inputs" in line]
        for record in records:
            if record.inputs.weights and record.as_line()["inputs"] not in saved:
                self.add(record)


def _find_control(
    inputs: Inputs, untrained: str, stores: Sequence[ResultStore]
) -> ProbeRecord | None:
    wanted = untrained, inputs.series, inputs.data
    for store in stores:
        with contextlib.suppress(UserError):  # a damaged store is its own run's problem
            for record in store.records:
                if (record.untrained, record.series, record.inputs.data) == wanted:
                    return record
    return None
