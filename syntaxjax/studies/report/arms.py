"""The runs of a report, read and grouped into arms."""

import dataclasses
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from syntaxjax.corpus.files import Paths, as_list
from syntaxjax.errors import UserError, require_choice
from syntaxjax.probes.tracking import TRACKED, open_run
from syntaxjax.runs.config import flat_config
from syntaxjax.runs.defaults import default_config
from syntaxjax.runs.folder import Run
from syntaxjax.storage import location, plain, read_records
from syntaxjax.studies import folder
from syntaxjax.studies.measurements import final_measurements
from syntaxjax.training.metrics_log import METRICS

# These change how a run is watched or placed, and not what it learns.
_INCIDENTAL = (
    *("seed", "data.path", "mesh.", "checkpoint.", "eval.", "probes."),
    *("train.devices", "train.log_every", "train.profile", "train.updates_per_call"),
)


@dataclasses.dataclass(frozen=True)
class Member:
    """One run, with its log and its final measurements."""

    run: Run
    records: list[dict[str, Any]]
    final: dict[str, Any]
    tuned: Mapping[str, Any]

    @property
    def seed(self) -> int:
        return self.run.config["seed"]

    @property
    def step(self) -> int:
        return self.final["step"]

    @property
    def settings(self) -> dict[str, Any]:
        values = plain(flat_config(default_config())) | flat_config(self.run.config)
        record = self.run.record
        facts = {
            "dataset": record["dataset"]["fingerprint"][:8],
            "extra loss": record["extra_loss"],
        }
        return {k: v for k, v in values.items() if not k.startswith(_INCIDENTAL)} | facts

    def result(self, probe: str) -> dict[str, Any]:
        """Empty if it was not measured."""
        return self.final["results"].get(probe, {})


@dataclasses.dataclass
class Arm:
    name: str
    members: list[Member] = dataclasses.field(default_factory=list)
    number: int = 0  # decides its colour

    def results(self, probe: str) -> list[dict[str, Any]]:
        return [found for member in self.members if (found := member.result(probe))]


@dataclasses.dataclass
class Comparison:
    arms: list[Arm] = dataclasses.field(default_factory=list)  # from the baseline
    question: str = ""
    left_out: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # by reason

    def members(self) -> Iterator[tuple[Arm, Member]]:
        return ((arm, member) for arm in self.arms for member in arm.members)

    def new_arm(self, name: str, path: Path) -> Arm:
        """A name that is taken gives way to more of the path."""
        taken = {arm.name for arm in self.arms}
        longer = (name, f"{path.parent.name}/{name}", f"{path}/{name}")
        self.arms.append(Arm(next(each for each in longer if each not in taken)))
        return self.arms[-1]


def collect(
    runs: Paths, baseline: str | None, pairs: Paths | None, limit: int | None
) -> Comparison:
    """A study brings its own arms. Other runs are one arm if they differ in their seed alone."""
    comparison = Comparison()
    loose: dict[str, Arm] = {}

    def member(path: Path, tuned: Mapping[str, Any]) -> Member:
        run = open_run(path)
        final = final_measurements(run, pairs, limit)
        records = read_records(path / METRICS) + read_records(path / TRACKED)
        return Member(
            run, [each for each in records if each["step"] <= final["step"]], final, tuned
        )

    for path in dict.fromkeys(map(location, as_list(runs))):
        if (path / folder.RECORD).is_file():
            question, trials = folder.read_study(path)
            if question not in comparison.question:
                comparison.question = f"{comparison.question} {question}".strip()
            names = dict.fromkeys(trial.arm for trial in trials)
            arms = {name: comparison.new_arm(name, path / name) for name in names}
            for trial in trials:
                if (outcome := trial.outcome())["status"] == "finished":
                    arms[trial.arm].members.append(member(trial.run, outcome["tuned"]))
                else:
                    why = f"failed: {outcome['error']}" if "error" in outcome else "unfinished."
                    comparison.left_out.setdefault(why, []).append(f"{trial.arm} {trial.seed}")
            continue
        found = member(path, {})
        key = json.dumps([found.settings, found.step], sort_keys=True)
        if key not in loose or found.seed in [each.seed for each in loose[key].members]:
            named = path.parent if path.name == f"seed_{found.seed}" else path
            loose[key] = comparison.new_arm(named.name, named)
        loose[key].members.append(found)
    comparison.arms = _from_baseline(comparison.arms, baseline)
    return comparison


def _from_baseline(arms: Sequence[Arm], baseline: str | None) -> list[Arm]:
    """An arm keeps its colour, whichever others have finished."""
    if baseline is not None:
        require_choice("baseline", baseline, [arm.name for arm in arms])
    ordered = sorted(arms, key=lambda arm: arm.name != baseline)
    if not any(arm.members for arm in ordered):
        raise UserError("There is no finished run to report on.")
    numbered = (dataclasses.replace(arm, number=number) for number, arm in enumerate(ordered))
    return [arm for arm in numbered if arm.members]
