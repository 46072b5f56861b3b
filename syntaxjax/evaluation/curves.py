"""Drawing the losses and the probes over training, with the probes' onsets."""

import collections
import functools
import textwrap
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from syntaxjax.config.catalogue import Catalogue
from syntaxjax.errors import UserError
from syntaxjax.evaluation.measures import Measure, measures_of
from syntaxjax.losses.combined import LOGGED
from syntaxjax.probes import plots
from syntaxjax.probes.base import Headline
from syntaxjax.probes.dynamics.onsets import onsets_in
from syntaxjax.probes.plots import GREY, Plot, PlotOrTable
from syntaxjax.probes.records import HELD_OUT_LOSS, History, ProbeRecord
from syntaxjax.probes.results import Result
from syntaxjax.probes.table_formats import Table
from syntaxjax.storage.results import Inputs

_LONGEST_LINEAR_RUN = 1000
_OF_OBJECTIVES = ("cross_entropy", "causal_cross_entropy", "masked_cross_entropy")

#: Points by series and by step. Only one series makes one curve.
Curves = Mapping[str, Mapping[int, ProbeRecord]]
Onsets = Mapping[tuple[str, int | None], Mapping[str, Result]]


class ArmHistories(NamedTuple):
    """What was measured over time: on an arm's runs, or on a published series without a seed."""

    name: str
    number: int  # decides its colour
    by_seed: Mapping[int | None, History]
    finals: Sequence[ProbeRecord] = ()  # the results on each run's last weights
    is_uniform: bool = True  # whether a mean over its seeds means something


class Tracked(NamedTuple):
    """Something that has a curve."""

    file_name: str
    headline: Headline
    curves: Callable[[History], Curves]


class ArmCurve(NamedTuple):
    """An arm's commonest series, at the steps that all its seeds have."""

    arm: ArmHistories
    seeds: list[int | None]
    steps: list[int]
    scores: np.ndarray  # [seeds, steps]
    last_points: list[ProbeRecord]  # by seed
    remark: str  # for a legend, if it was not measured as the other arms' were
    has_other_series: bool

    @property
    def style(self) -> dict[str, Any]:
        style = plots.line_style(self.arm)
        return style | {"label": style["label"] + self.remark}


def curves_and_onsets(
    arms: Sequence[ArmHistories], axis: str, tracked: Sequence[Tracked] | None = None
) -> Iterator[PlotOrTable]:
    """By default, of every headline that they have."""
    runs = {(arm.name, seed): history for arm in arms for seed, history in arm.by_seed.items()}
    onsets = {run: _clear_onsets(history) for run, history in runs.items()}
    for of_one in tracked_measures(runs.values(), Catalogue()) if tracked is None else tracked:
        if plot := curve_plot(of_one, arms, onsets, axis):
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


def tracked_measures(
    histories: Collection[History], catalogue: Catalogue, named: Sequence[Measure] = ()
) -> list[Tracked]:
    """Those of the `named` measures that have points, and then every other headline that has."""
    latest = {point.probe: point for history in histories for point in history.points}
    ranked = sorted(latest.values(), key=lambda point: (point.probe != HELD_OUT_LOSS, point.rank))
    distinct: dict[Measure, Tracked] = {}
    for measure in [*named, *(measure for point in ranked for measure in measures_of(point))]:
        if tracked := tracking(measure, histories, catalogue):
            distinct.setdefault(measure.plotted.quantity, tracked)
    names = plots.file_names(tracked.file_name for tracked in distinct.values())
    return [x._replace(file_name=name) for x, name in zip(distinct.values(), names, strict=True)]


def tracking(
    measure: Measure, histories: Collection[History], catalogue: Catalogue
) -> Tracked | None:
    """None if no history has a point of it."""
    measure = measure.plotted
    curves = functools.partial(measure.curves, catalogue=catalogue)
    every_curve = (curve for history in histories for curve in curves(history).values())
    points = next(every_curve, None)
    if not points or not (headline := points[max(points)].headline):
        return None
    onset = "" if measure.only else headline.onset  # it is found on the whole
    headline = headline._replace(label=measure.shown_as(headline), onset=onset)
    return Tracked(measure.file_name, headline, curves)


def tracked_terms(histories: Collection[History]) -> list[Tracked]:
    """What the further losses logged in training, but for constants, such as a fixed weight."""
    varying: dict[str, None] = {}
    for history in histories:
        lines = [line for line in history.log if "loss" in line]
        for key in dict.fromkeys(key for line in lines for key in line):
            if key not in (*LOGGED, *_OF_OBJECTIVES) and len({x.get(key) for x in lines}) > 1:
                varying[key] = None
    headlines = [Headline(key, f"{key}, on training batches", control="") for key in varying]
    names = plots.file_names(f"logged_{key}" for key in varying)
    return [
        Tracked(name, headline, functools.partial(_logged, headline))
        for name, headline in zip(names, headlines, strict=True)
    ]


def _logged(headline: Headline, history: History) -> Curves:
    inputs = Inputs(weights=None, data={}, probe="", settings={})
    values = {int(line["step"]): line[headline.key] for line in history.log if headline.key in line}
    curve = {
        step: ProbeRecord(step, "", inputs, {headline.key: value}, headline)
        for step, value in values.items()
        if value is not None
    }
    return {"": curve} if curve else {}


def _clear_onsets(history: History) -> dict[str, Result]:
    try:
        result = onsets_in(history)
    except UserError:  # too few points
        return {}
    window = {"window": result["window"]}
    return {name: onset | window for name, onset in result["onsets"].items() if onset["clear"]}


def arm_curves(tracked: Tracked, arms: Sequence[ArmHistories]) -> list[ArmCurve]:
    """Of the arms that have one."""
    of_arms = [{seed: tracked.curves(run) for seed, run in arm.by_seed.items()} for arm in arms]
    points, data = collections.Counter[str](), {}
    for curves in (curves for by_seed in of_arms for curves in by_seed.values()):
        for series, curve in reversed(list(curves.items())):  # of two as long, the later is first
            points[series] += len(curve)
            data[series] = curve[max(curve)].inputs.data
    ranked, drawn = [series for series, _ in points.most_common()], []
    for arm, by_seed in zip(arms, of_arms, strict=True):
        own = [name for name in ranked if any(name in curves for curves in by_seed.values())]
        if not own or not arm.is_uniform:
            continue
        of_seeds = {seed: curves[own[0]] for seed, curves in by_seed.items() if own[0] in curves}
        if not (steps := sorted(set.intersection(*map(set, of_seeds.values())))):
            continue
        scores = np.array([[curve[step].score for step in steps] for curve in of_seeds.values()])
        last_points = [curve[steps[-1]] for curve in of_seeds.values()]
        other = "settings" if data[own[0]] and data[own[0]] == data[ranked[0]] else "data"
        remark = "" if own[0] == ranked[0] else f" (other {other})"
        drawn.append(ArmCurve(arm, [*of_seeds], steps, scores, last_points, remark, len(own) > 1))
    return drawn


def curve_plot(
    tracked: Tracked, arms: Sequence[ArmHistories], onsets: Onsets, axis: str
) -> Plot | None:
    """For each arm, the mean and the range over seeds."""
    headline, has_onset = tracked.headline, False
    if not (drawn := arm_curves(tracked, arms)):
        return None
    axes = plots.new_axes(axis, textwrap.fill(headline.label, 44), 4)
    alpha = min(0.15, 0.4 / len(drawn))  # many ranges overlap
    for curve in drawn:
        steps, scores, colour = curve.steps, curve.scores, plots.colour(curve.arm)
        axes.plot(steps, scores.mean(axis=0), marker="." if len(steps) < 8 else "", **curve.style)
        axes.fill_between(steps, scores.min(0), scores.max(0), color=colour, alpha=alpha, lw=0)
        for seed, of_seed in zip(curve.seeds, scores, strict=True):
            if onset := onsets.get((curve.arm.name, seed), {}).get(headline.onset):
                at, has_onset = onset["step"], True
                axes.plot(at, np.interp(at, steps, of_seed), "D", color=colour, mec="white")
    last_points = [point for curve in drawn for point in curve.last_points]
    floors = {point.control_score for point in last_points}
    if len(floors) == 1 and (floor := floors.pop()) is not None:
        label = plots.label(headline.control_key.replace("_", " "))
        axes.axhline(floor, color=GREY, linestyle=":", label=label)
    scale_steps(axes)
    plots.add_legend(axes)

    caption = [f"{headline.label}: the mean and the range over seeds."]
    if any(seed is not None for arm in arms for seed in arm.by_seed):
        counts = ", ".join(f"{curve.arm.name} {len(curve.seeds)}" for curve in drawn)
        if len(drawn) == len(arms) and len({len(curve.seeds) for curve in drawn}) == 1:
            counts = f"{len(drawn[0].seeds)} of each arm"
        caption.append(f"Seeds drawn: {counts}.")
    if items := last_points[0].items:
        caption.append(f"Each point is of {items}.")
    if partial := last_points[0].values.get("partial"):
        caption.append(f"{partial}.")
    if has_onset:
        caption.append("A diamond is one seed's onset.")
    finals = [final for arm in arms for final in arm.finals if final.probe == last_points[0].probe]
    settings = [record.inputs.settings for record in (*last_points, *finals)]
    if len({(of_one.get("source"), of_one.get("version", 1)) for of_one in settings}) > 1:
        caption.append("The probe's code has changed since some of these points were measured.")
    if any(curve.has_other_series for curve in drawn):
        caption.append("Points that were measured on other data, or otherwise, are left out.")
    return Plot(f"{tracked.file_name}_over_time", " ".join(caption), axes)


def scale_steps(axes: Axes) -> None:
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
