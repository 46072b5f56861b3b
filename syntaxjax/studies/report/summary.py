"""Each arm's difference from the baseline, with an interval over paired seeds."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from syntaxjax.studies.report.arms import Arm, Comparison, Member

HIGHER, LOWER, NO_EVIDENCE = "higher", "lower", "no evidence of a difference"
TOO_FEW, INCOMPARABLE, BASELINE = "too few shared seeds to tell", "not comparable", "baseline"

# What decides which tokens the held-out loss is taken over.
_HELD_OUT_KEYS = ("masking.", "data.context", "data.sequence_length", "step.objective", "step.max")


class Reading(NamedTuple):
    value: float
    basis: Any  # equal for values that were measured alike
    control: float | None = None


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
    mean: float
    verdict: str
    control: float | None = None
    paired_seeds: int = 0
    difference: float | None = None
    low: float | None = None
    high: float | None = None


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
    settings, architecture = member.settings, member.run.architecture
    basis = [settings[key] for key in settings if key.startswith((*_HELD_OUT_KEYS, "dataset"))]
    floor = None if architecture.seq2seq else member.run.record["dataset"]["unigram_entropy"]
    basis += [architecture.causal, lines[0]["dev_targets"]]
    return Reading(lines[0]["dev_cross_entropy"], basis, floor)


def _probe(
    probe: str, key: str, control: str, *alike: str, scale: int = 100
) -> Callable[[Member], Reading | None]:
    def read(member: Member) -> Reading | None:
        result = member.result(probe)
        if result.get(key) is None:
            return None
        basis = [result[name] for name in alike]
        basis += [] if probe == "pairs" else [member.settings["dataset"]]
        basis += [member.settings["step.objective"]] if probe == "step" else []
        basis += [member.run.architecture.seq2seq]  # a T5 reads another frame, and learns a task
        floor = result.get(control)
        return Reading(scale * result[key], basis, None if floor is None else scale * floor)

    return read


def _tuned(task: str) -> Callable[[Member], Reading | None]:
    def read(member: Member) -> Reading | None:
        found = member.tuned.get(task)
        return Reading(100 * found["score"], found["metric"]) if found else None

    return read


def measures(comparison: Comparison) -> list[Measure]:
    tasks = {task: each for _, m in comparison.members() for task, each in m.tuned.items()}
    pairs = "data_hash", "scoring"
    return [
        *(
            Measure(f"Fine-tuned on {task}: {each['metric'].replace('_', ' ')} (%)", _tuned(task))
            for task, each in tasks.items()
        ),
        Measure("Held-out cross-entropy (nats)", _held_out, "Token frequencies alone", 3),
        Measure(
            "Minimal-pair accuracy (%)", _probe("pairs", "accuracy", "chance", *pairs), "Chance"
        ),
        Measure(
            "Attention UAS (%)",
            _probe("uas", "uas", "offset_floor", "words"),
            "The best fixed offset for each relation",
        ),
        Measure(
            "Frequency bias (points)",
            _probe("frequency_bias", "bias", "untrained_bias", *pairs),
            "Untrained",
        ),
        Measure(
            "Anisotropy (x 100)",
            _probe("anisotropy", "anisotropy", "untrained_anisotropy", "tokens"),
            "Untrained",
        ),
        Measure(
            "Frequency direction (held-out r)",
            _probe("frequency_direction", "held_out_pearson", "untrained_pearson", scale=1),
            "Untrained",
            3,
        ),
        Measure(
            "Pre-training task: exact match (%)", _probe("step", "exact_match", "", "examples")
        ),
    ]


def differences(measure: Measure, arms: Sequence[Arm]) -> Iterator[Difference]:
    """For each arm that has this measure."""

    def readings(arm: Arm) -> dict[int, Reading]:
        return {m.seed: reading for m in arm.members if (reading := measure.read(m))}

    baseline = readings(arms[0])
    for arm in arms:
        if not (own := readings(arm)):
            continue
        controls = [each.control for each in own.values() if each.control is not None]
        row = Difference(
            *(measure.name, arm.name, len(own)),
            float(np.mean([each.value for each in own.values()])),
            BASELINE,
            float(np.mean(controls)) if controls else None,
        )
        yield row if arm is arms[0] else _compared(row, own, baseline)


def _compared(row: Difference, own: dict[int, Reading], baseline: dict[int, Reading]) -> Difference:
    shared = sorted(own.keys() & baseline.keys())
    pairs = [(own[seed], baseline[seed]) for seed in shared] or zip(
        own.values(), baseline.values(), strict=False
    )
    if not baseline or any(mine.basis != theirs.basis for mine, theirs in pairs):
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
    for verdict in (HIGHER, LOWER, NO_EVIDENCE, TOO_FEW, INCOMPARABLE):
        found = (row.measure for row in rows if (row.arm, row.verdict) == (arm, verdict))
        if names := [name[0].lower() + name[1:].rpartition(" (")[0] for name in found]:
            sentences.append(f"{verdict.capitalize()}: {', '.join(names)}.")
    return " ".join(sentences)
