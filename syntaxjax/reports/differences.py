"""For each measure, a figure that ranks the arms by their difference from the baseline."""

from collections.abc import Iterator, Sequence
from typing import Any

from matplotlib.axes import Axes

from syntaxjax.probes.reporting import exhibits
from syntaxjax.probes.reporting.exhibits import GREY, Plot
from syntaxjax.reports.arms import Arm, Comparison
from syntaxjax.reports.summary import Difference, Findings

SUFFIX = "_against_baseline"
_CONTROL_SHIFT = 0.3  # of a row


def difference_plots(comparison: Comparison, found: Sequence[Findings]) -> Iterator[Plot]:
    """A measure needs an interval to get one, and so two seeds."""
    for measure, rows, _ in found:
        by_arm = {row.arm: row for row in rows if row.low is not None}
        if not by_arm:
            continue
        pairs = [two for two in comparison.controls() if all(arm.name in by_arm for arm in two)]
        controls = {control.name for _, control in pairs}
        arms = [arm for arm in comparison.arms if arm.name in by_arm.keys() - controls]
        arms.sort(key=lambda arm: -(by_arm[arm.name].difference or 0))

        axes = exhibits.new_axes(f"{measure.name},\nminus the baseline's", "", 1.2 + len(arms) / 2)
        axes.axvline(0, color=GREY, linewidth=1)
        for place, arm in enumerate(arms):
            own = [control for true, control in pairs if true is arm]
            _draw(axes, by_arm[arm.name], place, arm)
            for number, control in enumerate(own, start=1):
                below = place + _CONTROL_SHIFT * number / len(own)
                _draw(axes, by_arm[control.name], below, arm, markerfacecolor="white")
        axes.set_yticks(range(len(arms)), [exhibits.label(arm.label) for arm in arms])
        axes.set_ylim(len(arms) - 0.4, -0.5)

        caption = f"{measure.name}: the mean difference from the baseline, with its 95% interval."
        if controls:
            caption += " A hollow point is the control of the arm above it."
        if any(row.caveat for row in by_arm.values()):
            caption += " Some arms were trained or scored otherwise, as their verdicts say."
        yield Plot(measure.key + SUFFIX, caption, axes)


def _draw(axes: Axes, row: Difference, at: float, arm: Arm, **style: Any) -> None:
    assert row.difference is not None and row.low is not None and row.high is not None
    axes.hlines(at, row.low, row.high, color=exhibits.colour(arm), linewidth=1.2)
    axes.plot(row.difference, at, "o", color=exhibits.colour(arm), **style)
