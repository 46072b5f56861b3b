"""The devices of a run, and where its state and batches go on them."""

import collections
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from syntaxjax.errors import UserError
from syntaxjax.models.batch import Batch, HostBatch
from syntaxjax.models.sharding import AXES, ROWS, WeightAxes


def divisors(number: int) -> str:
    return ", ".join(str(n) for n in range(1, number + 1) if number % n == 0)


def first_devices(count: int) -> list[Any]:
    """All devices of all processes if `count` is 0."""
    devices = jax.devices()
    if count > len(devices):
        raise UserError(f"train.devices is {count}, but there are {len(devices)}.")
    if jax.process_count() > 1 and count not in (0, len(devices)):
        raise UserError("Several processes train on all their devices. Set train.devices to 0.")
    return devices[: count or None]


class Mesh:
    """Devices along the axes data, fsdp and tensor. `data` takes those that the others leave."""

    def __init__(self, devices: Sequence[Any], fsdp: int = 1, tensor: int = 1) -> None:
        count = len(devices)
        if count % (fsdp * tensor):
            raise UserError(
                f"mesh.fsdp {fsdp} x mesh.tensor {tensor} does not divide the {count} device(s). "
                f"Their product can be {divisors(count)}."
            )
        shape = count // (fsdp * tensor), fsdp, tensor
        self.size, self.fsdp, self.tensor = count, fsdp, tensor
        self.row_shards = count // tensor
        self.device = devices[0]  # all are of its kind
        self.platform, self.device_kind = devices[0].platform, devices[0].device_kind
        self.grid = jax.sharding.Mesh(
            _arranged(devices, shape), AXES, axis_types=(AxisType.Auto,) * len(AXES)
        )
        self.replicated = NamedSharding(self.grid, PartitionSpec())
        self._by_row = NamedSharding(self.grid, PartitionSpec(ROWS))
        self._by_microbatch_row = NamedSharding(self.grid, PartitionSpec(None, ROWS))
        self._replicate = jax.jit(lambda tree: tree, out_shardings=self.replicated)
        self._any = jax.jit(jnp.any, out_shardings=self.replicated)

    def __str__(self) -> str:
        axes = ", ".join(f"{name} {size}" for name, size in self.grid.shape.items() if size > 1)
        return f"{self.size} x {self.device_kind}" + (f" ({axes})" if axes else "")

    def tracing(self) -> Any:
        """The context in which the layers can see this mesh."""
        return jax.sharding.use_abstract_mesh(self.grid.abstract_mesh)

    def require_divisible(self, batch_size: int, microbatches: int) -> None:
        unit = self.row_shards * microbatches
        if batch_size % unit:
            below = batch_size // unit * unit
            sizes = " or ".join(str(size) for size in (below, below + unit) if size)
            raise UserError(
                f"data.batch_size {batch_size} does not divide over {self.row_shards} device(s) "
                f"and {microbatches} accumulated part(s). Use {sizes}."
            )

    def require_splits(self, width: int, heads: int, feedforward: int) -> None:
        if heads % self.tensor or feedforward % self.tensor:
            most = math.gcd(heads, feedforward, self.size)
            raise UserError(
                f"mesh.tensor {self.tensor} must divide the {heads} heads and {feedforward} "
                f"feed-forward units. It can be {divisors(most)}."
            )
        if width % self.fsdp:
            raise UserError(
                f"mesh.fsdp {self.fsdp} must divide the width, {width}. It can be "
                f"{divisors(math.gcd(width, self.row_shards))}."
            )

    def placed_shapes(self, tree: Any, axes: WeightAxes) -> Any:
        """The shapes and shardings of parameters, or of a state that holds them.

        A weight is known by the end of its path, so an optimiser's moments are split as it is.
        A dimension that its axis does not divide is kept whole.
        """

        def of_leaf(path: jax.tree_util.KeyPath, leaf: Any) -> jax.ShapeDtypeStruct:
            names = tuple(jax.tree_util.keystr(path, simple=True, separator="/").split("/"))
            named = next((axes[names[n:]] for n in range(len(names)) if names[n:] in axes), ())
            if len(named) != leaf.ndim:
                return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=self.replicated)
            usable = (
                axis if axis and size % self.grid.shape[axis] == 0 else None
                for axis, size in zip(named, leaf.shape, strict=True)
            )
            sharding = NamedSharding(self.grid, PartitionSpec(*usable))
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

        return jax.tree.map_with_path(of_leaf, tree)

    def place_weights(self, tree: Any, axes: WeightAxes) -> Any:
        shapes = self.placed_shapes(tree, axes)
        return jax.tree.map(lambda array, shape: place(array, shape.sharding), tree, shapes)

    def place_rows(self, batch: HostBatch) -> Batch:
        """Splits arrays of [rows, ...] by row. Other hosts' rows are not read."""
        return jax.tree.map(lambda rows: place(rows, self._by_row), batch)

    def place_batch(self, batch: Any) -> Any:
        """The same for a train step's arrays, which are [microbatches, rows, ...]."""
        return jax.tree.map(lambda rows: place(rows, self._by_microbatch_row), batch)

    def batch_shapes(self, batch: Any) -> Any:
        """Those of what `place_batch` gives. They need no devices."""

        def shape_of(rows: np.ndarray) -> jax.ShapeDtypeStruct:
            dtype = jax.dtypes.canonicalize_dtype(rows.dtype)
            return jax.ShapeDtypeStruct(rows.shape, dtype, sharding=self._by_microbatch_row)

        return jax.tree.map(shape_of, batch)

    def local_rows(self, rows: int, microbatches: int) -> np.ndarray:
        """[rows]: true for those of a batch that go to this host's devices."""
        local = np.zeros((microbatches, rows // microbatches), bool)
        for index in self._by_microbatch_row.addressable_devices_indices_map(local.shape).values():
            local[index] = True
        return local.ravel()

    def gather(self, params: Any) -> Any:
        """A copy on this host's first device. All processes must call this."""
        if self.fsdp * self.tensor > 1:
            params = self._replicate(params)
        return jax.tree.map(lambda x: x.addressable_data(0), params)

    def on_any_host(self, flag: bool) -> jax.Array:
        """All processes must call this. It does not wait for the answer."""
        by_device = NamedSharding(self.grid, PartitionSpec(AXES))
        return self._any(place(np.full(self.size, flag), by_device))


def _arranged(devices: Sequence[Any], shape: tuple[int, int, int]) -> np.ndarray:
    """Neighbours share the last axes, which talk the most."""
    slices = collections.Counter(getattr(device, "slice_index", 0) for device in devices)
    if devices[0].platform == "tpu" and len(slices) == 1:
        if not _is_box(devices):
            counts = [str(n) for n in range(1, len(devices)) if _is_box(devices[:n])]
            raise UserError(
                f"The first {len(devices)} of this TPU's devices do not form a rectangle, which a "
                f"mesh needs. Set train.devices to {', '.join(counts)}, or to 0 for all."
            )
        return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
    return np.array(sorted(devices, key=lambda d: (d.process_index, d.id))).reshape(shape)


def _is_box(tpus: Sequence[Any]) -> bool:
    """Whether they fill all the places between their lowest and highest coordinates."""
    places = np.array([(*device.coords, device.core_on_chip) for device in tpus])
    return len(tpus) == np.prod(np.ptp(places, axis=0) + 1)


def place(array: Any, sharding: NamedSharding) -> jax.Array:
    if sharding.is_fully_addressable:
        return jax.device_put(array, sharding)
    return jax.make_array_from_callback(array.shape, sharding, np.asarray(array).__getitem__)
