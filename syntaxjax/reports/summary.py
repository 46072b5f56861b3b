"""Each arm's difference from the baseline and from its control, over paired seeds."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
import pandas

from syntaxjax.evaluation import statistics
from syntaxjax.evaluation.statistics import HIGHER, LOWER, MOST_SEEDS, PairedTest, ShareTest
from syntaxjax.probes.records import differences
from syntaxjax.probes.results import wilson_interval
from syntaxjax.reports.arms import Arm, Comparison
from syntaxjax.reports.phrases import with_digits
from syntaxjax.reports.tidy import ReportedMeasure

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
    exploratory: bool = True  # unless it is of the primary measure
    items: str = ""  # what each run's value is over
    seed_sd: float | None = None  # the standard deviation of the seeds' differences
    item_limit: float | None = None  # what `detectable` falls to with ever more seeds
    target_difference: float | None = None
    seeds_needed: int | None = None  # to find the target; None if no number would
    power: str = ""  # those three in words, where there is no evidence of a difference

    @property
    def differs(self) -> bool:
        return self.verdict in (HIGHER, LOWER)


class Findings(NamedTuple):
    """On one measure."""

    measure: ReportedMeasure
    rows: list[Difference]  # each arm against the baseline, and then any references
    controls: list[Difference]  # arms against their controls
    values: dict[str, dict[int, float]]  # by arm and seed

    def of(self, arm: Arm) -> Difference | None:
        return next((r for r in self.rows if r.arm == arm.name and r.verdict != REFERENCE), None)

    def against_controls(self, arm: Arm) -> list[Difference]:
        return [row for row in self.controls if row.arm == arm.name]

    @property
    def floor(self) -> float | None:
        """Like `items`, that of the first arm that has a mean."""
        return next((row.control for row in self.rows if row.mean is not None), None)

    @property
    def items(self) -> str:
        return next((row.items for row in self.rows if row.mean is not None), "")


def all_findings(tidy: pandas.DataFrame, comparison: Comparison) -> list[Findings]:
    """On each measure of the tidy table. The tests on one measure are a family of their own."""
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
            for arm, control in comparison.controls
            if table.has(arm) and table.has(control)
        ]
        table.give_verdicts()
        values = {arm.name: table.of(arm).value.to_dict() for arm in comparison.arms}
        findings.append(Findings(measure, rows, controls, values))
    return findings


class _MeasureTable:
    """One measure's rows of the tidy table, and the tests that have been made on them."""

    def __init__(self, measure: ReportedMeasure, rows: pandas.DataFrame) -> None:
        self._measure, self._rows = measure, rows.set_index("seed")
        # By the two arms' names, since a control may also be the baseline.
        self._tests: dict[tuple[str, str], tuple[Difference, PairedTest | ShareTest]] = {}

    def has(self, arm: Arm) -> bool:
        return arm.name in self._rows.arm.values

    def of(self, arm: Arm) -> pandas.DataFrame:
        """By seed, those that have a value."""
        return self._rows[self._rows.arm == arm.name].dropna(subset="value")

    def mean(self, arm: Arm, verdict: str, paired_with: Arm | None = None) -> Difference:
        """Over its seeds that have a value, and that `paired_with` has too."""
        used, lacking = self.of(arm), dict(arm.absent)
        undefined = self._rows.index[self._rows.arm == arm.name].difference(used.index)
        for seed in {measured.seed for measured in arm.runs} - set(used.index):
            lacking[seed] = "undefined" if seed in undefined else "not measured"
        if paired_with:
            unpaired = used.index.difference(self.of(paired_with).index)
            lacking |= dict.fromkeys(unpaired, f"not in {paired_with.label}")
            used = used.drop(unpaired)

        row = Difference(self._measure.name, arm.name, seeds=len(used), mean=None, verdict=verdict)
        row.missing, row.exploratory = missing_seeds(lacking), not self._measure.is_primary
        if used.empty or not _are_alike(arm, self.of(arm)):
            row.verdict = NO_VALUE if used.empty else MIXED
            return row
        row.mean, row.partial = float(used.value.mean()), used.partial.iloc[0]
        row.control = float(used.control.mean()) if used.control.count() else None
        row.items = used["items"].iloc[0]
        if self._measure.is_share_of_seeds:
            row.mean_low, row.mean_high = (
                100 * x for x in wilson_interval(row.mean / 100, row.seeds)
            )
        elif len(used) > 1:
            row.mean_low, row.mean_high = PairedTest(used.value.tolist()).interval()
        return row

    def difference(self, arm: Arm, other: Arm) -> Difference:
        """Over the seeds that both arms have, if they can be compared."""
        if (arm.name, other.name) in self._tests:
            return self._tests[arm.name, other.name][0]
        row, mine, theirs = self.mean(arm, INCOMPARABLE), self.of(arm), self.of(other)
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
        of_other = theirs.settings.iloc[0]
        unlike = differences(settings, of_other, keys={**settings, **of_other})
        row.against, row.caveat = other.name, "; ".join(filter(None, [caveat, *unlike]))
        row.paired_seeds, row.against_mean = len(shared), float(theirs.value.mean())
        row.difference = float((mine.value - theirs.value).mean())
        if len(shared) > 1:
            test, row.noise = _paired_test(mine, theirs, self._measure.is_share_of_seeds)
            row.low, row.high = test.interval()
            row.p, row.seed_sd = test.p_value(), float(np.std(test.differences, ddof=1))
            self._tests[arm.name, other.name] = row, test
        return row

    def give_verdicts(self) -> None:
        """With Holm's correction for all the tests."""
        tests = list(self._tests.values())
        level = statistics.LEVEL / max(1, len(tests))  # that of Holm's first step
        corrected = statistics.holm([row.p or 0 for row, _ in tests])
        for (row, test), corrected_p in zip(tests, corrected, strict=True):
            row.corrected_p = corrected_p
            row.verdict = statistics.verdict_of(test.mean, corrected_p)
            row.detectable, row.item_limit = test.detectable(level), test.item_limit(level)
        if not (target := self._target_difference()):
            return
        for row, test in tests:
            row.target_difference, row.seeds_needed = target, test.seeds_needed(target, level)
            row.power = "" if row.differs else _power_in_words(row, self._measure.digits)

    def _target_difference(self) -> float | None:
        """The design's, or a round number at most half of what these seeds could detect."""
        if given := self._measure.definition.difference:
            return given
        detectable = [row.detectable for row, _ in self._tests.values() if row.detectable]
        if not detectable:
            return 50 if self._measure.is_share_of_seeds else None
        half = float(np.median(detectable)) / 2
        exponent = math.floor(math.log10(half))
        return max(x for digit in (1, 2, 5) if (x := float(f"{digit}e{exponent}")) <= half)


def _power_in_words(row: Difference, digits: int) -> str:
    target = f"{row.target_difference:g}"
    if row.seeds_needed:
        return f"{in_seeds(row.seeds_needed)} seeds would find {target}"
    if row.item_limit:
        limit = with_digits(row.item_limit, digits)
        return f"no number of seeds would find {target} on these items, or anything under {limit}"
    return ""


def in_seeds(needed: int) -> str:
    return f"{needed:,}" if needed < MOST_SEEDS else f"over {MOST_SEEDS:,}"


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
    have_verdicts = mine.has_verdict.all() and theirs.has_verdict.all()
    return _are_alike(other, theirs) and same_schedule and same_basis and have_verdicts


def _paired_test(
    mine: pandas.DataFrame, theirs: pandas.DataFrame, of_shares: bool
) -> tuple[PairedTest | ShareTest, str]:
    """With the best account of the items' noise that all the runs give, and what it covers."""
    paired = (mine.value - theirs.value).tolist()
    if of_shares:
        return ShareTest(paired), "seeds"
    both, noise = pandas.concat([mine, theirs]), None
    groups = set(map(len, both.jackknife))
    if len(groups) == 1 and groups.pop() > 1:
        left_out = np.subtract(mine.jackknife.tolist(), theirs.jackknife.tolist())
        noise = statistics.noise_from_jackknife(left_out)
    elif both.standard_error.notna().all():
        errors = np.transpose([mine.standard_error, theirs.standard_error])
        noise = statistics.noise_from_errors(errors)
    test = PairedTest(paired, noise or statistics.ItemNoise(), float(both.resolution.max()))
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
