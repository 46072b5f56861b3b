"""Data parallelism: every device holds the state, and a share of each batch's rows."""

from collections.abc import Mapping

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from syntaxjax.errors import UserError


class DataParallel:
    def __init__(self, devices: int | None = None) -> None:
        """Over the first `devices` local devices, or all of them."""
        local = jax.local_devices()
        if devices and devices > len(local):
            raise UserError(f"train.devices is {devices}, but this machine has {len(local)}.")
        self.devices = devices or len(local)
        mesh = jax.make_mesh(
            (self.devices,), ("data",), axis_types=(AxisType.Auto,), devices=local[: self.devices]
        )
        self.replicated = NamedSharding(mesh, PartitionSpec())
        self.by_row = NamedSharding(mesh, PartitionSpec(None, "data"))

    def require_divisible(self, batch_size: int, parts: int) -> None:
        unit = self.devices * parts
        if batch_size % unit:
            below = batch_size // unit * unit
            sizes = " or ".join(str(size) for size in (below, below + unit) if size)
            raise UserError(
                f"data.batch_size {batch_size} does not divide over {self.devices} device(s) and "
                f"{parts} accumulated part(s). Use {sizes}."
            )

    def place(self, batch: Mapping[str, np.ndarray], parts: int = 1) -> dict[str, jax.Array]:
        """[rows, ...] on the host -> [parts, rows / parts, ...] on the devices."""
        split = {name: array.reshape(parts, -1, *array.shape[1:]) for name, array in batch.items()}
        return jax.device_put(split, self.by_row)
