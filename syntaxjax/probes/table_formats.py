"""Tables as CSV, LaTeX and Markdown, in which a user's text stays text."""

import csv
import dataclasses
import io
import re
import textwrap
from collections.abc import Iterable, Sequence

from tabulate import tabulate

Cell = str | float | None

_LATEX = {c: f"\\{c}" for c in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a line break, a bracket or a star would be its argument
    "*": "{*}",
    "▁": r"\textvisiblespace{}",
}
# Plain LaTeX has no Greek in text, and labels often name a symbol.
_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi mathit{o} pi rho "
    "varsigma sigma tau upsilon phi chi psi omega"
)
_LATEX |= {chr(0x3B1 + number): f"$\\{name}$" for number, name in enumerate(_GREEK.split())}
# pdfLaTeX stops at a character that its default fonts lack: all but most of Latin and punctuation.
_BEYOND_PDFLATEX = re.compile(r"[^ -ž\u2013—\u2018\u2019“”†‡•…]|[«»ÐÞðþĄąĐđĘęĦħĮįĸĿŀŉŊŋŦŧŲų]")


def printable(text: object) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def cell(value: Cell) -> str:
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1e4 else f"{value:.0f}"
    return "" if value is None else printable(value)


def in_latex(value: Cell) -> str:
    escaped = cell(value).translate(str.maketrans(_LATEX))
    return re.sub(r"^-(?=\d)", "$-$", _BEYOND_PDFLATEX.sub(_itself_or_its_code, escaped))


def _itself_or_its_code(character: re.Match[str]) -> str:
    """Only XeLaTeX and LuaLaTeX, which can print any script, define Umathchar."""
    return rf"{{\ifdefined\Umathchar {character[0]}\else[U+{ord(character[0]):04X}]\fi}}"


def in_markdown(value: Cell) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", cell(value))


def _in_csv(value: Cell) -> Cell:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]", value) else value


def as_csv(rows: Iterable[Sequence[Cell]]) -> str:
    """The first row is the header. Numbers keep all their digits."""
    file = io.StringIO()
    csv.writer(file).writerows(map(_in_csv, row) for row in rows)
    return file.getvalue()


def as_booktabs(rows: Sequence[Sequence[str]], alignment: str) -> str:
    """A `tabular` of cells that are LaTeX already. `alignment` is such as `lrr`."""
    import pandas

    table = pandas.DataFrame(rows[1:], columns=rows[0], dtype=object)
    return table.to_latex(index=False, escape=False, column_format=alignment)


def as_markdown(rows: Sequence[Sequence[Cell]]) -> str:
    """The first row is the header. The first column has labels, and the others figures."""
    header, *body = ([in_markdown(value) for value in row] for row in rows)
    alignment = ["left"] + ["right"] * (len(header) - 1)
    padded = tabulate(body, header, "pipe", disable_numparse=True, colalign=alignment)
    return re.sub(" +", " ", padded)  # long headers would make every line long


@dataclasses.dataclass(frozen=True)
class Table:
    """A table of a report, which is also saved as CSV, and as LaTeX that needs no package."""

    name: str
    caption: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    def files(self) -> dict[str, bytes]:
        rows = [self.columns, *self.rows]
        alignment = "".join(
            "l" if any(isinstance(row[column], str) for row in self.rows) else "r"
            for column in range(len(self.columns))
        )
        latex = as_booktabs([[in_latex(value) for value in row] for row in rows], alignment)
        latex = re.sub(r"\\(top|mid|bottom)rule", r"\\hline", latex)
        comments = "".join(f"% {line}\n" for line in textwrap.wrap(printable(self.caption), 98))
        texts = {"csv": as_csv(rows), "tex": latex + comments}
        return {f"tables/{self.name}.{kind}": text.encode() for kind, text in texts.items()}
