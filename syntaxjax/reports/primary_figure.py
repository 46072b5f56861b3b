"""The figure that a report starts with: one measure in every run, beside its curves."""

import collections
import dataclasses
import functools
import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator, NullLocator

from syntaxjax.evaluation.curves import ArmCurve, arm_curves, scale_steps, tracking
from syntaxjax.probes import plots
from syntaxjax.probes.plots import GREY, Plot
from syntaxjax.probes.records import HELD_OUT_LOSS
from syntaxjax.probes.table_formats import printable
from syntaxjax.reports.answer import primary_findings
from syntaxjax.reports.arms import Arm, Comparison
from syntaxjax.reports.summary import INCOMPARABLE, Findings

PRIMARY, NARROW = "primary", "primary_narrow"
_GAP = 0.6  # between two arms' groups, where a swarm of dots is 1 wide
_FAR = 10  # a floor this many times the seeds' range away would flatten them: the curves show it
_STEEP = 10  # curves that fall by more than this factor get a log axis
_MOST_BANDS, _LABEL_WIDTH = 4, 30
_LETTERS_IN_AN_INCH = 14  # at 9 points


def leading_findings(findings: Sequence[Findings]) -> Findings | None:
    """Without a primary measure, the first in the report's order that is not the loss."""
    but_loss = (x for x in findings if x.measure.definition.name != HELD_OUT_LOSS)
    return primary_findings(findings) or next(but_loss, next(iter(findings), None))


class PrimaryFigure:
    """A column of dots for each arm, with its controls beside it, and a mean curve for each."""

    def __init__(self, comparison: Comparison, findings: Findings) -> None:
        self._comparison, self._findings = comparison, findings
        self._threshold = findings.measure.definition.threshold
        # For a share of seeds, the dots are the values that the threshold is applied to.
        measure = findings.measure.definition
        if self._threshold is not None:
            measure = dataclasses.replace(measure, threshold=None, label="")
        self._values, scores = collections.defaultdict(list), []
        for arm, measured in comparison.runs():
            if (score := measure.score(measured)) and score.value is not None:
                self._values[arm.name].append(score.value)
                scores.append((arm, score))
        self._headline = scores[0][1].headline
        floors = [x.control for arm, x in scores if arm is scores[0][0] and x.control is not None]
        self._floor = float(np.mean(floors)) if floors else None

        histories = [measured.history for _, measured in comparison.runs()]
        tracked = tracking(measure, histories, comparison.arms[0].runs[0].run.catalogue)
        curves = arm_curves(tracked, [arm.histories for arm in comparison.arms]) if tracked else []
        self._curves = [curve for curve in curves if len(curve.steps) > 1]
        self._curve_label = tracked.headline.label if tracked else ""

    def plot(self, is_narrow: bool = False) -> Plot:
        """A narrow one, for a phone or a paper's column, has the curves under the seeds."""
        seeds_width = float(np.clip(1.2 + 0.42 * self._width(), 4.7, 6.6))
        if not self._curves:
            size = (4.4, 3.8) if is_narrow else (seeds_width + 2, 3.9)
            panels = [Figure(size, layout="constrained").add_subplot()]
        elif is_narrow:
            panels = list(Figure((4.4, 6.4), layout="constrained").subplots(2))
        else:
            widths = [seeds_width, 10 - seeds_width if seeds_width < 6 else 4]
            figure = Figure((sum(widths), 3.9), layout="constrained")
            panels = list(figure.subplots(1, 2, width_ratios=widths))
        self.draw_seeds(panels[0], inches=3.6 if is_narrow else seeds_width - 0.7)
        if self._curves:
            self._draw_curves(panels[1])
            if self._falls_steeply():
                _use_log_scale(panels[1])
            elif _align(*panels) and not is_narrow and self._curve_label == self._headline.label:
                panels[1].set_ylabel("")
        _add_legend(panels[0].figure, self._legend())
        return Plot(NARROW if is_narrow else PRIMARY, self._caption(), panels[0])

    def _groups(self) -> list[list[Arm]]:
        """Each arm that has values, followed by its controls."""
        comparison, groups, placed = self._comparison, [], set()
        for arm in sorted(comparison.arms, key=comparison.is_control):
            group = [arm, *filter(comparison.is_control, comparison.controls_of(arm))]
            if self._values[arm.name] and arm.name not in placed:
                groups.append([x for x in group if self._values[x.name] and x.name not in placed])
                placed |= {x.name for x in group}
        return groups

    def _width(self) -> float:
        return sum(len(group) + _GAP for group in self._groups())

    def draw_seeds(self, axes: Axes, inches: float = 3.6) -> None:
        """`inches` is about the panel's width, which decides how its labels fit."""
        every = np.concatenate(list(self._values.values()))
        lines = [] if self._threshold is None else [self._threshold]
        if self._floor is not None:
            is_far = 0 < _FAR * np.ptp(every) < np.ptp([*every, self._floor])
            lines += [] if is_far and self._curves else [self._floor]
        span, unit = np.ptp([*every, *lines]), inches / self._width()
        size, at, centres = float(np.clip(10 * unit, 3.2, 5.5)), 0.0, []
        for group in self._groups():
            centres.append(at + (len(group) - 1) / 2)
            for arm in group:
                self._draw_arm(axes, arm, at, span, size, unit)
                at += 1
            at += _GAP
        axes.set_xlim(-0.5 - _GAP / 2, at - 0.5 - _GAP / 2)
        self._draw_rules(axes, has_floor=self._floor in lines)

        labels = [plots.label(group[0].label) for group in self._groups()]
        letters = int(_LETTERS_IN_AN_INCH * unit * min(np.diff(centres), default=self._width()))
        wrapped = [textwrap.wrap(x, max(1, letters), break_long_words=False) for x in labels]
        if all(len(lines) <= 2 and max(map(len, lines), default=0) <= letters for lines in wrapped):
            axes.set_xticks(centres, ["\n".join(lines) for lines in wrapped])
        else:
            axes.set_xticks(centres, labels, rotation=35, ha="right", rotation_mode="anchor")
        axes.tick_params(axis="x", length=0, labelsize=9)
        axes.set_xlabel("Every seed at the end, and the mean", color=GREY)
        axes.set_ylabel(textwrap.fill(printable(self._headline.label), _LABEL_WIDTH))

    def _draw_arm(
        self, axes: Axes, arm: Arm, at: float, span: float, size: float, unit: float
    ) -> None:
        """A dot of `size` points for each seed, a bar at their mean, and that mean above."""
        values, colour = np.sort(self._values[arm.name]), plots.colour(arm)
        axes.plot(
            at + _swarm(values, height=span * size / 170, width=size / 72 / unit),
            values,
            "o",
            color=colour,
            markersize=size,
            markerfacecolor="white" if self._comparison.is_control(arm) else colour,
            markeredgewidth=0.9,
            alpha=0.85,
            label=plots.label(arm.label),
        )
        if not (row := self._findings.of(arm)) or row.mean is None:
            return
        axes.hlines(values.mean(), at - 0.42, at + 0.42, color=colour, linewidth=2, zorder=3)
        text = f"{values.mean():.{self._headline.digits}f}"
        if self._threshold is not None:
            text = f"{sum(self._findings.values[arm.name].values()) / 100:.0f}/{len(values)}"
        fitting_size = 72 * unit / (0.66 * len(text))
        axes.annotate(
            text,
            (at, 1.02),
            xycoords=axes.get_xaxis_transform(),
            ha="center",
            va="bottom",
            color=colour,
            fontsize=min(10, fitting_size) if fitting_size >= 7 else 7.5,
            rotation=0 if fitting_size >= 7 else 90,
        )

    def _draw_curves(self, axes: Axes) -> None:
        for curve in self._curves:
            mean, colour = curve.scores.mean(axis=0), plots.colour(curve.arm)
            axes.plot(curve.steps, mean, linewidth=1.2 if _is_dashed(curve) else 1.8, **curve.style)
            if any(curve is banded for banded in self._with_bands()):
                error = curve.scores.std(axis=0, ddof=1) / len(curve.seeds) ** 0.5
                low, high = mean - error, mean + error
                axes.fill_between(curve.steps, low, high, color=colour, alpha=0.13, linewidth=0)
        self._draw_rules(axes, has_floor=True)
        axes.set_xlabel("Training step", color=GREY)
        axes.set_ylabel(textwrap.fill(printable(self._curve_label), _LABEL_WIDTH))
        scale_steps(axes)

    def _falls_steeply(self) -> bool:
        """As a perplexity does. On a linear axis, its first point would flatten the rest."""
        lowest = min(curve.scores.min() for curve in self._curves)
        has_room = lowest > 0 and (self._floor is None or self._floor > 0)
        return has_room and all(
            curve.scores[:, 0].min() > _STEEP * curve.scores[:, -1].max() for curve in self._curves
        )

    def _with_bands(self) -> list[ArmCurve]:
        solid = [x for x in self._curves if not _is_dashed(x) and len(x.seeds) > 1]
        return solid if len(solid) <= _MOST_BANDS else []

    def _draw_rules(self, axes: Axes, has_floor: bool) -> None:
        axes.grid(axis="y", color="#ececec", linewidth=0.8)
        axes.set_axisbelow(True)
        if has_floor and self._floor is not None:
            axes.axhline(self._floor, color=GREY, linestyle=":", zorder=1)
        if self._threshold is not None:
            axes.axhline(self._threshold, color=GREY, linestyle="-.", linewidth=1, zorder=1)

    def _legend(self) -> list[Line2D]:
        """The controls that have their arms' colours share one entry."""
        remarks = {curve.arm.name: curve.remark for curve in self._curves}
        handles, has_controls = [], False
        for group in self._groups():
            for arm in group:
                remark = remarks.get(arm.label, "")
                if arm.number == group[0].number + plots.COLOUR_COUNT and not remark:
                    has_controls = True
                    continue
                style = plots.line_style(arm)
                style["label"] = plots.label(arm.label) + remark
                style["fillstyle"] = "none" if self._comparison.is_control(arm) else "full"
                handles.append(Line2D([], [], marker="o", markersize=5, **style))
        grey = functools.partial(Line2D, [], [], color=GREY, markersize=5, markerfacecolor="white")
        if has_controls:
            kinds = " or ".join(self._comparison.kinds_of_control)
            label = f"Control ({kinds})" if kinds else "Control"
            handles.append(grey(linestyle="--", marker="o", label=label))
        if self._floor is not None:
            name = printable(self._headline.control_label)
            label = f"{name}: {self._floor:.{self._headline.digits}f}"
            handles.append(grey(linestyle=":", label=label))
        if self._threshold is not None:
            handles.append(grey(linestyle="-.", label=f"Threshold: {self._threshold:g}"))
        return handles

    def _caption(self) -> str:
        findings, sentences = self._findings, []
        if not findings.measure.is_primary:
            sentences.append("This is the first of the exploratory measures.")
        number = "it" if self._threshold is None else "how many seeds reach the threshold"
        items = f", on {findings.items}" if findings.items else ""
        sentences.append(
            f"A dot is one seed{items}. A bar is the mean, and the number gives {number}."
        )
        if self._curves:
            bands = ", with one standard error shaded" if self._with_bands() else ""
            items = self._curves[0].last_points[0].items
            other = f", on {items}" if items and items != findings.items else ""
            sentences.append(f"The curves are means over seeds{other}{bands}.")
        apart = [
            self._comparison.arm(r.arm).label for r in findings.rows if r.verdict == INCOMPARABLE
        ]
        if apart:
            sentences.append(f"Not comparable with the baseline: {', '.join(apart)}.")
        return " ".join(sentences)


def _is_dashed(curve: ArmCurve) -> bool:
    return curve.arm.number >= plots.COLOUR_COUNT


def _swarm(values: np.ndarray, height: float, width: float) -> np.ndarray:
    """For sorted values, how far sideways each dot moves, so that close ones stand in a row."""
    rows: list[list[float]] = []
    for value in values:
        if not rows or value - rows[-1][0] > height:
            rows.append([])
        rows[-1].append(value)
    return np.concatenate(
        [(np.arange(len(row)) - (len(row) - 1) / 2) * min(width, 0.85 / len(row)) for row in rows]
    )


def _align(seeds: Axes, curves: Axes) -> bool:
    """Gives both panels one scale, unless that would flatten the seeds. Says if it did."""
    limits = [*seeds.get_ylim(), *curves.get_ylim()]
    if np.ptp(limits) > 2 * np.ptp(seeds.get_ylim()):
        return False
    for axes in (seeds, curves):
        axes.set_ylim(min(limits), max(limits))
    return True


def _use_log_scale(axes: Axes) -> None:
    """With plain numbers, since our figures do not typeset formulas."""
    axes.set_yscale("log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.yaxis.set_minor_locator(NullLocator())


def _add_legend(figure: Figure | SubFigure, handles: Sequence[Line2D]) -> None:
    """In as few rows as fit."""
    letters = [len(str(handle.get_label())) + 7 for handle in handles]  # with its line's
    room = _LETTERS_IN_AN_INCH * figure.bbox.width / figure.dpi
    rows = 1
    while rows < len(letters):
        if sum(max(letters[n : n + rows]) for n in range(0, len(letters), rows)) <= room:
            break
        rows += 1
    figure.legend(handles=handles, loc="outside lower center", ncols=-(-len(handles) // rows))
