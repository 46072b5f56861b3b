"""`syntaxjax check`: whether this machine's devices agree with its CPU, resume, and are fast."""

import functools
import importlib.metadata
import logging
import math
import platform
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from syntaxjax.config.catalogue import Catalogue, References
from syntaxjax.config.keys import KeyValues
from syntaxjax.config.loading import load_config, override
from syntaxjax.corpus.datasets.prepare import prepare
from syntaxjax.corpus.readers.files import as_list
from syntaxjax.corpus.synthetic import write_synthetic
from syntaxjax.hardware.compilation import planned, step_flops
from syntaxjax.models.architecture import Params
from syntaxjax.models.batch import Batch
from syntaxjax.models.families.base import Family
from syntaxjax.models.fused_attention import obstacle
from syntaxjax.pretraining import train, train_stacked
from syntaxjax.probes.results import Result
from syntaxjax.runs.setup import TrainingSetup, quiet
from syntaxjax.runs.train import versions
from syntaxjax.storage.records import plain, read_records
from syntaxjax.training.compiled import keep_compilations
from syntaxjax.training.logs import METRICS, LogLine
from syntaxjax.training.train_step import Metrics, weighted_sum

log = logging.getLogger(__name__)

#: For each term of the loss, and for the gradient of each matrix. On a TPU v4 or v5e, a float32
#: logarithm is off by about 5e-4. bfloat16 has 8 bits, so one rounding is 0.4%.
TOLERANCES = {
    "float32": {"loss": 2e-3, "gradient": 1e-2},
    "bfloat16": {"loss": 5e-3, "gradient": 5e-2},
}
_RESUMING_TOLERANCE = {"cpu": 1e-6, "tpu": 1e-6, "gpu": 2e-3}  # a GPU adds in no fixed order
_LENGTH = 128  # the shortest that every attention kernel takes
_SMALL = {"model.width": 64, "model.heads": 2, "model.feedforward": 128}
#: The losses are the same for every family, so they are checked once, on a hybrid's mixed rows.
HYBRID = {
    "model.family": "modernbert",
    "objective": "hybrid",
    "modernbert.local_window": 4,
    "smoothing.kind": "syntactic",
    "attention_penalty.weight": 0.1,
    "attention_penalty.kind": "uniform",  # a sum, since rounding can flip a maximum
    "parent_head.weight": 0.1,
    "tree_planting.weight": 0.1,
    "tag_head.weight": 0.1,
    "treereg.weight": 0.1,
    "z_loss.weight": 1e-3,
}
#: A loss with its terms, by name, and its gradients.
Measured = tuple[Metrics, Params]


def check(*, families: Sequence[str] = (), components: References = ()) -> Result:
    """Tests this machine's devices against its CPU, with no data and no network.

    Args:
        families: Only these; by default all. The hybrid, Muon and stacks are always checked.
        components: Files with families of your own, to check those too.

    Returns:
        The devices and versions; the `agreement` with the CPU in float32 of each family, of a
        hybrid with all losses, and of Muon; `stacking`; `resuming`; `speed`; and under `failed`,
        what was past its tolerance or raised an error.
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
        cases = {
            family.name: {"model.family": family.name, **family.example_keys} for family in chosen
        }
        for name, keys in (cases | {"hybrid with all losses": HYBRID}).items():
            rows += attempt(name, functools.partial(agreement_of, name, keys, dataset)) or []
        rows += attempt("Muon", lambda: [agreement_of_muon(dataset)]) or []
        trials = attempt("stacking", lambda: stacking(dataset, folder)) or {}
        trials |= attempt("resuming and speed", lambda: resuming_and_speed(dataset, folder)) or {}
    failed += [f"{row['family']} in {row['way']}" for row in rows if not row["passed"]]
    failed += [name for name, trial in trials.items() if not trial.get("passed", True)]
    about = {"machine": _machine(), "versions": versions() | _plugins(), "tolerances": TOLERANCES}
    return plain(about | {"agreement": rows, **trials, "failed": failed, "passed": not failed})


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


def _small_setup(dataset: str, devices: list[Any], keys: KeyValues) -> TrainingSetup:
    rows = math.lcm(4, jax.local_device_count())
    small = {"data.path": dataset, "data.batch_size": rows, "data.sequence_length": _LENGTH}
    config = load_config("mlm:tiny", {**small, **_SMALL, "model.dtype": "float32", **keys})
    with planned(config, devices) as setup:
        return setup


def _split_weights(devices: list[Any]) -> KeyValues:
    """The keys of a mesh that uses as many of its axes as it can."""
    return {"mesh.tensor": 2 - len(devices) % 2, "mesh.fsdp": 1 if len(devices) % 4 else 2}


def agreement_of(name: str, keys: KeyValues, dataset: str) -> list[Result]:
    """A row for each way of computing that these devices have."""
    devices, cpu = jax.local_devices(), jax.local_devices(backend="cpu")[0]
    reference = _small_setup(dataset, [cpu], keys)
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
        ways[f"float32, {len(devices)} devices"] = devices, _split_weights(devices)
    rows = []
    for way, (chosen, changes) in ways.items():
        setup = _small_setup(dataset, chosen, {**keys, **changes})
        error = errors(loss_and_gradients(setup, params), expected)
        limits = TOLERANCES[setup.architecture.dtype]
        passed = all(error[f"{what}_error"] <= limit for what, limit in limits.items())
        rows.append({"family": name, "way": way, **error, "passed": passed})
    return rows


def agreement_of_muon(dataset: str) -> Result:
    """Its first update, from random gradients, with the matmuls that training would use."""
    devices, cpu = jax.local_devices(), jax.local_devices(backend="cpu")[0]

    def update(devices: list[Any]) -> Params:
        keys = {"model.layers": 1, "optimizer.kind": "muon", **_split_weights(devices)}
        trainer, random = _small_setup(dataset, devices, keys).trainer, np.random.default_rng(0)
        tx, mesh, shapes = trainer.optimizer.tx, trainer.mesh, trainer.state_shapes.params
        drawn = jax.tree.map(lambda x: random.standard_normal(x.shape, np.float32), shapes)
        first_update = jax.jit(lambda grads: tx.update(grads, tx.init(grads), grads)[0])
        grads = mesh.place_weights(drawn, trainer.task.weight_axes())
        with mesh.tracing():
            compiled = first_update.lower(grads).compile()
        return jax.device_get(compiled(grads))

    error = _largest_error(update(devices), update([cpu]))
    # An accelerator rounds the operands of its 15 matmuls, and each iteration magnifies that.
    passed = error <= 2 * TOLERANCES["bfloat16"]["gradient"]
    row = {"family": "Muon", "way": "its update", "loss_error": None, "gradient_error": error}
    return row | {"passed": passed}


def sharpened(params: Params) -> Params:
    """Untrained attention is nearly even, and a wrong mask or scale would hardly show in it."""

    def scaled(path: Any, weight: jax.Array) -> jax.Array:
        return weight * (6 if "'query'" in str(path) or "'key'" in str(path) else 1)

    return jax.tree.map_with_path(scaled, params)


def loss_and_gradients(setup: TrainingSetup, params: Params) -> Measured:
    """Of the first batch, without dropout, on the setup's mesh."""
    task, mesh, scheduled = setup.trainer.task, setup.trainer.mesh, setup.trainer.loss_schedule(0)

    def loss(params: Params, batch: Batch) -> tuple[jax.Array, Metrics]:
        return weighted_sum(task.loss_terms(params, batch, jnp.int32(0), None, scheduled))

    inputs = mesh.place_weights(params, task.weight_axes()), mesh.place_rows(task.pipeline.batch(0))
    is_exact = setup.architecture.dtype == "float32"
    with jax.default_matmul_precision("highest" if is_exact else "default"):
        with mesh.tracing():
            compiled = jax.jit(jax.grad(loss, has_aux=True)).lower(*inputs).compile()
        gradients, terms = jax.device_get(compiled(*inputs))
    return terms, gradients


def errors(computed: Measured, expected: Measured) -> dict[str, float]:
    """The largest among the loss's terms, and among the matrices' gradients.

    A term's is relative, or absolute below 1, since a logarithm near 0 has no relative precision.
    """
    (terms, gradients), (true_terms, true_gradients) = computed, expected
    found, true = np.array([(terms[name], true_terms[name]) for name in true_terms]).T
    by_term = abs(found - true) / np.maximum(1, abs(true))
    return {
        "loss_error": float(np.max(by_term)),
        "gradient_error": _largest_error(gradients, true_gradients),
    }


def _largest_error(computed: Params, expected: Params) -> float:
    """Among the matrices, each relative to its norm."""
    pairs = zip(jax.tree.leaves(computed), jax.tree.leaves(expected), strict=True)
    by_matrix = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs if b.ndim > 1]
    return float(np.max(by_matrix))


def _logged(run: Path) -> list[LogLine]:
    return [line for line in read_records(run / METRICS) if "loss" in line]


def stacking(dataset: str, folder: Path) -> dict[str, Result]:
    """Whether the last of several seeds that train in one program learns what it does alone."""
    count = 2 if jax.default_backend() == "cpu" else 2 * jax.local_device_count()
    keys = {"data.path": dataset, "data.batch_size": 4, "eval.tokens": 1, **_SMALL}
    keys |= {"model.layers": 1, "model.dropout": 0.1, "model.dtype": "float32"}
    keys |= {"train.steps": 3, "train.log_every": 1, "train.devices": count // 2}
    configs = [load_config("causal:tiny", keys | {"seed": seed}) for seed in range(count)]
    runs = [folder / f"stacked_{seed}" for seed in range(count)]
    for failure in filter(None, train_stacked(configs, runs)):
        raise failure
    train(override(configs[-1], {"train.devices": 1}), folder / "alone")
    lines = list(zip(_logged(runs[-1]), _logged(folder / "alone"), strict=True))
    loss, gradient = (
        max(abs(stacked[name] / alone[name] - 1) for stacked, alone in lines)
        for name in ("loss", "gradient_norm")
    )
    limits = TOLERANCES["float32"]
    passed = loss <= limits["loss"] and gradient <= limits["gradient"]
    return {"stacking": {"loss_error": loss, "gradient_error": gradient, "passed": passed}}


def resuming_and_speed(dataset: str, folder: Path) -> dict[str, Result]:
    """A CPU trains `mlm:tiny`, and an accelerator BERT-base."""
    platform, devices = jax.default_backend(), jax.local_devices()
    name, rows, every = ("mlm:tiny", 4, 2) if platform == "cpu" else ("mlm:base", 64, 25)
    half = 3 * every  # each half of the run logs three lines
    keys = {"data.path": dataset, "data.context": "document", "data.sequence_length": _LENGTH}
    keys |= {"data.batch_size": rows * len(devices), "eval.tokens": 1, "eval.every": 0}
    keys |= {"train.steps": 2 * half, "train.log_every": every, "checkpoint.keep_state": (half,)}
    config = load_config(name, keys)
    train(config, folder / "whole")
    saved = folder / "whole" / "checkpoints" / str(half)
    train(load_config(name, keys | {"train.branch_from": saved}), folder / "resumed")
    whole, resumed = _logged(folder / "whole"), _logged(folder / "resumed")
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
