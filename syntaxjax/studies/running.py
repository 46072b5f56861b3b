"""Running a study: train and measure every arm with every seed, then report."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from syntaxjax.corpus.dataset import Dataset
from syntaxjax.corpus.files import Paths, as_list
from syntaxjax.corpus.pairs import PairFiles
from syntaxjax.corpus.shards import parse_shard
from syntaxjax.errors import UserError
from syntaxjax.locks import Busy
from syntaxjax.probes.results import Result
from syntaxjax.probes.tracking import PROBES, probe_names
from syntaxjax.runs.config import flat_config
from syntaxjax.runs.models import Model
from syntaxjax.runs.validation import validate
from syntaxjax.storage import PathLike, local_path, location
from syntaxjax.studies.design import REPORT_FOLDER, Design, load_design
from syntaxjax.studies.finetuning import finetune
from syntaxjax.studies.folder import Trial, write_study
from syntaxjax.studies.measurements import final_measurements
from syntaxjax.studies.report.page import report
from syntaxjax.studies.seq2seq_finetuning import finetune_seq2seq
from syntaxjax.studies.training import train

log = logging.getLogger(__name__)

# These may differ between the machines of one study.
_LOCAL_KEYS = ("data.path", "probes.pairs", "mesh.", "train.devices", "train.accumulate")


def study(
    design: str | Mapping[str, Any],
    out: PathLike,
    *,
    overrides: Mapping[str, Any] | None = None,
    pairs: Paths | None = None,
    tasks: PathLike | None = None,
    arms: Sequence[str] = (),
    seeds: Sequence[int] = (),
    limit: int | None = None,
    shard: str | None = None,
) -> Result:
    """Trains, probes and reports. Calling it again resumes, and tries failed runs again.

    Args:
        design: A shipped study such as `smoothing:laptop`, `FILE.py[:VARIANT]`, or a dictionary.
        out: A new folder, or this study's own.
        overrides: Config keys for all arms, such as `data.path`. An arm's own keys win.
        pairs: Minimal pairs, such as BLiMP's data folder.
        tasks: The folder of the tasks that the study fine-tunes on, if it has any.
        arms: Some of the design's. The first is the baseline.
        seeds: In place of the design's.
        limit: At the end, score N pairs of each paradigm and 10 N sentences; 0 is all.
        shard: `I/N` does every Nth run from run I, and writes no report.

    Returns:
        What `report` returns, and under `failed` the runs that did, each with its error.
    """
    plan = load_design(design).with_overrides(overrides or {})
    plan = plan.with_arms(arms) if arms else plan
    plan = dataclasses.replace(
        plan, seeds=seeds or plan.seeds, limit=plan.limit if limit is None else limit
    )
    index, shards = (0, 1) if shard is None else parse_shard(shard)
    folder, tuning = location(out), _tuning(plan, tasks)
    configs = _trials(plan, folder, pairs)
    write_study(folder, plan.question, list(configs))
    mine, failed = list(configs)[index::shards], []
    for number, trial in enumerate(mine, 1):
        name = f"{trial.arm}, seed {trial.seed}"
        is_done = trial.outcome()["status"] == "finished"
        log.info("Run %d of %d: %s%s", number, len(mine), name, ": finished." * is_done)
        try:
            if not is_done:
                _complete(trial, configs[trial], pairs, plan.limit, tuning)
        except Exception as error:  # one arm must not cost the others their night
            expected = isinstance(error, UserError | OSError)
            message = str(error) if expected else f"{type(error).__name__}: {error}"
            log.error("%s failed: %s", name, message, exc_info=not expected)
            failed.append({"run": name, "error": message})
            if not isinstance(error, Busy):  # its outcome is the other writer's to record
                trial.record("failed", error=message)
    if shard is not None or len(failed) == len(mine):
        return {"study": str(folder), "finished": len(mine) - len(failed), "failed": failed}
    return report(folder, folder / REPORT_FOLDER) | {"failed": failed}


def _trials(plan: Design, folder: Path, pairs: Paths | None) -> dict[Trial, ConfigDict]:
    """Seed by seed, so that a study cut short has whole comparisons. All are checked first."""
    if not pairs:
        log.info("There are no --pairs, so minimal pairs and frequency bias are not measured.")
    measured = [plan.limit, pairs and PairFiles(pairs, plan.limit or None).hash, plan.finetune]
    trials = {}
    for seed in plan.seeds:
        seen: dict[str, str] = {}
        for arm in plan.arms:
            config = plan.config_of(arm, seed)
            _give_pairs(config, pairs)
            validate(config)
            settings = {
                k: v for k, v in flat_config(config).items() if not k.startswith(_LOCAL_KEYS)
            }
            facts = [settings, Dataset(config.data.path).manifest["fingerprint"], measured]
            digest = hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode())
            trial = Trial(folder, arm, seed, digest.hexdigest()[:16])
            if seen.setdefault(trial.digest, arm) != arm:
                log.warning("The arms %s and %s have the same settings.", seen[trial.digest], arm)
            trials[trial] = config
    return trials


def _give_pairs(config: ConfigDict, pairs: Paths | None) -> None:
    """To the probes that run during training. Without any pairs, those probes are left out."""
    probes = config.probes
    if pairs and probes.names and not probes.pairs:
        if len(as_list(pairs)) > 1:
            raise UserError("A study takes one --pairs: a file, a folder or a quoted pattern.")
        probes.pairs = as_list(pairs)[0]
    if not probes.pairs:
        needy = [name for name, probe in PROBES.items() if "pairs" in probe.needs]
        probes.names = ",".join(name for name in probe_names(probes.names) if name not in needy)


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
        for absent in (path for path in paths.values() if not path.exists()):
            raise UserError(f"The task {name} needs {absent}, which does not exist.")
        tuning[name] = {**options, **paths}
    return tuning


def _complete(
    trial: Trial,
    config: ConfigDict,
    pairs: Paths | None,
    limit: int,
    tuning: Mapping[str, dict[str, Any]],
) -> None:
    model = train(config, trial.run)
    assert model.run
    final_measurements(model.run, pairs, limit)
    scores = {name: _tuned(model, trial, name, options) for name, options in tuning.items()}
    trial.record("finished", tuned=scores)


def _tuned(model: Model, trial: Trial, name: str, options: dict[str, Any]) -> dict[str, Any]:
    tune = finetune_seq2seq if model.architecture.seq2seq else finetune
    out = trial.run / f"tuned_at_{model.step}" / name
    result = tune(model, out=out, seeds=[trial.seed], **options)
    return {"metric": result.get("metric", "score"), "score": result["score"]}
