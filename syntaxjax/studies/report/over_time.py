"""The loss and the probes during training, with their onsets."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import StrMethodFormatter

from syntaxjax.errors import UserError
from syntaxjax.probes.onsets import WINDOWS_IN_A_RUN, onsets
from syntaxjax.probes.tracking import PROBES
from syntaxjax.studies.report import exhibits
from syntaxjax.studies.report.arms import Arm, Member
from syntaxjax.studies.report.exhibits import GREY, Exhibit, Plot, Table


class Curve(NamedTuple):
    probe: str | None
    key: str
    label: str
    scale: int = 1
    onset: str = ""
    floor: tuple[str, str] = ("", "")  # its key and its name


_CURVES = [
    Curve(None, "dev_cross_entropy", "Held-out cross-entropy (nats)", 1, "alternative_strategy"),
    Curve("uas", "uas", "Attention UAS (%)", 100, "structure", ("offset_floor", "fixed offsets")),
    Curve(
        "pairs", "accuracy", "Minimal-pair accuracy (%)", 100, "capability", ("chance", "chance")
    ),
    Curve("frequency_bias", "bias", "Frequency bias (points)", 100),
    Curve("anisotropy", "anisotropy", "Anisotropy (x 100)", 100),
    Curve("frequency_direction", "held_out_pearson", "Frequency direction (held-out r)"),
]
_CURVES += [
    Curve(name, probe.headline, f"{name}: {probe.headline}".replace("_", " "))
    for name, probe in PROBES.items()
    if name not in [curve.probe for curve in _CURVES]
]
_LONGEST_LINEAR_RUN = 1000


def over_time(arms: Sequence[Arm]) -> Iterator[Exhibit]:
    found = {(arm.name, m.seed): _onsets(m) for arm in arms for m in arm.members}
    for curve in _CURVES:
        if plot := _plot(curve, arms, found):
            yield plot
    rows = [
        [arm, seed, name.replace("_", " "), onset["step"], *onset["between"], onset["window"]]
        for (arm, seed), of_run in found.items()
        for name, onset in of_run.items()
    ]
    if rows:
        caption = (
            "Clear onsets: where a curve bends most sharply, by more than noise would. Each is "
            "only known to lie between its measured neighbours. Other curves have none."
        )
        columns = ["Arm", "Seed", "Onset", "Step", "After", "Before", "Window"]
        yield Table("onsets", caption, columns, rows)


def _onsets(member: Member) -> dict[str, Any]:
    """A window narrower than the probes' spacing would see only interpolation, and miss a bend."""
    gaps = np.diff(sorted({0, member.step, *(r["step"] for r in member.records if "probe" in r)}))
    window = max(member.step // WINDOWS_IN_A_RUN, int(2 * np.median(gaps)) if len(gaps) else 1)
    with contextlib.suppress(UserError):  # too few points
        found = onsets(member.run.path, window=window)["onsets"]
        return {
            curve.onset: onset | {"window": window}
            for curve in _CURVES
            if (onset := found.get(curve.onset))
            and onset["clear"]
            and _reaches_new_ground(curve, member, onset["step"], window)
        }
    return {}


def _reaches_new_ground(curve: Curve, member: Member, step: int, window: int) -> bool:
    """A recovery from a dip bends too, and is no onset."""
    records = max(_series(curve, member).values(), key=len)
    steps = np.array(sorted(records))
    values = np.array([records[n][curve.key] for n in steps]) * (1 if curve.probe else -1)
    now, later = np.interp([step, step + window], steps, values)
    return bool(later - values[steps <= step].max() > (later - now) / 2)


def _series(curve: Curve, member: Member) -> dict[Any, dict[int, dict[str, Any]]]:
    """Records by what they were measured on, and by step."""
    series: dict[Any, dict[int, dict[str, Any]]] = collections.defaultdict(dict)
    for record in member.records:
        if record.get("probe") == curve.probe and record.get(curve.key) is not None:
            series[record.get("series")][record["step"]] = record
    return series


def _plot(curve: Curve, arms: Sequence[Arm], found: dict[tuple[str, int], Any]) -> Plot | None:
    series = {(arm.name, m.seed): _series(curve, m) for arm in arms for m in arm.members}
    points = collections.Counter[Any]()
    for of_run in series.values():
        points.update({name: len(records) for name, records in of_run.items()})
    if not points:
        return None
    chosen = points.most_common(1)[0][0]
    axes, floors = exhibits.new_axes("Training step", curve.label, 4.0), []
    marked = False
    for arm in arms:
        runs = {m.seed: each for m in arm.members if (each := series[arm.name, m.seed].get(chosen))}
        if not runs or not (steps := sorted(set.intersection(*map(set, runs.values())))):
            continue
        values = curve.scale * np.array([[r[n][curve.key] for n in steps] for r in runs.values()])
        style = exhibits.line_style(arm)
        axes.plot(steps, values.mean(axis=0), marker="." if len(steps) < 8 else "", **style)
        axes.fill_between(
            steps, values.min(0), values.max(0), color=style["color"], alpha=0.15, lw=0
        )
        for seed, own in zip(runs, values, strict=True):
            if onset := found[arm.name, seed].get(curve.onset):
                at, marked = onset["step"], True
                axes.plot(at, np.interp(at, steps, own), "D", color=style["color"], mec="white")
        floors += [run[steps[-1]].get(curve.floor[0]) for run in runs.values()]
    if not floors:
        return None
    if len(set(floors)) == 1 and floors[0] is not None:
        axes.axhline(curve.scale * floors[0], color=GREY, linestyle=":", label=curve.floor[1])
    _scale_steps(axes)
    exhibits.add_legend(axes)
    caption = f"{curve.label}: the mean and the range over seeds."
    sample = next(r for each in series.values() for r in each.get(chosen, {}).values())
    for unit in ("words", "pairs"):
        caption += f" Each point is of {sample[unit]:,} {unit}." if unit in sample else ""
    caption += " A diamond is one seed's onset." * marked
    caption += " What was measured on other data is left out." * (len(points) > 1)
    return Plot(f"{curve.probe or 'loss'}_over_time", caption, axes)


def _scale_steps(axes: Axes) -> None:
    """Onsets come early, so a long run gets a logarithmic axis."""
    last = axes.dataLim.x1
    if last > _LONGEST_LINEAR_RUN:
        linear = 10 ** int(np.log10(last / 20))
        axes.set_xscale("symlog", linthresh=linear, linscale=0.5, subs=range(2, 10))
        axes.set_xlabel(f"Training step (logarithmic from {linear:,})")
    axes.set_xlim(0, last)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
