"""The table for a paper: arms by measures, with means, intervals and marks."""

import dataclasses
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from syntaxjax.probes.reporting import formats
from syntaxjax.reports import statistics
from syntaxjax.reports.arms import Comparison
from syntaxjax.reports.summary import INCOMPARABLE, REFERENCE, Difference, Findings

_STAR, _DAGGER = "*", "†"
_HEADER_WIDTH = 14
_CAPTION = (
    "Means over seeds, ± half their 95% t interval. * differs from the baseline, and † from its "
    "own control, by a paired t-test over seeds at the 5% level. A doubled mark holds after Holm's "
    "correction for all the comparisons in its column."
)


class _Cell(NamedTuple):
    mean: float | None = None
    low: float | None = None
    high: float | None = None
    marks: str = ""
    digits: int = 1

    def text(self) -> str:
        if self.mean is None:
            return ""
        half = "" if self.high is None else f" ± {self.high - self.mean:.{self.digits}f}"
        return f"{self.mean:.{self.digits}f}{half}{self.marks}"

    def latex(self) -> str:
        number = self._replace(marks="").text().replace("±", r"\pm")
        marks = self.marks.replace(_DAGGER, r"\dagger")
        return number and (f"${number}^{{{marks}}}$" if marks else f"${number}$")


@dataclasses.dataclass(frozen=True)
class ResultsTable:
    measures: list[str]
    cells: list[tuple[str, list[_Cell]]]  # each row's label, and its cell for each measure
    caption: str
    name = "results"

    @property
    def columns(self) -> list[str]:
        return ["Arm", *self.measures]

    @property
    def rows(self) -> list[list[str]]:
        return [[label, *(cell.text() for cell in cells)] for label, cells in self.cells]

    def files(self) -> dict[str, bytes]:
        texts = {"csv": self._csv(), "tex": self._latex(), "md": self._markdown()}
        return {f"tables/{self.name}.{kind}": text.encode() for kind, text in texts.items()}

    def _csv(self) -> str:
        parts = "", ": low", ": high", ": marks"
        header = ["Arm", *(measure + part for measure in self.measures for part in parts)]
        rows = [[label, *(x for cell in cells for x in cell[:4])] for label, cells in self.cells]
        return formats.as_csv([header, *rows])

    def _latex(self) -> str:
        def stacked(title: str) -> str:
            lines = map(formats.in_latex, textwrap.wrap(title, _HEADER_WIDTH))
            return r"\shortstack[r]{" + r"\\".join(lines) + "}"

        header = ["Arm", *map(stacked, self.measures)]
        body = [[formats.in_latex(label), *map(_Cell.latex, cells)] for label, cells in self.cells]
        header_line, *lines = (" & ".join(row) + r" \\" for row in (header, *body))
        caption = textwrap.wrap(formats.printable(self.caption), 98)
        start = [r"% Needs \usepackage{booktabs}.", *(f"% {line}" for line in caption)]
        start += [rf"\begin{{tabular}}{{l{'r' * len(self.measures)}}}", r"\toprule", header_line]
        return "\n".join([*start, r"\midrule", *lines, r"\bottomrule", r"\end{tabular}", ""])

    def _markdown(self) -> str:
        rows = (self.columns, *self.rows)
        header, *lines = ("| " + " | ".join(map(formats.in_markdown, row)) + " |" for row in rows)
        rule = "|---|" + "--:|" * len(self.measures)
        return "\n".join([header, rule, *lines, "", formats.in_markdown(self.caption), ""])


def results_table(comparison: Comparison, found: Sequence[Findings]) -> ResultsTable:
    def row(label: str, is_own: Callable[[Difference], bool]) -> tuple[str, list[_Cell]]:
        return label, [_cell(comparison, each, is_own) for each in found]

    def of_arm(name: str, is_reference: bool) -> Any:
        return lambda each: each.arm == name and (each.verdict == REFERENCE) == is_reference

    every = [each for of_measure in found for each in of_measure.rows]
    references = dict.fromkeys(each.arm for each in every if each.verdict == REFERENCE)
    cells = [row(arm.label, of_arm(arm.name, False)) for arm in comparison.arms]
    cells += [row(name, of_arm(name, True)) for name in references]
    remarks = [f"{each.partial}." for each in every if each.partial]
    labels = {arm.name: arm.label for arm in comparison.arms}
    for name in dict.fromkeys(each.arm for each in every):
        label, own = labels.get(name, name), [each for each in every if each.arm == name]
        remarks += [f"{label}: {each.caveat}." for each in own if each.caveat]
        if apart := "; ".join(each.measure for each in own if each.verdict == INCOMPARABLE):
            remarks.append(f"{label} is not comparable with the baseline in: {apart}.")
    caption = " ".join([_CAPTION, *dict.fromkeys(remarks)])
    return ResultsTable([each.measure.name for each in found], cells, caption)


def _cell(comparison: Comparison, found: Findings, is_own: Callable[[Difference], bool]) -> _Cell:
    row, digits = next(filter(is_own, found.rows), None), found.measure.digits
    if row is None or row.mean is None or row.verdict == REFERENCE:
        return _Cell(row.mean if row else None, digits=digits)
    readings = filter(None, map(found.measure.read, comparison.arm(row.arm).members))
    # With several controls, an arm must differ from them all.
    daggers = min((_strength(each) for each in found.controls if is_own(each)), default=0)
    marks = _STAR * _strength(row) + _DAGGER * daggers
    return _Cell(*statistics.interval([each.value for each in readings]), marks, digits)


def _strength(row: Difference) -> int:
    return row.is_found + row.survives_correction
