"""A report's tables: that for a paper, the differences, the search, the runs and the curves."""

import dataclasses
import textwrap
from collections.abc import Iterator, Sequence

from syntaxjax.evaluation.curves import Tracked
from syntaxjax.evaluation.measures import in_a_sentence
from syntaxjax.probes import table_formats
from syntaxjax.probes.table_formats import Cell, Table
from syntaxjax.reports.arms import Arm, Comparison
from syntaxjax.reports.methods import search_measure
from syntaxjax.reports.phrases import listed, measure_name
from syntaxjax.reports.summary import (
    INCOMPARABLE,
    MIXED,
    REFERENCE,
    Difference,
    Findings,
    missing_seeds,
)
from syntaxjax.reports.tidy import ReportedMeasure
from syntaxjax.storage.paths import without_folders

_STAR, _DAGGER = "*", "†"
_HEADER_WIDTH = 14
_CAPTION = (
    "Means over n seeds, ± half their 95% t interval. * differs from the baseline, and † from its "
    "own control, at the 5% level after Holm's correction for all the comparisons on its measure."
)
_CSV_PARTS = ("", ": low", ": high", ": marks", ": n", ": missing", ": floor", ": items")


def results_table(
    comparison: Comparison, findings: Sequence[Findings]
) -> tuple[Table, dict[str, bytes]]:
    """Arms by measures, with means, intervals and marks: for the page, and as files.

    Its rows are the arms, the references, the floors and the numbers of items.
    """
    names = [of_measure.measure.name for of_measure in findings]
    in_csv: list[list[Cell]] = [["Arm", *(name + part for name in names for part in _CSV_PARTS)]]
    in_latex, in_text = [["Arm", *map(_stacked, names), "$n$"]], []

    for label, arm in _labels(comparison, findings):
        seeds = len(arm.runs) if arm else None
        in_csv.append([label])
        in_latex.append([table_formats.in_latex(label)])
        in_text.append([label])
        for of_measure in findings:
            row = _row_of(of_measure, label, arm)
            marks, number = _marks(row, of_measure), _number(row, of_measure.measure)
            fewer = f" (n = {row.seeds})" if arm and row.missing and row.seeds != seeds else ""
            count = row.seeds if arm else None
            in_csv[-1] += [row.mean, row.mean_low, row.mean_high, marks, count, row.missing]
            in_csv[-1] += [row.control, row.items]
            in_latex[-1].append(_latex_cell(number, marks) + fewer)
            in_text[-1].append((number + marks + fewer).strip())
        in_latex[-1].append(table_formats.cell(seeds))
        in_text[-1].append(table_formats.cell(seeds))

    floors = ["" if x.floor is None else f"{x.floor:.{x.measure.digits}f}" for x in findings]
    for footer in (["Floor", *floors, ""], ["Items", *(x.items for x in findings), ""]):
        in_latex.append(list(map(table_formats.in_latex, footer)))
        in_text.append(footer)

    table = Table("results", _caption(comparison, findings), ["Arm", *names, "n"], in_text)
    comments = [r"Needs \usepackage{booktabs}."]
    comments += textwrap.wrap(table_formats.printable(table.caption), 98)
    tabular = table_formats.as_booktabs(in_latex, "l" + "r" * (len(names) + 1))
    markdown = table_formats.as_markdown([table.columns, *table.rows])
    texts = {
        "csv": table_formats.as_csv(in_csv),
        "tex": "".join(f"% {line}\n" for line in comments) + tabular,
        "md": f"{markdown}\n\n{table_formats.in_markdown(table.caption)}\n",
    }
    return table, {f"tables/results.{kind}": text.encode() for kind, text in texts.items()}


def _labels(comparison: Comparison, findings: Sequence[Findings]) -> list[tuple[str, Arm | None]]:
    """Of the table's rows: each arm, and then each reference, which is no arm."""
    rows = (row for of_measure in findings for row in of_measure.rows)
    references = dict.fromkeys(row.arm for row in rows if row.verdict == REFERENCE)
    arms = [*comparison.arms, *comparison.without_runs]
    return [*((arm.label, arm) for arm in arms), *references.items()]


def _row_of(findings: Findings, label: str, arm: Arm | None) -> Difference:
    """An empty one, if the measure does not have that arm or reference."""
    name = arm.name if arm else label
    for row in findings.rows:
        if row.arm == name and (row.verdict == REFERENCE) == (arm is None):
            return row
    unmeasured = {measured.seed: "not measured" for measured in arm.runs} if arm else {}
    missing = missing_seeds(unmeasured | arm.absent) if arm else ""
    return Difference(findings.measure.name, name, seeds=0, mean=None, verdict="", missing=missing)


def _number(row: Difference, measure: ReportedMeasure) -> str:
    if row.mean is None:
        return ""
    if measure.is_share_of_seeds:
        return f"{row.mean:.0f} ({row.mean / 100 * row.seeds:.0f}/{row.seeds})"
    digits = measure.digits
    spread = "" if row.mean_high is None else f" ± {row.mean_high - row.mean:.{digits}f}"
    return f"{row.mean:.{digits}f}{spread}"


def _marks(row: Difference, findings: Findings) -> str:
    """With several controls, an arm must differ from them all."""
    controls = [control for control in findings.controls if control.arm == row.arm]
    from_controls = row.verdict != REFERENCE and controls and all(c.differs for c in controls)
    return (_STAR if row.differs else "") + (_DAGGER if from_controls else "")


def _stacked(title: str) -> str:
    lines = map(table_formats.in_latex, textwrap.wrap(title, _HEADER_WIDTH))
    return r"\shortstack[r]{" + r"\\".join(lines) + "}"


def _latex_cell(number: str, marks: str) -> str:
    math = number + (f"^{{{marks}}}" if marks else "")
    return "$" + math.replace("±", r"\pm").replace(_DAGGER, r"\dagger") + "$" if math else ""


def _caption(comparison: Comparison, findings: Sequence[Findings]) -> str:
    rows = [row for of_measure in findings for row in of_measure.rows]
    primary = [x.measure.name for x in findings if x.measure.is_primary]
    remarks = [f"{name} is the primary measure, and any other is exploratory." for name in primary]
    remarks = remarks or ["All measures are exploratory."]
    floors: dict[str, list[str]] = {}
    for of_measure in (x for x in findings if x.floor is not None):
        floor = in_a_sentence(of_measure.measure.control_label)
        floors.setdefault(floor, []).append(measure_name(of_measure.measure.name))
    if said := "; ".join(f"{floor}, for {listed(names)}" for floor, names in floors.items()):
        remarks.append(f"Floors: {said}.")
    remarks += [f"{row.partial}." for row in rows if row.partial]
    for label, arm in _labels(comparison, findings):
        of_arm = [_row_of(of_measure, label, arm) for of_measure in findings]
        remarks += [f"{label}: {row.caveat}." for row in of_arm if row.caveat]
        if apart := "; ".join(row.measure for row in of_arm if row.verdict == INCOMPARABLE):
            remarks.append(f"{label} is not comparable with the baseline in: {apart}.")
        if mixed := "; ".join(row.measure for row in of_arm if row.verdict == MIXED):
            remarks.append(f"{label} has {MIXED}, and so no mean, in: {mixed}.")
        for missing in dict.fromkeys(row.missing for row in of_arm if row.missing):
            measures = [row.measure for row in of_arm if row.missing == missing]
            where = "" if len(measures) == len(of_arm) else f" in {'; '.join(measures)}"
            remarks.append(f"Missing from {label}{where}: {missing}.")
        on_fewer_seeds = [
            f"{row.measure} {row.against_mean:.{of_measure.measure.digits}f}"
            for row, of_measure in zip(of_arm, findings, strict=True)
            if row.against_mean is not None and row.seeds != of_measure.rows[0].seeds
        ]
        if means := "; ".join(on_fewer_seeds):
            remarks.append(f"On the seeds of {label}, the baseline has: {means}.")
    return " ".join([_CAPTION, *dict.fromkeys(remarks)])


def differences_table(name: str, rows: Sequence[Difference]) -> Table:
    fields = dataclasses.fields(Difference)
    columns = [field.name.replace("_", " ").capitalize() for field in fields]
    return Table(name, "", columns, [dataclasses.astuple(row) for row in rows])


def search_tables(comparison: Comparison) -> Iterator[Table]:
    """One, if any arm was searched."""
    rows: list[list[Cell]] = []
    measures: dict[str, None] = {}
    for arm in (*comparison.arms, *comparison.without_runs):
        if not (search := arm.search):
            continue
        measures[f"{search_measure(search, comparison)}, on {search['items']}"] = None
        outcomes = dict.fromkeys(search["ties"], "as good")
        edge = f", at the edge of {listed(search['at_edge'])}" if search["at_edge"] else ""
        outcomes[search["chosen"]] = f"chosen{edge}"
        for number, candidate in enumerate(search["candidates"]):
            keys = ", ".join(f"{key}={value}" for key, value in candidate["keys"].items())
            scores = [
                "no value" if x is None else table_formats.cell(x) for x in candidate["scores"]
            ]
            outcome = outcomes.get(number, "")
            rows.append(
                [arm.label, without_folders(keys), candidate["mean"], ", ".join(scores), outcome]
            )
    if rows:
        caption = (
            f"What the search tried: {'; '.join(measures)}. No other table has these seeds or "
            "items. Beyond a winner at the edge of its range, there may be a better value."
        )
        yield Table("search", caption, ["Arm", "Candidate", "Mean", "By seed", "Outcome"], rows)


def run_tables(comparison: Comparison, findings: Sequence[Findings]) -> Iterator[Table]:
    if changes := list(comparison.changed_settings().items()):
        caption = f"How each arm differs from {comparison.arms[0].label}."
        yield Table("arms", caption, ["Arm", "Settings"], changes)
    rows = []
    for arm, measured in comparison.runs():
        scores = [of_measure.values[arm.name].get(measured.seed) for of_measure in findings]
        words = None if measured.words_seen is None else round(measured.words_seen)
        device = ", ".join(dict.fromkeys(x["device"] for x in measured.run.record["hardware"]))
        rows.append([arm.label, measured.seed, *scores, measured.step, words, device, "finished"])
    for arm in (*comparison.arms, *comparison.without_runs):
        blanks = [None] * (len(findings) + 3)
        rows += [[arm.label, seed, *blanks, status] for seed, status in arm.absent.items()]
    names = [of_measure.measure.name for of_measure in findings]
    columns = ["Arm", "Seed", *names, "Steps", "Words seen", "Device", "Status"]
    yield Table("runs", "Every run, at its last step.", columns, rows)


def curve_points(comparison: Comparison, tracked: Sequence[Tracked]) -> Iterator[list[Cell]]:
    """A header, and a row for each run, measure and step. Points of one `series` are comparable."""
    yield ["arm", "label", "seed", "measure", "series", "step", "value"]
    for arm, measured in comparison.runs():
        for _, headline, curves in tracked:
            for series, curve in curves(measured.history).items():
                labels: list[Cell] = [arm.name, arm.label, measured.seed, headline.label, series]
                for step in sorted(curve):
                    yield [*labels, step, curve[step].score]
