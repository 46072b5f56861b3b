"""All that a report needs of a run: its last weights' results, and curves of the same data."""

import dataclasses
import inspect
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from syntaxjax.config.catalogue import Catalogue
from syntaxjax.errors import UserError
from syntaxjax.evaluation.measurement import LazyModel, Measurement
from syntaxjax.evaluation.request import Request, trackable
from syntaxjax.evaluation.store import ResultStore
from syntaxjax.probes.base import Probe
from syntaxjax.probes.records import (
    PROBES,
    History,
    ProbeRecord,
    dataset_hashes,
    last_measured,
    run_history,
)
from syntaxjax.runs.run import Run
from syntaxjax.storage.records import plain, write_json
from syntaxjax.storage.results import (
    REQUEST,
    REQUEST_VERSION,
    LastMeasured,
    ProbeArguments,
    StoredPairs,
)
from syntaxjax.storage.study_folder import TunedScore

log = logging.getLogger(__name__)

#: A stored result could not say what these arguments of a probe have read or written.
_FOR_EVAL_ONLY = ("figure", "directions", "files", "probe", "pairs_limit")


@dataclasses.dataclass
class MeasuredRun:
    run: Run
    step: int  # that of its last weights
    request: Request  # what it is measured on
    history: History
    arguments: ProbeArguments = dataclasses.field(default_factory=dict)  # those that its arm sets
    results: dict[str, ProbeRecord] = dataclasses.field(default_factory=dict)  # by probe
    missing: dict[str, str] = dataclasses.field(default_factory=dict)  # by probe, the reason
    incomplete_curves: set[str] = dataclasses.field(default_factory=set)  # probes that lost points
    own_pairs: str = ""  # the path of its curves' pairs, if they are meant to be unlike the table's
    tuned: dict[str, TunedScore] = dataclasses.field(default_factory=dict)  # by task

    @property
    def seed(self) -> int:
        return self.run.values["seed"]

    @property
    def words_seen(self) -> float | None:
        words = [line["words_seen"] for line in self.history.log if "words_seen" in line]
        return words[-1] if words else None


def free_arguments(probe: Probe) -> list[str]:
    """Those of its `measure` that an arm can set. The others say which items are measured."""
    of_items = ("data", "limit", "counts", "encoding", "order", "columns", "items", "control")
    _, *names = inspect.signature(probe.measure).parameters
    fixed = (*of_items, *_FOR_EVAL_ONLY, *probe.also_reads, *probe.study_options(1))
    return [name for name in names if name not in fixed]


def study_probes(run: Run, request: Request) -> list[Probe]:
    """Those that are measured on the run's last weights."""
    chosen = []
    for probe_class in run.catalogue.all(Probe):
        probe = probe_class()
        is_wanted = probe.name in request.probes or (
            probe.in_every_study and not request.only_named
        )
        without_default = [kind for kind in probe.required_data if kind in ("pairs", "files")]
        has_data = all(request.names(kind, probe.name) for kind in without_default)
        if is_wanted and has_data and probe.suits(run.values, run.writes_text):
            chosen.append(probe)
    return chosen


def measure_run(
    run: Run,
    request: Request,
    others: Sequence[Path] = (),
    curve_pairs: StoredPairs | None = None,
    arguments: ProbeArguments | None = None,
) -> MeasuredRun:
    """Measures what the run's store lacks, and remembers the request.

    Args:
        run: Without weights, it has only what it was last measured on, whatever the request.
        request: The limit, the pairs, and any further probes.
        others: The runs of the other arms, whose stores may hold its untrained controls.
        curve_pairs: The pairs that its curves are meant to be of, if they are not the request's.
        arguments: Those that its arm gives the probes, for its results and its curves.
    """
    last, store = last_measured(run), ResultStore(run.path / PROBES, run)
    if run.steps:
        step = run.steps[-1]
    elif last:
        step, stored = last["step"], Request.from_record(last["request"])
        request = request if request.digest == stored.digest else stored
    else:
        raise UserError(f"{run.path} has no checkpoint yet.")

    measured = MeasuredRun(run, step, request, run_history(run, step), arguments or {})
    model, other_stores = LazyModel(run, step), [ResultStore(path / PROBES) for path in others]
    for probe in study_probes(run, request):
        try:
            own = measured.arguments.get(probe.name, {})
            options = {**probe.study_options(request.limit or None), **own}
            measurement = Measurement(probe, request, options, control=True)
            measured.results[probe.name] = store.measure_or_load(measurement, model, other_stores)
        except UserError as error:  # such as a dataset without trees
            measured.missing[probe.name] = str(error)
    if last:
        _keep_unmeasurable(measured, model, store, last)
    for reason in dict.fromkeys(measured.missing.values()):
        names = ", ".join(name for name, why in measured.missing.items() if why == reason)
        log.warning("Not measured in %s: %s. %s", run.path, names, reason)

    of_curves = request
    if curve_pairs:
        of_curves = dataclasses.replace(request, **curve_pairs, stored_hash=None)
    measured.own_pairs = curve_pairs["pairs"][0] if curve_pairs and request.pairs else ""
    outdated = _update_curves(measured, of_curves, store, last["outdated"] if last else [])
    _remember(measured, outdated, last, store)
    return measured


def _keep_unmeasurable(
    measured: MeasuredRun, model: LazyModel, store: ResultStore, last: LastMeasured
) -> None:
    """The last report's results stand in, if nothing is known to have changed since.

    That is for a user's probe whose file is not named, and for an earlier release's result that
    cannot be measured again.
    """
    run, request = measured.run, measured.request
    has_code = {probe.name for probe in run.catalogue.of_user(Probe)}
    by_series = {record.series: record for record in store.records if record.step == last["step"]}
    for record in filter(None, map(by_series.get, last["series"].values())):
        name, weights = record.probe, record.inputs.weights
        if "source" in record.inputs.settings and name not in has_code:
            measured.missing[name] = "It must be measured again. Name its file in `components`."
        elif name not in measured.missing or not is_of_earlier_release(record):
            continue
        if (
            (last["step"], last["request"]["limit"]) == (measured.step, request.limit)
            and (weights is None or model.weights in (None, weights))
            and not _is_of_other_data(record, request, run)
        ):
            measured.results[name] = record
            del measured.missing[name]


def is_of_earlier_release(record: ProbeRecord) -> bool:
    """Whether it does not say which weights it is of, or its shipped probe has changed since."""
    if record.inputs.weights is None:
        return True
    version = record.inputs.settings.get("version")
    return version is not None and version < Catalogue().find(Probe, record.probe).version


def _limit_of(record: ProbeRecord, run: Run) -> int | None:
    """If the record does not say how many pairs of a paradigm it read, it is the run's number."""
    in_training = run.values["probes.pairs_limit"] or run.values["probes.limit"] or None
    return record.inputs.settings.get("limit", in_training)


def _pairs_limit_of(record: ProbeRecord, run: Run) -> int | None:
    return record.inputs.settings.get("pairs_limit", _limit_of(record, run))


def _is_of_other_data(record: ProbeRecord, request: Request, run: Run) -> bool | None:
    """Whether it is of other pairs or files than the request's. None if those cannot be read."""
    try:
        if "pairs" in record.inputs.data and not record.is_final:
            request = request.with_limit(_pairs_limit_of(record, run))
        return any(
            request.hash_for(kind, record.probe) != record.inputs.data[kind]
            for kind in ("pairs", "files")
            if kind in record.inputs.data and request.names(kind, record.probe)
        )
    except UserError:
        return None


def _update_curves(
    measured: MeasuredRun, request: Request, store: ResultStore, outdated_before: list[str]
) -> list[str]:
    """Drops the curves of other data or arguments, and measures each checkpoint of theirs again.

    Returns the series of those of other data. Where the data cannot be read, a curve is as
    outdated as it was before.
    """
    run, old_points, outdated = measured.run, measured.history.points, []
    for series, point in {point.series: point for point in old_points}.items():
        is_outdated = _is_of_other_data(point, request, run)
        if is_outdated or (is_outdated is None and series in outdated_before):
            outdated.append(series)

    probes = trackable(run.catalogue)
    of_other_arms = _with_other_arguments(old_points, probes, measured.arguments)
    points = [point for point in old_points if point.series not in {*outdated, *of_other_arms}]
    current = {(point.probe, point.step) for point in points}
    dropped = [
        point
        for point in old_points
        if point.series in outdated or (point.probe, point.step) not in current
    ]
    for step in run.steps:
        model = LazyModel(run, step)
        for old in (point for point in dropped if point.step == step and point.probe in probes):
            try:
                options = {"limit": _limit_of(old, run), **measured.arguments.get(old.probe, {})}
                limited = request.with_limit(_pairs_limit_of(old, run))
                measurement = Measurement(probes[old.probe], limited, options)
                points.append(store.measure_or_load(measurement, model))
            except UserError as error:
                log.warning("Not measured in %s: %s. %s", run.path, old.probe, error)

    kept = {(point.probe, point.step) for point in points}
    measured.incomplete_curves = {old.probe for old in dropped if (old.probe, old.step) not in kept}
    measured.history = measured.history._replace(points=points)
    return outdated


def _with_other_arguments(
    points: Sequence[ProbeRecord], probes: Mapping[str, Probe], arguments: ProbeArguments
) -> set[str]:
    """Their series. Training gives a probe no arguments, and arms may share one run's store."""
    other = set()
    for series, point in {point.series: point for point in points}.items():
        if point.probe in probes:
            free = free_arguments(probes[point.probe])
            given = {key: value for key, value in point.inputs.settings.items() if key in free}
            if given != plain(arguments.get(point.probe, {})):
                other.add(series)
    return other


def _remember(
    measured: MeasuredRun, outdated: list[str], last: LastMeasured | None, store: ResultStore
) -> None:
    """The last request stays if this one has lost any of its results."""
    is_measured = any(record.inputs.weights for record in measured.results.values())
    if not is_measured or (last and measured.missing.keys() & last["series"].keys()):
        return
    record = LastMeasured(
        format_version=REQUEST_VERSION,
        step=measured.step,
        request=measured.request.as_record(),
        series={name: result.series for name, result in measured.results.items()},
        outdated=outdated,
        dataset=dataset_hashes(measured.run),
    )
    if plain(record) != last:
        try:
            store.save_all(measured.results.values())
            write_json(measured.run.path / PROBES / REQUEST, record)
        except OSError as error:  # someone else's finished study can still be reported on
            log.warning("%s will not remember this request: %s", measured.run.path, error)
