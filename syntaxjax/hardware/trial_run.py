"""A short run on this machine's devices: whether it resumes, and how fast it goes."""

import statistics
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from syntaxjax.config.loading import load_config
from syntaxjax.hardware.compilation import planned
from syntaxjax.hardware.costs import step_flops
from syntaxjax.pretraining import train
from syntaxjax.probes.results import Result
from syntaxjax.storage.records import read_records
from syntaxjax.training.metrics_log import METRICS

_RESUMING_TOLERANCE = {"cpu": 1e-6, "tpu": 1e-6, "gpu": 2e-3}  # a GPU adds in no fixed order
_LINES = 6  # of the log


def resuming_and_speed(dataset: str, folder: Path) -> dict[str, Result]:
    """A CPU trains `mlm:tiny`, and an accelerator BERT-base."""
    platform, devices = jax.default_backend(), jax.local_devices()
    name, rows, every = ("mlm:tiny", 16, 4) if platform == "cpu" else ("mlm:base", 64, 25)
    half = _LINES // 2 * every
    keys = {"data.path": dataset, "data.context": "document", "data.sequence_length": 128}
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
