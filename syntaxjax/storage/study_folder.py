"""A study's folder: `study.json`, and for each arm and seed a run with a note of its outcome."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple, NotRequired, TypedDict, cast

from syntaxjax.storage.migrations.results import upgrade_note, upgrade_study
from syntaxjax.storage.records import read_versioned, write_json
from syntaxjax.storage.results import StoredPairs, StoredRequest

FORMAT_VERSION = 2
RECORD = "study.json"


class TunedScore(TypedDict):
    metric: str
    score: float
    series: str | None  # equal for scores of the same data and settings
    jackknife: NotRequired[list[float]]  # the score without each group of test items


class TrialNote(TypedDict):
    """The content of `ARM/seed_N.json`."""

    status: Literal["finished", "failed", "unfinished"]
    error: NotRequired[str]
    digest: NotRequired[str]  # of the settings that the run was found to have
    tuned: NotRequired[dict[str, TunedScore]]  # by task
    curve_pairs: NotRequired[StoredPairs | None]  # if the design names other pairs for its curves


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

    def outcome(self) -> TrialNote:
        if self._note.is_file():
            note = cast(TrialNote, upgrade_note(read_versioned(self._note, FORMAT_VERSION)))
            if note["status"] != "finished" or self.run.is_dir():
                return note
        return {"status": "unfinished"}

    def record(self, note: TrialNote) -> None:
        self._note.parent.mkdir(parents=True, exist_ok=True)
        write_json(self._note, {"format_version": FORMAT_VERSION, **note})


def tuning_folder(run: Path, step: int, task: str) -> Path:
    """Where a run's weights of that step are fine-tuned on a task."""
    return run / f"tuned_at_{step}" / task


class Study(NamedTuple):
    question: str
    trials: list[Trial]  # the first is of the baseline
    request: StoredRequest | None
    labels: Mapping[str, str]  # by arm


def read_study(folder: Path) -> Study:
    """Runs that have a note are part of it, whichever command last wrote its record."""
    if not (folder / RECORD).is_file():
        return Study(question="", trials=[], request=None, labels={})
    record = upgrade_study(read_versioned(folder / RECORD, FORMAT_VERSION))
    trials = [Trial(folder, run["arm"], run["seed"]) for run in record["runs"]]
    for note in sorted(folder.glob("*/seed_*.json")):
        if (seed := note.stem.removeprefix("seed_")).isdecimal():
            trials.append(Trial(folder, note.parent.name, int(seed)))
    trials = list(dict.fromkeys(trials))
    return Study(record["question"], trials, record["request"], record["labels"])


def write_study(folder: Path, study: Study) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    record = {
        "format_version": FORMAT_VERSION,
        "question": study.question,
        "runs": [{"arm": trial.arm, "seed": trial.seed} for trial in study.trials],
        "request": study.request,
        "labels": study.labels,
    }
    write_json(folder / RECORD, record)
