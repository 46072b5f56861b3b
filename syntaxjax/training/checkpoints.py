"""A run's checkpoints, through Orbax.

`checkpoints/STEP` holds the weights and is kept. `resume/STEP` holds the optimiser's state too,
and only the newest two and those asked for are kept.
"""

import contextlib
import shutil
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
from orbax.checkpoint import v1 as ocp

from syntaxjax.errors import UserError
from syntaxjax.layers.transformer import Params
from syntaxjax.training.update import State

WEIGHTS, RESUME = "checkpoints", "resume"


def saved_steps(folder: Path) -> list[int]:
    """Orbax gives a folder its plain number only once it is whole."""
    return sorted(int(entry.name) for entry in folder.glob("*") if entry.name.isdecimal())


def resumable_step(run: Path) -> int | None:
    return max(saved_steps(run / RESUME), default=None)


def _load(path: Path, wanted: dict[str, Any]) -> dict[str, Any]:
    try:
        return ocp.load_checkpointables(path, wanted)
    except Exception as error:  # damage surfaces as many types, from several libraries
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0][:200]
        raise UserError(
            f"{path} cannot be read ({cause}). Move it away to use the checkpoint before it."
        ) from error


def _placed(shapes: Any, sharding: jax.sharding.Sharding) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), shapes)


def load_weights(run: Path, step: int, shapes: Params) -> tuple[Params, dict[str, float]]:
    """The parameters on the first device, and how much data they have seen."""
    wanted = _placed(shapes, jax.sharding.NamedSharding(_first_device(), jax.P()))
    loaded = _load(run / WEIGHTS / str(step), {"params": wanted, "progress": None})
    return loaded["params"], loaded["progress"]


def _first_device() -> jax.sharding.Mesh:
    return jax.sharding.Mesh(jax.local_devices()[:1], ("data",))


def load_state(run: Path, step: int, shapes: State, sharding: jax.sharding.Sharding) -> State:
    wanted = {"state": _placed(shapes._asdict(), sharding)}
    return State(**_load(run / RESUME / str(step), wanted)["state"])


class Saver:
    """Saves in the background while training goes on."""

    def __init__(self, weights: Any, resume: Any) -> None:
        self._weights, self._resume = weights, resume

    def save(self, step: int, state: State, progress: Mapping[str, float]) -> None:
        items = {"params": state.params, "progress": dict(progress)}
        self._weights.save_checkpointables_async(step, items, force=True)
        # A state without its weights would leave a hole that resuming never fills.
        self._weights.wait()
        self._resume.save_checkpointables_async(step, {"state": state._asdict()}, force=True)


@contextlib.contextmanager
def saver(run: Path, resumed_step: int | None, keep_state: Collection[int]) -> Iterator[Saver]:
    """Weights after `resumed_step` are from an interrupted attempt, and will be made again."""
    for step in saved_steps(run / WEIGHTS):
        if resumed_step is None or step > resumed_step:
            shutil.rmtree(run / WEIGHTS / str(step))
    policies = ocp.training.preservation_policies
    kept = policies.AnyPreservationPolicy(
        [policies.LatestN(2), policies.CustomSteps(list(keep_state))]
    )
    with (
        ocp.training.Checkpointer(
            run / WEIGHTS, preservation_policy=policies.PreserveAll(), cleanup_tmp_directories=True
        ) as weights,
        ocp.training.Checkpointer(
            run / RESUME, preservation_policy=kept, cleanup_tmp_directories=True
        ) as resume,
    ):
        yield Saver(weights, resume)
