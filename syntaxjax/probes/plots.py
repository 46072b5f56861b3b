"""Plots for a report: their style, their files, and the drawings that several probes share."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import io
import itertools
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from syntaxjax.probes.table_formats import Table, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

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
DPI = 170  # of a saved figure
_LONGEST_LABEL, _MOST_NAMED_HEADS, _LONGEST_FILE_NAME = 28, 12, 60

#: Picks the values to draw from a probe's result.
Points = Callable[[Mapping[str, Any]], Sequence[float]]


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
    file_name: str = ""  # its name as a part of a figure's: no other arm has the same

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


def file_names(names: Iterable[str]) -> list[str]:
    """Each as a part of a file's name. One that is taken, in any letter case, gets a number."""
    made: list[str] = []
    for name in names:
        candidate = stem = re.sub(r"[^\w+-]+", "_", name)[:_LONGEST_FILE_NAME]
        numbers = itertools.count(2)
        while candidate.lower() in map(str.lower, made):
            candidate = f"{stem}_{next(numbers)}"
        made.append(candidate)
    return made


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


def named_lines(axes: Axes) -> list[Line2D]:
    return [line for line in axes.lines if not re.fullmatch(r"_child\d+", str(line.get_label()))]


def add_legend(axes: Axes) -> None:
    shown = named_lines(axes)
    labels = [str(line.get_label()) for line in shown]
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
        figure = self.axes.get_figure(root=True)
        assert figure
        return {f"figures/{self.name}.{kind}": rendered(figure, kind) for kind in ("png", "pdf")}


def rendered(figure: Figure, kind: str, dpi: float = DPI) -> bytes:
    with warnings.catch_warnings(), io.BytesIO() as file:
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file, format=kind, dpi=dpi)
        return file.getvalue()


PlotOrTable = Plot | Table


def by_seed(arm: ArmResults, points: Points) -> np.ndarray:
    """[seeds, points] times 100."""
    return 100 * np.array([points(result) for result in arm.results.values()], float)


def draw_over_seeds(axes: Axes, arms: Sequence[ArmResults], points: Points) -> None:
    """For each arm, the mean of its results' `points` x 100, with a bar over their range."""
    for place, arm in enumerate(arms):
        values = by_seed(arm, points)
        at = np.arange(values.shape[1]) + 0.2 / len(arms) * (place - (len(arms) - 1) / 2)
        axes.plot(at, values.mean(axis=0), marker=marker(arm), markersize=5, **line_style(arm))
        axes.vlines(at, values.min(axis=0), values.max(axis=0), color=colour(arm), linewidth=1)


def by_layer(
    arms: Sequence[ArmResults], y_label: str, key: str = "", floors: Mapping[str, str] | None = None
) -> Axes:
    """Draws the results' `per_layer`, or the `key` of its rows. `floors` has keys by label."""

    def values(layers: Sequence[Any]) -> Sequence[float]:
        return [layer[key] for layer in layers] if key else layers

    axes = new_axes("Layer (0 is the embeddings)", y_label, 4.0)
    draw_over_seeds(axes, arms, lambda result: values(result["per_layer"]))
    untrained = by_seed(arms[0], lambda result: values(result["untrained_per_layer"])).mean(axis=0)
    axes.plot(untrained, color=GREY, linestyle=":", label=label(f"untrained {arms[0].name}"))
    for name, floor in (floors or {}).items():
        axes.axhline(100 * (arms[0].first[floor] or np.nan), color=GREY, linestyle="--", label=name)
    axes.locator_params(axis="x", integer=True)
    add_legend(axes)
    return axes


def by_category(arms: Sequence[ArmResults], names: list[str], points: Points, x_label: str) -> Axes:
    """A row for each name, with each arm's mean of its results' `points` x 100, and their range."""
    axes = new_axes(x_label, "", 1.6 + len(names) * max(0.25, 0.06 * len(arms)))
    for place, arm in enumerate(arms):
        values, style = by_seed(arm, points), line_style(arm)
        style["linestyle"] = ""
        at = np.arange(len(names)) + 0.7 / len(arms) * (place - (len(arms) - 1) / 2)
        axes.plot(values.mean(axis=0), at, marker=marker(arm), markersize=4, **style)
        axes.hlines(at, values.min(axis=0), values.max(axis=0), color=colour(arm), linewidth=1)
    axes.set_yticks(range(len(names)), [label(name.replace("_", " ")) for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    for row in range(1, len(names), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="#f2f2f2", zorder=0)
    return axes


def head_map(arm: ArmResults, relations: Mapping[str, np.ndarray], meaning: str) -> Axes:
    """A heat map of each relation's [layers, heads] shares."""
    shares = 100 * np.array(list(relations.values()))
    count, layers, heads = shares.shape
    named = layers * heads <= _MOST_NAMED_HEADS
    x_label = "Layer.head" if named else f"Layer ({heads} heads in each)"
    axes = new_axes(x_label, "Relation", max(3.0, 1.2 + 0.19 * count), arm.name)
    rows = shares.reshape(count, -1)
    image = axes.imshow(rows, "cividis", aspect="auto", interpolation="nearest", vmin=0, vmax=100)
    axes.figure.colorbar(image, label=meaning)
    axes.set_yticks(range(count), list(map(label, relations)))
    if named:
        names = [f"{layer}.{head}" for layer, head in np.ndindex(layers, heads)]
        axes.set_xticks(range(len(names)), names, fontsize=8)
    else:
        ticks = np.arange(0, layers, -(-layers // _MOST_NAMED_HEADS))
        axes.set_xticks(ticks * heads + (heads - 1) / 2, list(map(str, ticks)))
    axes.vlines(np.arange(1, layers) * heads - 0.5, -0.5, count - 0.5, "white", linewidth=1)
    return axes
