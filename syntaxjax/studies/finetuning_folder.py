"""The folder of a fine-tuning: a task's record, and each seed's model and predictions."""

import contextlib
import hashlib
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from syntaxjax.errors import UserError
from syntaxjax.layers.transformer import Params
from syntaxjax.locks import exclusive
from syntaxjax.storage import (
    PathLike,
    local_path,
    plain,
    read_versioned,
    require_empty,
    write_json,
)
from syntaxjax.training import checkpoints

FORMAT_VERSION = 1
_RECORD, PREDICTIONS = "finetune.json", "predictions.jsonl"
CHECKPOINT_EVERY = 1000


def require_seeds(seeds: Sequence[int]) -> None:
    if not seeds or len(set(seeds)) < len(seeds) or not all(0 <= seed < 2**31 for seed in seeds):
        raise UserError("seeds must be different whole numbers from 0.")


def versioned(content: Mapping[str, Any]) -> dict[str, Any]:
    return plain({"format_version": FORMAT_VERSION, **content})


@contextlib.contextmanager
def opened(out: PathLike) -> Iterator[Path]:
    """A new folder, or an earlier fine-tuning's."""
    folder = local_path(out)
    if not any(folder.glob(f"*/{_RECORD}")):
        require_empty(folder)
    with exclusive(folder):
        yield folder


def claim(folder: Path, params: Params, settings: Mapping[str, Any]) -> None:
    """Finished seeds are reused, so a task's folder holds one model, dataset and recipe."""
    weights = hashlib.sha256()
    for leaf in jax.tree.leaves(params):
        weights.update(np.asarray(leaf).tobytes())
    record = versioned({"model": weights.hexdigest(), **settings})
    if (folder / _RECORD).is_file():
        stored = read_versioned(folder / _RECORD, FORMAT_VERSION)
        if changed := [key for key in record if record[key] != stored.get(key)]:
            raise UserError(f"{folder} was made with another {changed[0]}. Name a new --out.")
    folder.mkdir(exist_ok=True)
    write_json(folder / _RECORD, record)


def remove_checkpoints(run: Path) -> None:
    """The exported model is the result. These were for resuming, and are several times its size."""
    for series in (checkpoints.WEIGHTS, checkpoints.RESUME):
        shutil.rmtree(run / series)
