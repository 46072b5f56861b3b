"""Figures and tables, and the files that each is saved as."""

from __future__ import annotations

import csv
import dataclasses
import io
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's colour-blind safe palette, with a darker yellow.
_COLOURS = ("#000000", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#999933")
_DASHES, _MARKERS = ("-", "--", "-.", ":"), "osD^vPX*"
GREY = "#767676"
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a token or a name may hold dollar signs
    "text.usetex": False,
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "pdf.fonttype": 42,
}
_LONGEST_LABEL = 28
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


class Named(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def number(self) -> int: ...


@dataclasses.dataclass(frozen=True)
class ArmResults:
    """One arm of a report, as a probe's `figures` sees it."""

    name: str
    number: int  # decides its colour; the baseline is 0
    results: Mapping[int, Mapping[str, Any]]  # the probe's, by seed; all were measured alike
    architecture: Mapping[str, Any]

    @property
    def first(self) -> Mapping[str, Any]:
        return next(iter(self.results.values()))

    @property
    def first_run(self) -> str:
        return f"{self.name}, seed {next(iter(self.results))}"


def colour(arm: Named) -> str:
    return _COLOURS[arm.number % len(_COLOURS)]


def line_style(arm: Named) -> dict[str, Any]:
    """Arms past the eighth repeat the colours with other dashes."""
    dashes = _DASHES[arm.number // len(_COLOURS) % len(_DASHES)]
    return {"color": colour(arm), "linestyle": dashes, "label": label(arm.name)}


def marker(arm: ArmResults) -> str:
    return _MARKERS[arm.number % len(_MARKERS)]


def printable(text: object) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(text))


def label(text: str) -> str:
    """Short enough for a figure. Its caption or table has the whole text."""
    text, half = printable(text), _LONGEST_LABEL // 2
    return text if len(text) <= _LONGEST_LABEL else f"{text[: half - 1]}…{text[-half:]}"


def new_axes(x_label: str, y_label: str, height: float = 3.6, title: str = "") -> Axes:
    """One panel, narrow enough to be read on a phone."""
    from matplotlib.figure import Figure

    axes = Figure(figsize=(4.8, height), layout="constrained").add_subplot()
    axes.set(xlabel=x_label, ylabel=y_label, title=label(title))
    return axes


def add_legend(axes: Axes) -> None:
    shown = [each for each in axes.lines if not re.fullmatch(r"_child\d+", str(each.get_label()))]
    labels = [str(each.get_label()) for each in shown]
    columns = 2 if max(map(len, labels)) > 14 else 3
    axes.figure.legend(shown, labels, loc="outside lower center", ncols=columns)


@dataclasses.dataclass(frozen=True)
class Plot:
    """A figure of a report, which is also saved as PNG and PDF.

    Args:
        name: Of its files.
        caption: What stands under it.
        axes: Matplotlib axes. Their whole figure is saved.
    """

    name: str
    caption: str
    axes: Axes

    def files(self) -> dict[str, bytes]:
        made, figure = {}, self.axes.get_figure(root=True)
        assert figure
        for kind in ("png", "pdf"):
            with warnings.catch_warnings(), io.BytesIO() as file:
                warnings.filterwarnings("ignore", "Glyph .* missing")
                figure.savefig(file, format=kind, dpi=170)
                made[f"figures/{self.name}.{kind}"] = file.getvalue()
        return made


@dataclasses.dataclass(frozen=True)
class Table:
    name: str
    caption: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]

    def files(self) -> dict[str, bytes]:
        texts = {"csv": self._csv(), "tex": self._latex()}
        return {f"tables/{self.name}.{kind}": text.encode() for kind, text in texts.items()}

    def _csv(self) -> str:
        def as_text(value: Any) -> Any:
            """A spreadsheet would run text that starts like a formula."""
            is_risky = isinstance(value, str) and re.match(r"\s*[=+\-@]", value)
            return f"'{value}" if is_risky else value

        with io.StringIO() as file:
            csv.writer(file).writerows(map(as_text, row) for row in (self.columns, *self.rows))
            return file.getvalue()

    def _latex(self) -> str:
        def line(row: Sequence[Any]) -> str:
            texts = (cell(value).translate(str.maketrans(_LATEX)) for value in row)
            return " & ".join(re.sub(r"^-(?=\d)", "$-$", text) for text in texts) + r" \\"

        columns = zip(self.columns, *self.rows, strict=True)
        sides = "".join("l" if any(isinstance(x, str) for x in c[1:]) else "r" for c in columns)
        head = [rf"\begin{{tabular}}{{{sides}}}", r"\hline", line(self.columns), r"\hline"]
        return "\n".join([*head, *map(line, self.rows), r"\hline", r"\end{tabular}", ""])


def cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}" if abs(value) < 1e4 else f"{value:.0f}"
    return "" if value is None else printable(value)


Exhibit = Plot | Table
