"""The loss and the probes during training, with their onsets."""

import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes

from syntaxjax.errors import UserError
from syntaxjax.probes.base import Headline
from syntaxjax.probes.dynamics.onsets import LOSS_ONSET, curves_in, onsets_in
from syntaxjax.probes.reporting import exhibits
from syntaxjax.probes.reporting.exhibits import GREY, Exhibit, Plot, Table
from syntaxjax.probes.results import headline_of
from syntaxjax.reports.arms import Arm

_LOSS = Headline("dev_cross_entropy", "Held-out cross-entropy (nats)", control="", onset=LOSS_ONSET)
_LONGEST_LINEAR_RUN = 1000

#: By arm and seed: a run's records of one curve, by series and step.
_Series = dict[tuple[str, int | None], dict[Any, dict[int, Mapping[str, Any]]]]


class Course(NamedTuple):
    """What was measured over time: on an arm's runs, or on a published series without a seed."""

    name: str
    number: int  # decides its colour
    records: Mapping[int | None, Sequence[Mapping[str, Any]]]  # by seed
    finals: Sequence[Mapping[str, Any]] = ()  # the results on each run's last weights
    is_uniform: bool = True  # whether a mean over its seeds means something


def over_time(arms: Sequence[Arm]) -> Iterator[Exhibit]:
    courses = []
    for arm in arms:
        finals = [result for member in arm.members for result in member.final.results.values()]
        records: Any = {member.seed: member.records for member in arm.members}
        courses.append(Course(arm.label, arm.number, records, finals, arm.is_uniform))
    return curves_and_onsets(courses, "Training step")


def curves_and_onsets(arms: Sequence[Course], axis: str) -> Iterator[Exhibit]:
    runs = {(arm.name, seed): records for arm in arms for seed, records in arm.records.items()}
    found = {run: _clear_onsets(records) for run, records in runs.items()}
    headlines = _headlines(record for records in runs.values() for record in records)
    for name, headline in headlines.items():
        if plot := _plot(name, headline, arms, found, axis):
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


def _headlines(records: Iterable[Mapping[str, Any]]) -> dict[str | None, Headline]:
    """By probe, in the report's order. None stands for the held-out loss."""
    latest = {record["probe"]: record for record in records if "probe" in record}
    declared = {probe: each for probe, r in latest.items() if (each := headline_of(r))}
    headlines: dict[str | None, Headline] = {None: _LOSS}
    for probe in sorted(declared, key=lambda name: declared[name]["rank"]):
        headlines[probe] = Headline(*map(declared[probe].__getitem__, Headline._fields))
    return headlines


def curve_points(arms: Sequence[Arm]) -> Iterator[list[Any]]:
    """A header, and a row for each run, measure and step. Points of one `series` are comparable."""
    yield ["arm", "label", "seed", "measure", "series", "step", "value"]
    for arm in arms:
        for member in arm.members:
            for probe, headline in _headlines(member.records).items():
                for series, curve in curves_in(member.records, probe, headline.key).items():
                    first = [arm.name, arm.label, member.seed, headline.label, series]
                    for step in sorted(curve):
                        yield [*first, step, headline.scale * curve[step][headline.key]]


def _clear_onsets(records: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    try:
        found = onsets_in(records)
    except UserError:  # too few points
        return {}
    window = {"window": found["window"]}
    return {name: onset | window for name, onset in found["onsets"].items() if onset["clear"]}


def _commonest(series: Iterable[Mapping[Any, Mapping[int, Any]]]) -> list[Any]:
    """The series with the most points first. Of two as long, the later is first."""
    points = collections.Counter[Any]()
    for of_run in series:
        points.update({name: len(records) for name, records in reversed(list(of_run.items()))})
    return [name for name, _ in points.most_common()]


def _plot(
    probe: str | None,
    headline: Headline,
    arms: Sequence[Course],
    onsets: Mapping[Any, Any],
    axis: str,
) -> Plot | None:
    series: _Series = {
        (arm.name, seed): curves_in(records, probe, headline.key)
        for arm in arms
        for seed, records in arm.records.items()
    }
    ranked, axes = (
        _commonest(series.values()),
        exhibits.new_axes(axis, headline.label, 4),
    )
    last_records, is_marked, is_partial = [], False, False
    for arm in arms:
        own = {seed: series[arm.name, seed] for seed in arm.records}
        names = [name for name in ranked if any(name in each for each in own.values())]
        if not names or not arm.is_uniform:
            continue
        runs = {seed: each[names[0]] for seed, each in own.items() if names[0] in each}
        if not (steps := sorted(set.intersection(*map(set, runs.values())))):
            continue
        is_partial |= len(names) > 1
        values = np.array([[run[n][headline.key] for n in steps] for run in runs.values()])
        values = headline.scale * values
        style = exhibits.line_style(arm)
        style["label"] += "" if names[0] == ranked[0] else " (other data)"
        axes.plot(steps, values.mean(axis=0), marker="." if len(steps) < 8 else "", **style)
        axes.fill_between(
            steps, values.min(0), values.max(0), color=style["color"], alpha=0.15, lw=0
        )
        for seed, curve in zip(runs, values, strict=True):
            if onset := onsets[arm.name, seed].get(headline.onset):
                at, is_marked = onset["step"], True
                axes.plot(at, np.interp(at, steps, curve), "D", color=style["color"], mec="white")
        last_records += [run[steps[-1]] for run in runs.values()]
    if not last_records:
        return None
    floors = {record.get(headline.control_key) for record in last_records}
    if len(floors) == 1 and (floor := floors.pop()) is not None:
        label = exhibits.label(headline.control_key.replace("_", " "))
        axes.axhline(headline.scale * floor, color=GREY, linestyle=":", label=label)
    _scale_steps(axes)
    exhibits.add_legend(axes)
    caption = [f"{headline.label}: the mean and the range over seeds."]
    if count := last_records[0].get(headline.trials):
        caption.append(f"Each point is of {count:,} {headline.trials}.")
    if partial := last_records[0].get("partial"):
        caption.append(f"{partial}.")
    if is_marked:
        caption.append("A diamond is one seed's onset.")
    finals = [each for arm in arms for each in arm.finals if each["probe"] == probe]
    if len({_code_of(record) for record in (*last_records, *finals)}) > 1:
        caption.append("The probe's code has changed since some of these points were measured.")
    if is_partial:
        caption.append("Points that were measured on other data, or otherwise, are left out.")
    return Plot(f"{probe or 'loss'}_over_time", " ".join(caption), axes)


def _code_of(record: Mapping[str, Any]) -> str | None:
    return record["inputs"]["settings"].get("source") if "inputs" in record else None


def _scale_steps(axes: Axes) -> None:
    """Onsets come early, so a long run gets a logarithmic axis, if it was measured early."""
    last, first_after_start = axes.dataLim.x1, axes.dataLim.minposx
    if last > _LONGEST_LINEAR_RUN and first_after_start <= last / 20:
        linear = 10 ** int(np.log10(last / 20))
        axes.set_xscale("symlog", linthresh=linear, linscale=0.5, subs=range(2, 10))
        axes.set_xlabel(f"{axes.get_xlabel()} (logarithmic from {_short(linear)})")
    axes.set_xlim(0, last)
    axes.xaxis.set_major_formatter(lambda x, _: _short(x))


def _short(number: float) -> str:
    return f"{number / 1e6:,g}M" if number >= 1e6 else f"{number:,.0f}"
