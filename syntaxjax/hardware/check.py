"""`syntaxjax check`: whether this machine's devices agree with its CPU, resume, and are fast."""

import importlib.metadata
import logging
import platform
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from syntaxjax.config.catalogue import Catalogue, References
from syntaxjax.config.keys import KeyValues
from syntaxjax.config.loading import load_config
from syntaxjax.corpus.datasets.prepare import prepare
from syntaxjax.corpus.readers.files import as_list
from syntaxjax.corpus.synthetic import write_synthetic
from syntaxjax.hardware.compilation import planned, step_flops
from syntaxjax.models.architecture import Params
from syntaxjax.models.batch import Batch
from syntaxjax.models.families.base import Family
from syntaxjax.models.fused_attention import obstacle
from syntaxjax.pretraining import train
from syntaxjax.probes.results import Result
from syntaxjax.runs.setup import TrainingSetup, quiet
from syntaxjax.runs.train import versions
from syntaxjax.storage.records import plain, read_records
from syntaxjax.training.compiled import keep_compilations
from syntaxjax.training.logs import METRICS
from syntaxjax.training.train_step import weighted_sum

log = logging.getLogger(__name__)

#: For the loss, and for the gradient of each matrix. bfloat16 has 8 bits, so one rounding is 0.4%.
TOLERANCES = {
    "float32": {"loss": 1e-5, "gradient": 1e-3},
    "bfloat16": {"loss": 2e-3, "gradient": 5e-2},
}
_RESUMING_TOLERANCE = {"cpu": 1e-6, "tpu": 1e-6, "gpu": 2e-3}  # a GPU adds in no fixed order
_LENGTH = 128  # the shortest that every attention kernel takes
# The penalty is a sum, since rounding can flip a maximum.
_BOTH_LOSSES = {
    "smoothing.kind": "syntactic",
    "attention_penalty.weight": 0.064,
    "attention_penalty.kind": "uniform",
}


def check(*, families: Sequence[str] = (), components: References = ()) -> Result:
    """Tests this machine's devices against its CPU, with no data and no network.

    Args:
        families: Only these; by default all.
        components: Files with families of your own, to check those too.

    Returns:
        The devices and versions; each family's `agreement` with the CPU in float32; `resuming`;
        `speed`; and under `failed`, what was past its tolerance or raised an error.
    """
    catalogue = Catalogue(components)
    chosen = [catalogue.find(Family, name) for name in as_list(families)] or catalogue.all(Family)
    keep_compilations()
    failed: list[str] = []

    def attempt(name: str, work: Callable[[], Any]) -> Any:
        log.info("Checking %s.", name)
        try:
            with quiet():
                return work()
        except Exception as error:  # the other checks are still wanted in the report
            failed.append(f"{name}: {type(error).__name__}: {' '.join(str(error).split())[:500]}")
            return None

    rows: list[Result] = []
    with tempfile.TemporaryDirectory() as scratch:
        folder, dataset = Path(scratch), f"{scratch}/dataset"
        with quiet():
            text = write_synthetic(folder, sentences=2000, pairs_per_paradigm=0).train
            prepare(text, dataset, vocab_size=512, workers=1)
        for family in chosen:
            attempt(family.name, lambda: rows.extend(agreement_of(family, dataset)))  # noqa: B023
        trial = attempt("resuming and speed", lambda: resuming_and_speed(dataset, folder)) or {}
    failed += [f"{row['family']} in {row['way']}" for row in rows if not row["passed"]]
    failed += ["resuming"] if trial and not trial["resuming"]["passed"] else []
    about = {"machine": _machine(), "versions": versions() | _plugins(), "tolerances": TOLERANCES}
    return plain(about | {"agreement": rows, **trial, "failed": failed, "passed": not failed})


def _machine() -> dict[str, str | int]:
    device = jax.local_devices()[0]
    return {
        "platform": device.platform,
        "device": device.device_kind,
        "devices": jax.local_device_count(),
        "runtime": " ".join(device.client.platform_version.split()),
        "system": platform.platform(),
    }


def _plugins() -> dict[str, str]:
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    prefixes = "libtpu", "jax-cuda", "jax_cuda", "nvidia-cudnn", "nvidia_cudnn"
    return {name: installed[name] for name in sorted(installed) if name.startswith(prefixes)}


def agreement_of(family: type[Family], dataset: str) -> Iterator[Result]:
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
        limits = TOLERANCES[changes.get("model.dtype", "float32")]
        passed = all(error[f"{name}_error"] <= limit for name, limit in limits.items())
        yield {"family": family.name, "way": way, **error, "passed": passed}


def sharpened(params: Params) -> Params:
    """Untrained attention is nearly even, and a wrong mask or scale would hardly show in it."""

    def scaled(path: Any, weight: jax.Array) -> jax.Array:
        return weight * (6 if "'query'" in str(path) or "'key'" in str(path) else 1)

    return jax.tree.map_with_path(scaled, params)


def loss_and_gradients(setup: TrainingSetup, params: Params) -> tuple[float, Params]:
    """Of the first batch, without dropout, on the setup's mesh."""
    task, mesh, scheduled = setup.trainer.task, setup.trainer.mesh, setup.trainer.loss_schedule(0)

    def loss(params: Params, batch: Batch) -> jax.Array:
        return weighted_sum(task.loss_terms(params, batch, jnp.int32(0), None, scheduled))[0]

    inputs = mesh.place_weights(params, task.weight_axes()), mesh.place_rows(task.pipeline.batch(0))
    is_exact = setup.architecture.dtype == "float32"
    with jax.default_matmul_precision("highest" if is_exact else "default"):
        with mesh.tracing():
            compiled = jax.jit(jax.value_and_grad(loss)).lower(*inputs).compile()
        return jax.device_get(compiled(*inputs))


def errors(computed: tuple[float, Params], expected: tuple[float, Params]) -> dict[str, float]:
    """Relative: of the loss, and the largest among the matrices' gradients, by their norms."""
    (loss, gradients), (true_loss, true_gradients) = computed, expected
    pairs = zip(jax.tree.leaves(gradients), jax.tree.leaves(true_gradients), strict=True)
    by_matrix = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs if b.ndim > 1]
    return {
        "loss_error": float(abs(loss / true_loss - 1)),
        "gradient_error": float(np.max(by_matrix)),
    }


def resuming_and_speed(dataset: str, folder: Path) -> dict[str, Result]:
    """A CPU trains `mlm:tiny`, and an accelerator BERT-base."""
    platform, devices = jax.default_backend(), jax.local_devices()
    name, rows, every = ("mlm:tiny", 16, 4) if platform == "cpu" else ("mlm:base", 64, 25)
    half = 3 * every  # each half of the run logs three lines
    keys = {"data.path": dataset, "data.context": "document", "data.sequence_length": _LENGTH}
    keys |= {"data.batch_size": rows * len(devices), "eval.tokens": 1, "eval.every": 0}
    keys |= {"train.steps": 2 * half, "train.log_every": every, "checkpoint.keep_state": (half,)}
    config = load_config(name, keys)
    train(config, folder / "whole")
    saved = folder / "whole" / "checkpoints" / str(half)
    train(load_config(name, keys | {"train.branch_from": saved}), folder / "resumed")
    whole, resumed = (
        [line for line in read_records(folder / run / METRICS) if "loss" in line]
        for run in ("whole", "resumed")
    )
    error = abs(resumed[-1]["loss"] / whole[-1]["loss"] - 1)

    rate = statistics.median(line["tokens_per_second"] for line in whole[1:])
    with planned(config, devices) as setup:
        tokens = np.count_nonzero(setup.trainer.batch(0)["segments"])
        flops = rate * step_flops(setup.trainer, 0) / tokens
    # Simulated CPU devices share the cores that one of them would use.
    possible = _product_flops(setup.architecture.dtype) * (1 if platform == "cpu" else len(devices))
    return {
        "resuming": {"loss_error": error, "passed": error <= _RESUMING_TOLERANCE[platform]},
        "speed": {
            "config": name,
            "dtype": setup.architecture.dtype,
            "tokens_per_second": round(rate),
            "teraflops": flops / 1e12,
            "utilisation": flops / possible,
            "utilisation_is": "the share of the rate that one large matrix product reaches here",
        },
    }


def _product_flops(dtype: str) -> float:
    """Each second, on one device."""
    size, repeats = (2048, 4) if jax.default_backend() == "cpu" else (8192, 50)
    matrix, product = jax.random.normal(jax.random.key(0), (size, size), dtype), jax.jit(jnp.dot)
    product(matrix, matrix).block_until_ready()
    start = time.perf_counter()
    for _ in range(repeats):
        last = product(matrix, matrix)
    last.block_until_ready()
    return repeats * 2 * size**3 / (time.perf_counter() - start)
