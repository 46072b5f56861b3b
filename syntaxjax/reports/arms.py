"""The runs of a report, read, measured alike and grouped into arms."""

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas

from syntaxjax.config.catalogue import Catalogue, References
from syntaxjax.config.keys import KeyValues
from syntaxjax.corpus.datasets.manifest import DerivationRecord
from syntaxjax.corpus.readers.files import Paths, as_list
from syntaxjax.errors import UserError, require_choice
from syntaxjax.evaluation.curves import ArmHistories
from syntaxjax.evaluation.final import MeasuredRun, measure_run
from syntaxjax.evaluation.measures import Measure
from syntaxjax.evaluation.request import DEFAULT_LIMIT, Request, trackable
from syntaxjax.objectives.mixture import MIXTURE_KEYS
from syntaxjax.probes.plots import COLOUR_COUNT, ArmResults, file_names
from syntaxjax.probes.records import last_measured
from syntaxjax.runs.run import Run
from syntaxjax.runs.series import open_run
from syntaxjax.storage import study_folder
from syntaxjax.storage.paths import location, without_folders
from syntaxjax.storage.records import digest_of

FALSE_SYNTAX, SAME_SIZE = "false syntax", "same size"


@dataclasses.dataclass
class Arm:
    name: str
    label: str  # what figures and tables call it
    runs: list[MeasuredRun] = dataclasses.field(default_factory=list)
    number: int = 0  # decides its colour; the baseline is 0
    file_name: str = ""  # its name in those of its figures
    absent: dict[int, str] = dataclasses.field(default_factory=dict)  # by seed: failed, unfinished
    search: study_folder.SearchRecord | None = None  # that chose its settings

    @property
    def histories(self) -> ArmHistories:
        return ArmHistories(
            self.label,
            self.number,
            by_seed={measured.seed: measured.history for measured in self.runs},
            finals=[record for measured in self.runs for record in measured.results.values()],
            is_uniform=self.is_uniform,
        )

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
        """Whether the two differ in nothing but this one's false syntax or random sentences."""
        mine, theirs = self.runs[0].run, other.runs[0].run
        with_true_syntax = _stages(mine, without="data.false_syntax")
        is_scored_alike = self.runs[0].arguments == other.runs[0].arguments
        has_false_syntax = _stages(mine) != _stages(theirs) == with_true_syntax
        return is_scored_alike and (has_false_syntax or self.matches_size_of(other))

    def matches_size_of(self, other: "Arm") -> bool:
        """Whether it lacks random sentences, where the other lacks those that a filter chose."""
        mine, theirs = self.runs[0].run, other.runs[0].run
        if not mine.derivations or "filter" in (last := mine.derivations[-1]):
            return False
        return (
            last.get("size_of") == theirs.record["dataset"]["fingerprint"]
            and any(x["source"] == last["source"] and "filter" in x for x in theirs.derivations)
            and mine.reordering == theirs.reordering
            and _stages(mine, without="dataset") == _stages(theirs, without="dataset")
        )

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
    primary: Measure | None = None
    primary_is_late: bool = False  # whether it was chosen when there were results to choose it by
    measures: list[Measure] = dataclasses.field(default_factory=list)  # further named ones

    @property
    def named_measures(self) -> list[Measure]:
        return [self.primary, *self.measures] if self.primary else self.measures

    @property
    def has_baseline(self) -> bool:
        return self.arms[0].name == self.baseline

    @functools.cached_property
    def controls(self) -> list[tuple[Arm, Arm]]:
        """Each arm that has a control, with that control."""
        pairs = itertools.product(self.arms, repeat=2)
        return [(arm, control) for arm, control in pairs if control.is_control_of(arm)]

    @property
    def kinds_of_control(self) -> list[str]:
        kinds = (SAME_SIZE if x.matches_size_of(arm) else FALSE_SYNTAX for arm, x in self.controls)
        return sorted(set(kinds))

    def controls_of(self, arm: Arm) -> list[Arm]:
        return [control for true, control in self.controls if true is arm]

    def is_control(self, arm: Arm) -> bool:
        """The baseline never counts as one."""
        return arm.name != self.baseline and any(arm is control for _, control in self.controls)

    def arm(self, name: str) -> Arm:
        return next(arm for arm in self.arms if arm.name == name)

    def runs(self) -> Iterator[tuple[Arm, MeasuredRun]]:
        return ((arm, measured) for arm in self.arms for measured in arm.runs)

    def changed_settings(self) -> dict[str, str]:
        """By label, the settings in which each later arm differs from the first."""
        first = self.arms[0].runs[0]
        return {
            arm.label: without_folders(", ".join(_changes(first, arm.runs[0])))
            for arm in self.arms[1:]
        }

    def new_arm(self, name: str, path: Path, label: str = "") -> Arm:
        """A name that is taken gets its folder's name too, and then a number."""
        taken = {arm.name for arm in self.arms}
        numbered = (f"{name} ({number})" for number in itertools.count(2))
        longer = itertools.chain([name, f"{path.parent.name}/{name}"], numbered)
        name = next(name for name in longer if name not in taken)
        *_, file_name = file_names([*(arm.name for arm in self.arms), name])
        self.arms.append(Arm(name, label or name, file_name=file_name))
        return self.arms[-1]


def _changes(first: MeasuredRun, other: MeasuredRun) -> Iterator[str]:
    """Such as `treereg.weight=0.1`. What is known only by its hash is put in words."""
    before, now = first.run.identity, other.run.identity
    for key in dict.fromkeys([*now.settings, *before.settings]):
        old, new = (
            None if value in ([], "") else value
            for value in (before.values.get(key), now.values.get(key))
        )
        if key in now.values and old != new and before.settings.get(key) != now.settings.get(key):
            yield f"no {key}" if new is None else f"{key}={new}"
    said = [key for key in MIXTURE_KEYS if before.values[key] != now.values[key]]
    uses = {*before.datasets, *now.datasets}.difference(said)
    if any(before.datasets.get(use) != now.datasets.get(use) for use in uses):
        steps = [step for record in other.run.derivations for step in _derived_with(record)]
        yield f"data derived with {' and '.join(steps)}" if steps else "another dataset"
    for name in sorted(before.code.keys() & now.code.keys()):
        if before.code[name] != now.code[name]:
            yield f"other code for {name}"
    yield from (f"other settings until step {step}" for step, _ in other.run.earlier_settings)
    for probe in dict.fromkeys([*other.arguments, *first.arguments]):
        mine, theirs = other.arguments.get(probe, {}), first.arguments.get(probe, {})
        for name in dict.fromkeys([*mine, *theirs]):
            if (value := mine.get(name)) != theirs.get(name):
                setting = f"its usual {name}" if value is None else f"{name}={value}"
                yield f"the probe {probe} with {setting}"


def _derived_with(record: DerivationRecord) -> Iterator[str]:
    if chosen := record.get("filter"):
        yield f"{chosen['action']}={chosen['name']}"
    if "size_of" in record:
        yield "size_of"
    if "reorder" in record:
        yield f"reorder={record['reorder']}"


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
    primary: Measure | None = None,
    measures: Sequence[Measure] = (),
) -> Comparison:
    """A study brings its own arms. Other runs are one arm if they differ in their seed alone.

    All are measured on one request: what was stored, with what is `named` in its place.
    `primary` replaces the studies' own, and `measures` are added to theirs.
    """
    require_labels(labels or {})
    comparison, finished, studies = Comparison(), list[_FinishedRun](), list[study_folder.Study]()
    by_settings: dict[str, Arm] = {}
    for path in dict.fromkeys(map(location, as_list(runs))):
        if (path / study_folder.RECORD).is_file():
            studies.append(study_folder.read_study(path))
            finished += _runs_of_study(comparison, studies[-1], components)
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

    catalogue, asked = Catalogue(components), [primary, *measures] if primary else measures
    stored = _shared_request([run for _, run, _ in finished], studies)
    further = [*named.probes, *_unmeasured(asked, stored, catalogue)]
    request = stored.updated(dataclasses.replace(named, probes=further), catalogue)
    tasks = {task for _, _, note in finished for task in note.get("tuned", {})}
    checked = [measure.checked(catalogue, request, tasks) for measure in asked]
    comparison.request = request
    _choose_measures(comparison, studies, checked[0] if primary else None, checked)
    comparison.primary_is_late |= _primary_has_other_items(comparison, studies, catalogue)

    paths = [run.path for _, run, _ in finished]
    for arm, run, note in finished:
        arguments = note.get("probe_arguments")
        measured = measure_run(run, request, paths, note.get("curve_pairs"), arguments)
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


def _unmeasured(measures: Sequence[Measure], request: Request, catalogue: Catalogue) -> list[str]:
    """The probes that the measures need, and that the request would not run."""
    probes = trackable(catalogue)
    needed = [probes[measure.probe] for measure in measures if measure.probe in probes]
    return [probe.name for probe in needed if request.only_named or not probe.in_every_study]


def _choose_measures(
    comparison: Comparison,
    studies: Sequence[study_folder.Study],
    primary: Measure | None,
    asked: Sequence[Measure],
) -> None:
    """A primary measure counts as planned only if every study had it before its first result."""
    declared = [Measure.of(study.primary) for study in studies if study.primary]
    comparison.primary = primary = primary or next(iter(declared), None)
    planned = {x.planned_primary and Measure.of(x.planned_primary).quantity for x in studies}
    comparison.primary_is_late = primary is not None and planned != {primary.quantity}
    further = [Measure.of(record) for study in studies for record in study.measures]
    comparison.measures = [x for x in (*declared, *further, *asked) if x != primary]


def _primary_has_other_items(
    comparison: Comparison, studies: Sequence[study_folder.Study], catalogue: Catalogue
) -> bool:
    """Whether it is taken on other pairs or files than a study's own, as with `report --pairs`."""
    probes, request = trackable(catalogue), comparison.request
    if not comparison.primary or (name := comparison.primary.probe) not in probes:
        return False
    planned = [Request.from_record(study.request) for study in studies if study.request]
    if "pairs" in probes[name].needs and request.names("pairs", name):
        return any(other.stored_hash != request.hash_for("pairs", name) for other in planned)
    return any(other.files.get(name) != request.files.get(name) for other in planned)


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
    for name, arm in arms.items():
        arm.search = study.searches.get(name)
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


def _shared_request(runs: Sequence[Run], studies: Sequence[study_folder.Study]) -> Request:
    """What the runs were last measured on. If they differ: the study's own, or the commonest.

    It has none of the items that any of them was tuned on.
    """
    of_studies = [Request.from_record(study.request) for study in studies if study.request]
    last = [Request.from_record(r["request"]) for r in map(last_measured, runs) if r]
    uses = collections.Counter(request.digest for request in last)
    if len(uses) != 1 and of_studies:
        shared = of_studies[0]
    elif last:
        shared = max(last, key=lambda request: (bool(request.pairs), uses[request.digest]))
    else:
        shared = Request(limit=DEFAULT_LIMIT)
    return shared.without_tuning_items_of([*of_studies, *last])
