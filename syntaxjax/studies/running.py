"""Running a study: train and measure every arm with every seed, then report."""

import dataclasses
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from syntaxjax.config.catalogue import Catalogue, as_references
from syntaxjax.config.user_code import code_as_loaded, explained
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.corpus.datasets.shards import parse_shard
from syntaxjax.corpus.readers.files import as_list
from syntaxjax.corpus.readers.passages import is_named
from syntaxjax.errors import UserError, require_choice
from syntaxjax.eval_data.minimal_pairs.reader import PairData
from syntaxjax.evaluation.request import Asked, Request
from syntaxjax.evaluation.selection import ProbeFiles, files_by_probe, probe_names, trackable
from syntaxjax.evaluation.study_folder import RECORD, Study, Trial, read_study, write_study
from syntaxjax.probes.results import Result
from syntaxjax.reports.page import report
from syntaxjax.runs.loading import require_model
from syntaxjax.runs.validation import validate
from syntaxjax.storage.buckets import is_remote
from syntaxjax.storage.folders import claim
from syntaxjax.storage.paths import PathLike, local_path, location
from syntaxjax.studies.conflicts import conflict, settings_digest, stored_run
from syntaxjax.studies.design import REPORT_FOLDER, Design, load_design
from syntaxjax.studies.job import Job
from syntaxjax.studies.workers.choice import chosen_workers

log = logging.getLogger(__name__)


def study(
    design: str | Mapping[str, Any],
    out: PathLike,
    *,
    overrides: Mapping[str, Any] | None = None,
    pairs: PairData | None = None,
    tasks: PathLike | None = None,
    arms: Sequence[str] = (),
    seeds: Sequence[int] = (),
    limit: int | None = None,
    shard: str | None = None,
    order: str | None = None,
    columns: Sequence[str] = (),
    probes: Sequence[str] = (),
    files: ProbeFiles = (),
    references: Sequence[str] = (),
    parallel: int = 1,
    scheduler: Any = None,
) -> Result:
    """Trains, probes and reports. Calling it again resumes, and tries failed runs again.

    Runs of other arms and seeds that the folder holds stay in the study. If it holds an arm under
    other settings, nothing is trained, and those runs are returned as `failed`.

    Args:
        design: A shipped study such as `smoothing:laptop`, `FILE.py[:VARIANT]`, or a dictionary.
        out: A new folder, or this study's own.
        overrides: Config keys for all arms, such as `data.path`. An arm's own keys win.
        pairs: Minimal pairs, such as BLiMP's data folder; by default those of the last call.
        tasks: The folder of the tasks that the study fine-tunes on, if it has any.
        arms: Some of the design's. The first of several is the baseline.
        seeds: In place of the design's.
        limit: At the end, score N pairs of each paradigm and 10 N sentences; 0 is all.
        shard: `I/N` does every Nth run from run I, and writes no report.
        order: `good_first` or `bad_first`, for pairs that do not say which sentence is which.
        columns: The pairs' good and bad column, if they have unusual names.
        probes: Further probes to measure on the last weights, such as `structural`.
        files: By name, the data of probes that read their own, as in `{"syntaxgym": "suites"}`.
        references: Published models or other runs, to measure on the same items as rows of their
            own; by default those of the last report in this folder.
        parallel: How many runs to do at once on this machine, each on its own cores or accelerator.
        scheduler: A Dask scheduler's address, or a Dask client, whose workers then do the runs.

    Returns:
        What `report` returns, and under `failed` the runs that did, each with its error.
    """
    do_all = chosen_workers(parallel, scheduler)
    plan = load_design(design).with_overrides(overrides or {})
    usual_baseline = next(iter(plan.arms))
    plan = plan.with_arms(arms) if arms else plan
    plan = dataclasses.replace(
        plan, seeds=seeds or plan.seeds, limit=plan.limit if limit is None else limit
    )
    index, shards = (0, 1) if shard is None else parse_shard(shard)
    folder, tuning = location(out), _tuning(plan, tasks)
    if tuning and is_remote(folder):
        raise UserError("A study that fine-tunes needs a local --out.")
    claim(folder, RECORD)
    earlier = read_study(folder)
    catalogue = Catalogue([each for arm in plan.arms for each in plan.config_of(arm, 0).components])
    asked = Asked(
        *(plan.limit, pairs if is_named(pairs) else None, order, columns),
        probes=[*probe_names(plan.probes), *probe_names(probes)],
        files=files_by_probe(plan.files, catalogue) | files_by_probe(files, catalogue),
    )
    request = (earlier.request or Request()).updated(asked, catalogue)
    references = as_list(references or plan.references)
    for name in references:
        require_model(name, plan.components)  # before any training
    # Seed by seed, so that a study cut short has whole comparisons.
    trials = [Trial(folder, arm, seed) for seed in plan.seeds for arm in plan.arms]
    kept = [each for each in earlier.trials if each not in trials]
    plan.config_of(trials[0].arm, 0)  # reads the user's files as they are now
    with code_as_loaded(), explained():
        configs = _configs(plan, [*trials, *(t for t in kept if t.arm in plan.arms)], request)
        if refused := _refusals(configs):
            return {"study": str(folder), "finished": 0, "failed": refused}
        # One arm alone is no comparison, so it becomes the baseline only if it is the design's.
        is_new_baseline = usual_baseline in {*plan.arms} - {each.arm for each in earlier.trials}
        is_first = len(plan.arms) > 1 or is_new_baseline
        in_order = [*trials, *kept] if is_first else [*earlier.trials, *trials]
        question, labels = plan.question or earlier.question, {**earlier.labels, **plan.labels}
        write_study(folder, Study(question, list(dict.fromkeys(in_order)), request, labels))
        _point_to_datasets(earlier.trials, configs.values())
        components = as_references([each for c in configs.values() for each in c.components])

        mine = trials[index::shards]
        failed = do_all([Job(each, configs[each], request, tuning, components) for each in mine])
        if shard is not None or len(failed) == len(mine):
            return {"study": str(folder), "finished": len(mine) - len(failed), "failed": failed}
        made = report(folder, folder / REPORT_FOLDER, components=components, references=references)
    return made | {"failed": failed}


def _configs(plan: Design, trials: Sequence[Trial], request: Request) -> dict[Trial, ConfigDict]:
    """All are checked before any is trained."""
    if not request.pairs:
        log.info("There are no --pairs, so minimal pairs and frequency bias are not measured.")
    configs, first_arm = {}, dict[str, str]()
    for trial in trials:
        configs[trial] = config = plan.config_of(trial.arm, trial.seed)
        _give_pairs(config, request)
        validate(config)
        same = first_arm.setdefault(f"{settings_digest(config)} {trial.seed}", trial.arm)
        if same != trial.arm:
            log.warning("The arms %s and %s have the same settings.", same, trial.arm)
    return configs


def _give_pairs(config: ConfigDict, request: Request) -> None:
    """To the probes that run during training. Without any pairs, those probes are left out."""
    keys, probes = config.probes, trackable(Catalogue(config.components))
    names = probe_names(keys.names)
    for name in names:
        require_choice("A probe", name, ["all", *probes])
    if request.pairs and names and not keys.pairs:
        if len(request.pairs) > 1:
            raise UserError("A study takes one --pairs: a file, a folder or a quoted pattern.")
        keys.pairs, keys.pairs_order = request.pairs[0], request.order or ""
        keys.pairs_columns = ",".join(request.columns)
    if not keys.pairs:
        keys.names = ",".join(n for n in names if n == "all" or "pairs" not in probes[n].needs)


def _refusals(configs: Mapping[Trial, ConfigDict]) -> list[dict[str, str]]:
    found = {trial: conflict(trial, config) for trial, config in configs.items()}
    refused = [{"run": str(trial), "error": error} for trial, error in found.items() if error]
    if refused:
        log.error("Nothing was trained. %s", refused[0]["error"])
    return refused


def _point_to_datasets(trials: Sequence[Trial], configs: Iterable[ConfigDict]) -> None:
    """A dataset that has moved is known by its fingerprint."""
    datasets = [Dataset(path) for path in {config.data.path for config in configs}]
    for run in filter(None, map(stored_run, trials)):
        for dataset in datasets:
            run.point_to(dataset)


def _tuning(plan: Design, tasks: PathLike | None) -> dict[str, dict[str, Any]]:
    """Each task's arguments. Its `data` is relative to `tasks`."""
    if bool(plan.finetune) != bool(tasks):
        wanted = ", ".join(sorted({str(each.get("data")) for each in plan.finetune.values()}))
        raise UserError(
            f"This study fine-tunes. Name the folder that holds {wanted} with --tasks."
            if plan.finetune
            else "This study does not fine-tune. Drop --tasks."
        )
    tuning = {}
    for name, options in plan.finetune.items():
        keys = {"data", *options.keys() & {"dev", "test", "arities"}}
        paths = {key: local_path(tasks or "") / options.get(key, "") for key in keys}
        if absent := [path for path in paths.values() if not path.exists()]:
            raise UserError(f"The task {name} needs {absent[0]}, which does not exist.")
        tuning[name] = {**options, **paths}
    return tuning
