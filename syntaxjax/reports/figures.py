"""A report's figures: all of them by section, or one on a user's own axes."""

import dataclasses
import itertools
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes

from syntaxjax.config.catalogue import Catalogue, References
from syntaxjax.config.user_code import code_as_loaded, explained
from syntaxjax.corpus.readers.files import Paths
from syntaxjax.errors import UserError, require_choice
from syntaxjax.evaluation.curves import (
    Tracked,
    curve_plot,
    curves_and_onsets,
    tracked_measures,
    tracked_terms,
)
from syntaxjax.evaluation.request import Request
from syntaxjax.probes import plots
from syntaxjax.probes.base import Probe
from syntaxjax.probes.plots import GREY, Panels, Plot, PlotOrTable
from syntaxjax.probes.table_formats import Cell
from syntaxjax.reports.arms import Arm, Comparison, collect
from syntaxjax.reports.primary_figure import NARROW, PRIMARY, PrimaryFigure, leading_findings
from syntaxjax.reports.summary import Difference, Findings, all_findings
from syntaxjax.reports.tidy import tidy_table

_CONTROL_SHIFT = 0.3  # of a row
_AGAINST_BASELINE = "_against_baseline"
_OWN_ENDINGS = ("_over_time", _AGAINST_BASELINE)
_OWN_TABLES = ("summary", "onsets", "arms", "runs", "results", "controls", "curves", "drawn_points")
_OWN_NAMES = (*_OWN_TABLES, "search", PRIMARY, NARROW)
_STEPS = "Training step"


def draw(
    runs: Paths,
    figure: str,
    axes: Axes | None = None,
    *,
    baseline: str | None = None,
    labels: Mapping[str, str] | None = None,
    components: References = (),
) -> Axes:
    """Draws one of a report's figures on your own Matplotlib axes, and returns them.

    Args:
        runs: Studies' folders and runs, as for `report`.
        figure: Its name, which stands under it in the report, such as `uas_over_time`. Of
            `primary`, your own axes get the panel of seeds.
        axes: Where to draw; by default on a new figure.
        baseline: An arm's name; by default the first.
        labels: By arm, what the legend calls it.
        components: Files of your own probes, for their figures.
    """
    with code_as_loaded():
        comparison = collect(runs, baseline, Request(), components, labels)
    findings = all_findings(tidy_table(comparison), comparison)
    if figure in (PRIMARY, NARROW) and (leading := leading_findings(findings)):
        with matplotlib.rc_context(plots.AS_TEXT):
            primary = PrimaryFigure(comparison, leading)
            if axes is None:
                return primary.plot(is_narrow=figure == NARROW).axes
            primary.draw_seeds(axes)
            return axes

    def plots_on(panels: Panels) -> dict[str, Plot]:
        with panels.in_use(), matplotlib.rc_context(plots.AS_TEXT):
            sections = figures_by_section(comparison, Catalogue(components))
            shown = [*itertools.chain(*sections.values()), *difference_plots(comparison, findings)]
        return {plot.name: plot for plot in shown if isinstance(plot, Plot)}

    # A probe draws all its figures in one go. A first pass finds which of the panels is wanted.
    first_pass = Panels()
    by_name = plots_on(first_pass)
    require_choice("The figure", figure, [PRIMARY, *by_name] if findings else by_name)
    if axes is None:
        return by_name[figure].axes
    if by_name[figure].axes not in first_pass.made:
        raise UserError(f"The probe that draws {figure} makes its own axes. Pass none.")
    return plots_on(Panels({first_pass.made.index(by_name[figure].axes): axes}))[figure].axes


def figures_by_section(
    comparison: Comparison, catalogue: Catalogue
) -> dict[str, list[PlotOrTable]]:
    arms = [arm.histories for arm in comparison.arms]
    measures, terms = all_tracked(comparison, catalogue)
    return {
        "Over training": list(curves_and_onsets(arms, _STEPS, measures)),
        "What the losses logged": [
            plot for term in terms if (plot := curve_plot(term, arms, onsets={}, axis=_STEPS))
        ],
        **_of_probes(comparison, catalogue),
    }


def all_tracked(
    comparison: Comparison, catalogue: Catalogue
) -> tuple[list[Tracked], list[Tracked]]:
    """The measures that have curves, and what the losses logged."""
    histories = [measured.history for _, measured in comparison.runs()]
    measures = tracked_measures(histories, catalogue, comparison.named_measures)
    return measures, tracked_terms(histories)


def drawn_points(shown: Sequence[PlotOrTable]) -> Iterator[list[Cell]]:
    """A header, and a row for each point of each named line."""
    yield ["figure", "line", "x_label", "x", "y_label", "y"]
    for plot in (item for item in shown if isinstance(item, Plot)):
        axes = plot.axes
        x_label, y_label = (" ".join(x.split()) for x in (axes.get_xlabel(), axes.get_ylabel()))
        for line in plots.named_lines(axes):
            if line.get_transform() is axes.transData:  # and not a rule across the panel
                label = str(line.get_label())
                for x, y in np.asarray(line.get_xydata()).tolist():
                    yield [plot.name, label, x_label, x, y_label, y]


def difference_plots(comparison: Comparison, findings: Sequence[Findings]) -> Iterator[Plot]:
    """For each measure with intervals, the arms in order of their difference from the baseline.

    They are files for a paper. The page has the same numbers as tables.
    """
    for measure, rows, *_ in findings:
        by_arm = {row.arm: row for row in rows if row.low is not None}
        if not by_arm:
            continue
        pairs = [pair for pair in comparison.controls if all(arm.name in by_arm for arm in pair)]
        controls = {control.name for _, control in pairs}
        arms = [arm for arm in comparison.arms if arm.name in by_arm.keys() - controls]
        arms.sort(key=lambda arm: -(by_arm[arm.name].difference or 0))

        x_label = f"{textwrap.fill(measure.name, 44)},\nminus the baseline's"
        axes = plots.new_axes(x_label, "", 1.2 + len(arms) / 2)
        axes.axvline(0, color=GREY, linewidth=1)
        axes.locator_params(axis="x", nbins=4)  # the labels of small differences are long
        for place, arm in enumerate(arms):
            of_arm = [control for true, control in pairs if true is arm]
            _draw_interval(axes, by_arm[arm.name], place, arm)
            for number, control in enumerate(of_arm, start=1):
                below = place + _CONTROL_SHIFT * number / len(of_arm)
                _draw_interval(axes, by_arm[control.name], below, arm, markerfacecolor="white")
        axes.set_yticks(range(len(arms)), [plots.label(arm.label) for arm in arms])
        axes.set_ylim(len(arms) - 0.4, -0.5)

        caption = f"{measure.name}: the mean difference from the baseline, with its 95% interval."
        if any(row.missing for row in by_arm.values()):
            caption += " Some arms lack seeds, as the summary says."
        if controls:
            caption += " A hollow point is the control of the arm above it."
        if any(row.caveat for row in by_arm.values()):
            caption += " Some arms were trained or scored otherwise, as their verdicts say."
        yield Plot(measure.file_name + _AGAINST_BASELINE, caption, axes)


def _draw_interval(axes: Axes, row: Difference, at: float, arm: Arm, **style: Any) -> None:
    assert row.difference is not None and row.low is not None and row.high is not None
    axes.hlines(at, row.low, row.high, color=plots.colour(arm), linewidth=1.2)
    axes.plot(row.difference, at, "o", color=plots.colour(arm), **style)


def _of_probes(comparison: Comparison, catalogue: Catalogue) -> dict[str, list[PlotOrTable]]:
    """Each probe's own figures, by section."""
    sections: dict[str, list[PlotOrTable]] = {}
    names = set()
    for probe in catalogue.all(Probe):
        arms = [results for arm in comparison.arms if (results := arm.results_of(probe.name))]
        with explained():
            drawn = list(probe().figures(arms)) if arms else []
        for item in drawn:
            is_ours = item.name.endswith(_OWN_ENDINGS) or item.name in _OWN_NAMES
            if is_ours or item.name in names or not re.fullmatch(r"[\w+-]+", item.name):
                raise UserError(
                    f"The probe {probe.name} calls a figure {item.name!r}. Use a name of "
                    "letters, digits and underscores that no other figure has."
                )
            names.add(item.name)
            counted = _with_seeds(item, {arm.name: len(arm.results) for arm in arms}, comparison)
            sections.setdefault(probe.section, []).append(counted)
    return sections


def _with_seeds(item: PlotOrTable, seeds: dict[str, int], comparison: Comparison) -> PlotOrTable:
    """Says how many `seeds` of each arm, by its label, a probe's figure or table was made from."""
    phrases, counts = [], set()
    for arm in (*comparison.arms, *comparison.without_runs):
        count, planned = seeds.get(arm.label, 0), len(arm.runs) + len(arm.absent)
        phrases.append(f"{arm.label} {count}" + (f" of {planned}" if count < planned else ""))
        counts |= {count, planned}
    said = f"{counts.pop()} of each arm" if len(counts) == 1 else ", ".join(phrases)
    caption = f"{item.caption} Seeds measured: {said}."
    return dataclasses.replace(item, caption=caption)
