"""Stored results, each of which says what it is a result of.

A result is reused only if the weights, the data, the probe and its settings all match. Only what
was measured is stored, so a failure is tried again the next time.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from syntaxjax.storage.records import append_record, digest_of, plain, read_records, write_records

RESULTS = "results.jsonl"


class Inputs(NamedTuple):
    weights: str | None  # a hash; None if the weights have been removed, and any will do
    data: Mapping[str, str]  # hashes of contents, so that a file may move
    probe: str
    settings: Mapping[str, Any]

    @property
    def series(self) -> str:
        """Equal for results that were measured alike, on any weights. Only those are compared."""
        return digest_of([self.data, self.probe, self.settings])

    def labels(self) -> dict[str, Any]:
        """What is stored with a result."""
        return plain({"probe": self.probe, "series": self.series, "inputs": self._asdict()})


class Results:
    """A JSON Lines file that is only added to. A line without `inputs` is kept, and not reused."""

    def __init__(self, path: Path) -> None:
        self._path, self._records, self._is_mended = path, read_records(path), False

    def find(self, step: int | None, inputs: Inputs) -> dict[str, Any] | None:
        series = inputs.series
        for record in reversed(self._records):
            is_alike = "inputs" in record and (record["step"], record["series"]) == (step, series)
            if is_alike and inputs.weights in (None, record["inputs"]["weights"]):
                return record
        return None

    def add(self, record: dict[str, Any]) -> dict[str, Any]:
        if not self._is_mended:  # an interruption may have left half a line
            self._path.parent.mkdir(exist_ok=True)
            write_records(self._path, read_records(self._path))
            self._is_mended = True
        append_record(self._path, record)
        self._records.append(record)
        return record
