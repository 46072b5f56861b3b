"""Upgrades the results and studies of earlier releases, on reading.

Version 1 kept a run's last results in `final.json`, and stored no result's inputs or headline.
Version 2 moved that file to `final_version_1.json`, kept all such results in `final.jsonl` and a
report's in `references.jsonl`, and knew a run's held-out text by the whole dataset's fingerprint.
"""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from syntaxjax.storage.records import digest_of, read_json, read_records, read_versioned
from syntaxjax.storage.results import (
    OPTIONAL_COUNTS,
    PART_OF_DATASET,
    REQUEST_VERSION,
    WHOLE_DATASET,
    Inputs,
    LastMeasured,
    StoredRequest,
)

#: The probes of version 2 that read more of a dataset than its held-out part.
_READ_TRAINING_PART = ("structural", "linear", "step", "lookup_heads")


def upgrade_line(
    line: dict[str, Any],
    shipped_headline: Callable[[str], Any],
    dataset_hashes: Callable[[], Mapping[str, str]],
) -> dict[str, Any]:
    """A probe's line of any version, as this one writes it. Unknown weights become None.

    Args:
        line: From `metrics.jsonl`, `results.jsonl` or `earlier_lines`.
        shipped_headline: Gives the `headline` of a line by a shipped probe's name.
        dataset_hashes: Gives the hashes of the parts of the run's dataset. It may read the dataset.
    """
    probe = line["probe"]
    if "inputs" not in line:
        data = {"pairs": line["data_hash"]} if "data_hash" in line else {}
        settings = line.pop("settings", {})
        inputs = {"weights": None, "data": data, "probe": probe, "settings": settings}
        return {"series": "", "headline": shipped_headline(probe), **line, "inputs": inputs}

    data, is_shipped = dict(line["inputs"]["data"]), "version" in line["inputs"]["settings"]
    for kind, digest in data.items():
        if not digest.startswith(PART_OF_DATASET):
            continue
        if is_shipped and probe in _READ_TRAINING_PART:
            data[kind] = WHOLE_DATASET + digest.removeprefix(PART_OF_DATASET)
        else:
            data[kind] = dataset_hashes().get(kind, digest)
    if is_shipped and probe == "perplexity" and "counts" in data:
        data[OPTIONAL_COUNTS] = data.pop("counts")
    inputs = line["inputs"] | {"data": data}
    series = Inputs(inputs["weights"], data, probe, inputs["settings"]).series
    headline = line.get("headline") and {"may_differ": [], **line["headline"]}
    return {**line, "series": series, "inputs": inputs, "headline": headline}


def earlier_lines(folder: Path) -> Iterator[dict[str, Any]]:
    """The results in the files that `results.jsonl` has replaced, oldest first."""
    for name in ("final_version_1.json", "final.json"):
        if (folder / name).is_file():
            final = read_versioned(folder / name, newest_version=2)
            if final["format_version"] == 1:
                yield from _lines_of_version_1(final, folder)
    yield from read_records(folder / "final.jsonl")
    yield from read_records(folder / "references.jsonl")


def _lines_of_version_1(final: dict[str, Any], folder: Path) -> Iterator[dict[str, Any]]:
    run = read_json(folder.parent / "run.json")
    labels = {"step": final["step"], "settings": {"control": True}}
    for probe, values in final["results"].items():
        data = [values.get("data_hash"), run["dataset"]["fingerprint"]]
        task = run["config"]["step"]["objective"] if probe == "step" else None
        series = digest_of(["version 1", probe, final["limit"], data, task])
        yield values | labels | {"probe": probe, "series": series}


def earlier_request(
    folder: Path, upgraded_series: Callable[[dict[str, Any]], str]
) -> LastMeasured | None:
    """What `final.json` says of the last request, for a run that has no `request.json`."""
    if not (folder / "final.json").is_file():
        return None
    final = read_versioned(folder / "final.json", newest_version=2)
    request, lines = _upgrade_request(final), list(final["results"].values())
    if final["format_version"] == 1:
        lines = list(_lines_of_version_1(final, folder))
        if "pairs" in final["results"]:
            request["pairs"] = [final["results"]["pairs"]["data"]]
    return LastMeasured(
        format_version=REQUEST_VERSION,
        step=final["step"],
        request=request,
        series={line["probe"]: upgraded_series(line) for line in lines},
        outdated=[],
        dataset={},
    )


def upgrade_study(record: dict[str, Any]) -> dict[str, Any]:
    """Version 2 had no measures. Version 1 had no labels either, and each run kept its request."""
    if record["format_version"] > 2:
        return record
    request = _upgrade_request(record["request"]) if "request" in record else None
    measures: dict[str, Any] = {"primary": None, "planned_primary": None, "measures": []}
    return {"labels": {}, **record, "request": request, **measures}


def upgrade_note(note: dict[str, Any]) -> dict[str, Any]:
    """Version 1 did not say on which data and settings a run was fine-tuned."""
    tuned = {task: {"series": None, **score} for task, score in note.get("tuned", {}).items()}
    return {**note, "tuned": tuned}


def _upgrade_request(record: dict[str, Any]) -> StoredRequest:
    """The earliest requests had only a limit."""
    return StoredRequest(
        limit=record["limit"],
        pairs=record.get("pairs", []),
        order=record.get("order"),
        columns=record.get("columns", []),
        pairs_hash=record.get("pairs_hash"),
        probes=record.get("probes", []),
        files=record.get("files", []),
    )
