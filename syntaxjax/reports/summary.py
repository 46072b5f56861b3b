"""Each arm's difference from the baseline and from its control, over paired seeds."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from syntaxjax.probes.base import Headline
from syntaxjax.probes.results import headline_of
from syntaxjax.reports import statistics
from syntaxjax.reports.arms import Arm, Comparison, Member

HIGHER, LOWER, NO_EVIDENCE = "higher", "lower", "no evidence of a difference"
TOO_FEW, INCOMPARABLE, BASELINE = "too few shared seeds to tell", "not comparable", "baseline"

MIXED, NO_BASELINE = "seeds not trained or measured alike", "no baseline"
REFERENCE = "reference"


class Reading(NamedTuple):
    value: float
    basis: Any  # equal for values that were measured alike
    control: float | None = None
    partial: str = ""
    settings: tuple[tuple[str, Any], ...] = ()  # in which two arms may differ


class Measure(NamedTuple):
    key: str  # for the names of files
    name: str
    read: Callable[[Member], Reading | None]
    control: str = ""
    digits: int = 1


@dataclasses.dataclass(frozen=True)
class Difference:
    measure: str
    arm: str
    seeds: int
    mean: float | None
    verdict: str
    control: float | None = None
    paired_seeds: int = 0
    difference: float | None = None
    low: float | None = None
    high: float | None = None
    caveat: str = ""
    partial: str = ""  # if the measure is over a part of a suite
    against: str = ""  # the arm that it is compared with
    p: float | None = None
    corrected_p: float | None = None  # over all the comparisons on its measure
    detectable: float | None = None

    @property
    def is_found(self) -> bool:
        return self.verdict in (HIGHER, LOWER)

    @property
    def survives_correction(self) -> bool:
        return self.is_found and (self.corrected_p or 0) < statistics.LEVEL


class Findings(NamedTuple):
    """On one measure."""

    measure: Measure
    rows: list[Difference]  # each arm against the baseline, and then any references
    controls: list[Difference]  # arms against their controls


def _held_out(member: Member) -> Reading | None:
    lines = [r for r in member.records if "dev_cross_entropy" in r and r["step"] == member.step]
    if not lines:
        return None
    run, objective = member.run, member.run.component_record("objective")
    keys = ("dataset", "data.context", "data.sequence_length", *objective["target_keys"])
    keys += ("data.short_length",) if run.values["data.short_epochs"] else ()
    basis = [objective["name"], objective["source"], *map(run.values.get, keys)]
    floor = None if run.writes_text else run.record["dataset"]["unigram_entropy"]
    return Reading(lines[-1]["dev_cross_entropy"], [*basis, lines[-1]["dev_targets"]], floor)


def _of_probe(probe: str, declared: Mapping[str, Any]) -> Measure:
    headline = Headline(*map(declared.__getitem__, Headline._fields))

    def read(member: Member) -> Reading | None:
        result = member.result(probe)
        if result.get(headline.key) is None:
            return None
        # A model with a decoder reads another frame, and has learnt another kind of task.
        basis = [result["series"], member.run.writes_text, *map(result.get, declared["comparable"])]
        floor = result.get(headline.control_key)
        control = None if floor is None else headline.scale * floor
        settings = tuple((key, result.get(key)) for key in declared.get("may_differ", ()))
        value = headline.scale * result[headline.key]
        return Reading(value, basis, control, result.get("partial", ""), settings)

    return Measure(probe, headline.label, read, headline.control_label, headline.digits)


def _tuned(task: str, metric: str) -> Measure:
    def read(member: Member) -> Reading | None:
        found = member.tuned.get(task)
        if not found:
            return None
        return Reading(100 * found["score"], [found["metric"], found.get("series")])

    key = "tuned_" + re.sub(r"[^\w-]", "_", task)
    return Measure(key, f"Fine-tuned on {task}: {metric.replace('_', ' ')} (%)", read)


def measures(comparison: Comparison) -> list[Measure]:
    members = [member for _, member in comparison.members()]
    tasks = {task: each for member in members for task, each in member.tuned.items()}
    headlines = {
        name: headline
        for member in members
        for name, result in member.final.results.items()
        if (headline := headline_of(result)) and headline["has_verdict"]
    }
    ranked = sorted(headlines, key=lambda name: headlines[name]["rank"])
    return [
        *(_tuned(task, each["metric"]) for task, each in tasks.items()),
        Measure("loss", "Held-out cross-entropy (nats)", _held_out, "Token frequencies alone", 3),
        *(_of_probe(name, headlines[name]) for name in ranked),
    ]


def all_findings(comparison: Comparison) -> list[Findings]:
    """On each measure that some arm has."""
    found = (findings(measure, comparison) for measure in measures(comparison))
    return [each for each in found if each.rows]


def findings(measure: Measure, comparison: Comparison) -> Findings:
    rows = list(differences(measure, comparison))
    controls = [
        row
        for arm, control in comparison.controls()
        if _readings(measure, control) and (row := _difference(measure, arm, control))
    ]
    tested = {row: row.p for row in (*rows, *controls) if row.p is not None}
    corrected = dict(zip(tested, statistics.holm([*tested.values()]), strict=True))

    def with_correction(some: list[Difference]) -> list[Difference]:
        return [dataclasses.replace(row, corrected_p=corrected.get(row)) for row in some]

    return Findings(measure, with_correction(rows), with_correction(controls))


def differences(measure: Measure, comparison: Comparison) -> Iterator[Difference]:
    """From the baseline, for each arm that has this measure."""
    first = comparison.arms[0]
    for arm in comparison.arms:
        if comparison.has_baseline and arm is not first:
            row = _difference(measure, arm, first)
        else:
            row = _mean(measure, arm, BASELINE if comparison.has_baseline else NO_BASELINE)
        if row:
            yield row


def _mean(measure: Measure, arm: Arm, verdict: str) -> Difference | None:
    if not (own := _readings(measure, arm)):
        return None
    if not _are_alike(arm, own):
        return Difference(measure.name, arm.name, len(own), None, MIXED)
    controls = [each.control for each in own.values() if each.control is not None]
    return Difference(
        *(measure.name, arm.name, len(own)),
        float(np.mean([each.value for each in own.values()])),
        verdict,
        float(np.mean(controls)) if controls else None,
        partial=next(iter(own.values())).partial,
    )


def _difference(measure: Measure, arm: Arm, other: Arm) -> Difference | None:
    row = _mean(measure, arm, INCOMPARABLE)
    if row is None or row.verdict == MIXED:
        return row
    own, theirs = _readings(measure, arm), _readings(measure, other)
    row = dataclasses.replace(row, against=other.name, caveat=_caveat(arm, other))
    same_schedule = arm.members[0].earlier_lengths == other.members[0].earlier_lengths
    if not (_are_alike(other, theirs) and same_schedule):
        return row
    mine, its = next(iter(own.values())), next(iter(theirs.values()))
    if mine.basis != its.basis:
        return row
    unlike = [
        f"{key}: {value}, against {other_value}"
        for (key, value), (_, other_value) in zip(mine.settings, its.settings, strict=True)
        if value != other_value
    ]
    row = dataclasses.replace(row, caveat="; ".join(filter(None, [row.caveat, *unlike])))
    shared = sorted(own.keys() & theirs.keys())
    return _tested(row, [own[seed].value - theirs[seed].value for seed in shared])


def _readings(measure: Measure, arm: Arm) -> dict[int, Reading]:
    return {member.seed: reading for member in arm.members if (reading := measure.read(member))}


def _are_alike(arm: Arm, readings: Mapping[int, Reading]) -> bool:
    bases = [(reading.basis, reading.settings) for reading in readings.values()]
    return bool(bases) and arm.is_uniform and all(basis == bases[0] for basis in bases)


def _caveat(arm: Arm, other: Arm) -> str:
    """What else could explain a difference from the baseline. A control is trained as its arm."""
    own, baseline = arm.members[0], other.members[0]
    if own.step != baseline.step:
        return f"trained for {own.step:,} steps, and the baseline for {baseline.step:,}"
    if own.earlier_lengths != baseline.earlier_lengths:
        which = "it" if own.earlier_lengths else "the baseline"
        return f"{which} was started for another number of steps, on another learning rate"
    return ""


def _tested(row: Difference, paired: Sequence[float]) -> Difference:
    """`paired` has the difference in each seed that both arms have."""
    row = dataclasses.replace(row, verdict=TOO_FEW, paired_seeds=len(paired))
    if not paired:
        return row
    mean, low, high = statistics.interval(paired)
    if low is None or high is None:
        return dataclasses.replace(row, difference=mean)
    verdict = HIGHER if low > 0 else LOWER if high < 0 else NO_EVIDENCE
    row = dataclasses.replace(row, verdict=verdict, difference=mean, low=low, high=high)
    return dataclasses.replace(
        row, p=statistics.p_value(paired), detectable=statistics.detectable(paired)
    )


def in_words(own: Sequence[Difference]) -> str:
    """The verdicts of one arm against one other."""
    sentences = []
    for verdict in (HIGHER, LOWER, NO_EVIDENCE, TOO_FEW, INCOMPARABLE, MIXED):
        found = [re.sub(r" \([^(]*\)$", "", row.measure) for row in own if row.verdict == verdict]
        # An abbreviation keeps its capitals.
        if names := [name if name[:2].isupper() else name[:1].lower() + name[1:] for name in found]:
            sentences.append(f"{verdict.capitalize()}: {', '.join(names)}.")
    caveats = dict.fromkeys(row.caveat for row in own if row.caveat)
    return " ".join([*sentences, *(f"Note: {caveat}." for caveat in caveats)])
