"""A run's checkpoints, through Orbax.

`checkpoints/STEP` holds the weights and is kept. `resume/STEP` holds the optimiser's state too,
and only the newest two and those asked for are kept. In both, each loss's own arrays are an item
apart, so the network loads without them and a branch can add or drop a loss.
"""

import contextlib
import logging
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from orbax.checkpoint import v1 as ocp

from syntaxjax.errors import UserError
from syntaxjax.losses.base import LOSS_PARAMS
from syntaxjax.models.architecture import Params
from syntaxjax.storage.buckets import copy_folder, is_remote, remove_folder
from syntaxjax.training import hosts
from syntaxjax.training.program import Program
from syntaxjax.training.update import State

WEIGHTS, RESUME = "checkpoints", "resume"
_COMMITTED = "commit_success.txt"
_CHECKSUM = "checksum"
_OF_LOSS = "loss_"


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


@jax.jit
def checksum(tree: Any) -> jax.Array:
    """The sum of all 32-bit words, modulo 2^32: the same under any sharding."""
    words = (jax.lax.bitcast_convert_type(leaf, jnp.uint32) for leaf in jax.tree.leaves(tree))
    return jnp.stack([leaf.sum() for leaf in words]).sum()


def _cause(error: Exception) -> str:
    text = str(error).strip()
    if "No space left on device" in text:
        return "the disk is full"
    return (text.splitlines() or [type(error).__name__])[0][:200]


def _load(path: Path, arrays: Mapping[str, Any], *records: str) -> dict[str, Any]:
    """Orbax reads flipped bits without complaint, so the arrays are checked against their sums."""
    if has_sums := (path / _CHECKSUM).exists():
        records += (_CHECKSUM,)
    try:
        loaded = ocp.load_checkpointables(path, {**arrays, **dict.fromkeys(records)})
        found = _sums({name: loaded[name] for name in arrays})
        if has_sums and not found.items() <= loaded[_CHECKSUM].items():
            raise ValueError("its checksum is wrong")
    except jax.errors.JaxRuntimeError:  # the devices' fault, such as a lack of memory
        raise
    except Exception as error:  # damage surfaces as many types, from several libraries
        raise UserError(
            f"{path} cannot be read ({_cause(error)}). If it is damaged, move it away to use "
            "the one before it."
        ) from error
    return loaded


def _sums(items: Mapping[str, Any]) -> dict[str, int]:
    """The network's is called `sum`."""
    return {
        name if name.startswith(_OF_LOSS) else "sum": int(checksum(arrays))
        for name, arrays in items.items()
    }


def stored_checksum(run: Path, step: int) -> int | None:
    """That of the network's weights, without reading them. The oldest checkpoints have none."""
    path = run / WEIGHTS / str(step)
    return _load(path, {})[_CHECKSUM]["sum"] if (path / _CHECKSUM).exists() else None


def _on_first_device(shapes: Any) -> Any:
    first = jax.sharding.NamedSharding(jax.sharding.Mesh(jax.local_devices()[:1], "data"), jax.P())
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=first), shapes)


def load_weights(run: Path, step: int, shapes: Params) -> tuple[Params, dict[str, float]]:
    """The network's parameters on this host's first device, and how much data they have seen."""
    loaded = _load(run / WEIGHTS / str(step), {"params": _on_first_device(shapes)}, "progress")
    return loaded["params"], loaded["progress"]


def load_loss_params(run: Path, step: int) -> Params:
    """By the loss's name."""
    path = run / WEIGHTS / str(step)
    names = [entry.name for entry in path.glob(f"{_OF_LOSS}*")]
    if not names:
        return {}
    shapes = ocp.checkpointables_metadata(path).metadata
    loaded = _load(path, {name: _on_first_device(shapes[name]) for name in names})
    return {name.removeprefix(_OF_LOSS): loaded[name][0] for name in names}


def load_state(run: Path, step: int, program: Program) -> State:
    """A loss that a branch adds starts from its first parameters."""
    path, shapes = run / RESUME / str(step), program.state_shapes._asdict()
    wanted = _apart("state", shapes)
    stored = {name: each for name, each in wanted.items() if (path / name).exists()}
    items = _load(path, stored | {"state": wanted["state"]})
    if len(stored) < len(wanted):
        items = _apart("state", program.first_state({})._asdict()) | items
    places = _apart("state", jax.tree.map_with_path(lambda at, _: jax.tree_util.keystr(at), shapes))
    by_place: dict[str, Any] = {}
    for name in wanted:
        by_place |= zip(jax.tree.leaves(places[name]), jax.tree.leaves(items[name]), strict=True)
    return State(**jax.tree.map_with_path(lambda at, _: by_place[jax.tree_util.keystr(at)], shapes))


def _apart(name: str, tree: Any) -> dict[str, Any]:
    """The tree without the losses' arrays under `name`, and a list of those for each loss."""

    def holds_losses(node: Any) -> bool:
        return isinstance(node, dict) and LOSS_PARAMS in node

    items: dict[str, Any] = {}

    def without_losses(node: Any) -> Any:
        if not holds_losses(node):
            return node
        for loss, arrays in node[LOSS_PARAMS].items():
            items.setdefault(_OF_LOSS + loss, []).append(arrays)
        return {key: value for key, value in node.items() if key != LOSS_PARAMS}

    return {name: jax.tree.map(without_losses, tree, is_leaf=holds_losses)} | items


class Saver:
    """Saves in the background while training goes on."""

    def __init__(self, run: Path, weights: Any, resume: Any) -> None:
        self._run, self._weights, self._resume = run, weights, resume
        self._pending: list[Any] = []

    def save(self, step: int, state: State, progress: Mapping[str, float]) -> None:
        self.save_weights(step, state.weights, progress)
        self._start(self._resume, step, "state", state._asdict())

    def save_weights(self, step: int, params: Params, progress: Mapping[str, float]) -> None:
        # So only the newest state can lack its weights, and resuming from it saves them again.
        self.wait()
        self._start(self._weights, step, "params", params, progress=dict(progress))

    def wait(self) -> None:
        with _reporting_failure(self._run):
            try:
                self._weights.wait()
            finally:
                self._resume.wait()
            # Orbax keeps a thread and three open files for a save until its result is asked for.
            while self._pending:
                self._pending.pop().result()

    def _start(self, series: Any, step: int, name: str, arrays: Any, **records: Any) -> None:
        items = _apart(name, arrays)
        items |= {_CHECKSUM: _sums(items), **records}
        with _reporting_failure(self._run):
            self._pending.append(series.save_checkpointables_async(step, items, force=True))


@contextlib.contextmanager
def _reporting_failure(run: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:  # TensorStore raises ValueError for any failed write
        raise UserError(
            f"A checkpoint could not be saved in {run} ({_cause(error)}). The earlier ones are "
            "kept: make room, and repeat the command."
        ) from error


@contextlib.contextmanager
def _without_background_tracebacks() -> Iterator[None]:
    """Each of Orbax's threads logs a failure at length, before `wait` raises it once."""

    def is_kept(record: logging.LogRecord) -> bool:
        return not record.exc_info

    def report(lost: Any) -> None:
        if str(lost.exc_value) != "Event loop is closed":  # from writes that outlive the save
            usual(lost)

    usual, sys.unraisablehook = sys.unraisablehook, report
    logging.getLogger("absl").addFilter(is_kept)
    yield
    # Not after a failure, when some threads are still running.
    logging.getLogger("absl").removeFilter(is_kept)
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
