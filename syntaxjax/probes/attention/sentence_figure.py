"""The figure of one sentence.

Each word has one row, which runs through the tree, the bars of surprisal and the maps of attention.
Lengths are in inches from the top left corner, so that cells and letters keep their size.

Shape letters: W words.
"""

import contextlib
import dataclasses
import itertools
import logging
import math
import textwrap
from collections.abc import Sequence
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.textpath import text_to_path

from syntaxjax.corpus.sentence import ROOT, Sentence
from syntaxjax.probes.plots import GREY, STYLE, label
from syntaxjax.probes.table_formats import printable
from syntaxjax.storage.paths import without_folders

log = logging.getLogger(__name__)

_CELL, _GAP, _BARS, _TREE, _TITLE_LINE, _NOTE_LINE = 0.22, 0.2, 1.0, 0.9, 0.19, 0.16
_WIDEST_MAPS = 12  # all the maps that stand side by side
_NARROWEST_FIGURE = 6.0
_FONT, _SPECIAL = "DejaVu Sans", "special"
_ORANGE, _HIDDEN = "#d55e00", "#ececec"
_BLUES = LinearSegmentedColormap.from_list("attention", ["white", "#56b4e9", "#0072b2", "#002b4d"])
_PARENT: dict[str, Any] = {"marker": "s", "markersize": 13, "fillstyle": "none", "color": _ORANGE}
_DEPENDENT: dict[str, Any] = {"marker": "o", "markersize": 3, "color": _ORANGE}


@dataclasses.dataclass(frozen=True)
class ModelView:
    """What is drawn of one model. A word without a piece of its own has NaN."""

    model: str
    step: int | None
    scoring: str
    causal: bool
    surprisal: np.ndarray  # [W] in nats
    unknown: np.ndarray  # [W] whether the model read the unknown token for a part of the word
    attention: dict[str, np.ndarray]  # by LAYER.HEAD, [W, W] from each row's word to each column's


def draw_sentence(sentence: Sentence, views: Sequence[ModelView], heads_note: str) -> Figure:
    """The tree on the left and then, for each model, the words, their bars and the heads' maps.

    Maps that do not fit side by side go on in further bands below, which repeat the words.
    """
    texts = (
        [label(word.form) for word in sentence.words],
        [label(word.relation) for word in sentence.words],
        [_title(view) for view in views],
    )
    families, codes = _fonts_for("".join(itertools.chain([_SPECIAL], *texts)))
    forms, relations, titles = ([text.translate(codes) for text in part] for part in texts)
    notes = _notes(views, heads_note)
    longest_bar = max(1, np.nan_to_num([view.surprisal for view in views]).max())

    # From Matplotlib's defaults, since a user's style could change the sizes.
    with matplotlib.style.context(["default", STYLE, {"font.size": 9, "font.family": families}]):
        has_tree = sentence.has_tree or sentence.has_brackets
        tree_width = _TREE + _text_width(relations, size=7.5) + 0.1 if has_tree else 0
        layout = _Layout(
            words=len(forms),
            tree_width=tree_width,
            words_width=_text_width(forms) + 0.12,
            heads=max(len(view.attention) for view in views),
            titles=titles,
            note_lines=len(notes),
        )
        for number, view in enumerate(views):
            layout.add_title(number, view)
            for band in range(math.ceil(len(view.attention) / layout.maps_across)):
                _draw_bars(layout.bar_axes(number, band), view, forms, longest_bar)
            for index, head in enumerate(view.attention):
                _draw_map(layout.map_axes(number, index), view, head, sentence, forms)
        for band in range(layout.bands):
            if sentence.has_tree:
                _draw_arcs(layout.tree_axes(band), sentence, relations)
            elif sentence.has_brackets:
                shared = [word.shared_brackets for word in sentence.words]
                _draw_brackets(layout.tree_axes(band), shared, 0, len(shared))
        _draw_key(layout, sentence.has_tree, notes)
    return layout.figure


def _title(view: ModelView) -> str:
    name = printable(without_folders(view.model))
    return name if view.step is None else f"{name}, step {view.step:,}"


def _notes(views: Sequence[ModelView], heads_note: str) -> list[str]:
    notes = ["A row shows what its word attends to. The last column is the start and end tokens."]
    if heads_note:
        notes.append(heads_note)
    if any(view.unknown.any() for view in views):
        notes.append("* The model reads and predicts its unknown token for a part of this word.")
    return notes


class _Layout:
    """A figure of the right size, and the place of each of its parts."""

    def __init__(
        self,
        words: int,
        tree_width: float,
        words_width: float,
        heads: int,
        titles: Sequence[str],
        note_lines: int,
    ) -> None:
        self._words, self._tree_width, self._words_width = words, tree_width, words_width
        self._map_width = _CELL * (words + 1)
        self._map_step = max(1.0, self._map_width + 1.5 * _GAP)  # a short map still has a title
        room = max(1, _WIDEST_MAPS // (len(titles) * self._map_step))
        self.bands = math.ceil(heads / room)
        self.maps_across = math.ceil(heads / self.bands)
        self._model_width = words_width + _BARS + 2 * _GAP + self.maps_across * self._map_step

        self._titles = [textwrap.wrap(title, int(10 * self._model_width)) for title in titles]
        self._top = _GAP + _TITLE_LINE * max(map(len, self._titles)) + 0.5
        self._band_height = _CELL * words + max(words_width, _text_width([_SPECIAL])) + 0.5
        self.key_top = self._top + self.bands * self._band_height - _GAP
        self._width = max(_NARROWEST_FIGURE, self._left_of(len(titles)))
        self._height = self.key_top + 0.55 + _NOTE_LINE * note_lines
        self.figure = Figure(figsize=(self._width, self._height))

    def at(self, x: float, y: float) -> tuple[float, float]:
        """In the figure's own coordinates."""
        return x / self._width, 1 - y / self._height

    def axes(self, x: float, y: float, width: float, height: float) -> Axes:
        size = width / self._width, height / self._height
        return self.figure.add_axes((*self.at(x, y + height), *size))

    def add_title(self, model: int, view: ModelView) -> None:
        left, title = self._left_of(model), "\n".join(self._titles[model])
        self.figure.text(*self.at(left, _GAP), title, size=10.5, weight="bold", va="top")
        reading = "left to right" if view.causal else "both ways"
        subtitle = f"Reads {reading}; scoring: {view.scoring}"
        self.figure.text(*self.at(left, self._top - 0.36), subtitle, color=GREY)

    def tree_axes(self, band: int) -> Axes:
        """x is in inches. The tree grows to the left from `_TREE`, where its labels start."""
        axes = self._rows(_GAP, band, self._tree_width)
        axes.set_xlim(0, self._tree_width)
        axes.set_axis_off()
        return axes

    def bar_axes(self, model: int, band: int) -> Axes:
        return self._rows(self._left_of(model) + self._words_width, band, _BARS)

    def map_axes(self, model: int, index: int) -> Axes:
        band, column = divmod(index, self.maps_across)
        first = self._left_of(model) + self._words_width + _BARS + _GAP
        return self._rows(first + column * self._map_step, band, self._map_width)

    def _left_of(self, model: int) -> float:
        return _GAP + self._tree_width + model * self._model_width

    def _rows(self, x: float, band: int, width: float) -> Axes:
        """Axes in which y is the number of a word, from 0 at the top."""
        axes = self.axes(x, self._top + band * self._band_height, width, _CELL * self._words)
        axes.set(ylim=(self._words - 0.5, -0.5), xticks=[], yticks=[])
        axes.tick_params(length=0)
        return axes


def _draw_bars(axes: Axes, view: ModelView, forms: Sequence[str], longest: float) -> None:
    rows, right = range(len(forms)), 1.65 * longest  # the numbers stand after the longest bar
    axes.barh(rows, np.nan_to_num(view.surprisal), height=0.62, color="#b4bec8")
    for row, value in enumerate(view.surprisal):
        text = "none" if np.isnan(value) else f"{'*' if view.unknown[row] else ''}{value:.1f}"
        axes.text(right, row, text, ha="right", va="center_baseline", size=8)
    axes.set_yticks(rows, forms)
    axes.set_xlim(0, right)
    axes.set_title("Surprisal (nats)", size=9, loc="left")
    axes.spines[:].set_visible(False)


def _draw_map(
    axes: Axes, view: ModelView, head: str, sentence: Sentence, forms: Sequence[str]
) -> None:
    """What the words do not get goes to special tokens, in the last column."""
    weights, count = view.attention[head], len(forms)
    special = np.where(np.isnan(weights).all(axis=1), np.nan, 1 - np.nansum(weights, axis=1))
    if view.causal:
        weights = np.where(np.tri(count, dtype=bool), weights, np.nan)
    cells, edges = np.column_stack([weights, special]), np.arange(count + 2) - 0.5
    axes.set_facecolor(_HIDDEN)  # it shows where a cell is NaN
    axes.pcolormesh(edges, edges[:-1], cells, cmap=_BLUES, vmin=0, vmax=1, ec=_HIDDEN, lw=0.4)
    axes.axvline(count - 0.5, color=GREY, linewidth=0.6)

    is_parent = arcs_of(sentence)
    for is_marked, style in ((is_parent, _PARENT), (is_parent.T, _DEPENDENT)):
        rows, columns = np.nonzero(is_marked & ~np.isnan(weights))
        axes.plot(columns, rows, linestyle="", **style)
    axes.set_xticks(range(count + 1), [*forms, _SPECIAL], rotation=90)
    axes.get_xticklabels()[-1].set_color(GREY)
    axes.set_xlim(edges[0], edges[-1])
    axes.set_title(f"Head {head}", size=9, loc="left")
    axes.spines[:].set(visible=True, color=GREY, linewidth=0.6)


def arcs_of(sentence: Sentence) -> np.ndarray:
    """[W, W] true where the column's word is the parent of the row's."""
    heads = [word.head for word in sentence.words]
    return np.equal.outer(heads, np.arange(1, len(heads) + 1))


def _draw_arcs(axes: Axes, sentence: Sentence, relations: Sequence[str]) -> None:
    """Each is half an ellipse, from a parent to its dependent."""
    for row, relation in enumerate(relations):
        axes.text(_TREE + 0.07, row, relation, color=GREY, size=7.5, va="center_baseline")
    arcs = [(word.head - 1, row) for row, word in enumerate(sentence.words) if word.head > ROOT]
    longest = max([4, *(abs(parent - row) for parent, row in arcs)])
    angles = np.linspace(0, np.pi, 60)
    for parent, row in arcs:
        start = parent + 0.22 * np.sign(row - parent)  # clear of the parent's own arrow
        reach = 0.95 * _TREE * (abs(parent - row) / longest) ** 0.65
        y = start + (row - start) * (1 - np.cos(angles)) / 2
        axes.plot(_TREE - reach * np.sin(angles), y, color=_ORANGE, linewidth=1)
        axes.plot(_TREE, row, ">", color=_ORANGE, markersize=3.5)


def _draw_brackets(axes: Axes, shared: Sequence[int], first: int, end: int) -> tuple[float, float]:
    """Draws the constituent of the words first..end - 1, and returns where its node is."""
    if end - first == 1:
        return _TREE, first
    depth = min(shared[first + 1 : end])  # it splits at the gaps that the fewest brackets hold
    cuts = [first, *(gap for gap in range(first + 1, end) if shared[gap] == depth), end]
    children = [_draw_brackets(axes, shared, *span) for span in itertools.pairwise(cuts)]
    ends, rows = zip(*children, strict=True)
    x = min(ends) - _TREE / (max(shared) + 1)
    axes.hlines(rows, x, ends, color=_ORANGE, linewidth=1)
    axes.vlines(x, rows[0], rows[-1], color=_ORANGE, linewidth=1)
    return x, (rows[0] + rows[-1]) / 2


def _draw_key(layout: _Layout, has_arcs: bool, notes: Sequence[str]) -> None:
    figure, top = layout.figure, layout.key_top
    axes, scale = layout.axes(_GAP + 0.05, top, 1.3, 0.11), ScalarMappable(Normalize(0, 1), _BLUES)
    figure.colorbar(scale, axes, orientation="horizontal", ticks=[0, 0.5, 1], format="%g")
    axes.tick_params(labelsize=8, length=2)
    handles: list[Patch | Line2D] = [Patch(color=_HIDDEN, label="cannot be seen")]
    if has_arcs:
        handles.append(Line2D([], [], linestyle="", label="the word's parent", **_PARENT))
        handles.append(Line2D([], [], linestyle="", label="a dependent", **_DEPENDENT))
    anchor = layout.at(_GAP + 1.5, top + 0.06)
    figure.legend(handles=handles, loc="center left", bbox_to_anchor=anchor, ncols=3, fontsize=8)
    for line, note in enumerate(notes):
        figure.text(*layout.at(_GAP, top + 0.5 + _NOTE_LINE * line), note, color=GREY, size=8)


def _fonts_for(text: str) -> tuple[list[str], dict[int, str]]:
    """Installed families that cover the text, and an escape for each character that none has."""
    families, missing = [], set(text)
    upright = (font for font in font_manager.fontManager.ttflist if font.style == "normal")
    for font in sorted(upright, key=lambda font: (font.name != _FONT, font.weight != 400)):
        # Matplotlib's last resort has a box for every character.
        if missing and not font.name.startswith("Last Resort"):
            with contextlib.suppress(OSError, RuntimeError):  # removed, or not scalable
                face = font_manager.get_font(font.fname)
                if covered := {c for c in missing if face.get_char_index(ord(c))}:
                    families.append(font.name)
                    missing -= covered
    if missing:
        log.warning(
            "No font that Matplotlib knows has %s, so their codes are drawn. Install one, such as "
            "a Noto font, and delete %s/fontlist-*.json.",
            " ".join(sorted(missing)[:8]),
            matplotlib.get_cachedir(),
        )
    return families, {ord(character): ascii(character)[1:-1] for character in missing}


def _text_width(texts: Sequence[str], size: float = 9) -> float:
    """Of the widest, in inches."""
    font = font_manager.FontProperties(size=size)
    sizes = (
        text_to_path.get_text_width_height_descent(text, font, False) for text in texts if text
    )
    return max((width / 72 for width, _, _ in sizes), default=0)
