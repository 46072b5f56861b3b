"""The one loop of a fine-tuning: over tasks and seeds, each with a folder of its own."""

import dataclasses
import hashlib
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import jax
import numpy as np

from syntaxjax.errors import UserError
from syntaxjax.models.architecture import Params
from syntaxjax.probes.results import Result
from syntaxjax.runs.loading import Model
from syntaxjax.runs.record import code_hash
from syntaxjax.storage.folders import claim, exclusive
from syntaxjax.storage.migrations.checkpoints import leaves_in_first_order
from syntaxjax.storage.migrations.runs import FINETUNING_VERSION, upgrade_finetuning
from syntaxjax.storage.paths import PathLike, local_path, remove_folder
from syntaxjax.storage.records import digest_of, plain, read_versioned, write_json, write_records
from syntaxjax.training import checkpoints
from syntaxjax.training.devices import for_devices, usual_dtype, usual_updates_per_call
from syntaxjax.training.loop import Callback, LoopSettings
from syntaxjax.training.mesh import Mesh
from syntaxjax.training.optimizer import Optimizer
from syntaxjax.training.train_step import Task
from syntaxjax.training.trainer import Trainer

log = logging.getLogger(__name__)

_RECORD, RESULTS, PREDICTIONS = "finetune.json", "results.json", "predictions.jsonl"
_LOG_EVERY, _CHECKPOINT_EVERY = 10, 1000


class Tuning(Protocol):
    """One task, with one model and one recipe."""

    name: str

    def inputs(self) -> Mapping[str, object]:
        """What `tuning_inputs` makes of its model, rows and recipe."""

    def train(self, seed: int, folder: Path, dtype: str) -> Sequence[Mapping[str, object]]:
        """Trains in `folder` or resumes there, and returns the predictions."""

    def summary(self, folders: Mapping[int, Path]) -> Result:
        """Of these finished seeds. Under `metrics`, each has a row `seed N`."""


def require_seeds(seeds: Sequence[int]) -> None:
    if not seeds or len(set(seeds)) < len(seeds) or not all(0 <= seed < 2**31 for seed in seeds):
        raise UserError("seeds must be different whole numbers from 0.")


def refuse_scoring_on_training_rows(out: PathLike, task: str, flag: str) -> None:
    """Unless the folder has finished seeds, whose stored scores are then shown with a warning."""
    if not any((local_path(out) / task).glob(f"seed_*/{PREDICTIONS}")):
        raise UserError(
            f"Every row of {flag} is also a training row, so the score would be that on the "
            f"training data. Give {flag} rows that are held out."
        )


def local_mesh() -> Mesh:
    return Mesh(jax.local_devices())


def tuning_trainer(task: Task, optimizer: Optimizer, seed: int, mesh: Mesh, dtype: str) -> Trainer:
    """With the settings that pre-training has on these devices."""
    task = dataclasses.replace(task, architecture=for_devices(task.architecture, mesh, dtype))
    tokens = task.pipeline.batch(0)["tokens"].size
    updates = min(usual_updates_per_call(task, tokens, mesh), _LOG_EVERY)
    return Trainer(task=task, optimizer=optimizer, seed=seed, mesh=mesh, updates_per_call=updates)


def loop_settings(steps: int, callbacks: Sequence[Callback] = ()) -> LoopSettings:
    saves = range(0, steps, _CHECKPOINT_EVERY)
    return LoopSettings(
        steps=steps, log_every=_LOG_EVERY, checkpoint_steps=saves, callbacks=callbacks
    )


def tuning_inputs(
    model: Model,
    params: Params,
    rows: Iterable[Any],
    sizes: Sequence[int],
    recipe: Mapping[str, float | None],
) -> dict[str, object]:
    """`params` are those that are tuned. `rows` are of all splits, which have `sizes`."""
    weights, data = hashlib.sha256(), hashlib.sha256()
    for leaf in leaves_in_first_order(params):
        weights.update(np.asarray(leaf).tobytes())
    for row in rows:
        data.update(repr(row).encode())
    return {
        "model": weights.hexdigest(),
        "data": data.hexdigest(),
        "split": digest_of(sizes),
        **recipe,
        "tokenizer": model.tokenizer.fingerprint,
        "objective": [model.objective.name, [code_hash(model.family), code_hash(model.objective)]],
    }


def run_seeds(
    out: PathLike,
    tunings: Sequence[Tuning],
    seeds: Sequence[int],
    overall: Callable[[dict[str, Result]], Result],
) -> Result:
    """Trains what is not finished, and returns the `overall` summary of the tasks on `seeds`.

    Seeds that earlier commands finished stay: `results.json` summarises them all.
    """
    folder = local_path(out)
    asked: dict[str, Result] = {}  # by task, the summary of `seeds`
    stored: dict[str, Result] = {}  # and that of all finished seeds
    claim(folder, f"*/{_RECORD}")
    with exclusive(folder):
        records = {tuning.name: _claim_task(folder / tuning.name, tuning) for tuning in tunings}
        for tuning in tunings:
            task, begun = folder / tuning.name, records[tuning.name]
            for seed in seeds:
                _finish(tuning, seed, task / f"seed_{seed}", begun["dtype"])
            finished = {
                int(file.parent.name.removeprefix("seed_")): file.parent
                for file in task.glob(f"seed_*/{PREDICTIONS}")
            }
            about = {"data_hash": digest_of({key: begun[key] for key in ("data", "split")})}
            whole: Result = tuning.summary({n: finished[n] for n in seeds}) | about
            asked[tuning.name] = whole
            if others := sorted(finished.keys() - set(seeds)):
                whole = tuning.summary(dict(sorted(finished.items()))) | about
                rows = {f"seed {n}": whole["metrics"][f"seed {n}"] for n in others}
                asked[tuning.name] |= {"other_seeds": rows}
            stored[tuning.name] = whole
            write_json(task / RESULTS, {"format_version": FINETUNING_VERSION, **whole})
        earlier = {
            file.parent.name: read_versioned(file, FINETUNING_VERSION)
            for file in sorted(folder.glob(f"*/{RESULTS}"))
            if file.parent.name not in stored
        }
        record = {"format_version": FINETUNING_VERSION, **overall(stored)}
        write_json(folder / RESULTS, record | {"other_tasks": earlier} if earlier else record)
    return overall(asked)


def _claim_task(folder: Path, tuning: Tuning) -> Mapping[str, Any]:
    """Finished seeds are reused, so a task's folder holds one model, dataset and recipe.

    Returns its record. All seeds keep the precision of the first, on any hardware.
    """
    inputs = tuning.inputs()
    record = {"format_version": FINETUNING_VERSION, **inputs, "dtype": usual_dtype(local_mesh())}
    stored = upgrade_finetuning(claim(folder, _RECORD, record), record)
    if changed := [key for key, value in plain(inputs).items() if stored[key] != value]:
        raise UserError(f"{folder} was made with another {changed[0]}. Name a new folder.")
    return stored


def _finish(tuning: Tuning, seed: int, folder: Path, dtype: str) -> None:
    if (folder / PREDICTIONS).is_file():
        return
    log.info("Fine-tuning on %s, with seed %d.", tuning.name, seed)
    folder.mkdir(exist_ok=True)
    write_records(folder / PREDICTIONS, tuning.train(seed, folder, dtype))
    # The exported model is the result. These were for resuming, and are several times its size.
    for series in (checkpoints.WEIGHTS, checkpoints.RESUME):
        remove_folder(folder / series)
