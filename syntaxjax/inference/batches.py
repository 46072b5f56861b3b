"""Running a function over a stream of sequences, in full batches of a few shapes."""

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
#: The share of a batch's rows that should be in use, if a smaller batch can achieve it.
_FULL = 0.875
#: A length gets batches of the largest size once it has the rows for this many.
_ENOUGH = 4
_PADDING = collections.defaultdict(int, word_ids=-1, labels=-1, prefix=-1)


def chunks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    iterator = iter(items)
    return iter(lambda: list(itertools.islice(iterator, size)), [])


def with_progress(items: Iterable[Item], unit: str, total: int | None = None) -> Iterable[Item]:
    """A bar on a terminal, once the work has taken a few seconds."""
    return tqdm(items, total=total, unit=f" {unit}", delay=3, leave=False, disable=None)


def bucket_length(length: int, longest: int) -> int:
    """The first of 8, 12, 16, 24, 32, 48, ... that holds `length`, and at most `longest`."""
    step = max(8, 1 << (length - 1).bit_length()) // 4
    return min(longest, max(8, -(-length // step) * step))


def stack(rows: Sequence[ModelInput], count: int, length: int) -> dict[str, np.ndarray]:
    """[count, length] arrays ([count] for scalars), with `segments` and `positions` added.

    An array that is longer than `length` in the first row keeps its width.
    """
    batch = {"segments": np.zeros((count, length), np.int32)}
    for name, value in rows[0].items():
        shape = (count, max(length, len(value))) if np.ndim(value) else (count,)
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


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _devices(model: Model) -> Sequence[jax.Device]:
    """Simulated CPU devices share their cores, so a second one would only cost memory."""
    devices = model.devices or jax.local_devices()
    return devices[:1] if on_cpu() else devices


def _rows_for_few(left: int, capacity: int, devices: int) -> int:
    """The rows of each batch, if `left` are all there are: `capacity`, an 8th of it, a 64th, ...

    A CPU's batch is small already, and its padding costs less than another program would.
    """
    rows = capacity
    while not on_cpu() and rows > devices and left < _FULL * rows * -(-left // rows):
        rows = devices * max(1, rows // (8 * devices))
    return rows


def map_rows(
    function: Callable[..., Any],
    model: Model,
    rows: Iterable[tuple[Key, ModelInput]],
    *arguments: Any,
    batch_rows: int | None = None,
    shortest: int = 0,
) -> Iterator[tuple[Key, Any]]:
    """Each row's key with its share of `function(architecture, params, batch, *arguments)`.

    A row without a `causal` flag gets the objective's. Results come as their batches fill up,
    which is not the order of `rows`. Each length is compiled for one number of rows.
    """
    architecture, devices = model.architecture, _devices(model)
    size = _CPU_BATCH if on_cpu() else _ACCELERATOR_BATCH
    if batch_rows and batch_rows % len(devices):
        devices = devices[:1]
    params, by_row = model.params, None
    if len(devices) > 1:  # each gets all the weights, and a share of a batch's rows
        mesh = jax.sharding.Mesh(devices, "rows")
        params = jax.device_put(params, jax.NamedSharding(mesh, jax.P()))
        by_row = jax.NamedSharding(mesh, jax.P("rows"))

    def capacity(length: int) -> int:
        return batch_rows or len(devices) * max(1, size // (max(architecture.width, 256) * length))

    def batches() -> Iterator[tuple[list[tuple[Key, ModelInput]], int, int]]:
        """The rows of each, and its shape."""
        waiting: dict[int, list[tuple[Key, ModelInput]]] = collections.defaultdict(list)
        common: set[int] = set()  # the lengths that have had enough rows
        for key, row in rows:
            tokens = len(row["tokens"])  # a packed row may be longer than any one input
            length = bucket_length(max(shortest, tokens), max(architecture.max_positions, tokens))
            waiting[length].append((key, {"causal": model.objective.causal, **row}))
            count = capacity(length)
            if len(waiting[length]) == count * (1 if length in common else _ENOUGH):
                common.add(length)
                yield from ((part, count, length) for part in chunks(waiting.pop(length), count))
        # The longest go first, so that shorter ones can take their spare rows.
        lengths = sorted(waiting, reverse=True)
        for length in lengths:
            rest, count = waiting[length], capacity(length)
            if not (batch_rows or length in common):
                count = _rows_for_few(len(rest), count, len(devices))
            for shorter in (waiting[other] for other in lengths if other < length):
                while shorter and len(rest) % count:
                    rest.append(shorter.pop())
            yield from ((part, count, length) for part in chunks(rest, count))

    keys: list[Key] = []
    outputs = None
    for bucket, count, length in batches():
        batch = stack([row for _, row in bucket], count, length)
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
