"""Running a function over a stream of sequences, in batches of a few fixed shapes.

A sequence's batch shape depends on its own length alone, so its result does not depend on what
else is in the data.
"""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from tqdm import tqdm

from syntaxjax.objectives.base import ModelInput
from syntaxjax.runs.loading import Model

Item = TypeVar("Item")
Key = TypeVar("Key")

# Tokens x width in one batch.
_CPU_BATCH, _ACCELERATOR_BATCH = 2**18, 2**22
_PADDING = collections.defaultdict(int, word_ids=-1, labels=-1, prefix=-1)


def chunks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    iterator = iter(items)
    return iter(lambda: list(itertools.islice(iterator, size)), [])


def with_progress(items: Iterable[Item], unit: str, total: int | None = None) -> Iterable[Item]:
    """A bar on a terminal, once the work has taken a few seconds."""
    return tqdm(items, total=total, unit=f" {unit}", delay=3, leave=False, disable=None)


def bucket_length(length: int, longest: int, close_fit: bool = False) -> int:
    """The first of 8, 12, 16, 24, 32, 48, ... that holds `length`, and at most `longest`.

    A close fit has twice the lengths up to 64, for a third of the padding: 8, 10, 12, 14, 16, 20.
    """
    power = max(8, 1 << (length - 1).bit_length())
    step = power // (8 if close_fit and power <= 64 else 4)
    return min(longest, max(8, -(-length // step) * step))


def is_costly(model: Model) -> bool:
    """Whether running it takes long enough to be worth more programs to compile."""
    return model.architecture.width >= 256


def stack(rows: Sequence[ModelInput], count: int, length: int) -> dict[str, np.ndarray]:
    """[count, length] arrays ([count] for scalars), with `segments` and `positions` added."""
    batch = {"segments": np.zeros((count, length), np.int32)}
    for name, value in rows[0].items():
        shape = (count, length) if np.ndim(value) else (count,)
        batch[name] = np.full(shape, _PADDING[name], np.int32)
    for index, row in enumerate(rows):
        batch["segments"][index, : len(row["tokens"])] = 1
        for name, value in row.items():
            if batch[name].ndim == 1:
                batch[name][index] = value
            else:
                batch[name][index, : len(value)] = value
    batch.setdefault("positions", np.arange(length, dtype=np.int32) * batch["segments"])
    return batch


def _devices(model: Model) -> Sequence[jax.Device]:
    """Simulated CPU devices share their cores, so a second one would only cost memory."""
    devices = model.devices or jax.local_devices()
    return devices[:1] if jax.default_backend() == "cpu" else devices


def map_rows(
    function: Callable[..., Any],
    model: Model,
    rows: Iterable[tuple[Key, ModelInput]],
    *arguments: Any,
    batch_rows: int | None = None,
    shortest: int = 0,
    close_fit: bool = False,
) -> Iterator[tuple[Key, Any]]:
    """Each row's key with its share of `function(architecture, params, batch, *arguments)`.

    A row without a `causal` flag gets the objective's. Results come as their batches fill up,
    which is not the order of `rows`. `close_fit` compiles for more lengths, where that pays.
    """
    architecture, on_cpu = model.architecture, jax.default_backend() == "cpu"
    size = _CPU_BATCH if on_cpu else _ACCELERATOR_BATCH
    close_fit = close_fit and on_cpu and is_costly(model)
    devices = _devices(model)
    if batch_rows and batch_rows % len(devices):
        devices = devices[:1]
    params, by_row = model.params, None
    if len(devices) > 1:  # each gets all the weights, and a share of a batch's rows
        mesh = jax.sharding.Mesh(devices, "rows")
        params = jax.device_put(params, jax.NamedSharding(mesh, jax.P()))
        by_row = jax.NamedSharding(mesh, jax.P("rows"))

    def capacity(length: int) -> int:
        return batch_rows or len(devices) * max(1, size // (max(architecture.width, 256) * length))

    def buckets() -> Iterator[tuple[int, list[tuple[Key, ModelInput]]]]:
        waiting: dict[int, list[tuple[Key, ModelInput]]] = collections.defaultdict(list)
        for key, row in rows:
            longest = architecture.max_positions * (2 if "branches" in row else 1)
            length = bucket_length(max(shortest, len(row["tokens"])), longest, close_fit)
            waiting[length].append((key, {"causal": model.objective.causal, **row}))
            if len(waiting[length]) == capacity(length):
                yield length, waiting.pop(length)
        yield from sorted(waiting.items())

    keys: list[Key] = []
    outputs = None
    for length, bucket in buckets():
        batch = stack([row for _, row in bucket], capacity(length), length)
        if by_row:
            batch = jax.device_put(batch, by_row)
        # Accelerators round float32 matmuls unless told not to.
        with jax.default_matmul_precision("highest"):
            started = function(architecture, params, batch, *arguments)
        # The batch before is read only now, so that host and device work at once.
        yield from _unstack(keys, outputs)
        keys, outputs = [key for key, _ in bucket], started
    yield from _unstack(keys, outputs)


def _unstack(keys: Sequence[Key], outputs: Any) -> Iterator[tuple[Key, Any]]:
    leaves, structure = jax.tree.flatten(jax.device_get(outputs))
    for index, key in enumerate(keys):
        yield key, jax.tree.unflatten(structure, [leaf[index] for leaf in leaves])
