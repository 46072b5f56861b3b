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

from syntaxjax.models.architecture import Params
from syntaxjax.objectives.base import Row
from syntaxjax.runs.loading import Model

Key = TypeVar("Key")

# Tokens x width in one batch.
_CPU_BATCH, _ACCELERATOR_BATCH = 2**18, 2**22
_PADDING = collections.defaultdict(int, word_ids=-1, labels=-1, prefix=-1)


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


def stack(rows: Sequence[Row], count: int, length: int) -> dict[str, np.ndarray]:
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


def _devices(model: Model) -> Sequence[Any]:
    """Simulated CPU devices share their cores, so a second one would only cost memory."""
    devices = model.devices or jax.local_devices()
    return devices[:1] if jax.default_backend() == "cpu" else devices


def _spread(params: Params, devices: Sequence[Any]) -> tuple[Params, Callable[[Any], Any]]:
    """The weights on every device, and what gives each device its share of a batch's rows."""
    if len(devices) == 1:
        return params, lambda batch: batch
    grid = jax.sharding.Mesh(devices, "rows")
    whole, by_row = (jax.NamedSharding(grid, spec) for spec in (jax.P(), jax.P("rows")))
    return jax.device_put(params, whole), lambda batch: jax.device_put(batch, by_row)


def map_rows(
    function: Callable[..., Any],
    model: Model,
    rows: Iterable[tuple[Key, Row]],
    *arguments: Any,
    batch_rows: int | None = None,
    shortest: int = 0,
    close_fit: bool = False,
) -> Iterator[tuple[Key, Any]]:
    """Each row's key with its share of `function(architecture, params, batch, *arguments)`.

    A row without a `causal` flag gets the objective's. Results come as their batches fill up,
    which is not the order of `rows`. `close_fit` compiles for more lengths, where that pays.
    """
    architecture = model.architecture
    on_cpu = jax.default_backend() == "cpu"
    size = _CPU_BATCH if on_cpu else _ACCELERATOR_BATCH
    close_fit = close_fit and on_cpu and is_costly(model)
    waiting: dict[int, list[tuple[Key, Row]]] = collections.defaultdict(list)

    devices = _devices(model)
    devices = devices[:1] if (batch_rows or 0) % len(devices) else devices
    params, place = _spread(model.params, devices)

    def capacity(length: int) -> int:
        return batch_rows or len(devices) * max(1, size // (max(architecture.width, 256) * length))

    def start(length: int) -> tuple[Sequence[Key], Any]:
        keys, filled = zip(*waiting.pop(length), strict=True)
        batch = place(stack(filled, capacity(length), length))
        # Accelerators round float32 products unless told not to.
        with jax.default_matmul_precision("highest"):
            return keys, function(architecture, params, batch, *arguments)

    def started() -> Iterator[tuple[Sequence[Key], Any]]:
        for key, row in rows:
            longest = architecture.max_positions * (2 if "branches" in row else 1)
            length = bucket_length(max(shortest, len(row["tokens"])), longest, close_fit)
            waiting[length].append((key, {"causal": model.objective.causal, **row}))
            if len(waiting[length]) == capacity(length):
                yield start(length)
        yield from map(start, sorted(waiting))

    # Each batch is read after the next has started, so that host and device work at once.
    for (keys, results), _ in itertools.pairwise(itertools.chain(started(), [((), None)])):
        leaves, structure = jax.tree.flatten(jax.device_get(results))
        for index, key in enumerate(keys):
            yield key, jax.tree.unflatten(structure, [leaf[index] for leaf in leaves])
