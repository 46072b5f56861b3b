"""A report's tables: that for a paper, the differences, the arms and runs, and the curves."""

import dataclasses
import textwrap
from collections.abc import Iterator, Sequence

import pandas

from syntaxjax.evaluation import statistics
from syntaxjax.evaluation.curves import headlines_in
from syntaxjax.probes import table_formats
from syntaxjax.probes.table_formats import Cell, Table
from syntaxjax.reports.arms import Comparison
from syntaxjax.reports.summary import INCOMPARABLE, REFERENCE, Difference, Findings

_STAR, _DAGGER = "*", "†"
_HEADER_WIDTH = 14
_CAPTION = (
    "Means over seeds, ± half their 95% t interval. * differs from the baseline, and † from its "
    "own control, by a paired t-test over seeds at the 5% level. A doubled mark holds after Holm's "
    "correction for all the comparisons in its column."
)


def results_table(
    comparison: Comparison, tidy: pandas.DataFrame, findings: Sequence[Findings]
) -> tuple[Table, dict[str, bytes]]:
    """Arms by measures, with means, intervals and marks: as the page shows it, and as files."""
    every = [row for of_measure in findings for row in of_measure.rows]
    labels = {(arm.name, False): arm.label for arm in comparison.arms}
    labels |= {(row.arm, True): row.arm for row in every if row.verdict == REFERENCE}
    names = [of_measure.measure.name for of_measure in findings]
    parts = "", ": low", ": high", ": marks"
    in_csv: list[list[Cell]] = [["Arm", *(name + part for name in names for part in parts)]]
    in_latex, in_text = [["Arm", *map(_stacked, names)]], []

    for (arm, is_reference), label in labels.items():
        in_csv.append([label])
        in_latex.append([table_formats.in_latex(label)])
        in_text.append([label])
        for of_measure in findings:
            mean, low, high, marks = _cell(tidy, of_measure, arm, is_reference)
            digits = of_measure.measure.digits
            number = "" if mean is None else f"{mean:.{digits}f}"
            if mean is not None and high is not None:
                number += f" ± {high - mean:.{digits}f}"
            in_csv[-1] += [mean, low, high, marks]
            in_latex[-1].append(_latex_cell(number, marks))
            in_text[-1].append(number + marks)

    table = Table("results", _caption(comparison, every), ["Arm", *names], in_text)
    comments = [r"Needs \usepackage{booktabs}."]
    comments += textwrap.wrap(table_formats.printable(table.caption), 98)
    tabular = table_formats.as_booktabs(in_latex, "l" + "r" * len(names))
    markdown = table_formats.as_markdown([table.columns, *table.rows])
    texts = {
        "csv": table_formats.as_csv(in_csv),
        "tex": "".join(f"% {line}\n" for line in comments) + tabular,
        "md": f"{markdown}\n\n{table_formats.in_markdown(table.caption)}\n",
    }
    return table, {f"tables/results.{kind}": text.encode() for kind, text in texts.items()}


def _cell(
    tidy: pandas.DataFrame, findings: Findings, arm: str, is_reference: bool
) -> tuple[float | None, float | None, float | None, str]:
    """The mean, the two ends of its interval, and the marks."""
    rows = [r for r in findings.rows if (r.arm, r.verdict == REFERENCE) == (arm, is_reference)]
    if not rows or rows[0].mean is None or is_reference:
        return rows[0].mean if rows else None, None, None, ""
    values = tidy.value[(tidy.measure == findings.measure) & (tidy.arm == arm)].tolist()
    low, high = statistics.interval(values)
    # With several controls, an arm must differ from them all.
    daggers = min((row.strength for row in findings.controls if row.arm == arm), default=0)
    return rows[0].mean, low, high, _STAR * rows[0].strength + _DAGGER * daggers


def _stacked(title: str) -> str:
    lines = map(table_formats.in_latex, textwrap.wrap(title, _HEADER_WIDTH))
    return r"\shortstack[r]{" + r"\\".join(lines) + "}"


def _latex_cell(number: str, marks: str) -> str:
    math = number + (f"^{{{marks}}}" if marks else "")
    return "$" + math.replace("±", r"\pm").replace(_DAGGER, r"\dagger") + "$" if math else ""


def _caption(comparison: Comparison, rows: Sequence[Difference]) -> str:
    remarks = [f"{row.partial}." for row in rows if row.partial]
    labels = {arm.name: arm.label for arm in comparison.arms}
    for name in dict.fromkeys(row.arm for row in rows):
        label, of_arm = labels.get(name, name), [row for row in rows if row.arm == name]
        remarks += [f"{label}: {row.caveat}." for row in of_arm if row.caveat]
        if apart := "; ".join(row.measure for row in of_arm if row.verdict == INCOMPARABLE):
            remarks.append(f"{label} is not comparable with the baseline in: {apart}.")
    return " ".join([_CAPTION, *dict.fromkeys(remarks)])


def differences_table(name: str, rows: Sequence[Difference]) -> Table:
    fields = dataclasses.fields(Difference)
    columns = [field.name.replace("_", " ").capitalize() for field in fields]
    return Table(name, "", columns, [dataclasses.astuple(row) for row in rows])


def run_tables(comparison: Comparison, tidy: pandas.DataFrame) -> Iterator[Table]:
    if changes := list(comparison.changed_settings().items()):
        caption = f"How each arm differs from {comparison.arms[0].label}."
        yield Table("arms", caption, ["Arm", "Settings"], changes)
    measures = list(tidy.measure.unique())
    values = tidy.set_index(["measure", "arm", "seed"]).value.to_dict()
    rows = []
    for arm, measured in comparison.runs():
        scores = [values.get((measure, arm.name, measured.seed)) for measure in measures]
        words = None if measured.words_seen is None else round(measured.words_seen)
        device = measured.run.record["device"]
        rows.append([arm.label, measured.seed, *scores, measured.step, words, device])
    names = [measure.name for measure in measures]
    columns = ["Arm", "Seed", *names, "Steps", "Words seen", "Device"]
    yield Table("runs", "Every run, at its last step.", columns, rows)


def curve_points(comparison: Comparison) -> Iterator[list[Cell]]:
    """A header, and a row for each run, measure and step. Points of one `series` are comparable."""
    yield ["arm", "label", "seed", "measure", "series", "step", "value"]
    for arm, measured in comparison.runs():
        for probe, headline in headlines_in([measured.history]).items():
            for series, curve in measured.history.curves(probe).items():
                labels: list[Cell] = [arm.name, arm.label, measured.seed, headline.label, series]
                for step in sorted(curve):
                    yield [*labels, step, curve[step].score]
