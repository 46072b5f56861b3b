"""A study's folder: `study.json`, and for each arm and seed a run with a note of its outcome."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict, cast

from syntaxjax.storage.migrations.results import upgrade_note, upgrade_study
from syntaxjax.storage.records import read_versioned, write_json
from syntaxjax.storage.results import ProbeArguments, StoredPairs, StoredRequest

FORMAT_VERSION = 3
RECORD = "study.json"
_SEARCH_RECORD = "search.json"

#: A `Measure`, as its `as_record` gives it.
MeasureRecord = dict[str, Any]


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
    probe_arguments: NotRequired[ProbeArguments]
    trained_as: NotRequired[str]  # as in `Trial`
    diverged: NotRequired[bool]  # whether that is why it failed
    score: NotRequired[float | None]  # of a search's run
    scored_on: NotRequired[str]  # a digest of the measure and of the tuning items


class Candidate(TypedDict):
    keys: dict[str, Any]
    scores: list[float | None]  # by seed; None if the run diverged or the measure is undefined
    mean: float | None


class SearchRecord(TypedDict):
    """The content of `ARM/search.json`: what was tried for the arm, and what was chosen."""

    measure: MeasureRecord
    seeds: list[int]
    length: float  # of its runs, as a share of the reported runs'
    items: str  # the tuning items, in words
    items_hash: str
    candidates: list[Candidate]
    chosen: int  # an index in `candidates`
    ties: list[int]  # the later candidates that were as good
    at_edge: list[str]  # the keys whose chosen value is the least or the greatest that was tried
    inherited: NotRequired[list[str]]  # the keys for which it takes the baseline's choice


@dataclasses.dataclass(frozen=True)
class Trial:
    """One arm with one seed."""

    study: Path
    arm: str
    seed: int
    #: The arm whose run it shares, if the two differ in their probes' arguments alone.
    trained_as: str = dataclasses.field(default="", compare=False)

    def __str__(self) -> str:
        return f"{self.arm}, seed {self.seed}"

    @property
    def run(self) -> Path:
        return self.study / (self.trained_as or self.arm) / f"seed_{self.seed}"

    @property
    def _note(self) -> Path:
        return self.study / self.arm / f"seed_{self.seed}.json"

    def outcome(self) -> TrialNote:
        if self._note.is_file():
            note = cast(TrialNote, upgrade_note(read_versioned(self._note, FORMAT_VERSION)))
            if note["status"] != "finished" or self.run.is_dir():
                return note
        return {"status": "unfinished"}

    def record(self, note: TrialNote) -> None:
        self._note.parent.mkdir(parents=True, exist_ok=True)
        write_json(self._note, {"format_version": FORMAT_VERSION, **note, **_sharing(self)})


def _sharing(trial: Trial) -> dict[str, str]:
    return {"trained_as": trial.trained_as} if trial.trained_as else {}


def tuning_folder(run: Path, step: int, task: str) -> Path:
    """Where a run's weights of that step are fine-tuned on a task."""
    return run / f"tuned_at_{step}" / task


class Study(NamedTuple):
    question: str = ""
    trials: Sequence[Trial] = ()  # the first is of the baseline
    request: StoredRequest | None = None
    labels: Mapping[str, str] = {}  # by arm
    primary: MeasureRecord | None = None
    planned_primary: MeasureRecord | None = None  # the one that it had before its first result
    measures: Sequence[MeasureRecord] = ()  # further ones, which are exploratory
    searches: Mapping[str, SearchRecord] = {}  # by arm; a control has its arm's winner

    @property
    def primary_is_late(self) -> bool:
        """Whether the primary measure was chosen when there were results to choose it by."""
        return self.primary != self.planned_primary


def read_study(folder: Path) -> Study:
    """Runs that have a note are part of it, whichever command last wrote its record."""
    if not (folder / RECORD).is_file():
        return Study()
    record = upgrade_study(read_versioned(folder / RECORD, FORMAT_VERSION))
    trials = [Trial(folder, x["arm"], x["seed"], x.get("trained_as", "")) for x in record["runs"]]
    for note in sorted(folder.glob("*/seed_*.json")):
        arm, seed = note.parent.name, note.stem.removeprefix("seed_")
        if seed.isdecimal() and Trial(folder, arm, int(seed)) not in trials:
            trained_as = read_versioned(note, FORMAT_VERSION).get("trained_as", "")
            trials.append(Trial(folder, arm, int(seed), trained_as))
    searches = {
        file.parent.name: cast(SearchRecord, read_versioned(file, FORMAT_VERSION))
        for file in sorted(folder.glob(f"*/{_SEARCH_RECORD}"))
    }
    return Study(
        question=record["question"],
        trials=trials,
        request=record["request"],
        labels=record["labels"],
        primary=record["primary"],
        planned_primary=record["planned_primary"],
        measures=record["measures"],
        searches=searches,
    )


def write_study(folder: Path, study: Study) -> None:
    """All but its `searches`, which `write_search` stores one by one."""
    folder.mkdir(parents=True, exist_ok=True)
    runs = [{"arm": trial.arm, "seed": trial.seed, **_sharing(trial)} for trial in study.trials]
    record = {
        "format_version": FORMAT_VERSION,
        "question": study.question,
        "primary": study.primary,
        "planned_primary": study.planned_primary,
        "measures": study.measures,
        "runs": runs,
        "labels": study.labels,
        "request": study.request,
    }
    write_json(folder / RECORD, record)


def write_search(folder: Path, arm: str, search: SearchRecord) -> None:
    """Each arm has its own file, so that shards cannot write over each other's choices."""
    (folder / arm).mkdir(parents=True, exist_ok=True)
    write_json(folder / arm / _SEARCH_RECORD, {**search, "format_version": FORMAT_VERSION})
