"""Drawing the loss and the probes over training, with their onsets."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from syntaxjax.errors import UserError
from syntaxjax.probes import plots
from syntaxjax.probes.base import Headline
from syntaxjax.probes.dynamics.onsets import onsets_in
from syntaxjax.probes.plots import GREY, Plot, PlotOrTable
from syntaxjax.probes.records import HELD_OUT_LOSS, History, ProbeRecord
from syntaxjax.probes.results import Result
from syntaxjax.probes.table_formats import Table

_LONGEST_LINEAR_RUN = 1000


class ArmHistories(NamedTuple):
    """What was measured over time: on an arm's runs, or on a published series without a seed."""

    name: str
    number: int  # decides its colour
    by_seed: Mapping[int | None, History]
    finals: Sequence[ProbeRecord] = ()  # the results on each run's last weights
    is_uniform: bool = True  # whether a mean over its seeds means something


def curves_and_onsets(arms: Sequence[ArmHistories], axis: str) -> Iterator[PlotOrTable]:
    runs = {(arm.name, seed): history for arm in arms for seed, history in arm.by_seed.items()}
    onsets = {run: _clear_onsets(history) for run, history in runs.items()}
    for probe, headline in headlines_in(runs.values()).items():
        if plot := _plot(probe, headline, arms, onsets, axis):
            yield plot
    rows = [
        [arm, seed, name.replace("_", " "), onset["step"], *onset["between"], onset["window"]]
        for (arm, seed), of_run in onsets.items()
        for name, onset in of_run.items()
    ]
    if rows:
        caption = (
            "Clear onsets: where a curve bends most sharply, by more than noise would. Each is "
            "only known to lie between its measured neighbours. Other curves have none."
        )
        columns = ["Arm", "Seed", "Onset", "Step", "After", "Before", "Window"]
        yield Table("onsets", caption, columns, rows)


def headlines_in(histories: Iterable[History]) -> dict[str, Headline]:
    """By probe, in the report's order."""
    latest = {point.probe: point for history in histories for point in history.points}
    ranked = sorted(latest.values(), key=lambda point: (point.probe != HELD_OUT_LOSS, point.rank))
    return {point.probe: point.headline for point in ranked if point.headline}


def _clear_onsets(history: History) -> dict[str, Result]:
    try:
        result = onsets_in(history)
    except UserError:  # too few points
        return {}
    window = {"window": result["window"]}
    return {name: onset | window for name, onset in result["onsets"].items() if onset["clear"]}


def _ranked_series(arms: Sequence[ArmHistories], probe: str) -> list[str]:
    """The series with the most points first. Of two as long, the later is first."""
    points = collections.Counter[str]()
    for arm in arms:
        for history in arm.by_seed.values():
            for series, curve in reversed(history.curves(probe).items()):
                points[series] += len(curve)
    return [series for series, _ in points.most_common()]


def _plot(
    probe: str,
    headline: Headline,
    arms: Sequence[ArmHistories],
    onsets: Mapping[tuple[str, int | None], dict[str, Result]],
    axis: str,
) -> Plot | None:
    """For each arm, the mean and the range over seeds of its commonest series."""
    ranked, axes = _ranked_series(arms, probe), plots.new_axes(axis, headline.label, 4)
    counts, last_points, has_onset, has_other_series = [], [], False, False
    for arm in arms:
        by_seed = {seed: history.curves(probe) for seed, history in arm.by_seed.items()}
        series = [name for name in ranked if any(name in curves for curves in by_seed.values())]
        if not series or not arm.is_uniform:
            continue
        drawn = {seed: curves[series[0]] for seed, curves in by_seed.items() if series[0] in curves}
        if not (steps := sorted(set.intersection(*map(set, drawn.values())))):
            continue
        counts.append(f"{arm.name} {len(drawn)}")
        has_other_series |= len(series) > 1
        scores = np.array([[curve[step].score for step in steps] for curve in drawn.values()])
        style = plots.line_style(arm)
        style["label"] += "" if series[0] == ranked[0] else " (other data)"
        colour = style["color"]
        axes.plot(steps, scores.mean(axis=0), marker="." if len(steps) < 8 else "", **style)
        axes.fill_between(steps, scores.min(0), scores.max(0), color=colour, alpha=0.15, lw=0)
        for seed, of_seed in zip(drawn, scores, strict=True):
            if onset := onsets[arm.name, seed].get(headline.onset):
                at, has_onset = onset["step"], True
                axes.plot(at, np.interp(at, steps, of_seed), "D", color=colour, mec="white")
        last_points += [curve[steps[-1]] for curve in drawn.values()]
    if not last_points:
        return None
    floors = {point.control_score for point in last_points}
    if len(floors) == 1 and (floor := floors.pop()) is not None:
        label = plots.label(headline.control_key.replace("_", " "))
        axes.axhline(floor, color=GREY, linestyle=":", label=label)
    _scale_steps(axes)
    plots.add_legend(axes)

    caption = [f"{headline.label}: the mean and the range over seeds."]
    if any(seed is not None for arm in arms for seed in arm.by_seed):
        caption.append(f"Seeds drawn: {', '.join(counts)}.")
    if count := last_points[0].values.get(headline.trials):
        caption.append(f"Each point is of {count:,} {headline.trials}.")
    if partial := last_points[0].values.get("partial"):
        caption.append(f"{partial}.")
    if has_onset:
        caption.append("A diamond is one seed's onset.")
    finals = [final for arm in arms for final in arm.finals if final.probe == probe]
    settings = [record.inputs.settings for record in (*last_points, *finals)]
    if len({(of_one.get("source"), of_one.get("version", 1)) for of_one in settings}) > 1:
        caption.append("The probe's code has changed since some of these points were measured.")
    if has_other_series:
        caption.append("Points that were measured on other data, or otherwise, are left out.")
    name = "loss" if probe == HELD_OUT_LOSS else probe
    return Plot(f"{name}_over_time", " ".join(caption), axes)


def _scale_steps(axes: Axes) -> None:
    """Onsets come early, so a long run gets a logarithmic axis, if it was measured early."""
    last, first_after_start = axes.dataLim.x1, axes.dataLim.minposx
    if last > _LONGEST_LINEAR_RUN and first_after_start <= last / 20:
        linear = 10 ** int(np.log10(last / 20))
        axes.set_xscale("symlog", linthresh=linear, linscale=0.5, subs=range(2, 10))
        axes.set_xlabel(f"{axes.get_xlabel()} (logarithmic from {_short(linear)})")
    axes.set_xlim(0, max(last, 1))
    axes.xaxis.set_major_formatter(lambda x, _: _short(x))


def _short(number: float) -> str:
    return f"{number / 1e6:,g}M" if number >= 1e6 else f"{number:,.0f}"
