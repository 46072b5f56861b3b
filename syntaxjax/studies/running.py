"""Running a study: search, train and measure every arm with every seed, then report."""

import contextlib
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from syntaxjax.config.catalogue import Catalogue
from syntaxjax.config.keys import KeyValues
from syntaxjax.config.user_code import code_as_loaded, explained
from syntaxjax.corpus.datasets.writer import parse_shard
from syntaxjax.corpus.readers.files import as_list
from syntaxjax.corpus.readers.passages import is_named
from syntaxjax.errors import UserError, require_choice
from syntaxjax.eval_data.minimal_pairs.reader import PairData
from syntaxjax.evaluation.measures import Measure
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
from syntaxjax.storage.folders import claim
from syntaxjax.storage.paths import PathLike, is_remote, local_path, location
from syntaxjax.storage.study_folder import RECORD, Study, read_study
from syntaxjax.studies.derived_data import filters_of, with_derived_data, with_filter_measures
from syntaxjax.studies.design import REPORT_FOLDER, Design, load_design
from syntaxjax.studies.job import stored_run
from syntaxjax.studies.own_data import with_own_data
from syntaxjax.studies.stacks import require_stack_size
from syntaxjax.studies.work import Work
from syntaxjax.studies.workers import chosen_workers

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
    """Searches, trains, probes and reports. Calling it again resumes, and retries failed runs.

    Runs of other arms and seeds that the folder holds stay in the study. If it holds an arm under
    other settings, nothing is trained, and those runs are returned as `failed`.

    It returns what `report` returns, and under `failed` the runs that did, each with its error.

    Args:
        design: hierarchy, which_syntax, smoothing, sudden_drops, step, frequency_direction,
            combined, impossible or rearing, each with `:laptop` or `:paper`; or
            `FILE.py[:VARIANT]`. In Python, also a dictionary.
        out: A new folder or `gs://` path, or this study's own.
        overrides: Config keys for all arms, such as `data.path`. An arm's own keys win.
        pairs: Minimal pairs, such as BLiMP's data folder; by default those of the last call, as
            their files are now.
        tasks: The folder of the tasks that the study fine-tunes on, if it has any.
        arms: Some of the design's. The first of several is the baseline.
        seeds: In place of the design's.
        limit: At the end, score N pairs of each paradigm and 10 N sentences; 0 is all.
        shard: `I/N` does every Nth run from run I, or with a search every Nth arm, and writes no
            report.
        stack: Train up to N runs at once, in one program. By default an accelerator takes as many
            as fit, and a CPU one.
        parallel: How many runs to do at once on this machine, each on its own cores or accelerator.
        scheduler: A Dask scheduler's address, or a Dask client, whose workers then do the runs.
    """
    require_stack_size(stack)
    starting_workers = chosen_workers(parallel, scheduler)
    folder, part = location(out), (0, 1) if shard is None else parse_shard(shard)
    plan = load_design(design, _arms_with_random_syntax(folder)).with_overrides(overrides or {})
    plan = dataclasses.replace(
        plan, seeds=seeds or plan.seeds, limit=plan.limit if limit is None else limit
    ).in_folder(folder)
    arms = list(dict.fromkeys(arms or plan.arms))
    for arm in arms:
        require_choice("An arm", arm, plan.arms)
    fine_tuning = _fine_tuning(plan, tasks, folder)
    claim(folder, RECORD)
    catalogue = Catalogue([file for arm in arms for file in plan.config_of(arm, 0).components])
    references = as_list(references or plan.references)
    for name in references:
        require_model(name, plan.components)  # before any training

    plan, earlier = with_own_data(plan, folder), read_study(folder)
    named = Request(
        probes=[*probe_names(plan.probes), *probe_names(probes)],
        limit=plan.limit,
        pairs=pairs if is_named(pairs) else plan.pairs,
        order=order,
        columns=columns,
        files=files_by_probe(plan.files, catalogue) | files_by_probe(files, catalogue),
    )
    plan, request = _measures_and_request(plan, earlier, named, catalogue)
    plan = with_derived_data(plan, [*arms, *(trial.arm for trial in earlier.trials)], folder)
    plan.config_of(arms[0], 0)  # reads the user's files as they are now
    with code_as_loaded(), explained(), contextlib.ExitStack() as running:
        work = Work(plan, arms, folder, request, catalogue, fine_tuning)
        workers = running.enter_context(starting_workers)
        if refused := work.conflicts(workers):
            log.error("Nothing was trained. %s", refused[0]["error"])
            return {"study": str(folder), "finished": 0, "failed": refused}
        work.save()
        outcome = work.do(workers, stack, part)
        running.close()  # the report may need the workers' devices
        if shard is not None or not outcome["finished"]:
            return outcome
        components = work.jobs[0].components
        made = report(folder, folder / REPORT_FOLDER, components=components, references=references)
    return made | {"failed": outcome["failed"]}


def _arms_with_random_syntax(folder: Path) -> set[str]:
    """All seeds of a control must have one kind of false syntax."""
    runs = ((trial.arm, stored_run(trial)) for trial in read_study(folder).trials)
    return {arm for arm, run in runs if run and run.values["data.false_syntax"] == "random"}


def _fine_tuning(plan: Design, tasks: PathLike | None, folder: Path) -> dict[str, dict[str, Any]]:
    """Each task's arguments. Its `data` is relative to `tasks`."""
    if bool(plan.finetune) != bool(tasks):
        wanted = ", ".join(sorted({str(task.get("data")) for task in plan.finetune.values()}))
        raise UserError(
            f"This study fine-tunes. Name the folder that holds {wanted} with --tasks."
            if plan.finetune
            else "This study does not fine-tune. Drop --tasks."
        )
    if tasks and is_remote(folder):
        raise UserError("A study that fine-tunes needs a local --out.")
    tuning = {}
    for name, options in plan.finetune.items():
        keys = {"data", *options.keys() & {"dev", "test", "arities"}}
        paths = {key: local_path(tasks or "") / options.get(key, "") for key in keys}
        if absent := [path for path in paths.values() if not path.exists()]:
            raise UserError(f"The task {name} needs {absent[0]}, which does not exist.")
        tuning[name] = {**options, **paths}
    return tuning


def _measures_and_request(
    plan: Design, earlier: Study, named: Request, catalogue: Catalogue
) -> tuple[Design, Request]:
    """The design with its measures checked, and what its runs are measured on.

    What the design and the command leave out is as the folder has it.
    """
    stored = Request.from_record(earlier.request) if earlier.request else Request()
    if any(filters_of(plan)):
        plan = with_filter_measures(plan, stored.updated(named, catalogue))
    primary, further = plan.primary or earlier.primary, plan.measures or earlier.measures
    request = stored.updated(dataclasses.replace(named, only_named=bool(primary)), catalogue)
    given = [primary, *further] if primary else further
    measures = [Measure.of(x).checked(catalogue, request, plan.finetune) for x in given]

    probes, known = set(request.probes), trackable(catalogue)
    for name in filter(None, (measure.probe for measure in measures)):
        require_choice("The probe of a study's measure", name, known)
        probes.add(name)
    of_pairs = {name for name, probe in known.items() if "pairs" in probe.needs}
    if primary and request.pairs and not probes & of_pairs:  # naming pairs asks for their probes
        probes |= {name for name in of_pairs if known[name].in_every_study}
    if not request.pairs and (probes & of_pairs or not primary):
        log.info("There are no --pairs, so minimal pairs and frequency bias are not measured.")
    if probes != set(request.probes):
        request = dataclasses.replace(request, probes=sorted(probes))
    primary = measures.pop(0) if primary else None
    return dataclasses.replace(plan, primary=primary, measures=measures), request
