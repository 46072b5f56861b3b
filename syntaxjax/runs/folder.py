"""The run folder: what it records, and when training may go on in it."""

import dataclasses
import hashlib
import importlib.metadata
import io
import json
import logging
import platform
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from ml_collections import ConfigDict

from syntaxjax.corpus.dataset import Dataset
from syntaxjax.corpus.tokenizer import Tokenizer
from syntaxjax.errors import UserError
from syntaxjax.layers.architecture import SEQ2SEQ_FAMILIES, Architecture
from syntaxjax.remote import staged
from syntaxjax.runs.config import flat_config
from syntaxjax.runs.defaults import default_config
from syntaxjax.seq2seq.architecture import T5Architecture
from syntaxjax.storage import (
    location,
    plain,
    read_records,
    read_versioned,
    require_empty,
    write_json,
    write_records,
)
from syntaxjax.training import checkpoints, hosts
from syntaxjax.training.metrics_log import METRICS

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
RECORD = "run.json"

_PACKAGES = (
    "syntaxjax",
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "orbax-checkpoint",
    "grain",
    "numpy",
    "tokenizers",
)
_DATASET_FACTS = (
    "fingerprint",
    "train",
    "unigram_entropy",
    "synthetic",
    "parser",
    "tree_schemes",
    "sources",
)
# Keys that may change when a run resumes, and those that may also change in a branch.
_FREE_ON_RESUME = (
    "data.path",
    "model.remat",
    "model.attention",
    "model.vocab_multiple",
    "mesh.",
    "train.",
    "checkpoint.",
    "eval.",
    "probes.",
)
_FREE_ON_BRANCH = (*_FREE_ON_RESUME, "smoothing.", "attention_penalty.", "optimizer.learning_rate")


@dataclasses.dataclass(frozen=True)
class Run:
    path: Path
    record: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> "Run":
        return cls(path, read_versioned(path / RECORD, FORMAT_VERSION))

    @property
    def config(self) -> dict[str, Any]:
        return self.record["config"]

    @property
    def architecture(self) -> Architecture:
        fields = self.record["architecture"]
        return (T5Architecture if fields["family"] in SEQ2SEQ_FAMILIES else Architecture)(**fields)

    @property
    def steps(self) -> list[int]:
        """Those whose weights are saved."""
        return checkpoints.saved_steps(self.path / checkpoints.WEIGHTS)

    @property
    def token_counts(self) -> np.ndarray:
        return np.load(io.BytesIO((self.path / "token_counts.npy").read_bytes()))

    def stages_until(self, step: int) -> list[dict[str, Any]]:
        """The settings under which the first `step` updates were made, in order."""
        current = {key: self.record[key] for key in ("config", "extra_loss", "versions")}
        stages = [*self.record["earlier_stages"], current | {"until_step": step}]
        ended = [stage for stage in stages if stage["until_step"] < step]
        return [*ended, stages[len(ended)] | {"until_step": step}]

    def dataset(self) -> Dataset:
        path = location(self.config["data"]["path"])
        dataset = Dataset(path) if path.is_dir() else None
        if not dataset or dataset.manifest["fingerprint"] != self.record["dataset"]["fingerprint"]:
            raise UserError(f"The run's dataset is no longer at {path}. Name the text with --data.")
        return dataset


def find_run(name: str) -> tuple[Run, int | None] | None:
    """The run that `RUN` or `RUN/checkpoints/STEP` names, and the step. None for anything else."""
    path = location(name)
    if (path / RECORD).is_file():
        return Run.open(path), None
    in_series = path.parent.name in (checkpoints.WEIGHTS, checkpoints.RESUME)
    if in_series and path.name.isdecimal() and (path.parents[1] / RECORD).is_file():
        return Run.open(path.parents[1]), int(path.name)
    return None


def start_run(
    path: Path,
    config: ConfigDict,
    architecture: Architecture,
    dataset: Dataset,
    tokenizer: Tokenizer,
    facts: Mapping[str, Any],
) -> Run:
    """Sets up a new run or a branch, or checks that an existing run is this one."""
    record = plain(
        {
            "format_version": FORMAT_VERSION,
            "config": config.to_dict(),
            "architecture": dataclasses.asdict(architecture),
            "dataset": {name: dataset.manifest[name] for name in _DATASET_FACTS},
            **facts,
            "versions": {"python": platform.python_version()}
            | {name: importlib.metadata.version(name) for name in _PACKAGES},
            "device": jax.devices()[0].device_kind,
            "earlier_stages": [],
        }
    )
    hosts.require_shared(path)
    _require_same_on_all_hosts(record)
    with hosts.together():
        if hosts.is_primary():
            _write_run(path, record, dataset, tokenizer)
    return Run.open(path)


def _require_same_on_all_hosts(record: dict[str, Any]) -> None:
    """Each host makes its own rows and compiles its own update, so a difference would pass."""
    config = record["config"] | {"data": record["config"]["data"] | {"path": ""}}
    facts = {"config": config, "dataset": record["dataset"]["fingerprint"]}
    for name, value in (facts | {"package versions": record["versions"]}).items():
        digest = hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
        if len(set(hosts.exchange(digest))) > 1:
            raise UserError(f"The hosts differ in their {name}. Start the same command on each.")


def _write_run(path: Path, record: dict[str, Any], dataset: Dataset, tokenizer: Tokenizer) -> None:
    resumed, origin = checkpoints.resumable_step(path), record["config"]["train"]["branch_from"]
    if not (path / RECORD).is_file():
        require_empty(path)
    elif resumed is not None:
        _resume(Run.open(path), record, resumed)
        return
    elif len(Run.open(path).steps) > 1 and not origin:
        raise UserError(f"{path} has weights but no state in resume/. Train in a new folder.")

    parent = _branch_point(origin, record) if origin else None
    if parent:
        record["earlier_stages"] = parent[0].stages_until(parent[1])
    write_json(path / RECORD, record)
    with staged(path) as folder:
        tokenizer.save(folder / "tokenizer")
        np.save(folder / "token_counts.npy", dataset.token_counts)
    if parent:
        _copy_history(*parent, path)


def _require_same(run: Run, record: dict[str, Any], free: tuple[str, ...], remedy: str) -> None:
    # A key that is newer than the run had its default.
    old = plain(flat_config(default_config())) | flat_config(run.config)
    new = flat_config(record["config"])
    changes = [
        f"{key}={old[key]} (now {new[key]})"
        for key in new
        if old[key] != new[key] and key not in free and f"{key.partition('.')[0]}." not in free
    ]
    if run.record["dataset"]["fingerprint"] != record["dataset"]["fingerprint"]:
        changes.append(f"another dataset ({old['data.path']})")
    if run.record.get("denoising_fingerprint") != record.get("denoising_fingerprint"):
        changes.append("another dataset to denoise")
    if run.record["extra_loss"] != record["extra_loss"] and free is _FREE_ON_RESUME:
        changes.append(f"extra_loss={run.record['extra_loss']}")
    if changes:
        raise UserError(f"{run.path} was trained with {', '.join(changes)}. {remedy}")


def _resume(run: Run, record: dict[str, Any], step: int) -> None:
    _require_same(run, record, _FREE_ON_RESUME, "Repeat those settings, or use a new --workdir.")
    old, new = (config["train"]["steps"] for config in (run.config, record["config"]))
    if new < step:
        raise UserError(
            f"{run.path} is at step {step}, past train.steps={new}. Use a new --workdir."
        )
    if new == old == step:
        return
    record["earlier_stages"] = run.record["earlier_stages"]
    if new != old or record["versions"] != run.record["versions"]:
        record["earlier_stages"] = run.stages_until(step)
    if new != old:
        log.warning(
            "train.steps was %d and is now %d. Schedules that are fractions of the run change from "
            "step %d on, so this will differ from a run that was %d steps long from the start.",
            *(old, new, step, new),
        )
    write_json(run.path / RECORD, record)


def _branch_point(name: str, record: dict[str, Any]) -> tuple[Run, int]:
    found = find_run(name)
    if not found:
        raise UserError(f"train.branch_from must be RUN or RUN/checkpoints/STEP, not {name}.")
    parent, step = found
    saved = checkpoints.saved_steps(parent.path / checkpoints.RESUME)
    step = max(saved, default=0) if step is None else step
    if step not in saved:
        raise UserError(
            f"{parent.path} kept the optimiser's state at steps {saved}, not at {step}. Branch "
            f"from one of those, or train it with checkpoint.keep_state=({step},)."
        )
    if step >= record["config"]["train"]["steps"]:
        raise UserError(
            f"train.steps counts from the start of {parent.path}, so must exceed {step}."
        )
    _require_same(
        parent, record, _FREE_ON_BRANCH, "A branch may change only the losses and the rate."
    )
    return parent, step


def _copy_history(parent: Run, step: int, path: Path) -> None:
    """A branch is a copy of its parent's past, from which it then simply resumes."""
    lines = read_records(parent.path / METRICS)
    write_records(path / METRICS, (line for line in lines if line["step"] <= step))
    copied = checkpoints.saved_steps(path / checkpoints.WEIGHTS)
    folders = [f"{checkpoints.WEIGHTS}/{n}" for n in parent.steps if n <= step and n not in copied]
    for folder in (*folders, f"{checkpoints.RESUME}/{step}"):
        checkpoints.copy_checkpoint(parent.path / folder, path / folder)
