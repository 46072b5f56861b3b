"""Whether this device computes what a CPU computes in float32. Nothing here is timed."""

import concurrent.futures
import dataclasses
from typing import Any

import jax
import numpy as np

import syntaxjax
from benchmarks.training import BOTH, T5
from syntaxjax.models.layers.fused_attention import obstacle
from syntaxjax.runs.pretraining.compilation import planned
from syntaxjax.training.program import Program
from syntaxjax.training.update import weighted_sum

#: For the loss, and for the gradient of each matrix. bfloat16 has 8 bits, so one rounding is 0.4%.
TOLERANCES = {"float32": (1e-5, 1e-3), "bfloat16": (2e-3, 5e-2)}
_SHAPE = {"model.layers": 2, "data.batch_size": 8, "data.sequence_length": 128}
_FAMILIES = {
    "masked": ("mlm:tiny", BOTH | {"attention_penalty.kind": "uniform"}),
    "causal": ("causal:tiny", BOTH | {"attention_penalty.kind": "uniform"}),
    "t5": ("mlm:tiny", T5 | {"model.gated": True}),
}
_WAYS = {
    "float32": {"model.dtype": "float32", "model.attention": "plain"},
    "bfloat16": {"model.dtype": "bfloat16", "model.attention": "plain"},
    "bfloat16, fused": {"model.dtype": "bfloat16", "model.attention": "fused"},
}


def _program(dataset: str, family: str, way: str) -> Program:
    name, settings = _FAMILIES[family]
    config = syntaxjax.load_config(name, settings | _SHAPE | _WAYS[way] | {"data.path": dataset})
    with planned(config, jax.devices()[:1]) as (program, _):
        return program


def sharpened(params: Any) -> Any:
    """Untrained attention is nearly even, and a wrong mask or scale would hardly show in it."""

    def scaled(path: Any, weight: jax.Array) -> jax.Array:
        return weight * (6 if "query" in str(path) or "'key'" in str(path) else 1)

    return jax.tree.map_with_path(scaled, params)


def loss_and_gradients(program: Program, params: Any, device: Any) -> Any:
    task: Any = program.turns[0].task

    def loss(params: Any, batch: Any) -> jax.Array:
        return weighted_sum(task.loss_terms(params, batch, 0, None, program.schedule(0)))[0]

    exact = task.architecture.dtype == "float32"
    with jax.default_matmul_precision("highest" if exact else "default"):
        inputs = jax.device_put((params, task.batch(0)), device)
        return jax.device_get(jax.jit(jax.value_and_grad(loss))(*inputs))


def errors(found: Any, expected: Any) -> dict[str, float]:
    """Relative: of the loss, and the largest among the matrices' gradients, by their norms."""
    pairs = zip(jax.tree.leaves(found[1]), jax.tree.leaves(expected[1]), strict=True)
    gradients = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs if b.ndim > 1]
    return {"loss": float(abs(found[0] / expected[0] - 1)), "gradient": float(np.max(gradients))}


def _of_family(dataset: str, family: str) -> dict[str, dict[str, Any]]:
    device, cpu = jax.devices()[0], jax.devices("cpu")[0]
    exact = _program(dataset, family, "float32")
    task: Any = exact.turns[0].task
    with jax.default_device(cpu):
        params = jax.jit(task.initial_params)(jax.random.key(0))
    params = params if family == "t5" else sharpened(params)
    expected, rows = loss_and_gradients(exact, params, cpu), {}
    rounded = dataclasses.replace(task.architecture, dtype="bfloat16")
    can_fuse = not obstacle(rounded, _SHAPE["data.sequence_length"], device, device.platform)
    for way in list(_WAYS)[: 2 + can_fuse]:
        found = errors(loss_and_gradients(_program(dataset, family, way), params, device), expected)
        limits = TOLERANCES[_WAYS[way]["model.dtype"]]
        passed = all(error <= limit for error, limit in zip(found.values(), limits, strict=True))
        rows[f"{family}, {way}"] = found | {"passed": passed}
    return rows


def agreement(dataset: str) -> dict[str, Any]:
    """The penalty is a sum and T5 is gated: rounding can flip a maximum or a ReLU."""
    with concurrent.futures.ThreadPoolExecutor() as threads:  # to compile side by side
        found = threads.map(lambda family: _of_family(dataset, family), _FAMILIES)
        rows = {name: row for each in found for name, row in each.items()}
    return {"errors": rows, "passed": all(row["passed"] for row in rows.values())}
