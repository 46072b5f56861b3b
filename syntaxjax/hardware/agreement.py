"""One family's loss and gradients on this machine's devices, against the CPU's in float32."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from syntaxjax.config.loading import load_config
from syntaxjax.hardware.compilation import planned
from syntaxjax.models.architecture import Params
from syntaxjax.models.families.base import Family
from syntaxjax.models.layers.fused_attention import obstacle
from syntaxjax.training.program import Program
from syntaxjax.training.update import weighted_sum

#: For the loss, and for the gradient of each matrix. bfloat16 has 8 bits, so one rounding is 0.4%.
TOLERANCES = {"float32": (1e-5, 1e-3), "bfloat16": (2e-3, 5e-2)}
_LENGTH = 128  # the shortest that every attention kernel takes
# The penalty is a sum, since rounding can flip a maximum.
_BOTH_LOSSES = {
    "smoothing.kind": "syntactic",
    "attention_penalty.weight": 0.064,
    "attention_penalty.kind": "uniform",
}


class Computed(NamedTuple):
    loss: float
    gradients: Params


def agreement_of(family: type[Family], dataset: str) -> Iterator[dict[str, Any]]:
    """A row for each way of computing that these devices have."""
    devices, cpu = jax.local_devices(), jax.local_devices(backend="cpu")[0]
    keys: dict[str, Any] = {"model.family": family.name, "model.dtype": "float32"}
    keys["data.path"] = dataset
    keys |= {"data.batch_size": max(4, len(devices)), "data.sequence_length": _LENGTH}
    keys |= {**({} if family.has_decoder else _BOTH_LOSSES), **family.example_keys}

    def program_on(chosen: list[Any], changes: Mapping[str, Any]) -> Program:
        with planned(load_config("mlm:tiny", keys | dict(changes)), chosen) as (program, _):
            return program

    reference = program_on([cpu], {})
    task: Any = reference.turns[0].task
    with jax.default_device(cpu):
        params = jax.device_get(jax.jit(task.initial_params)(jax.random.key(0)))
    params = sharpened(params) if task.architecture.scale_scores else params
    expected = loss_and_gradients(reference, params)

    rounded = {"model.dtype": "bfloat16"}
    ways: dict[str, tuple[list[Any], dict[str, Any]]] = {"bfloat16": (devices[:1], rounded)}
    if devices[0] != cpu:
        ways["float32"] = devices[:1], {}
    shape = dataclasses.replace(task.architecture, dtype="bfloat16")
    if not obstacle(shape, _LENGTH, devices[0], devices[0].platform):
        ways["bfloat16, fused attention"] = devices[:1], rounded | {"model.attention": "fused"}
    if len(devices) > 1:
        split = {"mesh.tensor": 2 - len(devices) % 2, "mesh.fsdp": 1 if len(devices) % 4 else 2}
        ways[f"float32, {len(devices)} devices"] = devices, split
    for way, (chosen, changes) in ways.items():
        found = errors(loss_and_gradients(program_on(chosen, changes), params), expected)
        limits = TOLERANCES[changes.get("model.dtype", "float32")]
        passed = all(error <= limit for error, limit in zip(found.values(), limits, strict=True))
        yield {"family": family.name, "way": way, **found, "passed": passed}


def sharpened(params: Params) -> Params:
    """Untrained attention is nearly even, and a wrong mask or scale would hardly show in it."""

    def scaled(path: Any, weight: jax.Array) -> jax.Array:
        return weight * (6 if "'query'" in str(path) or "'key'" in str(path) else 1)

    return jax.tree.map_with_path(scaled, params)


def loss_and_gradients(program: Program, params: Params) -> Computed:
    """Of the first batch, without dropout, on the program's mesh."""
    task: Any = program.turns[0].task

    def loss(params: Params, parts: Any) -> jax.Array:
        batch = jax.tree.map(lambda x: x[0], parts)
        return weighted_sum(task.loss_terms(params, batch, 0, None, program.schedule(0)))[0]

    mesh, is_exact = program.mesh, task.architecture.dtype == "float32"
    inputs = mesh.place_weights(params, task.weight_axes()), mesh.place(task.batch(0))
    with jax.default_matmul_precision("highest" if is_exact else "default"):
        with mesh.tracing():
            compiled = jax.jit(jax.value_and_grad(loss)).lower(*inputs).compile()
        return Computed(*jax.device_get(compiled(*inputs)))


def errors(found: Computed, expected: Computed) -> dict[str, float]:
    """Relative: of the loss, and the largest among the matrices' gradients, by their norms."""
    pairs = zip(*map(jax.tree.leaves, (found.gradients, expected.gradients)), strict=True)
    gradients = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs if b.ndim > 1]
    return {
        "loss_error": float(abs(found.loss / expected.loss - 1)),
        "gradient_error": float(np.max(gradients)),
    }
