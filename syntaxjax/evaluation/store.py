"""The one store of results. Tables, curves, `track`, `compare` and reference rows all ask here."""

import contextlib
import functools
import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from syntaxjax.errors import UserError
from syntaxjax.evaluation.measurement import LazyModel, Measurement
from syntaxjax.probes.records import ProbeRecord, read_results
from syntaxjax.runs.run import Run
from syntaxjax.storage.records import append_record, read_records, write_records
from syntaxjax.storage.results import RESULTS

log = logging.getLogger(__name__)


class ResultStore:
    """The results in one folder. A failure is never stored, so it is tried again the next time.

    Args:
        folder: A run's `probes/`, a tracked series' folder or a report's. None is a store that
            starts empty and is not saved.
        run: The run whose results these are, if they are a run's.
    """

    def __init__(self, folder: Path | None, run: Run | None = None) -> None:
        self._folder, self._run = folder, run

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
        wanted = model.step, inputs.series, inputs.data
        for record in reversed(self.records):
            is_alike = (record.step, record.series, record.inputs.data) == wanted
            # If the weights have been removed, the latest result of that step is theirs.
            if is_alike and inputs.weights in (None, record.inputs.weights):
                return record
        name, step = model.loaded.name, "" if model.step is None else f", step {model.step}"
        log.info("Measuring %s on %s%s.", inputs.probe, name, step)
        return self.add(measurement.run(model, _records_in([self, *others])))

    def add(self, record: ProbeRecord) -> ProbeRecord:
        self.records.append(record)
        if self._folder:
            file = self._folder / RESULTS
            if file.is_file() and not file.read_bytes().endswith(b"\n"):
                write_records(file, read_records(file))  # an interruption left half a line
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


def _records_in(stores: Iterable[ResultStore]) -> Iterator[ProbeRecord]:
    for store in stores:
        with contextlib.suppress(UserError):  # a damaged store is its own run's problem
            yield from store.records
