"""Running a study: train and measure every arm with every seed, then report."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from syntaxjax.config.catalogue import Catalogue, References, as_references
from syntaxjax.config.keys import KeyValues
from syntaxjax.config.loading import override
from syntaxjax.config.user_code import code_as_loaded, explained
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.corpus.datasets.writer import parse_shard
from syntaxjax.corpus.readers.files import as_list
from syntaxjax.errors import UserError, require_choice
from syntaxjax.eval_data.minimal_pairs.reader import PairData
from syntaxjax.evaluation.request import (
    DATA_HELP,
    ProbeFiles,
    Request,
    files_by_probe,
    probe_names,
    trackable,
)
from syntaxjax.probes.base import with_help
from syntaxjax.probes.results import Result
from syntaxjax.reports.page import report
from syntaxjax.runs.loading import require_model
from syntaxjax.runs.validation import validate
from syntaxjax.storage.folders import claim
from syntaxjax.storage.paths import PathLike, is_remote, local_path, location
from syntaxjax.storage.study_folder import RECORD, Study, Trial, read_study, write_study
from syntaxjax.studies.design import REPORT_FOLDER, Design, load_design
from syntaxjax.studies.job import Failure, Job, conflict, may_conflict, settings_digest, stored_run
from syntaxjax.studies.stacks import require_stack_size
from syntaxjax.studies.workers import Workers, chosen_workers

log = logging.getLogger(__name__)


@with_help(DATA_HELP)
def study(
    design: str | Mapping[str, Any],
    out: PathLike,
    *,
    overrides: KeyValues | None = None,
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
    stack: int | None = None,
    parallel: int = 1,
    scheduler: Any = None,
) -> Result:
    """Trains, probes and reports. Calling it again resumes, and tries failed runs again.

    Runs of other arms and seeds that the folder holds stay in the study. If it holds an arm under
    other settings, nothing is trained, and those runs are returned as `failed`.

    It returns what `report` returns, and under `failed` the runs that did, each with its error.

    Args:
        design: which_syntax, smoothing, sudden_drops, step, frequency_direction or combined, each
            with `:laptop` or `:paper`; or `FILE.py[:VARIANT]`. In Python, also a dictionary.
        out: A new folder or `gs://` path, or this study's own.
        overrides: Config keys for all arms, such as `data.path`. An arm's own keys win.
        pairs: Minimal pairs, such as BLiMP's data folder; by default those of the last call, as
            their files are now.
        tasks: The folder of the tasks that the study fine-tunes on, if it has any.
        arms: Some of the design's. The first of several is the baseline.
        seeds: In place of the design's.
        limit: At the end, score N pairs of each paradigm and 10 N sentences; 0 is all.
        shard: `I/N` does every Nth run from run I, and writes no report.
        stack: Train up to N runs at once, in one program. By default an accelerator takes as many
            as fit, and a CPU one.
        parallel: How many runs to do at once on this machine, each on its own cores or accelerator.
        scheduler: A Dask scheduler's address, or a Dask client, whose workers then do the runs.
    """
    require_stack_size(stack)
    starting_workers = chosen_workers(parallel, scheduler)
    folder = location(out)
    plan = load_design(design, _arms_with_random_syntax(folder)).with_overrides(overrides or {})
    usual_baseline = next(iter(plan.arms))
    plan = plan.with_arms(arms) if arms else plan
    plan = dataclasses.replace(
        plan, seeds=seeds or plan.seeds, limit=plan.limit if limit is None else limit
    )
    index, shards = (0, 1) if shard is None else parse_shard(shard)
    tuning = _tuning(plan, tasks)
    if tuning and is_remote(folder):
        raise UserError("A study that fine-tunes needs a local --out.")
    claim(folder, RECORD)
    earlier = read_study(folder)
    catalogue = Catalogue([file for arm in plan.arms for file in plan.config_of(arm, 0).components])
    named = Request(
        probes=[*probe_names(plan.probes), *probe_names(probes)],
        limit=plan.limit,
        pairs=pairs,
        order=order,
        columns=columns,
        files=files_by_probe(plan.files, catalogue) | files_by_probe(files, catalogue),
    )
    stored = Request.from_record(earlier.request) if earlier.request else Request()
    request = stored.updated(named, catalogue)
    references = as_list(references or plan.references)
    for name in references:
        require_model(name, plan.components)  # before any training
    # Seed by seed, so that a study cut short has whole comparisons.
    trials = [Trial(folder, arm, seed) for seed in plan.seeds for arm in plan.arms]
    kept = [trial for trial in earlier.trials if trial not in trials]
    plan.config_of(trials[0].arm, 0)  # reads the user's files as they are now
    with code_as_loaded(), explained(), contextlib.ExitStack() as running:
        configs = _configs(plan, [*trials, *(t for t in kept if t.arm in plan.arms)], request)
        components = as_references([file for c in configs.values() for file in c.components])
        workers = running.enter_context(starting_workers)
        if refused := _conflicts(configs, components, workers):
            log.error("Nothing was trained. %s", refused[0]["error"])
            return {"study": str(folder), "finished": 0, "failed": refused}
        # One arm alone is no comparison, so it becomes the baseline only if it is the design's.
        is_new_baseline = usual_baseline in {*plan.arms} - {trial.arm for trial in earlier.trials}
        is_first = len(plan.arms) > 1 or is_new_baseline
        in_order = [*trials, *kept] if is_first else [*earlier.trials, *trials]
        question, labels = plan.question or earlier.question, {**earlier.labels, **plan.labels}
        in_order = list(dict.fromkeys(in_order))
        write_study(folder, Study(question, in_order, request.as_record(), labels))
        _point_to_datasets(earlier.trials, configs.values())

        mine = trials[index::shards]
        jobs = [Job(trial, configs[trial], request, tuning, components) for trial in mine]
        failed = workers.do(jobs, stack)
        running.close()  # the report may need the workers' devices
        if shard is not None or len(failed) == len(mine):
            return {"study": str(folder), "finished": len(mine) - len(failed), "failed": failed}
        made = report(folder, folder / REPORT_FOLDER, components=components, references=references)
    return made | {"failed": failed}


def _arms_with_random_syntax(folder: Path) -> set[str]:
    """All seeds of a control must have one kind of false syntax."""
    runs = ((trial.arm, stored_run(trial)) for trial in read_study(folder).trials)
    return {arm for arm, run in runs if run and run.values["data.false_syntax"] == "random"}


def _configs(plan: Design, trials: Sequence[Trial], request: Request) -> dict[Trial, ConfigDict]:
    """All are checked before any is trained."""
    if not request.pairs:
        log.info("There are no --pairs, so minimal pairs and frequency bias are not measured.")
    configs, first_arm = {}, dict[str, str]()
    for trial in trials:
        configs[trial] = config = _with_pairs(plan.config_of(trial.arm, trial.seed), request)
        validate(config)
        same = first_arm.setdefault(f"{settings_digest(config)} {trial.seed}", trial.arm)
        if same != trial.arm:
            log.warning("The arms %s and %s have the same settings.", same, trial.arm)
    return configs


def _conflicts(
    configs: Mapping[Trial, ConfigDict], components: References, workers: Workers
) -> list[Failure]:
    """The stored runs that were trained with other settings than their configs'."""
    refused = []
    for trial, config in configs.items():
        question = functools.partial(conflict, trial, config)
        if may_conflict(trial, config) and (why := workers.ask(components, question)):
            refused.append({"run": str(trial), "error": why})
    return refused


def _with_pairs(config: ConfigDict, request: Request) -> ConfigDict:
    """Gives the pairs to the probes that run in training. Without any, those are left out."""
    probes, names = trackable(Catalogue(config.components)), probe_names(config.probes.names)
    for name in names:
        require_choice("A probe", name, ["all", *probes])
    if config.probes.pairs or not names:
        return config
    if not request.pair_paths:
        kept = [name for name in names if name == "all" or "pairs" not in probes[name].needs]
        return override(config, {"probes.names": ",".join(kept)})
    if len(request.pair_paths) > 1:
        raise UserError("A study takes one --pairs: a file, a folder or a quoted pattern.")
    keys = {
        "probes.pairs": request.pair_paths[0],
        "probes.pairs_order": request.order or "",
        "probes.pairs_columns": ",".join(request.columns),
    }
    return override(config, keys)


def _point_to_datasets(trials: Sequence[Trial], configs: Iterable[ConfigDict]) -> None:
    """A dataset that has moved is known by its fingerprint."""
    datasets = [Dataset(path) for path in {config.data.path for config in configs}]
    for run in filter(None, map(stored_run, trials)):
        for dataset in datasets:
            run.point_to(dataset)


def _tuning(plan: Design, tasks: PathLike | None) -> dict[str, dict[str, Any]]:
    """Each task's arguments. Its `data` is relative to `tasks`."""
    if bool(plan.finetune) != bool(tasks):
        wanted = ", ".join(sorted({str(task.get("data")) for task in plan.finetune.values()}))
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
