"""What was logged and measured of a run, or of a published series, over its steps."""

import functools
from pathlib import Path
from typing import Any

from syntaxjax.config.catalogue import References
from syntaxjax.errors import UserError
from syntaxjax.runs.loading import Model, ModelLike, stored_weights_id
from syntaxjax.runs.run import Run, find_run
from syntaxjax.storage.paths import location
from syntaxjax.storage.records import read_records, read_versioned
from syntaxjax.training.metrics_log import METRICS

TRACKED = Path("probes/results.jsonl")


#: Marks the folder that holds the results of a published series, beside `TRACKED.name`.
SERIES_RECORD, SERIES_VERSION = "series.json", 1


def open_run(model: ModelLike, components: References = ()) -> Run:
    name = model.name if isinstance(model, Model) else model
    found = find_run(str(name), components)
    if not found or found[1] is not None:
        raise UserError(f"{name} is not a run. Name the --workdir of `syntaxjax train`.")
    return found[0]


def run_history(run: Run) -> list[dict[str, Any]]:
    """Its log, and what `track` measured, except on weights that have since been made again."""
    saved, weights = run.steps, functools.cache(functools.partial(stored_weights_id, run))
    return read_records(run.path / METRICS) + [
        record
        for record in read_records(run.path / TRACKED)
        if "inputs" not in record
        or record["step"] not in saved
        or record["inputs"]["weights"] == weights(record["step"])
    ]


def history_of(model: ModelLike) -> tuple[Path, list[dict[str, Any]]]:
    """The folder and the history of a run, or of a published series that `track` has measured."""
    path = location(model.name if isinstance(model, Model) else model)
    for folder in (path, path / TRACKED.parent):
        if (folder / SERIES_RECORD).is_file():
            weights = read_versioned(folder / SERIES_RECORD, SERIES_VERSION)["weights"]
            records = read_records(folder / TRACKED.name)
            return folder, [
                r for r in records if weights.get(str(r["step"])) == r["inputs"]["weights"]
            ]
    run = open_run(model)
    return run.path, run_history(run)
