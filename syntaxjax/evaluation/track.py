"""Probes over a series of checkpoints: a run's, a folder of exports, or a model's revisions."""

import logging
from collections.abc import Sequence
from pathlib import Path

import matplotlib

from syntaxjax.config.catalogue import Catalogue, References
from syntaxjax.config.user_code import code_as_loaded
from syntaxjax.corpus.readers.passages import TextData
from syntaxjax.errors import UserError
from syntaxjax.eval_data.minimal_pairs.reader import PairData
from syntaxjax.evaluation.curves import ArmHistories, curves_and_onsets
from syntaxjax.evaluation.measurement import LazyModel, Measurement, select_measurements
from syntaxjax.evaluation.request import DATA_HELP, ProbeFiles, Request, files_by_probe, probe_names
from syntaxjax.evaluation.store import ResultStore
from syntaxjax.probes import plots
from syntaxjax.probes.base import with_help
from syntaxjax.probes.records import PROBES, SERIES_RECORD, SERIES_VERSION, history_of
from syntaxjax.probes.results import Result
from syntaxjax.runs.loading import ModelLike, interventions_id, name_suffix
from syntaxjax.runs.series import Series, open_series
from syntaxjax.storage.folders import claim, exclusive
from syntaxjax.storage.paths import PathLike, cache_folder, local_path
from syntaxjax.storage.records import digest_of, write_bytes, write_json

log = logging.getLogger(__name__)


@with_help(DATA_HELP)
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
    So do those of an intervened model, whose interventions are made in each checkpoint.

    Args:
        model: A run's folder, a folder of exports, or with `revisions` a Hugging Face name.
        probes: Those of `eval` that measure one model. The default, `all`, leaves out `structural`,
            `linear` and those that intervene.
        pairs: Minimal pairs, for `pairs` and `frequency_bias`.
        treebank: Trees; by default the run's held-out ones.
        text: Text for the other probes; by default the run's held-out text.
        limit: Sentences, and pairs of each paradigm; None is all.
        components: Files of your own probes, and of any family or objective that the run needs.
        revisions: A published model's checkpoints, such as step1000 or chck_10M; or some of a
            folder's exports.
        out: For the results and figures of a series that is not a run; by default FOLDER/probes, or
            the cache folder.
    """
    series, dataset = open_series(model, revisions, components), None
    run, folder = series.run, results_folder(series, out)
    if run:
        try:
            dataset = run.dataset()
        except UserError:
            log.info("The run's dataset has moved, so its held-out text is not available.")
    catalogue = run.catalogue if run else Catalogue(components)
    request = Request(
        probes=probe_names(probes),
        limit=limit,
        sentences=limit,
        pairs=pairs,
        order=order,
        columns=columns,
        treebank=treebank,
        text=text,
        counts=counts,
        files=files_by_probe(files, catalogue),
        encoding=encoding,
    )
    is_pretrained = not run or bool(run.values["model.pretrained"])
    measurements = select_measurements(request, catalogue, dataset, is_pretrained)
    with code_as_loaded():
        if not run or series.interventions:
            return _track_published(series, measurements, folder)
        with exclusive(folder):
            return _measure_checkpoints(series, measurements, folder)


def results_folder(series: Series, out: PathLike | None) -> Path:
    if series.interventions:  # apart, so that no report takes them for the model's own
        identity = [series.name, interventions_id(series.interventions)]
        return local_path(out) if out else cache_folder("series") / digest_of(identity)
    if series.run:
        if out:
            raise UserError("A run keeps its own results, and `report` draws them. Drop --out.")
        return series.run.path / PROBES
    if out:
        return local_path(out)
    if Path(series.name).is_dir():
        return Path(series.name) / PROBES
    return cache_folder("series") / digest_of(series.name)


def _measure_checkpoints(
    series: Series, measurements: Sequence[Measurement], folder: Path
) -> list[Result]:
    store, lines, seen = ResultStore(folder, series.run), [], dict[str, int]()
    for step in series.checkpoints:
        source = series.run if series.run and not series.interventions else series.load(step)
        model = LazyModel(source, step)
        series.warn_if_seen(step, str(model.weights), seen)
        for measurement in measurements:
            lines.append(store.measure_or_load(measurement, model).as_line())
    return lines


def _track_published(
    series: Series, measurements: Sequence[Measurement], folder: Path
) -> list[Result]:
    """It also draws the series' curves, since there is no report on a series."""
    suffix = name_suffix(series.interventions)
    record = {"format_version": SERIES_VERSION, "model": series.name + suffix, "unit": series.unit}
    moves_with_it = folder.parent == Path(series.name) and not suffix
    same = ["unit"] if moves_with_it else ["model", "unit"]
    # The earlier hashes stay, so that a later command can add revisions.
    weights = claim(folder, SERIES_RECORD, {**record, "weights": {}}, same=same)["weights"]
    with exclusive(folder):
        lines = _measure_checkpoints(series, measurements, folder)
        weights |= {str(line["step"]): line["inputs"]["weights"] for line in lines}
        write_json(folder / SERIES_RECORD, {**record, "weights": weights})

        # The probes of this command get the curves of its data, whatever else the store holds.
        probes, current = ({line[key] for line in lines} for key in ("probe", "series"))
        _, history = history_of(folder)
        points = [p for p in history.points if p.series in current or p.probe not in probes]
        history = history._replace(points=points)
        name = Path(series.name).name + (", intervened" if suffix else "")
        arm = ArmHistories(name, number=0, by_seed={None: history})
        axis = "Words seen" if series.unit == "words" else "Training step"
        files: dict[str, bytes] = {}
        with matplotlib.rc_context(plots.STYLE):
            for item in curves_and_onsets([arm], axis):
                files |= item.files()
        for stale in (*folder.glob("figures/*_over_time.*"), *folder.glob("tables/onsets.*")):
            stale.unlink()
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            write_bytes(folder / name, content)
    return lines
