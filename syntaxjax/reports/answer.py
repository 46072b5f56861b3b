"""The sentence that a report starts with, and how many seeds would have been enough."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from syntaxjax.evaluation.statistics import HIGHER, LOWER, NO_EVIDENCE
from syntaxjax.reports.arms import Arm, Comparison
from syntaxjax.reports.phrases import (
    counted,
    listed,
    measure_name,
    unit_of_differences,
    with_digits,
)
from syntaxjax.reports.summary import INCOMPARABLE, TOO_FEW, Difference, Findings, in_seeds

_MOST_NAMES, _MOST_AMOUNTS = 6, 3
_NO_RESULT, _UNTESTED = "no result", "untested"
_VERDICTS = (HIGHER, LOWER, NO_EVIDENCE, TOO_FEW, INCOMPARABLE, _NO_RESULT)


class _Outcome(NamedTuple):
    """Arms with the same outcome share a clause."""

    verdict: str  # against the baseline
    of_controls: str = ""  # against all its controls; empty if it has none


def primary_findings(findings: Sequence[Findings]) -> Findings | None:
    return next((of_one for of_one in findings if of_one.measure.is_primary), None)


def answer(comparison: Comparison, findings: Sequence[Findings]) -> str:
    primary, baseline = primary_findings(findings), comparison.arms[0]
    if not comparison.has_baseline:
        return (
            f"There is no answer, since the baseline, {comparison.baseline}, has no finished run."
        )
    if not comparison.primary:
        return (
            "No primary measure was declared, so every result is exploratory: "
            f"{_overview(comparison, findings)}{_reservations(comparison)}."
        )
    if not primary:
        name = comparison.primary.label or comparison.primary.name
        return f"There is no answer, since no run has a value of the primary measure, {name}."

    name = measure_name(primary.measure.name)
    if comparison.primary_is_late:
        name += ", which was chosen after results were seen"
    if not (row := primary.of(baseline)) or row.mean is None:
        body = "the baseline has no result, so there is no answer"
    elif not (groups := _by_outcome(comparison, primary)):
        body = f"the only arm scores {row.mean:.{primary.measure.digits}f}, and nothing is compared"
    else:
        body = "; ".join(_clause(arms, outcome, primary) for outcome, arms in groups)
    return f"On {name}, {body}{_reservations(comparison, primary)}."


def _overview(comparison: Comparison, findings: Sequence[Findings]) -> str:
    tested = [row for of_one in findings for row in of_one.rows if row.p is not None]
    measures = len({row.measure for row in tested})
    differing = [
        arm for arm in comparison.arms if any(r.differs for r in tested if r.arm == arm.name)
    ]
    if differing:
        where = f"at least one of the {measures} measures" if measures > 1 else "the one measure"
        verb = "differ" if differing[1:] else "differs"
        return f"{_names(differing)} {verb} from the baseline on {where} tested"
    if tested:
        tests = counted(len(tested), "test")
        return f"in {tests} against the baseline, there is no evidence of a difference"
    if not comparison.arms[1:]:
        return "only one arm has results, so nothing is compared"
    return "nothing was tested, since no arm shares two comparable seeds with the baseline"


def _by_outcome(comparison: Comparison, primary: Findings) -> list[tuple[_Outcome, list[Arm]]]:
    """Gains come first. A control is spoken of with its arm, unless that is the baseline."""
    groups: dict[_Outcome, list[Arm]] = {}
    for arm in _answered_for(comparison):
        row = primary.of(arm)
        verdict = row.verdict if row and row.verdict in _VERDICTS else _NO_RESULT
        rows = {row.against: row.verdict for row in primary.against_controls(arm)}
        verdicts = {
            rows.get(control.name)
            for control in comparison.controls_of(arm)
            if control.name != comparison.baseline
        }
        if not verdicts or verdict not in (HIGHER, LOWER, NO_EVIDENCE):
            of_controls = ""
        elif verdicts - {HIGHER, LOWER, NO_EVIDENCE}:
            of_controls = _UNTESTED
        else:
            of_controls = str(verdicts.pop()) if len(verdicts) == 1 else NO_EVIDENCE
        if verdict == NO_EVIDENCE and of_controls not in (HIGHER, LOWER):
            of_controls = ""
        groups.setdefault(_Outcome(verdict, of_controls), []).append(arm)

    def place(outcome: _Outcome) -> tuple[bool, int, bool]:
        is_gain = outcome.verdict == primary.measure.better
        return not is_gain, _VERDICTS.index(outcome.verdict), outcome.of_controls != outcome.verdict

    return [(outcome, groups[outcome]) for outcome in sorted(groups, key=place)]


def _answered_for(comparison: Comparison) -> list[Arm]:
    of_others = [control for arm, control in comparison.controls if arm is not comparison.arms[0]]
    later = [arm for arm in comparison.arms[1:] if not any(arm is x for x in of_others)]
    return [*later, *comparison.without_runs]


def _clause(arms: Sequence[Arm], outcome: _Outcome, primary: Findings) -> str:
    names, is_one = _names(arms), len(arms) == 1
    it, has, is_ = ("it", "has", "is") if is_one else ("they", "have", "are")
    if outcome.verdict == _NO_RESULT:
        return f"{names} {has} no result"
    if outcome.verdict == INCOMPARABLE:
        return f"{names} {is_} not comparable with the baseline"
    if outcome.verdict == TOO_FEW:
        return f"{names} {has} too few seeds in common with the baseline for a test"

    of_baseline = [row for arm in arms if (row := primary.of(arm))]
    of_controls = [row for arm in arms for row in primary.against_controls(arm)]
    controls = f"{'its' if is_one else 'their'} control{'s' if of_controls[1:] else ''}"

    def verb(verdict: str) -> str:
        if not (better := primary.measure.better):
            return f"{is_} {verdict} than"
        if verdict == better:
            return "beats" if is_one else "beat"
        return f"{'does' if is_one else 'do'} worse than"

    if outcome.verdict == NO_EVIDENCE:
        clause = f"there is no evidence that {_names(arms, 'or')} differs from the baseline"
    else:
        clause = f"{names} {verb(outcome.verdict)} the baseline {_by(of_baseline, primary)}"
    if not outcome.of_controls:
        return clause
    if outcome.of_controls == _UNTESTED:
        return f"{clause}, but could not be tested against {controls}"
    if outcome.of_controls == NO_EVIDENCE:
        which = f"all {controls}" if len(of_controls) > len(arms) else controls
        return f"{clause}, but with no evidence that {it} {verb(outcome.verdict)} {which}"
    link = "and" if outcome.of_controls == outcome.verdict else f"but {it}"
    return f"{clause}, {link} {verb(outcome.of_controls)} {controls} {_by(of_controls, primary)}"


def _names(arms: Sequence[Arm], conjunction: str = "and") -> str:
    labels = [arm.label for arm in arms]
    if len(labels) > _MOST_NAMES:
        others = f"{'any of ' if conjunction == 'or' else ''}{len(labels) - 3} other arms"
        labels = [*labels[:3], others]
    return listed(labels, conjunction)


def _by(rows: Sequence[Difference], primary: Findings) -> str:
    """Such as `by 43.0 and 35.2 points`."""
    sizes = [abs(row.difference or 0) for row in rows]
    sizes = [min(sizes), max(sizes)] if len(sizes) > _MOST_AMOUNTS else sizes
    amounts = [with_digits(size, primary.measure.digits) for size in sizes]
    conjunction = "to" if len(rows) > _MOST_AMOUNTS else "and"
    return f"by {listed(amounts, conjunction)}{unit_of_differences(primary.measure.name)}"


def _reservations(comparison: Comparison, primary: Findings | None = None) -> str:
    """In brackets: the runs that the answer lacks, and other causes of a difference."""
    arms, remarks = [*comparison.arms, *comparison.without_runs], []
    finished = sum(len(arm.runs) for arm in arms)
    planned = finished + sum(len(arm.absent) for arm in arms)
    if lost := planned - finished:
        remarks.append(f"{lost} of {planned} runs failed or did not finish")
    if primary and (undefined := finished - sum(map(len, primary.values.values()))):
        remarks.append(f"{counted(undefined, 'run')} gave no value")
    if primary and any(row.caveat for row in primary.rows if row.p is not None):
        remarks.append("the arms were not all trained or scored alike")
    return f" ({'; '.join(remarks)})" if remarks else ""


def power_of_answer(comparison: Comparison, findings: Sequence[Findings]) -> str:
    """How many seeds it would take, where the answer says that there is no evidence."""
    primary = primary_findings(findings)
    rows = list(_without_evidence(comparison, primary)) if primary else []
    if not primary or not rows:
        return ""
    unit, size = unit_of_differences(primary.measure.name), rows[0].target_difference
    target = f"a difference of {size:g}{unit.removesuffix('s') if size == 1 else unit}"
    sentences = []
    if detectable := [row.detectable for row in rows if row.detectable]:
        most = with_digits(max(detectable), primary.measure.digits)
        sentences.append(f"With these seeds, a difference under {most}{unit} could be missed.")
    if needed := sorted(row.seeds_needed for row in rows if row.seeds_needed):
        seeds = listed(dict.fromkeys(map(in_seeds, (needed[0], needed[-1]))), "to")
        sentences.append(f"Finding {target} would take about {seeds} seeds.")
    if len(needed) < len(rows):
        subject = "For some arms, no" if needed else "No"
        sentences.append(f"{subject} number of seeds would find {target} without more test items.")
    return " ".join(sentences)


def _without_evidence(comparison: Comparison, primary: Findings) -> Iterator[Difference]:
    for arm in _answered_for(comparison):
        if row := primary.of(arm):
            rows = primary.against_controls(arm) if row.differs else [row]
            yield from (row for row in rows if row.power)
