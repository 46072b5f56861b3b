"""Each arm's difference from the baseline and from its control, over paired seeds."""

import dataclasses
import re
from collections.abc import Sequence
from typing import NamedTuple

import pandas

from syntaxjax.evaluation import statistics
from syntaxjax.evaluation.statistics import HIGHER, LOWER, NO_EVIDENCE
from syntaxjax.probes.records import differences
from syntaxjax.reports.arms import Arm, Comparison
from syntaxjax.reports.measures import Measure

#: The verdicts, besides those of an interval.
TOO_FEW, INCOMPARABLE = "too few shared seeds to tell", "not comparable"
MIXED = "seeds not trained or measured alike"
BASELINE, NO_BASELINE, REFERENCE = "baseline", "no baseline", "reference"


@dataclasses.dataclass
class Difference:
    """A row of `summary` or `controls` in report.json."""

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
    def strength(self) -> int:
        """0 if no difference was found, 1 if one was, and 2 if it holds after Holm's correction."""
        if self.verdict not in (HIGHER, LOWER):
            return 0
        return 2 if (self.corrected_p or 0) < statistics.LEVEL else 1


class Findings(NamedTuple):
    """On one measure."""

    measure: Measure
    rows: list[Difference]  # each arm against the baseline, and then any references
    controls: list[Difference]  # arms against their controls


def all_findings(tidy: pandas.DataFrame, comparison: Comparison) -> list[Findings]:
    """On each measure of the tidy table."""
    findings = []
    for measure, of_measure in tidy.groupby("measure", sort=False):
        by_arm = dict(list(of_measure.set_index("seed").groupby("arm")))
        rows = []
        for arm in comparison.arms:
            if arm.name not in by_arm:
                continue
            if not comparison.has_baseline:
                rows.append(_mean(arm, by_arm[arm.name], NO_BASELINE))
            elif arm is comparison.arms[0]:
                rows.append(_mean(arm, by_arm[arm.name], BASELINE))
            else:
                rows.append(_difference(arm, comparison.arms[0], by_arm))
        controls = [
            _difference(arm, control, by_arm)
            for arm, control in comparison.controls()
            if arm.name in by_arm and control.name in by_arm
        ]
        tested = [row for row in (*rows, *controls) if row.p is not None]
        for row, corrected in zip(tested, statistics.holm([r.p or 0 for r in tested]), strict=True):
            row.corrected_p = corrected
        findings.append(Findings(measure, rows, controls))
    return findings


def _are_alike(arm: Arm, by_seed: pandas.DataFrame) -> bool:
    """Whether a mean over the arm's rows of one measure means something."""
    same_settings = all(settings == by_seed.settings.iloc[0] for settings in by_seed.settings)
    return arm.is_uniform and by_seed.basis.nunique() == 1 and same_settings


def _mean(arm: Arm, by_seed: pandas.DataFrame, verdict: str) -> Difference:
    first = by_seed.iloc[0]
    row = Difference(first.measure.name, arm.name, seeds=len(by_seed), mean=None, verdict=MIXED)
    if _are_alike(arm, by_seed):
        row.mean, row.verdict, row.partial = float(by_seed.value.mean()), verdict, first.partial
        row.control = float(by_seed.control.mean()) if by_seed.control.count() else None
    return row


def _difference(arm: Arm, other: Arm, by_arm: dict[str, pandas.DataFrame]) -> Difference:
    """The paired t-test over the seeds that both arms have, if they can be compared."""
    mine, theirs = by_arm[arm.name], by_arm.get(other.name)
    row = _mean(arm, mine, INCOMPARABLE)
    if row.verdict == MIXED:
        return row
    row.against, row.caveat = other.name, _caveat(arm, other)
    if theirs is None or not _are_alike(other, theirs):
        return row
    if arm.earlier_lengths != other.earlier_lengths or mine.basis.iloc[0] != theirs.basis.iloc[0]:
        return row

    settings = mine.settings.iloc[0]
    unlike = differences(settings, theirs.settings.iloc[0], keys=settings)
    row.caveat = "; ".join(filter(None, [row.caveat, *unlike]))
    paired = (mine.value - theirs.value).dropna().tolist()
    row.verdict, row.paired_seeds = TOO_FEW, len(paired)
    row.difference = sum(paired) / len(paired) if paired else None
    row.low, row.high = statistics.interval(paired)
    if row.low is not None and row.high is not None:
        row.verdict = statistics.verdict_of(row.low, row.high)
        row.p, row.detectable = statistics.p_value(paired), statistics.detectable(paired)
    return row


def _caveat(arm: Arm, other: Arm) -> str:
    """What else could explain a difference from the baseline. A control is trained as its arm."""
    steps, of_baseline = arm.runs[0].step, other.runs[0].step
    if steps != of_baseline:
        return f"trained for {steps:,} steps, and the baseline for {of_baseline:,}"
    if arm.earlier_lengths != other.earlier_lengths:
        which = "it" if arm.earlier_lengths else "the baseline"
        return f"{which} was started for another number of steps, on another learning rate"
    return ""


def in_words(rows: Sequence[Difference], arm: Arm, other: Arm) -> str:
    """The verdicts of one arm against one other."""
    rows = [row for row in rows if row.arm == arm.name and row.against in ("", other.name)]
    sentences = []
    for verdict in (HIGHER, LOWER, NO_EVIDENCE, TOO_FEW, INCOMPARABLE, MIXED):
        names = [re.sub(r" \([^(]*\)$", "", row.measure) for row in rows if row.verdict == verdict]
        # An abbreviation keeps its capitals.
        if names := [name if name[:2].isupper() else name[:1].lower() + name[1:] for name in names]:
            sentences.append(f"{verdict.capitalize()}: {', '.join(names)}.")
    caveats = dict.fromkeys(row.caveat for row in rows if row.caveat)
    return " ".join([*sentences, *(f"Note: {caveat}." for caveat in caveats)])
