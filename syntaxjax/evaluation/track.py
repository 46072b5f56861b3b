"""Probes over a series of checkpoints: a run's, a folder of exports, or a model's revisions."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import matplotlib

from syntaxjax.config.catalogue import Catalogue, References
from syntaxjax.config.user_code import code_as_loaded
from syntaxjax.corpus.readers.passages import TextData
from syntaxjax.errors import UserError
from syntaxjax.eval_data.minimal_pairs.reader import PairData
from syntaxjax.evaluation.measurement import Measurement
from syntaxjax.evaluation.selection import ProbeData, ProbeFiles, tracked_measurements
from syntaxjax.probes.reporting import exhibits
from syntaxjax.probes.results import Result
from syntaxjax.reports.over_time import Course, curves_and_onsets
from syntaxjax.runs.history import SERIES_RECORD, SERIES_VERSION, TRACKED, history_of
from syntaxjax.runs.loading import Model, ModelLike, stored_weights_id, weights_id
from syntaxjax.runs.series import Series, open_series
from syntaxjax.storage.buckets import cache_folder
from syntaxjax.storage.folders import claim
from syntaxjax.storage.locks import exclusive
from syntaxjax.storage.paths import PathLike, local_path
from syntaxjax.storage.records import digest_of, write_bytes, write_json
from syntaxjax.storage.results import Results

log = logging.getLogger(__name__)


def track(
    model: ModelLike,
    probes: str | Sequence[str] = "all",
    *,
    pairs: PairData | None = None,
    treebank: TextData | None = None,
    text: TextData | None = None,
    counts: TextData | None = None,
    limit: int | None = 200,
    encoding: str = "utf-8",
    order: str | None = None,
    columns: Sequence[str] = (),
    components: References = (),
    files: ProbeFiles = (),
    revisions: Sequence[str] = (),
    out: PathLike | None = None,
) -> list[Result]:
    """Runs probes on each checkpoint of a series, and returns their results in the order of steps.

    A run's results are kept in RUN/probes/results.jsonl. What is there for the same weights, data
    and settings is not measured again. Those of another series go to `out`, with their figures.

    Args:
        model: A run's folder, a folder of exports, or with `revisions` a Hugging Face name.
        probes: Their names, or `all`.
        pairs: Minimal pairs, for the probes that need them.
        treebank: Trees; by default the run's held-out ones.
        text: Text; by default the run's held-out text.
        counts: A corpus to count tokens in; by default the run's training text.
        limit: Sentences, and pairs of each paradigm; None is all.
        encoding: The encoding of the input files.
        order: `good_first` or `bad_first`, for pairs that do not say which sentence is which.
        columns: The good and the bad column, and any paradigm's, if they have unusual names.
        components: Files of your own probes, and of any family or objective that the run needs.
        files: By name, the data of probes that read their own, as in `{"syntaxgym": "suites"}`.
        revisions: A published model's checkpoints, such as step1000 or chck_10M; or some of a
            folder's exports.
        out: For a series that is not a run; by default FOLDER/probes, or the cache folder.
    """
    series, dataset = open_series(model, revisions, components), None
    run, folder = series.run, results_folder(series, out)
    if run:
        try:
            dataset = run.dataset()
        except UserError:
            log.info("The run's dataset has moved, so its held-out text is not available.")
    data = ProbeData(pairs, treebank, text, counts, encoding, order, columns, files)
    is_pretrained = not run or bool(run.values["model.pretrained"])
    catalogue = run.catalogue if run else Catalogue(components)
    wanted = tracked_measurements(probes, catalogue, data, (limit, limit), dataset, is_pretrained)
    with code_as_loaded():
        if run:
            with exclusive(folder):
                return list(_measured(series, wanted, folder, {}))
        return _track_published(series, wanted, folder)


def results_folder(series: Series, out: PathLike | None) -> Path:
    if series.run:
        if out:
            raise UserError("A run keeps its own results, and `report` draws them. Drop --out.")
        return series.run.path / TRACKED.parent
    if out:
        return local_path(out)
    if Path(series.name).is_dir():
        return Path(series.name) / TRACKED.parent
    return cache_folder("series") / digest_of(series.name)


def _measured(
    series: Series, wanted: Sequence[Measurement], folder: Path, weights: dict[str, str]
) -> Iterator[Result]:
    """Each checkpoint's hash is put in `weights`."""
    results, run, seen = Results(folder / TRACKED.name), series.run, dict[str, int]()
    for step, name in series.checkpoints.items():
        # A run knows its hashes without loading its weights.
        source = run or series.load(step)
        model = source if isinstance(source, Model) else None
        own = weights_id(source) if isinstance(source, Model) else stored_weights_id(source, step)
        weights[str(step)] = own
        series.warn_if_seen(step, own, seen)
        stored = [results.find(step, each.inputs(source, own)) for each in wanted]
        missing = [each.probe.name for each, old in zip(wanted, stored, strict=True) if not old]
        log.info("%s: %s", Path(name).name, ", ".join(missing) or "already measured")
        for measurement, old in zip(wanted, stored, strict=True):
            yield old or results.add(measurement(model := model or series.load(step)))


def _track_published(series: Series, wanted: Sequence[Measurement], folder: Path) -> list[Result]:
    record: dict[str, Any] = {"format_version": SERIES_VERSION, "model": series.name}
    record |= {"unit": series.unit, "weights": {}}
    moves_with_it = folder.parent == Path(series.name)
    same = ["unit"] if moves_with_it else ["model", "unit"]
    # The earlier hashes stay, so that a later command can add revisions.
    record["weights"] = claim(folder, SERIES_RECORD, record, same=same)["weights"]
    with exclusive(folder):
        found = list(_measured(series, wanted, folder, record["weights"]))
        write_json(folder / SERIES_RECORD, record)
        course = Course(Path(series.name).name, 0, {None: history_of(folder)[1]})
        axis = "Words seen" if series.unit == "words" else "Training step"
        with matplotlib.rc_context(exhibits.STYLE):
            drawn = [exhibit.files() for exhibit in curves_and_onsets([course], axis)]
        for stale in (*folder.glob("figures/*_over_time.*"), *folder.glob("tables/onsets.*")):
            stale.unlink()
        for name, content in (file for files in drawn for file in files.items()):
            (folder / name).parent.mkdir(exist_ok=True)
            write_bytes(folder / name, content)
    return found
