"""Starting a run or a branch in a folder, or checking that the run there is this one."""

import dataclasses
import importlib.metadata
import logging
import platform
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from syntaxjax.config.fields import Role
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer
from syntaxjax.errors import UserError
from syntaxjax.losses.function import EXTRA_LOSS
from syntaxjax.models.architecture import Architecture
from syntaxjax.runs.identity import Identity
from syntaxjax.runs.run import FORMAT_VERSION, RECORD, Run, find_run
from syntaxjax.runs.version_1 import UNKNOWN_SOURCE
from syntaxjax.storage.buckets import remove_folder, staged
from syntaxjax.storage.folders import claim
from syntaxjax.storage.records import digest_of, plain, read_records, write_json, write_records
from syntaxjax.training import checkpoints, hosts
from syntaxjax.training.metrics_log import METRICS

log = logging.getLogger(__name__)

_PACKAGES = (
    *("syntaxjax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint"),
    *("grain", "numpy", "tokenizers"),
)
_DATASET_FACTS = (
    *("fingerprint", "train", "unigram_entropy", "synthetic"),
    *("parser", "tree_schemes", "sources"),
)


def versions() -> dict[str, str]:
    """Of Python, and of the packages that could change a result."""
    packages = {name: importlib.metadata.version(name) for name in _PACKAGES}
    return {"python": platform.python_version()} | packages


def new_record(
    config: ConfigDict, architecture: Architecture, dataset: Dataset, facts: Mapping[str, Any]
) -> dict[str, Any]:
    return plain(
        {
            "format_version": FORMAT_VERSION,
            "config": config.to_dict(),
            "architecture": architecture.as_record(),
            "dataset": {name: dataset.manifest[name] for name in _DATASET_FACTS},
            **facts,
            "versions": versions(),
            "device": jax.devices()[0].device_kind,
            "earlier_stages": [],
        }
    )


def start_run(path: Path, record: dict[str, Any], dataset: Dataset, tokenizer: Tokenizer) -> Run:
    hosts.require_shared(path)
    _require_same_on_all_hosts(record)
    with hosts.together():
        if hosts.is_primary():
            claim(path, RECORD)
            run = Run.open(path) if (path / RECORD).is_file() else None
            if run and has_trained(run):
                _resume(run, record, dataset)
            else:
                _start(path, record, dataset, tokenizer)
    return Run.open(path, record["config"]["components"])


def has_trained(run: Run) -> bool:
    """False if it stopped before its first checkpoint, or while it copied its parent's."""
    if resumed := checkpoints.resumable_step(run.path):
        return True
    inherited = [stage["until_step"] for stage in run.record["earlier_stages"]]
    is_branch = run.values["train.branch_from"] and resumed is None
    logged_alone = not run.steps and (run.path / "probes").exists()  # its weights were removed
    return logged_alone or max(run.steps, default=0) > (
        max(inherited, default=0) if is_branch else 0
    )


def changes_from(run: Run, record: Mapping[str, Any], roles: Collection[Role]) -> list[str]:
    """In words, how the run that `record` describes would differ from `run`."""
    before = run.identity
    code = f"the code of {EXTRA_LOSS}"
    now = Identity.of(record)
    if (
        before.values.get(code) == UNKNOWN_SOURCE
        and run.record["extra_loss"] == record["extra_loss"]
    ):
        log.warning("%s recorded only the name of its extra_loss, which is the same.", run.path)
        before = dataclasses.replace(before, values=before.values | {code: now.values[code]})
    return before.changes(now, roles)


def _require_same_on_all_hosts(record: dict[str, Any]) -> None:
    """Each host makes its own rows and compiles its own update, so a difference would pass."""
    values = Identity.of(record).values
    facts = {
        "dataset": values["dataset"],
        "config": {key: values[key] for key in values.keys() - {"data.path", "components"}},
        "package versions": record["versions"],
    }
    for name, value in facts.items():
        if len(set(hosts.exchange(digest_of(value)))) > 1:
            raise UserError(f"The hosts differ in their {name}. Start the same command on each.")


def _start(path: Path, record: dict[str, Any], dataset: Dataset, tokenizer: Tokenizer) -> None:
    """What an earlier attempt left holds no training, so it is replaced."""
    origin = record["config"]["train"]["branch_from"]
    parent = _checked_branch_point(origin, record) if origin else None
    if parent:
        record["earlier_stages"] = parent[0].stages_until(parent[1])
    for series in (checkpoints.RESUME, checkpoints.WEIGHTS):
        remove_folder(path / series)
    write_json(path / RECORD, record)
    with staged(path) as folder:
        tokenizer.save(folder / "tokenizer")
        np.save(folder / "token_counts.npy", dataset.token_counts)
    if parent:
        _copy_history(*parent, path)


def _resume(run: Run, record: dict[str, Any], dataset: Dataset) -> None:
    if changes := changes_from(run, record, (Role.FIXED, Role.BRANCH)):
        raise UserError(
            f"{run.path} was trained with {', '.join(changes)}. Restore that, or use a new "
            "--workdir."
        )
    step = checkpoints.resumable_step(run.path)
    if step is None:
        raise UserError(f"{run.path} has weights but no state in resume/. Train in a new folder.")
    old, new = (config["train"]["steps"] for config in (run.config, record["config"]))
    if new < step:
        raise UserError(
            f"{run.path} is at step {step}, past train.steps={new}. Use a new --workdir."
        )
    if new == old == step:
        run.point_to(dataset)
        run.amend({name: record["config"][name] for name in ("eval", "probes")})
        return
    record["earlier_stages"] = run.record["earlier_stages"]
    record["origins"] = {**record["origins"], **run.record.get("origins", {})}
    if changes_from(run, record, [Role.RESUME]) or record["versions"] != run.record["versions"]:
        record["earlier_stages"] = run.stages_until(step)
    if new != old:
        log.warning(
            "train.steps was %d and is now %d. Schedules that are fractions of the run change from "
            "step %d on, so this will differ from a run that was %d steps long from the start.",
            *(old, new, step, new),
        )
    write_json(run.path / RECORD, record)


def branch_point(name: str) -> tuple[Run, int] | None:
    """The run that `train.branch_from` names and the step, by default its last."""
    if not (found := find_run(name)):
        return None
    parent, step = found
    return parent, (checkpoints.resumable_step(parent.path) or 0) if step is None else step


def _checked_branch_point(name: str, record: dict[str, Any]) -> tuple[Run, int]:
    if not (found := branch_point(name)):
        raise UserError(f"train.branch_from must be RUN or RUN/checkpoints/STEP, not {name}.")
    parent, step = found
    saved = checkpoints.saved_steps(parent.path / checkpoints.RESUME)
    if step not in saved:
        raise UserError(
            f"{parent.path} kept the optimiser's state at steps {saved}, not at {step}. Branch "
            f"from one of those, or train it with checkpoint.keep_state=({step},)."
        )
    if step >= record["config"]["train"]["steps"]:
        raise UserError(
            f"train.steps counts from the start of {parent.path}, so must exceed {step}."
        )
    changes = changes_from(parent, record, [Role.FIXED])
    changes = [each for each in changes if "train.branch_from" not in each]
    earlier = parent.record.get("loss_shapes", {})
    changes += [
        f"parameters of other shapes in {loss}"
        for loss, shapes in record["loss_shapes"].items()
        if earlier.get(loss, shapes) != shapes
    ]
    if changes:
        raise UserError(
            f"{parent.path} was trained with {', '.join(changes)}. A branch may change only the "
            "losses and the rate."
        )
    return parent, step


def _copy_history(parent: Run, step: int, path: Path) -> None:
    """A branch is a copy of its parent's past, from which it then simply resumes."""
    lines = read_records(parent.path / METRICS)
    write_records(path / METRICS, (line for line in lines if line["step"] <= step))
    folders = [f"{checkpoints.WEIGHTS}/{n}" for n in parent.steps if n <= step]
    for folder in (*folders, f"{checkpoints.RESUME}/{step}"):
        checkpoints.copy_checkpoint(parent.path / folder, path / folder)
