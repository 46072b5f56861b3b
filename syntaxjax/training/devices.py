"""What each kind of device gets by default: its precision, its tuning and its updates in a call."""

from typing import TypeVar

import jax

from syntaxjax.models.architecture import Architecture
from syntaxjax.models.fused_attention import compute_capability
from syntaxjax.training.mesh import Mesh
from syntaxjax.training.train_step import Task

AnyArchitecture = TypeVar("AnyArchitecture", bound=Architecture)

_ACCELERATOR_TILE = 128
_MOST_UPDATES_PER_CALL, _FLOPS_PER_CALL = 25, 1e13


def usual_dtype(mesh: Mesh) -> str:
    """bfloat16 where the hardware multiplies in it. A T4 or a V100 would only emulate it."""
    is_before_ampere = 0 < compute_capability(mesh.device) < 8
    return "float32" if mesh.platform == "cpu" or is_before_ampere else "bfloat16"


def for_devices(
    architecture: AnyArchitecture, mesh: Mesh, dtype: str = "auto", vocab_multiple: int = 0
) -> AnyArchitecture:
    """As it is trained on this mesh. `dtype` and `vocab_multiple` are as the `model` keys are."""
    on_cpu = mesh.platform == "cpu"
    return architecture.replace(
        dtype=usual_dtype(mesh) if dtype == "auto" else dtype,
        vocab_multiple=(vocab_multiple or (1 if on_cpu else _ACCELERATOR_TILE)) * mesh.tensor,
        on_cpu=on_cpu,
    )


def usual_updates_per_call(task: Task, tokens_per_batch: int, mesh: Mesh) -> int:
    """Few enough that a call ends within seconds, for a pre-emption to be heard."""
    if mesh.platform == "cpu":
        return 1
    shapes = jax.eval_shape(task.initial_params, jax.random.key(0))
    parameters = sum(leaf.size for leaf in jax.tree.leaves(shapes))
    flops = 6 * parameters * tokens_per_batch / mesh.size
    return max(1, min(_MOST_UPDATES_PER_CALL, int(_FLOPS_PER_CALL / flops)))
