"""Rows of values as CSV, LaTeX and Markdown, in which a user's text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import Any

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


def cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1e4 else f"{value:.0f}"
    return "" if value is None else printable(value)


def in_latex(value: Any) -> str:
    escaped = cell(value).translate(str.maketrans(_LATEX))
    return re.sub(r"^-(?=\d)", "$-$", _BEYOND_PDFLATEX.sub(_itself_or_its_code, escaped))


def _itself_or_its_code(character: re.Match[str]) -> str:
    """Only XeLaTeX and LuaLaTeX, which can print any script, define Umathchar."""
    return rf"{{\ifdefined\Umathchar {character[0]}\else[U+{ord(character[0]):04X}]\fi}}"


def in_markdown(value: Any) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", cell(value))


def as_csv(rows: Iterable[Sequence[Any]]) -> str:
    def as_text(value: Any) -> Any:
        """A spreadsheet would run text that starts like a formula."""
        is_risky = isinstance(value, str) and re.match(r"\s*[=+\-@]", value)
        return f"'{value}" if is_risky else value

    with io.StringIO() as file:
        csv.writer(file).writerows(map(as_text, row) for row in rows)
        return file.getvalue()


def as_latex(rows: Sequence[Sequence[Any]]) -> str:
    """A `tabular` that needs no package. The first row is the header."""
    header, *body = (" & ".join(map(in_latex, row)) + r" \\" for row in rows)
    columns = zip(*rows, strict=True)
    sides = "".join("l" if any(isinstance(x, str) for x in c[1:]) else "r" for c in columns)
    head = [rf"\begin{{tabular}}{{{sides}}}", r"\hline", header, r"\hline"]
    return "\n".join([*head, *body, r"\hline", r"\end{tabular}", ""])
