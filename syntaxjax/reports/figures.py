"""A report's figures: all of them by section, or one on a user's own axes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes

from syntaxjax.config.catalogue import Catalogue, References
from syntaxjax.config.user_code import code_as_loaded, explained
from syntaxjax.corpus.readers.files import Paths
from syntaxjax.errors import UserError, require_choice
from syntaxjax.evaluation.request import Asked
from syntaxjax.probes.base import Probe
from syntaxjax.probes.reporting import exhibits
from syntaxjax.probes.reporting.exhibits import Exhibit, Panels, Plot
from syntaxjax.reports import differences
from syntaxjax.reports.arms import Comparison, collect
from syntaxjax.reports.over_time import over_time
from syntaxjax.reports.summary import all_findings
from syntaxjax.studies.design import require_labels

_OWN_ENDINGS = ("_over_time", differences.SUFFIX)
_OWN_TABLES = ("summary", "onsets", "arms", "runs", "results", "controls", "curves", "drawn_points")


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
        figure: Its name, which stands under it in the report, such as `uas_over_time`.
        axes: Where to draw; by default on a new figure.
        baseline: An arm's name; by default the first.
        labels: By arm, what the legend calls it.
        components: Files of your own probes, for their figures.
    """
    require_labels(labels or {})
    with code_as_loaded():
        comparison = collect(runs, baseline, Asked(), components, labels)

    def plots(panels: Panels) -> dict[str, Plot]:
        with panels.in_use(), matplotlib.rc_context(exhibits.AS_TEXT):
            sections = figures_by_section(comparison, Catalogue(components))
        return {x.name: x for each in sections.values() for x in each if isinstance(x, Plot)}

    # A probe draws all its figures in one go. A first pass finds which of the panels is wanted.
    found = plots(first := Panels())
    require_choice("The figure", figure, found)
    if axes is None:
        return found[figure].axes
    if found[figure].axes not in first.made:
        raise UserError(f"The probe that draws {figure} makes its own axes. Pass none.")
    return plots(Panels({first.made.index(found[figure].axes): axes}))[figure].axes


def figures_by_section(comparison: Comparison, catalogue: Catalogue) -> dict[str, list[Exhibit]]:
    own: dict[str, list[Exhibit]] = {
        "The arms in order": list(
            differences.difference_plots(comparison, all_findings(comparison))
        ),
        "Over training": list(over_time(comparison.arms)),
    }
    return own | _of_probes(comparison, catalogue)


def drawn_points(shown: Sequence[Exhibit]) -> Iterator[list[Any]]:
    """A header, and a row for each point of each named line."""
    yield ["figure", "line", "x_label", "x", "y_label", "y"]
    for plot in (each for each in shown if isinstance(each, Plot)):
        axes = plot.axes
        for line in exhibits.named_lines(axes):
            if line.get_transform() is axes.transData:  # and not a rule across the panel
                for x, y in np.asarray(line.get_xydata()).tolist():
                    yield [plot.name, line.get_label(), axes.get_xlabel(), x, axes.get_ylabel(), y]


def _of_probes(comparison: Comparison, catalogue: Catalogue) -> dict[str, list[Exhibit]]:
    """Each probe's own figures, by section."""
    sections: dict[str, list[Exhibit]] = {}
    names = set()
    for probe in catalogue.all(Probe):
        arms = [found for arm in comparison.arms if (found := arm.results_of(probe.name))]
        with explained():
            drawn = list(probe().figures(arms)) if arms else []
        for exhibit in drawn:
            is_ours = exhibit.name.endswith(_OWN_ENDINGS) or exhibit.name in _OWN_TABLES
            if is_ours or exhibit.name in names or not re.fullmatch(r"[\w+-]+", exhibit.name):
                raise UserError(
                    f"The probe {probe.name} calls a figure {exhibit.name!r}. Use a name of "
                    "letters, digits and underscores that no other figure has."
                )
            names.add(exhibit.name)
            sections.setdefault(probe.section, []).append(exhibit)
    return sections
