"""All that a report needs from a run's last weights, kept in the run's folder."""

import dataclasses
import functools
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from syntaxjax.errors import UserError
from syntaxjax.evaluation.measurement import Measurement
from syntaxjax.evaluation.request import Request
from syntaxjax.probes.base import Probe
from syntaxjax.runs.loading import Model, load_checkpoint, stored_weights_id
from syntaxjax.runs.run import Run
from syntaxjax.storage.records import digest_of, plain, read_versioned, write_bytes, write_json
from syntaxjax.storage.results import Results

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
#: Every result that the last weights have had; the latest request with its results; and the latter
#: as format version 1 stored it, without the results' inputs.
_EVERY, FINAL = Path("probes/final.jsonl"), Path("probes/final.json")
_VERSION_1 = Path("probes/final_version_1.json")


class Final(NamedTuple):
    step: int
    results: dict[str, dict[str, Any]]  # by probe
    missing: dict[str, str]  # by probe, why it could not be measured


def last_request(run: Run) -> Request | None:
    stored = _read(run.path / FINAL)
    if stored and stored["format_version"] == 1 and "pairs" in stored["results"]:
        return Request.from_record(stored | {"pairs": [stored["results"]["pairs"]["data"]]})
    return Request.from_record(stored) if stored else None


def final_measurements(run: Run, request: Request) -> Final:
    """Measures what is not yet stored for these weights, this data and these settings."""
    latest = _read(run.path / FINAL)
    if not (run.steps or latest):
        raise UserError(f"{run.path} has no checkpoint yet.")
    step = run.steps[-1] if run.steps else latest["step"]
    weights = stored_weights_id(run, step) if run.steps else None
    every, model = Results(run.path / _EVERY), functools.cache(lambda: load_checkpoint(run))
    unproved = _unproved(run, latest, step, request)
    results, missing = {}, {}
    for planned in measurements_of(run, request):
        name = planned.probe.name
        try:
            measurement = planned.with_files(dict(request.files).get(name))
            stored = every.find(step, measurement.inputs(run, weights))
            results[name] = stored or every.add(measure(measurement, model(), request))
        except UserError as error:  # such as a dataset without trees
            if name in unproved:
                results[name] = unproved[name]
            else:
                missing[name] = str(error)
    for name, found in latest.get("results", {}).items():
        inputs = found.get("inputs", {"settings": {}})
        lacks_code = "source" in inputs["settings"] and not _is_named(run, name)
        if lacks_code and weights in (None, inputs["weights"]) and request == last_request(run):
            results[name] = found  # a user's probe keeps its row in a report that lacks its file
        elif lacks_code:
            missing[name] = "It must be measured again. Name its file with --components."
    for reason in dict.fromkeys(missing.values()):
        names = ", ".join(name for name in missing if missing[name] == reason)
        log.warning("Not measured in %s: %s. %s", run.path, names, reason)
    _store(run, latest, request, Final(step, results, missing))
    return Final(step, results, missing)


def _read(path: Path) -> dict[str, Any]:
    return read_versioned(path, FORMAT_VERSION) if path.is_file() else {}


def _is_named(run: Run, probe: str) -> bool:
    return any(each.name == probe for each in run.catalogue.own(Probe))


def measurements_of(run: Run, request: Request) -> Iterator[Measurement]:
    hashes = {"pairs": request.pairs_hash} if request.pairs_hash else {}
    for each in run.catalogue.all(Probe):
        probe = each()
        has_data = hashes or "pairs" not in probe.needs
        has_data = has_data and ("files" not in probe.needs or probe.name in dict(request.files))
        is_wanted = probe.in_every_study or probe.name in request.probes
        if is_wanted and has_data and probe.suits(run.values, run.writes_text):
            yield Measurement(probe, probe.study_options(request.limit or None), {}, hashes, True)


def measure(measurement: Measurement, model: Model, request: Request) -> dict[str, Any]:
    log.info("Measuring %s.", model.name)
    data = {"pairs": request.open_pairs()} if "pairs" in measurement.probe.needs else {}
    return dataclasses.replace(measurement, data={**measurement.data, **data})(model)


def _unproved(run: Run, latest: dict[str, Any], step: int, request: Request) -> dict[str, Any]:
    """Version 1's results for this request. They stand in only where nothing can be measured."""
    old = latest if latest.get("format_version") == 1 else _read(run.path / _VERSION_1)
    if not old or (old["step"], old["limit"]) != (step, request.limit):
        return {}
    found = {}
    for name, values in old["results"].items():
        if values.get("data_hash") in (None, request.pairs_hash):
            data = [values.get("data_hash"), run.record["dataset"]["fingerprint"]]
            task = run.values["step.objective"] if name == "step" else None
            series = digest_of(["version 1", name, old["limit"], data, task])
            found[name] = {"probe": name, "series": series, **values}
    return found


def _store(run: Run, latest: dict[str, Any], request: Request, final: Final) -> None:
    """The latest record is left alone if this request has lost any of its results."""
    is_measured = any("inputs" in each for each in final.results.values())
    if not is_measured or final.missing.keys() & latest.get("results", {}).keys():
        return
    record = {"format_version": FORMAT_VERSION, "step": final.step, **dataclasses.asdict(request)}
    record = plain(record | {"results": final.results})
    if latest.get("format_version") == 1:
        write_bytes(run.path / _VERSION_1, (run.path / FINAL).read_bytes())
    if record != latest:
        write_json(run.path / FINAL, record)
