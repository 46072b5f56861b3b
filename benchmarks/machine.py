"""What a benchmark ran on, and how fast that multiplies matrices."""

import importlib.metadata
import os
import platform
from typing import Any

import jax
import jax.numpy as jnp
import psutil

from benchmarks.timing import Contender, timed

_PACKAGES = ("syntaxjax", "jax", "flax", "torch", "transformers", "minicons")


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def peer_device() -> str | None:
    """Where PyTorch can run beside us. On a TPU it cannot, and only our own rows are measured."""
    return {"cpu": "cpu", "gpu": "cuda"}.get(jax.default_backend())


def describe() -> dict[str, Any]:
    installed = {each.name: each.version for each in importlib.metadata.distributions()}
    return {
        "device": jax.devices()[0].device_kind,
        "processor": platform.machine(),
        "cores": os.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "python": platform.python_version(),
        "versions": {name: installed.get(name) for name in _PACKAGES},
    }


def matmul_contender() -> Contender:
    """Its rate is the FLOP/s of a large product, in the precision of training."""
    size, repeats, dtype = (2048, 4, jnp.float32) if on_cpu() else (8192, 50, jnp.bfloat16)
    matrix, product = jax.random.normal(jax.random.key(0), (size, size), dtype), jax.jit(jnp.dot)

    def multiply() -> None:
        for _ in range(repeats):
            last = product(matrix, matrix)
        last.block_until_ready()

    return Contender(timed(multiply, repeats * 2 * size**3))
