"""One family's loss and gradients on this machine's devices, against the CPU's in float32."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypedDict

import jax
import jax.numpy as jnp
import numpy as np

from syntaxjax.config.keys import KeyValues
from syntaxjax.config.loading import load_config
from syntaxjax.hardware.compilation import planned
from syntaxjax.models.architecture import Params
from syntaxjax.models.batch import Batch
from syntaxjax.models.families.base import Family
from syntaxjax.models.fused_attention import obstacle
from syntaxjax.runs.setup import TrainingSetup
from syntaxjax.training.train_step import weighted_sum

#: For the loss, and for the gradient of each matrix. bfloat16 has 8 bits, so one rounding is 0.4%.
TOLERANCES = {"float32": (1e-5, 1e-3), "bfloat16": (2e-3, 5e-2)}
_LENGTH = 128  # the shortest that every attention kernel takes
# The penalty is a sum, since rounding can flip a maximum.
_BOTH_LOSSES = {
    "smoothing.kind": "syntactic",
    "attention_penalty.weight": 0.064,
    "attention_penalty.kind": "uniform",
}


class Agreement(TypedDict):
    family: str
    way: str
    loss_error: float
    gradient_error: float
    passed: bool


class Computed(NamedTuple):
    loss: float
    gradients: Params


def agreement_of(family: type[Family], dataset: str) -> Iterator[Agreement]:
    """A row for each way of computing that these devices have."""
    devices, cpu = jax.local_devices(), jax.local_devices(backend="cpu")[0]
    keys = {
        "model.family": family.name,
        "model.dtype": "float32",
        "data.path": dataset,
        "data.batch_size": max(4, len(devices)),
        "data.sequence_length": _LENGTH,
        **({} if family.has_decoder else _BOTH_LOSSES),
        **family.example_keys,
    }

    def setup_on(chosen: list[Any], changes: KeyValues) -> TrainingSetup:
        with planned(load_config("mlm:tiny", {**keys, **changes}), chosen) as setup:
            return setup

    reference = setup_on([cpu], {})
    with jax.default_device(cpu):
        params = jax.device_get(jax.jit(reference.trainer.task.initial_params)(jax.random.key(0)))
    params = sharpened(params) if reference.architecture.scale_scores else params
    expected = loss_and_gradients(reference, params)

    rounded = {"model.dtype": "bfloat16"}
    ways: dict[str, tuple[list[Any], KeyValues]] = {"bfloat16": (devices[:1], rounded)}
    if devices[0] != cpu:
        ways["float32"] = devices[:1], {}
    shape = reference.architecture.replace(dtype="bfloat16")
    if not obstacle(shape, _LENGTH, devices[0], devices[0].platform):
        ways["bfloat16, fused attention"] = devices[:1], rounded | {"model.attention": "fused"}
    if len(devices) > 1:
        split = {"mesh.tensor": 2 - len(devices) % 2, "mesh.fsdp": 1 if len(devices) % 4 else 2}
        ways[f"float32, {len(devices)} devices"] = devices, split
    for way, (chosen, changes) in ways.items():
        error = errors(loss_and_gradients(setup_on(chosen, changes), params), expected)
        loss_limit, gradient_limit = TOLERANCES[changes.get("model.dtype", "float32")]
        yield Agreement(
            family=family.name,
            way=way,
            loss_error=error["loss_error"],
            gradient_error=error["gradient_error"],
            passed=error["loss_error"] <= loss_limit and error["gradient_error"] <= gradient_limit,
        )


def sharpened(params: Params) -> Params:
    """Untrained attention is nearly even, and a wrong mask or scale would hardly show in it."""

    def scaled(path: Any, weight: jax.Array) -> jax.Array:
        return weight * (6 if "'query'" in str(path) or "'key'" in str(path) else 1)

    return jax.tree.map_with_path(scaled, params)


def loss_and_gradients(setup: TrainingSetup, params: Params) -> Computed:
    """Of the first batch, without dropout, on the setup's mesh."""
    task, mesh, scheduled = setup.trainer.task, setup.trainer.mesh, setup.trainer.loss_schedule(0)

    def loss(params: Params, batch: Batch) -> jax.Array:
        return weighted_sum(task.loss_terms(params, batch, jnp.int32(0), None, scheduled))[0]

    inputs = mesh.place_weights(params, task.weight_axes()), mesh.place_rows(task.pipeline.batch(0))
    is_exact = setup.architecture.dtype == "float32"
    with jax.default_matmul_precision("highest" if is_exact else "default"):
        with mesh.tracing():
            compiled = jax.jit(jax.value_and_grad(loss)).lower(*inputs).compile()
        return Computed(*jax.device_get(compiled(*inputs)))


def errors(computed: Computed, expected: Computed) -> dict[str, float]:
    """Relative: of the loss, and the largest among the matrices' gradients, by their norms."""
    pairs = zip(*map(jax.tree.leaves, (computed.gradients, expected.gradients)), strict=True)
    gradients = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs if b.ndim > 1]
    return {
        "loss_error": float(abs(computed.loss / expected.loss - 1)),
        "gradient_error": float(np.max(gradients)),
    }
