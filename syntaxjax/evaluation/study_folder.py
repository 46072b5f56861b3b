"""A study's folder: `study.json`, and for each arm and seed a run with a note of its outcome."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from syntaxjax.evaluation.request import Request
from syntaxjax.storage.records import read_versioned, write_json

FORMAT_VERSION = 2
RECORD = "study.json"


@dataclasses.dataclass(frozen=True)
class Trial:
    """One arm with one seed."""

    study: Path
    arm: str
    seed: int

    def __str__(self) -> str:
        return f"{self.arm}, seed {self.seed}"

    @property
    def run(self) -> Path:
        return self.study / self.arm / f"seed_{self.seed}"

    @property
    def _note(self) -> Path:
        return self.run.with_name(f"{self.run.name}.json")

    def outcome(self) -> dict[str, Any]:
        """Its `status` is finished, failed or unfinished."""
        note = read_versioned(self._note, FORMAT_VERSION) if self._note.is_file() else {}
        is_gone = note.get("status") == "finished" and not self.run.is_dir()
        return note if note and not is_gone else {"status": "unfinished"}

    def record(self, status: str, **facts: Any) -> None:
        self._note.parent.mkdir(parents=True, exist_ok=True)
        write_json(self._note, {"format_version": FORMAT_VERSION, "status": status, **facts})


def tuning_folder(run: Path, step: int, task: str) -> Path:
    """Where a run's weights of that step are fine-tuned on a task."""
    return run / f"tuned_at_{step}" / task


class Study(NamedTuple):
    question: str
    trials: list[Trial]  # the first is of the baseline
    request: Request | None
    labels: Mapping[str, str]  # by arm


def read_study(folder: Path) -> Study:
    """Runs that have a note are part of it, whichever command last wrote its record."""
    if not (folder / RECORD).is_file():
        return Study("", [], None, {})
    record = read_versioned(folder / RECORD, FORMAT_VERSION)
    trials = [Trial(folder, each["arm"], each["seed"]) for each in record["runs"]]
    for note in sorted(folder.glob("*/seed_*.json")):
        if (seed := note.stem.removeprefix("seed_")).isdecimal():
            trials.append(Trial(folder, note.parent.name, int(seed)))
    request = Request.from_record(record["request"]) if "request" in record else None
    return Study(record["question"], list(dict.fromkeys(trials)), request, record.get("labels", {}))


def write_study(folder: Path, study: Study) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    record = {
        "format_version": FORMAT_VERSION,
        "question": study.question,
        "runs": [{"arm": each.arm, "seed": each.seed} for each in study.trials],
        "request": dataclasses.asdict(study.request or Request()),
        "labels": study.labels,
    }
    write_json(folder / RECORD, record)
