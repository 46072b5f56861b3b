"""The runs of a report, read, measured alike and grouped into arms."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from syntaxjax.config.catalogue import Catalogue, References
from syntaxjax.corpus.readers.files import Paths, as_list
from syntaxjax.errors import UserError, require_choice
from syntaxjax.evaluation import study_folder
from syntaxjax.evaluation.final import Final, final_measurements, last_request
from syntaxjax.evaluation.request import Asked, Request
from syntaxjax.probes.reporting.exhibits import COLOUR_COUNT, ArmResults
from syntaxjax.runs.history import open_run, run_history
from syntaxjax.runs.run import Run
from syntaxjax.storage.paths import location
from syntaxjax.storage.records import digest_of

_FALSE = "data.false_syntax"


@dataclasses.dataclass(frozen=True)
class Member:
    """One run, with its log and its final measurements."""

    run: Run
    records: list[dict[str, Any]]
    final: Final
    tuned: Mapping[str, Any]

    @property
    def seed(self) -> int:
        return self.run.values["seed"]

    @property
    def step(self) -> int:
        return self.final.step

    @property
    def earlier_lengths(self) -> list[tuple[int, Any]]:
        """Until which step it followed the schedule of another `train.steps`, and of which."""
        length = self.run.identity.settings.get("train.steps")
        lengths = [(until, settings.get("train.steps")) for until, settings in self.run.history]
        return [each for each in lengths if each[1] != length]

    def result(self, probe: str) -> dict[str, Any]:
        """Empty if it was not measured."""
        return self.final.results.get(probe, {})


@dataclasses.dataclass
class Arm:
    name: str
    members: list[Member] = dataclasses.field(default_factory=list)
    number: int = 0  # decides its colour; the baseline is 0
    own_label: str = ""

    @property
    def label(self) -> str:
        """What figures and tables call it."""
        return self.own_label or self.name

    def is_control_of(self, other: "Arm") -> bool:
        """Whether the two differ in nothing but that this one's losses had false syntax."""
        mine, theirs = (_course(arm.members[0].run) for arm in (self, other))
        if_true = [(until, {k: v for k, v in each.items() if k != _FALSE}) for until, each in mine]
        return mine != theirs == if_true

    @property
    def is_uniform(self) -> bool:
        """Whether its runs differ in their seed alone, so that a mean over them means something."""
        first = self.members[0]
        return all(
            each.step == first.step
            and _course(each.run) == _course(first.run)
            and _have_like_parents(each.run, first.run)
            for each in self.members
        )

    def results_of(self, probe: str) -> ArmResults | None:
        """None if the probe has not measured it, or has not measured its seeds alike."""
        results = {each.seed: found for each in self.members if (found := each.result(probe))}
        if len({found["series"] for found in results.values()}) != 1 or not self.is_uniform:
            return None
        architecture = self.members[0].run.record["architecture"]
        return ArmResults(self.label, self.number, results, architecture)


def _course(run: Run) -> list[tuple[int | None, dict[str, Any]]]:
    """Its settings stage by stage, without those that the runs of one arm may differ in."""
    free = ("train.accumulate", "model.pretrained")
    stages = [*run.history, (None, run.identity.settings)]
    kept = [(until, {k: v for k, v in each.items() if k not in free}) for until, each in stages]
    return [stage for stage, after in itertools.pairwise(kept) if stage[1] != after[1]] + kept[-1:]


def _have_like_parents(*runs: Run) -> bool:
    """Pretrained runs are compared by their settings, and other models by their names."""
    names = [run.values["model.pretrained"] for run in runs]
    lineages = [run.identity.settings.get("model.pretrained", "") for run in runs]
    if not set(names) & set(lineages):
        return len(set(lineages)) == 1
    first, second = (str(run.values["seed"]) for run in runs)  # each seed may have its own
    return bool(
        re.fullmatch(f"({first}|{second})".join(map(re.escape, names[0].split(first))), names[1])
    )


@dataclasses.dataclass
class Comparison:
    arms: list[Arm] = dataclasses.field(default_factory=list)  # those with a finished run
    baseline: str = ""  # the first of `arms`, unless none of its runs has finished
    question: str = ""
    left_out: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # by reason
    request: Request = dataclasses.field(default_factory=Request)

    @property
    def has_baseline(self) -> bool:
        return self.arms[0].name == self.baseline

    def controls(self) -> list[tuple[Arm, Arm]]:
        """Each arm that has a control, with that control."""
        return [(arm, each) for arm in self.arms for each in self.arms if each.is_control_of(arm)]

    def arm(self, name: str) -> Arm:
        return next(arm for arm in self.arms if arm.name == name)

    def members(self) -> Iterator[tuple[Arm, Member]]:
        return ((arm, member) for arm in self.arms for member in arm.members)

    def new_arm(self, name: str, path: Path) -> Arm:
        """A name that is taken gives way to more of the path."""
        taken = {arm.name for arm in self.arms}
        longer = (name, f"{path.parent.name}/{name}", f"{path}/{name}")
        self.arms.append(Arm(next(each for each in longer if each not in taken)))
        return self.arms[-1]


class _Found(NamedTuple):
    arm: Arm
    run: Run
    tuned: Mapping[str, Any]


def collect(
    runs: Paths,
    baseline: str | None,
    asked: Asked,
    components: References = (),
    labels: Mapping[str, str] | None = None,
) -> Comparison:
    """A study brings its own arms. Other runs are one arm if they differ in their seed alone."""
    comparison, found, of_studies = Comparison(), list[_Found](), list[Request]()
    loose: dict[str, Arm] = {}
    for path in dict.fromkeys(map(location, as_list(runs))):
        if (path / study_folder.RECORD).is_file():
            study = study_folder.read_study(path)
            of_studies += [study.request] if study.request else []
            found += _of_study(comparison, study, components)
            continue
        run = open_run(path, components)
        key, seed = (
            digest_of([run.identity.settings, run.history, run.steps[-1:]]),
            run.values["seed"],
        )
        seeds = [each.run.values["seed"] for each in found if each.arm is loose.get(key)]
        if key not in loose or seed in seeds:
            named = path.parent if path.name == f"seed_{seed}" else path
            loose[key] = comparison.new_arm(named.name, named)
        found.append(_Found(loose[key], run, {}))
    if baseline is not None:
        require_choice("baseline", baseline, [arm.name for arm in comparison.arms])
    _relabel(comparison.arms, labels or {})
    if not found:
        raise UserError("There is no finished run to report on.")

    request = _shared_request([each.run for each in found], of_studies).updated(
        asked, Catalogue(components)
    )
    comparison.request = request
    for arm, run, tuned in found:
        # Without weights, a run has only what it was last measured on.
        final = final_measurements(run, request if run.steps else last_request(run) or request)
        records = [each for each in run_history(run) if each["step"] <= final.step]
        arm.members.append(Member(run, records, final, tuned))
    comparison.baseline = baseline or comparison.arms[0].name
    # An arm keeps its colour, whichever others have finished.
    ordered = sorted(comparison.arms, key=lambda arm: arm.name != comparison.baseline)
    numbers = _numbers([arm.name for arm in ordered])
    numbered = (dataclasses.replace(arm, number=numbers[arm.name]) for arm in ordered)
    comparison.arms = [arm for arm in numbered if arm.members]
    return comparison


def _numbers(names: Sequence[str]) -> dict[str, int]:
    """By arm. While there are colours enough, ARM_control gets its arm's, with other dashes."""
    true = names[:1]
    for name in names[1:]:
        if name not in [f"{each}_control" for each in true]:
            true = [*true, name]
    if len(true) > COLOUR_COUNT:
        return {name: number for number, name in enumerate(names)}
    controls = {f"{name}_control": COLOUR_COUNT + number for number, name in enumerate(true)}
    return controls | {name: number for number, name in enumerate(true)}


def _relabel(arms: Sequence[Arm], labels: Mapping[str, str]) -> None:
    for name in labels:
        require_choice("The arm of a label", name, [arm.name for arm in arms])
    for arm in arms:
        arm.own_label = labels.get(arm.name, arm.own_label)
    uses = collections.Counter(arm.label for arm in arms)
    for arm in arms:  # two studies may use one label
        if arm.own_label and uses[arm.label] > 1:
            arm.own_label = f"{arm.own_label} ({arm.name})"


def _of_study(
    comparison: Comparison, study: study_folder.Study, components: References
) -> list[_Found]:
    if study.question not in comparison.question:
        comparison.question = f"{comparison.question} {study.question}".strip()
    arms, found = dict[str, Arm](), []
    for trial in study.trials:
        if trial.arm not in arms:
            arms[trial.arm] = comparison.new_arm(trial.arm, trial.run.parent)
            arms[trial.arm].own_label = study.labels.get(trial.arm, "")
    for trial in sorted(study.trials, key=lambda each: each.seed):
        if (outcome := trial.outcome())["status"] == "finished":
            found.append(_Found(arms[trial.arm], open_run(trial.run, components), outcome["tuned"]))
        else:
            why = f"failed: {outcome['error']}" if "error" in outcome else "unfinished."
            comparison.left_out.setdefault(why, []).append(f"{trial.arm} {trial.seed}")
    return found


def _shared_request(runs: Sequence[Run], of_studies: Sequence[Request]) -> Request:
    """What the runs were last measured on. If they differ: the study's own, or the commonest."""
    last = collections.Counter(filter(None, map(last_request, runs)))
    if len(last) != 1 and of_studies:
        return of_studies[0]
    return max(last, key=lambda each: (bool(each.pairs_hash), last[each]), default=Request())
