"""All that a report needs of a run: its last weights' results, and curves of the same data."""

import collections
import dataclasses
import logging
from collections.abc import Sequence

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
from syntaxjax.storage.results import REQUEST, REQUEST_VERSION, LastMeasured
from syntaxjax.storage.study_folder import TunedScore

log = logging.getLogger(__name__)


@dataclasses.dataclass
class MeasuredRun:
    run: Run
    step: int  # that of its last weights
    request: Request  # what it is measured on
    history: History
    results: dict[str, ProbeRecord] = dataclasses.field(default_factory=dict)  # by probe
    missing: dict[str, str] = dataclasses.field(default_factory=dict)  # by probe, the reason
    thinned_curves: list[str] = dataclasses.field(default_factory=list)  # probes that lost points
    own_pairs: str = ""  # the path of its curves' pairs, if they are meant to be unlike the table's
    tuned: dict[str, TunedScore] = dataclasses.field(default_factory=dict)  # by task

    @property
    def seed(self) -> int:
        return self.run.values["seed"]

    @property
    def words_seen(self) -> float | None:
        words = [line["words_seen"] for line in self.history.log if "words_seen" in line]
        return words[-1] if words else None


def last_request(run: Run) -> Request | None:
    last = last_measured(run)
    return Request.from_record(last["request"]) if last else None


def study_probes(run: Run, request: Request) -> list[Probe]:
    """Those that are measured on the run's last weights."""
    chosen = []
    for probe_class in run.catalogue.all(Probe):
        probe = probe_class()
        is_wanted = probe.in_every_study or probe.name in request.probes
        without_default = [kind for kind in probe.needs if kind in ("pairs", "files")]
        has_data = all(request.names(kind, probe.name) for kind in without_default)
        if is_wanted and has_data and probe.suits(run.values, run.writes_text):
            chosen.append(probe)
    return chosen


def measure_run(
    run: Run,
    request: Request,
    store: ResultStore,
    others: Sequence[ResultStore] = (),
    has_own_pairs: bool = False,
) -> MeasuredRun:
    """Measures what the run's store lacks, and remembers the request.

    Args:
        run: Without weights, it has only what it was last measured on, whatever the request.
        request: The limit, the pairs, and any further probes.
        store: The run's.
        others: The stores of the other arms, which may hold its untrained controls.
        has_own_pairs: Whether its curves are meant to be of `probes.pairs`, and not the request's.
    """
    last = last_measured(run)
    is_same_request = bool(last and Request.from_record(last["request"]).digest == request.digest)
    if run.steps:
        step = run.steps[-1]
    elif last:
        step = last["step"]
        request = request if is_same_request else Request.from_record(last["request"])
        is_same_request = True
    else:
        raise UserError(f"{run.path} has no checkpoint yet.")

    measured, model = MeasuredRun(run, step, request, run_history(run, step)), LazyModel(run, step)
    _measure_last_weights(measured, model, store, others)
    if last:
        _keep_results_without_code(measured, model, store, last, is_same_request)
    for reason in dict.fromkeys(measured.missing.values()):
        names = ", ".join(name for name, why in measured.missing.items() if why == reason)
        log.warning("Not measured in %s: %s. %s", run.path, names, reason)

    of_curves = request
    if has_own_pairs and (path := run.values["probes.pairs"]):
        order, columns = run.values["probes.pairs_order"], run.values["probes.pairs_columns"]
        columns = columns.split(",") if columns else ()
        of_curves = Request(pairs=path, order=order or None, columns=columns, files=request.files)
        measured.own_pairs = path if request.pairs else ""
    outdated = _outdated_series(measured, of_curves, last["outdated"] if last else [])
    _replace_points(measured, outdated, of_curves, store)
    _remember(measured, outdated, last, store)
    return measured


def _measure_last_weights(
    measured: MeasuredRun, model: LazyModel, store: ResultStore, others: Sequence[ResultStore]
) -> None:
    request = measured.request
    for probe in study_probes(measured.run, request):
        try:
            options = probe.study_options(request.limit or None)
            measurement = Measurement(probe, request, options, control=True)
            measured.results[probe.name] = store.measure_or_load(measurement, model, others)
        except UserError as error:  # such as a dataset without trees
            if unverified := _unverified(probe.name, measured, store):
                measured.results[probe.name] = unverified
            else:
                measured.missing[probe.name] = str(error)


def _unverified(probe: str, measured: MeasuredRun, store: ResultStore) -> ProbeRecord | None:
    """A result for this request whose weights were not recorded. It is only a last resort."""
    request = measured.request.as_record()
    for record in reversed(store.records):
        inputs = record.inputs
        if (
            (record.probe, record.step, inputs.weights) == (probe, measured.step, None)
            and inputs.settings.get("study_limit") == request["limit"]
            and inputs.data.get("pairs") in (None, request["pairs_hash"])
        ):
            return record
    return None


def _keep_results_without_code(
    measured: MeasuredRun,
    model: LazyModel,
    store: ResultStore,
    last: LastMeasured,
    is_same_request: bool,
) -> None:
    """A user's probe keeps its row in a report that lacks its file, if nothing else has changed."""
    has_code = {probe.name for probe in measured.run.catalogue.own(Probe)}
    for name, series in last["series"].items():
        records = [r for r in store.records if (r.step, r.series) == (last["step"], series)]
        if name in has_code or not records or "source" not in records[-1].inputs.settings:
            continue
        record = records[-1]
        is_same_data = not _is_of_other_data(record, measured.request, measured.run)
        if is_same_request and is_same_data and model.weights in (None, record.inputs.weights):
            measured.results[name] = record
        else:
            measured.missing[name] = "It must be measured again. Name its file with --components."


def _limit_of(record: ProbeRecord, run: Run) -> int | None:
    """If the record does not say how many pairs of a paradigm it read, it is the run's number."""
    in_training = run.values["probes.pairs_limit"] or run.values["probes.limit"] or None
    return record.inputs.settings.get("limit", in_training)


def _is_of_other_data(record: ProbeRecord, request: Request, run: Run) -> bool | None:
    """Whether it is of other pairs or files than the request's. None if those cannot be read."""
    try:
        if "pairs" in record.inputs.data and not record.is_final:
            request = request.with_limit(_limit_of(record, run))
        return any(
            request.hash_for(kind, record.probe) != record.inputs.data[kind]
            for kind in ("pairs", "files")
            if kind in record.inputs.data and request.names(kind, record.probe)
        )
    except UserError:
        return None


def _outdated_series(measured: MeasuredRun, request: Request, before: list[str]) -> list[str]:
    """The curves that would contradict the table. Where that is unknown, it is as `before`."""
    outdated = []
    for series, point in {point.series: point for point in measured.history.points}.items():
        is_outdated = _is_of_other_data(point, request, measured.run)
        if is_outdated or (is_outdated is None and series in before):
            outdated.append(series)
    return outdated


def _replace_points(
    measured: MeasuredRun, outdated: list[str], request: Request, store: ResultStore
) -> None:
    """Takes those curves out of its history, and measures again each step that has a checkpoint."""
    run, history = measured.run, measured.history
    probes, saved = trackable(run.catalogue), run.steps
    points = [point for point in history.points if point.series not in outdated]
    by_step = collections.defaultdict(list)
    for point in history.points:
        if point.series in outdated:
            by_step[point.step].append(point)

    for step, old_points in by_step.items():
        model = LazyModel(run, step)
        for old in old_points:
            if step in saved and old.probe in probes:
                try:
                    limit = _limit_of(old, run)
                    probe, of_curve = probes[old.probe], request.with_limit(limit)
                    measurement = Measurement(probe, of_curve, {"limit": limit})
                    points.append(store.measure_or_load(measurement, model))
                except UserError as error:
                    log.warning("Not measured in %s: %s. %s", run.path, old.probe, error)

    lost = {(point.probe, point.step) for point in history.points}
    lost -= {(point.probe, point.step) for point in points}
    measured.thinned_curves = sorted({probe for probe, _ in lost})
    measured.history = history._replace(points=points)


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
