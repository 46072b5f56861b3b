"""Figures and tables, and the files that each is saved as."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import io
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from syntaxjax.probes.reporting.formats import Table, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's colour-blind safe palette, with a darker yellow.
_COLOURS = ("#000000", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#999933")
COLOUR_COUNT = len(_COLOURS)
_DASHES, _MARKERS = ("-", "--", "-.", ":"), "osD^vPX*"
GREY = "#767676"
#: A token or a name may hold dollar signs.
AS_TEXT: dict[Any, Any] = {"text.parse_math": False, "text.usetex": False}
STYLE: dict[Any, Any] = AS_TEXT | {
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "pdf.fonttype": 42,
}
_LONGEST_LABEL = 28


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
    return _COLOURS[arm.number % COLOUR_COUNT]


def line_style(arm: Named) -> dict[str, Any]:
    """Numbers past the eighth repeat the colours, with other dashes and hollow markers."""
    repeat = arm.number // COLOUR_COUNT
    style = {"linestyle": _DASHES[repeat % len(_DASHES)], "fillstyle": "none" if repeat else "full"}
    return {"color": colour(arm), "label": label(arm.name), **style}


def marker(arm: ArmResults) -> str:
    return _MARKERS[arm.number % len(_MARKERS)]


def label(text: str) -> str:
    """Short enough for a figure. Its caption or table has the whole text."""
    text, half = printable(text), _LONGEST_LABEL // 2
    return text if len(text) <= _LONGEST_LABEL else f"{text[: half - 1]}…{text[-half:]}"


@dataclasses.dataclass
class Panels:
    """The axes that `new_axes` has given. `lent` has a user's own, by their place in that order."""

    lent: Mapping[int, Axes] = dataclasses.field(default_factory=dict)
    made: list[Axes] = dataclasses.field(default_factory=list)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        token = _panels.set(self)
        try:
            yield
        finally:
            _panels.reset(token)


_panels = contextvars.ContextVar[Panels | None]("panels", default=None)


def new_axes(x_label: str, y_label: str, height: float = 3.6, title: str = "") -> Axes:
    """One panel, narrow enough to be read on a phone."""
    from matplotlib.figure import Figure

    panels = _panels.get() or Panels()
    axes = panels.lent.get(len(panels.made))
    axes = axes or Figure(figsize=(4.8, height), layout="constrained").add_subplot()
    panels.made.append(axes)
    axes.set(xlabel=x_label, ylabel=y_label, title=label(title))
    return axes


def named_lines(axes: Axes) -> list[Any]:
    return [each for each in axes.lines if not re.fullmatch(r"_child\d+", str(each.get_label()))]


def add_legend(axes: Axes) -> None:
    shown = named_lines(axes)
    labels = [str(each.get_label()) for each in shown]
    columns = 2 if max(map(len, labels)) > 14 else 3
    if axes in (_panels.get() or Panels()).lent.values():  # the rest of that figure is not ours
        axes.legend(shown, labels)
    else:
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


Exhibit = Plot | Table
