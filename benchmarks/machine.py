"""What a benchmark ran on, and how fast that multiplies matrices."""

import importlib.metadata
import os
import platform
import re
from pathlib import Path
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


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    named = re.search(r"model name\s*: (.*)", text)
    return (named[1] if named else platform.machine()) + ", AVX-512" * ("avx512f" in text)


def describe() -> dict[str, Any]:
    installed = {each.name: each.version for each in importlib.metadata.distributions()}
    return {
        "device": jax.devices()[0].device_kind,
        "processor": _processor(),
        "cores": os.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "python": platform.python_version(),
        "versions": {name: installed.get(name) for name in _PACKAGES},
    }


def _matmul_work() -> tuple[int, int, str]:
    return (2048, 4, "float32") if on_cpu() else (8192, 50, "bfloat16")


def peer_matmul_contender(device: str) -> Contender:
    """The same product in PyTorch: how much of a ratio is owed to the two matrix libraries."""
    import torch

    size, repeats, dtype = _matmul_work()
    matrix = torch.randn(size, size, dtype=getattr(torch, dtype), device=device)

    def multiply() -> None:
        for _ in range(repeats):
            last = matrix @ matrix
        last[0, 0].item()

    return Contender(timed(multiply, repeats * 2 * size**3))


def matmul_contender() -> Contender:
    """Its rate is the FLOP/s of a large product, in the precision of training."""
    size, repeats, dtype = _matmul_work()
    matrix, product = jax.random.normal(jax.random.key(0), (size, size), dtype), jax.jit(jnp.dot)

    def multiply() -> None:
        for _ in range(repeats):
            last = product(matrix, matrix)
        last.block_until_ready()

    return Contender(timed(multiply, repeats * 2 * size**3))
