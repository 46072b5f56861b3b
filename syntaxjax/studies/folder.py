"""A study's folder: `study.json`, and for each arm and seed a run with a note of its outcome."""

import dataclasses
from pathlib import Path
from typing import Any

from syntaxjax.errors import UserError
from syntaxjax.storage import read_versioned, require_empty, write_json

FORMAT_VERSION = 1
RECORD = "study.json"


@dataclasses.dataclass(frozen=True)
class Trial:
    study: Path
    arm: str
    seed: int
    digest: str  # of all that decides its results

    @property
    def run(self) -> Path:
        return self.study / self.arm / f"seed_{self.seed}"

    @property
    def _note(self) -> Path:
        return self.run.with_name(f"{self.run.name}.json")

    def outcome(self) -> dict[str, Any]:
        """`status` is finished, failed or unfinished. One under other settings does not count."""
        note = read_versioned(self._note, FORMAT_VERSION) if self._note.is_file() else {}
        is_gone = note.get("status") == "finished" and not self.run.is_dir()
        return (
            note if note.get("digest") == self.digest and not is_gone else {"status": "unfinished"}
        )

    def record(self, status: str, **facts: Any) -> None:
        self._note.parent.mkdir(parents=True, exist_ok=True)
        note = {"format_version": FORMAT_VERSION, "digest": self.digest, "status": status}
        write_json(self._note, note | facts)


def write_study(folder: Path, question: str, trials: list[Trial]) -> None:
    try:
        require_empty(folder)
    except UserError:  # in this order, because shards start at once
        if not (folder / RECORD).is_file():
            raise
        read_study(folder)
    folder.mkdir(parents=True, exist_ok=True)
    runs = [{"arm": each.arm, "seed": each.seed, "digest": each.digest} for each in trials]
    write_json(
        folder / RECORD, {"format_version": FORMAT_VERSION, "question": question, "runs": runs}
    )


def read_study(folder: Path) -> tuple[str, list[Trial]]:
    record = read_versioned(folder / RECORD, FORMAT_VERSION)
    return record["question"], [Trial(folder, **each) for each in record["runs"]]
