"""The runs of a report, read, measured alike and grouped into arms."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas

from syntaxjax.config.catalogue import Catalogue, References
from syntaxjax.config.keys import KeyValues
from syntaxjax.corpus.readers.files import Paths, as_list
from syntaxjax.errors import UserError, require_choice
from syntaxjax.evaluation.final import MeasuredRun, measure_run
from syntaxjax.evaluation.request import DEFAULT_LIMIT, Request
from syntaxjax.probes.plots import COLOUR_COUNT, ArmResults
from syntaxjax.probes.records import last_measured
from syntaxjax.runs.run import Run
from syntaxjax.runs.series import open_run
from syntaxjax.storage import study_folder
from syntaxjax.storage.paths import location, without_folders
from syntaxjax.storage.records import digest_of

_LONGEST_FILE_NAME = 60


@dataclasses.dataclass
class Arm:
    name: str
    label: str  # what figures and tables call it
    runs: list[MeasuredRun] = dataclasses.field(default_factory=list)
    number: int = 0  # decides its colour; the baseline is 0
    file_name: str = ""  # its name in those of its figures
    absent: dict[int, str] = dataclasses.field(default_factory=dict)  # by seed: failed, unfinished

    @property
    def earlier_lengths(self) -> list[tuple[int, int | None]]:
        """Until which step it followed the schedule of another `train.steps`, and of which."""
        run = self.runs[0].run
        lengths = [(until, keys.get("train.steps")) for until, keys in run.earlier_settings]
        now = run.identity.settings.get("train.steps")
        return [(until, length) for until, length in lengths if length != now]

    @property
    def dtypes(self) -> list[str]:
        """The precisions that its runs were trained in."""
        return sorted({part["dtype"] for m in self.runs for part in m.run.record["hardware"]})

    def is_control_of(self, other: "Arm") -> bool:
        """Whether the two differ in nothing but that this one's losses had false syntax."""
        mine, theirs = self.runs[0].run, other.runs[0].run
        with_true_syntax = _stages(mine, without="data.false_syntax")
        return _stages(mine) != _stages(theirs) and with_true_syntax == _stages(theirs)

    def unchanged_syntax(self) -> str:
        """For a control, such as `4% of arcs, 9% of tags`; empty if it was not recorded."""
        recorded = [measured.run.record.get("false_syntax_unchanged") for measured in self.runs]
        shares = pandas.DataFrame(filter(None, recorded)).mean()
        return ", ".join(f"{x:.0%} of {name}".replace("_", " ") for name, x in shares.items())

    @property
    def is_uniform(self) -> bool:
        """Whether its runs differ in their seed alone, so that a mean over them means something."""
        first = self.runs[0]
        return all(
            measured.step == first.step
            and _stages(measured.run) == _stages(first.run)
            and _have_like_parents(measured.run, first.run)
            for measured in self.runs
        )

    def results_of(self, probe: str) -> ArmResults | None:
        """None if the probe has not measured it, or has not measured its seeds alike."""
        records = {run.seed: run.results[probe] for run in self.runs if probe in run.results}
        if len({record.series for record in records.values()}) != 1 or not self.is_uniform:
            return None
        results = {seed: record.as_line() for seed, record in records.items()}
        architecture = self.runs[0].run.record["architecture"]
        return ArmResults(self.label, self.number, results, architecture, self.file_name)


def _stages(run: Run, without: str = "") -> list[tuple[int | None, KeyValues]]:
    """Its settings stage by stage, without those that the runs of one arm may differ in."""
    free = ("train.accumulate", "model.pretrained", without)
    stages = [
        (until, {key: value for key, value in settings.items() if key not in free})
        for until, settings in [*run.earlier_settings, (None, run.identity.settings)]
    ]
    changed = [stage for stage, after in itertools.pairwise(stages) if stage[1] != after[1]]
    return [*changed, stages[-1]]


def _have_like_parents(*runs: Run) -> bool:
    """Pretrained runs are compared by their settings, and other models by their names."""
    names = [run.values["model.pretrained"] for run in runs]
    lineages = [run.identity.settings.get("model.pretrained", "") for run in runs]
    if not set(names) & set(lineages):
        return len(set(lineages)) == 1
    first, second = (str(run.values["seed"]) for run in runs)  # each seed may have its own
    pattern = f"({first}|{second})".join(map(re.escape, names[0].split(first)))
    return bool(re.fullmatch(pattern, names[1]))


@dataclasses.dataclass
class Comparison:
    arms: list[Arm] = dataclasses.field(default_factory=list)  # those with a finished run
    baseline: str = ""  # the first of `arms`, unless none of its runs has finished
    question: str = ""
    left_out: dict[str, list[str]] = dataclasses.field(default_factory=dict)  # by reason
    request: Request = dataclasses.field(default_factory=Request)
    without_runs: list[Arm] = dataclasses.field(default_factory=list)  # the other arms

    @property
    def has_baseline(self) -> bool:
        return self.arms[0].name == self.baseline

    def controls(self) -> list[tuple[Arm, Arm]]:
        """Each arm that has a control, with that control."""
        pairs = itertools.product(self.arms, repeat=2)
        return [(arm, control) for arm, control in pairs if control.is_control_of(arm)]

    def arm(self, name: str) -> Arm:
        return next(arm for arm in self.arms if arm.name == name)

    def runs(self) -> Iterator[tuple[Arm, MeasuredRun]]:
        return ((arm, measured) for arm in self.arms for measured in arm.runs)

    def changed_settings(self) -> dict[str, str]:
        """By label, the settings in which each later arm differs from the first."""
        before, by_label = self.arms[0].runs[0].run.identity, {}
        for arm in self.arms[1:]:
            run = arm.runs[0].run
            now = run.identity
            values = {**now.values, **now.settings}
            changes = [
                f"{key}={values[key]}"
                for key in dict.fromkeys([*now.settings, *before.settings])
                if before.settings.get(key) != now.settings.get(key) and key in values
            ]
            changes += [f"other settings until step {step}" for step, _ in run.earlier_settings]
            by_label[arm.label] = without_folders(", ".join(changes))
        return by_label

    def new_arm(self, name: str, path: Path, label: str = "") -> Arm:
        """A name that is taken gets its folder's name too, and then a number."""
        taken = {arm.name for arm in self.arms}
        numbered = (f"{name} ({number})" for number in itertools.count(2))
        longer = itertools.chain([name, f"{path.parent.name}/{name}"], numbered)
        name = next(name for name in longer if name not in taken)
        stem = re.sub(r"[^\w+-]+", "_", name)[:_LONGEST_FILE_NAME]
        is_taken = stem.lower() in {arm.file_name.lower() for arm in self.arms}
        file_name = f"{stem}_{len(self.arms) + 1}" if is_taken else stem
        self.arms.append(Arm(name, label or name, file_name=file_name))
        return self.arms[-1]


class _FinishedRun(NamedTuple):
    arm: Arm
    run: Run
    note: study_folder.TrialNote


def collect(
    runs: Paths,
    baseline: str | None,
    named: Request,
    components: References = (),
    labels: Mapping[str, str] | None = None,
) -> Comparison:
    """A study brings its own arms. Other runs are one arm if they differ in their seed alone.

    All are measured on one request: what was stored, with what is `named` in its place.
    """
    require_labels(labels or {})
    comparison, finished, of_studies = Comparison(), list[_FinishedRun](), list[Request]()
    by_settings: dict[str, Arm] = {}
    for path in dict.fromkeys(map(location, as_list(runs))):
        if (path / study_folder.RECORD).is_file():
            study = study_folder.read_study(path)
            of_studies += [Request.from_record(study.request)] if study.request else []
            finished += _runs_of_study(comparison, study, components)
            continue
        run = open_run(path, components)
        key = digest_of([run.identity.settings, run.earlier_settings, run.steps[-1:]])
        seeds = [other.values["seed"] for arm, other, _ in finished if arm is by_settings.get(key)]
        if key not in by_settings or run.values["seed"] in seeds:
            folder = path.parent if path.name == f"seed_{run.values['seed']}" else path
            by_settings[key] = comparison.new_arm(folder.name, folder)
        finished.append(_FinishedRun(by_settings[key], run, {"status": "finished"}))
    if baseline is not None:
        require_choice("baseline", baseline, [arm.name for arm in comparison.arms])
    _relabel(comparison.arms, labels or {})
    if not finished:
        raise UserError("There is no finished run to report on.")

    stored = _shared_request([run for _, run, _ in finished], of_studies)
    comparison.request = request = stored.updated(named, Catalogue(components))
    paths = [run.path for _, run, _ in finished]
    for arm, run, note in finished:
        measured = measure_run(run, request, others=paths, curve_pairs=note.get("curve_pairs"))
        measured.tuned = note.get("tuned", {})
        arm.runs.append(measured)
    comparison.baseline = baseline or comparison.arms[0].name
    # An arm keeps its colour, whichever others have finished.
    ordered = sorted(comparison.arms, key=lambda arm: arm.name != comparison.baseline)
    numbers = _numbers([arm.name for arm in ordered])
    numbered = [dataclasses.replace(arm, number=numbers[arm.name]) for arm in ordered]
    comparison.without_runs = [arm for arm in numbered if not arm.runs]
    comparison.arms = [arm for arm in numbered if arm.runs]
    return comparison


def _numbers(names: Sequence[str]) -> dict[str, int]:
    """By arm. While there are colours enough, ARM_control gets its arm's, with other dashes."""
    true = list(names[:1])
    for name in names[1:]:
        if name not in [f"{arm}_control" for arm in true]:
            true.append(name)
    if len(true) > COLOUR_COUNT:
        return {name: number for number, name in enumerate(names)}
    controls = {f"{name}_control": COLOUR_COUNT + number for number, name in enumerate(true)}
    return controls | {name: number for number, name in enumerate(true)}


def require_labels(labels: object) -> None:
    if not (isinstance(labels, Mapping) and all(isinstance(x, str) for x in labels.values())):
        raise UserError('labels must be like {"ARM": "Its name in the paper"}.')


def _relabel(arms: Sequence[Arm], labels: Mapping[str, str]) -> None:
    for name in labels:
        require_choice("The arm of a label", name, [arm.name for arm in arms])
    for arm in arms:
        arm.label = labels.get(arm.name) or arm.label
    uses = collections.Counter(arm.label for arm in arms)
    for arm in arms:  # two studies may use one label
        if arm.label != arm.name and uses[arm.label] > 1:
            arm.label = f"{arm.label} ({arm.name})"


def _runs_of_study(
    comparison: Comparison, study: study_folder.Study, components: References
) -> list[_FinishedRun]:
    """Adds its question and its arms to the comparison."""
    if study.question not in comparison.question:
        comparison.question = f"{comparison.question} {study.question}".strip()
    folders = {trial.arm: trial.run.parent for trial in study.trials}
    arms = {
        name: comparison.new_arm(name, folder, study.labels.get(name, ""))
        for name, folder in folders.items()
    }
    finished = []
    for trial in sorted(study.trials, key=lambda trial: trial.seed):
        note = trial.outcome()
        if note["status"] == "finished":
            finished.append(_FinishedRun(arms[trial.arm], open_run(trial.run, components), note))
        else:
            arms[trial.arm].absent[trial.seed] = note["status"]
            why = f"failed: {note['error']}" if "error" in note else "unfinished."
            comparison.left_out.setdefault(why, []).append(f"{trial.arm} {trial.seed}")
    return finished


def _shared_request(runs: Sequence[Run], of_studies: Sequence[Request]) -> Request:
    """What the runs were last measured on. If they differ: the study's own, or the commonest."""
    last = [Request.from_record(r["request"]) for r in map(last_measured, runs) if r]
    uses = collections.Counter(request.digest for request in last)
    if len(uses) != 1 and of_studies:
        return of_studies[0]
    if not last:
        return Request(limit=DEFAULT_LIMIT)
    return max(last, key=lambda request: (bool(request.pairs), uses[request.digest]))
