"""A run's checkpoints, through Orbax.

`checkpoints/STEP` holds the weights and is kept. `resume/STEP` holds the optimiser's state too,
and only the newest two and those asked for are kept. In both, each loss's own arrays are an item
apart, so the network loads without them and a branch can add or drop a loss.
"""

import contextlib
import inspect
import logging
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from orbax.checkpoint import v1 as ocp

from syntaxjax.errors import UserError
from syntaxjax.losses.base import LOSS_PARAMS
from syntaxjax.models.architecture import Params
from syntaxjax.models.networks import dotted
from syntaxjax.storage.migrations import checkpoints as migrations
from syntaxjax.storage.paths import copy_folder, is_remote, remove_folder
from syntaxjax.training import hosts
from syntaxjax.training.memory import is_out_of_memory
from syntaxjax.training.mesh import place
from syntaxjax.training.train_step import State
from syntaxjax.training.trainer import Trainer

WEIGHTS, RESUME = "checkpoints", "resume"
_COMMITTED = "commit_success.txt"
_CHECKSUM = "checksum"
_OF_LOSS = "loss_"

#: A checkpoint's trees of arrays, or of their shapes, by the item that holds each.
Items = Mapping[str, Any]


def saved_steps(folder: Path) -> list[int]:
    """Once a folder is whole, Orbax gives it its plain number or, in a bucket, a mark."""
    entries = folder.glob("*")
    if is_remote(folder):
        entries = (mark.parent for mark in folder.glob(f"*/{_COMMITTED}"))
    return sorted(int(entry.name) for entry in entries if entry.name.isdecimal())


def resumable_step(run: Path) -> int | None:
    return max(saved_steps(run / RESUME), default=None)


def copy_checkpoint(source: Path, target: Path) -> None:
    """The copy does not count as saved until it is whole."""
    partial = target if is_remote(target) else target.with_name("copying")
    remove_folder(partial)
    copy_folder(source, partial, last=_COMMITTED)
    if partial != target:
        partial.rename(target)


def checksum(tree: Any) -> int:
    """The sum of all 32-bit words, modulo 2^32: the same under any sharding."""
    leaves = jax.tree.leaves(tree)
    if jax.default_backend() != "cpu" or jax.process_count() > 1:
        return int(_checksum_on_devices(leaves))
    # NumPy has finished before XLA would have compiled.
    words = (np.asarray(leaf, jnp.result_type(leaf)).view(np.uint32) for leaf in leaves)
    return sum(int(leaf.sum(dtype=np.uint32)) for leaf in words) % 2**32


@jax.jit
def _checksum_on_devices(leaves: list[jax.Array]) -> jax.Array:
    words = (jax.lax.bitcast_convert_type(leaf, jnp.uint32) for leaf in leaves)
    return jnp.stack([leaf.sum() for leaf in words]).sum()


def _cause(error: Exception) -> str:
    text = str(error).strip()
    if "No space left on device" in text:
        return "the disk is full"
    return (text.splitlines() or [type(error).__name__])[0][:200]


def _state_items(state: State) -> Items:
    """Each item holds its arrays by their dotted paths in the state."""
    items: dict[str, dict[str, jax.Array]] = {}
    for path, array in jax.tree.leaves_with_path(state):
        loss = re.search(rf"\.{LOSS_PARAMS}\.(\w+)", dotted(path))
        items.setdefault(_OF_LOSS + loss[1] if loss else "state", {})[dotted(path)] = array
    return items


def _sums(items: Items) -> dict[str, int]:
    """The network's is called `sum`."""
    return {
        name if name.startswith(_OF_LOSS) else "sum": checksum(arrays)
        for name, arrays in items.items()
    }


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        with _without_background_tracebacks():
            yield
    except Exception as error:  # damage surfaces as many types, from several libraries
        if isinstance(error, jax.errors.JaxRuntimeError) or is_out_of_memory(error):
            raise  # the devices' fault, and not the checkpoint's
        raise UserError(
            f"{path} cannot be read ({_cause(error)}). If it is damaged, move it away to use "
            "the one before it."
        ) from error


def _stored_shapes(path: Path) -> Items:
    with _reading(path):
        items = ocp.checkpointables_metadata(path).metadata
        return {name: items[name] for name in items if name.startswith(("params", "state", "loss"))}


def _load(
    path: Path, shapes: Items, records: Collection[str] = (), average_decay: float = 0.0
) -> Items:
    """The items that `shapes` names, on the devices of its shardings, and `records` of numbers.

    Orbax reads flipped bits without complaint, so the arrays are checked against their sums.
    """
    is_current, stored = migrations.is_current(path), shapes
    if not is_current:
        stored = jax.tree.map(lambda x: np.empty(x.shape, x.dtype), _stored_shapes(path))
    if (path / _CHECKSUM).exists():
        records = [*records, _CHECKSUM]
    with _reading(path):
        items = ocp.load_checkpointables(path, {**stored, **dict.fromkeys(records)})
        arrays = {name: items[name] for name in stored}
        if _CHECKSUM in items and not _sums(arrays).items() <= items.pop(_CHECKSUM).items():
            raise ValueError("its checksum is wrong")
        if is_current:
            return items
        upgraded = migrations.upgrade_checkpoint(arrays, average_decay)
        placed = jax.tree.map_with_path(
            lambda at, shape: place(upgraded[dotted(at)].reshape(shape.shape), shape.sharding),
            shapes,
        )
    return placed | {name: items[name] for name in items.keys() - arrays.keys()}


def _on_first_device(shapes: Any) -> Any:
    first = jax.sharding.NamedSharding(jax.sharding.Mesh(jax.local_devices()[:1], "data"), jax.P())
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=first), shapes)


def stored_checksum(run: Path, step: int) -> int | None:
    """That of the network's weights, without reading them; None if it was not stored."""
    path = run / WEIGHTS / str(step)
    if not (path / _CHECKSUM).exists():
        return None
    with _reading(path):
        return ocp.load_checkpointables(path, {_CHECKSUM: None})[_CHECKSUM]["sum"]


def load_weights(run: Path, step: int, shapes: Params) -> tuple[Params, dict[str, float]]:
    """The network's parameters on this host's first device, and how much data they have seen."""
    items = _load(run / WEIGHTS / str(step), {"params": _on_first_device(shapes)}, ["progress"])
    return items["params"], items["progress"]


def load_loss_params(run: Path, step: int) -> Params:
    """By the loss's name."""
    path = run / WEIGHTS / str(step)
    shapes = {name: tree for name, tree in _stored_shapes(path).items() if name != "params"}
    items = _load(path, _on_first_device(shapes)) if shapes else {}
    return {name.removeprefix(_OF_LOSS): items[name][0] for name in items}


def load_state(run: Path, step: int, trainer: Trainer) -> State:
    """A loss that a branch adds starts from its first parameters."""
    path = run / RESUME / str(step)
    shapes = _state_items(trainer.state_shapes)
    stored = {name: shapes[name] for name in shapes if name == "state" or (path / name).exists()}
    items = _load(path, stored, average_decay=trainer.optimizer.average_decay)
    if len(stored) < len(shapes):
        fresh = trainer.initial_state({})
        if decay := trainer.optimizer.average_decay:  # as if they had stood for all steps so far
            ema = optax.tree.scale(1 - decay**step, fresh.params)
            fresh = fresh._replace(ema_state=optax.EmaState(fresh.step, ema))
        items = {**_state_items(fresh), **items}
    arrays = {name: array for item in items.values() for name, array in item.items()}
    return jax.tree.map_with_path(lambda at, _: arrays[dotted(at)], trainer.state_shapes)


class Saver:
    """Saves in the background while training goes on."""

    def __init__(self, run: Path, weights: Any, resume: Any) -> None:
        self._run, self._weights, self._resume = run, weights, resume
        self._pending: list[Any] = []

    def save_weights(self, step: int, params: Params, progress: Mapping[str, float]) -> None:
        network = {name: tree for name, tree in params.items() if name != LOSS_PARAMS}
        losses = {_OF_LOSS + name: [tree] for name, tree in params.get(LOSS_PARAMS, {}).items()}
        self._start(self._weights, step, {"params": network, **losses}, progress=dict(progress))

    def save_state(self, step: int, state: State) -> None:
        self._start(self._resume, step, _state_items(state))

    def wait(self) -> None:
        with _reporting_failure(self._run):
            try:
                self._weights.wait()
            finally:
                self._resume.wait()
            # Orbax keeps a thread and three open files for a save until its result is asked for.
            while self._pending:
                self._pending.pop().result()

    def _start(self, checkpointer: Any, step: int, arrays: Items, **records: Any) -> None:
        records |= {_CHECKSUM: _sums(arrays), migrations.FORMAT_ITEM: migrations.FORMAT}
        items = {**arrays, **records}
        with _reporting_failure(self._run):
            self._pending.append(checkpointer.save_checkpointables_async(step, items, force=True))


@contextlib.contextmanager
def _reporting_failure(run: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:  # TensorStore raises ValueError for any failed write
        if is_out_of_memory(error):
            raise
        raise UserError(
            f"A checkpoint could not be saved in {run} ({_cause(error)}). The earlier ones are "
            "kept: make room, and repeat the command."
        ) from error


@contextlib.contextmanager
def _without_background_tracebacks() -> Iterator[None]:
    """At a failure, Orbax closes its event loop on the reads or writes that are still under way.

    Each of them then reports at length, though the failure itself is raised once.
    """

    def is_kept(record: logging.LogRecord) -> bool:
        return not (record.exc_info or str(record.msg).startswith("Task was destroyed"))

    def report(lost: Any) -> None:
        if not (inspect.iscoroutine(lost.object) or str(lost.exc_value) == "Event loop is closed"):
            usual(lost)

    loggers = [logging.getLogger(name) for name in ("absl", "asyncio")]
    usual, sys.unraisablehook = sys.unraisablehook, report
    for logger in loggers:
        logger.addFilter(is_kept)
    yield
    # Not after a failure, when some of them have yet to report.
    for logger in loggers:
        logger.removeFilter(is_kept)
    sys.unraisablehook = usual


@contextlib.contextmanager
def saver(run: Path, resumed_step: int | None, keep_state: Collection[int]) -> Iterator[Saver]:
    """Weights after `resumed_step` are from an interrupted attempt, and will be made again."""
    with hosts.together():
        for step in saved_steps(run / WEIGHTS) if hosts.is_primary() else ():
            if resumed_step is None or step > resumed_step:
                remove_folder(run / WEIGHTS / str(step))
    policies = ocp.training.preservation_policies
    kept = policies.AnyPreservationPolicy(
        [policies.LatestN(2), policies.CustomSteps(list(keep_state))]
    )
    with (
        _without_background_tracebacks(),
        ocp.training.Checkpointer(
            run / WEIGHTS, preservation_policy=policies.PreserveAll(), cleanup_tmp_directories=True
        ) as weights,
        ocp.training.Checkpointer(
            run / RESUME, preservation_policy=kept, cleanup_tmp_directories=True
        ) as resume,
    ):
        opened = Saver(run, weights, resume)
        yield opened
        opened.wait()
