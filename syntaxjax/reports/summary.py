"""Each arm's difference from the baseline and from its control, over paired seeds."""

import dataclasses
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas

from syntaxjax.evaluation import statistics
from syntaxjax.evaluation.statistics import HIGHER, LOWER, NO_EVIDENCE, PairedTest
from syntaxjax.probes.records import differences
from syntaxjax.reports.arms import Arm, Comparison
from syntaxjax.reports.measures import Measure

#: The verdicts, besides those of a test.
TOO_FEW, INCOMPARABLE = "too few shared seeds to tell", "not comparable"
MIXED, NO_VALUE = "seeds not trained or measured alike", "no seed has a value"
BASELINE, NO_BASELINE, REFERENCE = "baseline", "no baseline", "reference"


@dataclasses.dataclass
class Difference:
    """A row of `summary` or `controls` in report.json."""

    measure: str
    arm: str
    seeds: int  # how many the mean is over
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
    against_mean: float | None = None  # over the same seeds
    noise: str = ""  # what the interval covers
    missing: str = ""  # the seeds that the mean lacks, and why
    mean_low: float | None = None  # the mean's own interval, over seeds
    mean_high: float | None = None

    @property
    def differs(self) -> bool:
        return self.verdict in (HIGHER, LOWER)


class Findings(NamedTuple):
    """On one measure."""

    measure: Measure
    rows: list[Difference]  # each arm against the baseline, and then any references
    controls: list[Difference]  # arms against their controls


def all_findings(tidy: pandas.DataFrame, comparison: Comparison) -> list[Findings]:
    """On each measure of the tidy table."""
    findings = []
    for measure, of_measure in tidy.groupby("measure", sort=False):
        table = _MeasureTable(measure, of_measure)
        rows = []
        for arm in filter(table.has, comparison.arms):
            if not comparison.has_baseline:
                rows.append(table.mean(arm, NO_BASELINE))
            elif arm is comparison.arms[0]:
                rows.append(table.mean(arm, BASELINE))
            else:
                rows.append(table.difference(arm, comparison.arms[0]))
        controls = [
            table.difference(arm, control)
            for arm, control in comparison.controls()
            if table.has(arm) and table.has(control)
        ]
        table.give_verdicts()
        findings.append(Findings(measure, rows, controls))
    return findings


class _MeasureTable:
    """One measure's rows of the tidy table, and the tests that have been made on them."""

    def __init__(self, measure: Measure, rows: pandas.DataFrame) -> None:
        self._measure, self._rows = measure, rows.set_index("seed")
        self._tests: list[tuple[Difference, PairedTest]] = []

    def has(self, arm: Arm) -> bool:
        return arm.name in self._rows.arm.values

    def _of(self, arm: Arm) -> pandas.DataFrame:
        """By seed, those that have a value."""
        return self._rows[self._rows.arm == arm.name].dropna(subset="value")

    def mean(self, arm: Arm, verdict: str, paired_with: Arm | None = None) -> Difference:
        """Over its seeds that have a value, and that `paired_with` has too."""
        used, lacking = self._of(arm), dict(arm.absent)
        undefined = self._rows.index[self._rows.arm == arm.name].difference(used.index)
        for seed in {measured.seed for measured in arm.runs} - set(used.index):
            lacking[seed] = "undefined" if seed in undefined else "not measured"
        if paired_with:
            unpaired = used.index.difference(self._of(paired_with).index)
            lacking |= dict.fromkeys(unpaired, f"not in {paired_with.label}")
            used = used.drop(unpaired)

        row = Difference(self._measure.name, arm.name, seeds=len(used), mean=None, verdict=verdict)
        row.missing = missing_seeds(lacking)
        if used.empty or not _are_alike(arm, self._of(arm)):
            row.verdict = NO_VALUE if used.empty else MIXED
            return row
        row.mean, row.partial = float(used.value.mean()), used.partial.iloc[0]
        row.control = float(used.control.mean()) if used.control.count() else None
        if len(used) > 1:
            row.mean_low, row.mean_high = PairedTest(used.value.tolist()).interval()
        return row

    def difference(self, arm: Arm, other: Arm) -> Difference:
        """Over the seeds that both arms have, if they can be compared."""
        row, mine, theirs = self.mean(arm, INCOMPARABLE), self._of(arm), self._of(other)
        if row.mean is None:
            return row
        row.against, row.caveat = other.name, _caveat(arm, other)
        if not self.has(other) or (len(theirs) and not _are_comparable(arm, other, mine, theirs)):
            return row
        shared = mine.index.intersection(theirs.index)
        if shared.empty:
            return dataclasses.replace(row, verdict=TOO_FEW)

        caveat, row = row.caveat, self.mean(arm, TOO_FEW, paired_with=other)
        mine, theirs, settings = mine.loc[shared], theirs.loc[shared], mine.settings.iloc[0]
        unlike = differences(settings, theirs.settings.iloc[0], keys=settings)
        row.against, row.caveat = other.name, "; ".join(filter(None, [caveat, *unlike]))
        row.paired_seeds, row.against_mean = len(shared), float(theirs.value.mean())
        row.difference = float((mine.value - theirs.value).mean())
        if len(shared) > 1:
            test, row.noise = _paired_test(mine, theirs)
            row.low, row.high = test.interval()
            row.p = test.p_value()
            self._tests.append((row, test))
        return row

    def give_verdicts(self) -> None:
        """With Holm's correction for all the tests."""
        corrected = statistics.holm([row.p or 0 for row, _ in self._tests])
        for (row, test), corrected_p in zip(self._tests, corrected, strict=True):
            row.corrected_p = corrected_p
            row.verdict = statistics.verdict_of(test.mean, corrected_p)
            row.detectable = test.detectable(level=statistics.LEVEL / len(self._tests))


def missing_seeds(reasons: dict[int, str]) -> str:
    """Such as `seed 2: failed; seeds 3, 4: undefined`."""
    phrases = []
    for reason in dict.fromkeys(reasons[seed] for seed in sorted(reasons)):
        seeds = [str(seed) for seed in sorted(reasons) if reasons[seed] == reason]
        phrases.append(f"{'seeds' if seeds[1:] else 'seed'} {', '.join(seeds)}: {reason}")
    return "; ".join(phrases)


def _are_alike(arm: Arm, by_seed: pandas.DataFrame) -> bool:
    """Whether a mean over the arm's rows of one measure means something."""
    same_settings = all(settings == by_seed.settings.iloc[0] for settings in by_seed.settings)
    return arm.is_uniform and by_seed.basis.nunique() == 1 and same_settings


def _are_comparable(arm: Arm, other: Arm, mine: pandas.DataFrame, theirs: pandas.DataFrame) -> bool:
    same_schedule = arm.earlier_lengths == other.earlier_lengths
    same_basis = mine.basis.iloc[0] == theirs.basis.iloc[0]
    return _are_alike(other, theirs) and same_schedule and same_basis


def _paired_test(mine: pandas.DataFrame, theirs: pandas.DataFrame) -> tuple[PairedTest, str]:
    """With the best account of the items' noise that all the runs give, and what it covers."""
    both, noise = pandas.concat([mine, theirs]), None
    groups = set(map(len, both.jackknife))
    if len(groups) == 1 and groups.pop() > 1:
        left_out = np.subtract(mine.jackknife.tolist(), theirs.jackknife.tolist())
        noise = statistics.noise_from_jackknife(left_out)
    elif both.standard_error.notna().all():
        errors = np.transpose([mine.standard_error, theirs.standard_error])
        noise = statistics.noise_from_errors(errors)
    paired, resolution = (mine.value - theirs.value).tolist(), float(both.resolution.max())
    test = PairedTest(paired, noise or statistics.ItemNoise(), resolution)
    return test, "seeds and items" if noise else "seeds"


def _caveat(arm: Arm, other: Arm) -> str:
    """What else could explain a difference from the baseline. A control is trained as its arm."""
    steps, of_baseline = arm.runs[0].step, other.runs[0].step
    if steps != of_baseline:
        return f"trained for {steps:,} steps, and the baseline for {of_baseline:,}"
    if arm.earlier_lengths != other.earlier_lengths:
        which = "it" if arm.earlier_lengths else "the baseline"
        return f"{which} was started for another number of steps, on another learning rate"
    if arm.dtypes != other.dtypes:
        return f"trained in {' and '.join(arm.dtypes)}, against {' and '.join(other.dtypes)}"
    return ""


def in_words(rows: Sequence[Difference], arm: Arm, other: Arm) -> str:
    """The verdicts of one arm against one other."""
    rows = [row for row in rows if row.arm == arm.name and row.against in ("", other.name)]
    sentences = []
    for verdict in (HIGHER, LOWER, NO_EVIDENCE, TOO_FEW, INCOMPARABLE, MIXED, NO_VALUE):
        names = [re.sub(r" \([^(]*\)$", "", row.measure) for row in rows if row.verdict == verdict]
        # An abbreviation keeps its capitals.
        if names := [name if name[:2].isupper() else name[:1].lower() + name[1:] for name in names]:
            sentences.append(f"{verdict.capitalize()}: {', '.join(names)}.")
    caveats = dict.fromkeys(row.caveat for row in rows if row.caveat)
    return " ".join([*sentences, *(f"Note: {caveat}." for caveat in caveats)])
