"""Each arm's difference from the baseline, with an interval over paired seeds."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from syntaxjax.components.probe import Headline
from syntaxjax.probes.measurement import headline_of
from syntaxjax.studies.report.arms import Arm, Comparison, Member

HIGHER, LOWER, NO_EVIDENCE = "higher", "lower", "no evidence of a difference"
TOO_FEW, INCOMPARABLE, BASELINE = "too few shared seeds to tell", "not comparable", "baseline"

MIXED, NO_BASELINE = "seeds not trained or measured alike", "no baseline"
REFERENCE = "reference"


class Reading(NamedTuple):
    value: float
    basis: Any  # equal for values that were measured alike
    control: float | None = None
    partial: str = ""


class Measure(NamedTuple):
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
    partial: str = ""  # if the measure is over a part of BLiMP


def interval(values: Sequence[float]) -> tuple[float, float | None, float | None]:
    """The mean, and its 95% Student's t interval if there are two values or more."""
    mean = float(np.mean(values))
    if len(values) < 2:
        return mean, None, None
    half = float(stats.t.ppf(0.975, len(values) - 1) * np.std(values, ddof=1) / len(values) ** 0.5)
    return mean, mean - half, mean + half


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
        return Reading(
            headline.scale * result[headline.key], basis, control, result.get("partial", "")
        )

    return Measure(headline.label, read, headline.control_label, headline.digits)


def _tuned(task: str) -> Callable[[Member], Reading | None]:
    def read(member: Member) -> Reading | None:
        found = member.tuned.get(task)
        if not found:
            return None
        return Reading(100 * found["score"], [found["metric"], found.get("series")])

    return read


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
        *(
            Measure(f"Fine-tuned on {task}: {each['metric'].replace('_', ' ')} (%)", _tuned(task))
            for task, each in tasks.items()
        ),
        Measure("Held-out cross-entropy (nats)", _held_out, "Token frequencies alone", 3),
        *(_of_probe(name, headlines[name]) for name in ranked),
    ]


def differences(measure: Measure, comparison: Comparison) -> Iterator[Difference]:
    """For each arm that has this measure."""
    first = comparison.arms[0]
    baseline = _readings(measure, first)
    for arm in comparison.arms:
        if not (own := _readings(measure, arm)):
            continue
        if not _are_alike(arm, own):
            yield Difference(measure.name, arm.name, len(own), None, MIXED)
            continue
        controls = [each.control for each in own.values() if each.control is not None]
        row = Difference(
            *(measure.name, arm.name, len(own)),
            float(np.mean([each.value for each in own.values()])),
            BASELINE if comparison.has_baseline else NO_BASELINE,
            float(np.mean(controls)) if controls else None,
            partial=next(iter(own.values())).partial,
        )
        if arm is first or not comparison.has_baseline:
            yield row
            continue
        mine, theirs = arm.members[0], first.members[0]
        row = dataclasses.replace(row, caveat=_caveat(mine, theirs))
        if not _are_alike(first, baseline) or mine.earlier_lengths != theirs.earlier_lengths:
            yield dataclasses.replace(row, verdict=INCOMPARABLE)
        else:
            yield _compared(row, own, baseline)


def _readings(measure: Measure, arm: Arm) -> dict[int, Reading]:
    return {member.seed: reading for member in arm.members if (reading := measure.read(member))}


def _are_alike(arm: Arm, readings: Mapping[int, Reading]) -> bool:
    bases = [reading.basis for reading in readings.values()]
    return bool(bases) and arm.is_uniform and all(basis == bases[0] for basis in bases)


def _caveat(own: Member, baseline: Member) -> str:
    """What else could explain a difference from the baseline."""
    if own.step != baseline.step:
        return f"trained for {own.step:,} steps, and the baseline for {baseline.step:,}"
    if own.earlier_lengths != baseline.earlier_lengths:
        which = "it" if own.earlier_lengths else "the baseline"
        return f"{which} was started for another number of steps, on another learning rate"
    return ""


def _compared(row: Difference, own: dict[int, Reading], baseline: dict[int, Reading]) -> Difference:
    shared = sorted(own.keys() & baseline.keys())
    if next(iter(own.values())).basis != next(iter(baseline.values())).basis:
        return dataclasses.replace(row, verdict=INCOMPARABLE)
    if not shared:
        return dataclasses.replace(row, verdict=TOO_FEW)
    mean, low, high = interval([own[seed].value - baseline[seed].value for seed in shared])
    verdict = TOO_FEW
    if low is not None and high is not None:
        verdict = HIGHER if low > 0 else LOWER if high < 0 else NO_EVIDENCE
    return dataclasses.replace(
        row, verdict=verdict, paired_seeds=len(shared), difference=mean, low=low, high=high
    )


def in_words(arm: str, rows: Sequence[Difference]) -> str:
    sentences = []
    own = [row for row in rows if row.arm == arm]
    for verdict in (HIGHER, LOWER, NO_EVIDENCE, TOO_FEW, INCOMPARABLE, MIXED):
        found = [re.sub(r" \([^(]*\)$", "", row.measure) for row in own if row.verdict == verdict]
        # An abbreviation keeps its capitals.
        if names := [name if name[:2].isupper() else name[:1].lower() + name[1:] for name in found]:
            sentences.append(f"{verdict.capitalize()}: {', '.join(names)}.")
    caveats = dict.fromkeys(row.caveat for row in own if row.caveat)
    return " ".join([*sentences, *(f"Note: {caveat}." for caveat in caveats)])
