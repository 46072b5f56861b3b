"""Holding activations to their place on a mesh."""

from typing import Any

import jax
from jax.sharding import PartitionSpec

from syntaxjax.models.axes import AXES, FSDP, TENSOR


def split(x: jax.Array, *axes: Any) -> jax.Array:
    """Holds `x` to a partition, where weights are split. Unnamed dimensions are kept whole.

    Left alone, the compiler may follow the weights and gather a whole batch on every device.
    """
    sizes = jax.sharding.get_abstract_mesh().shape
    if sizes.get(FSDP, 1) == sizes.get(TENSOR, 1) == 1 or tuple(sizes) != AXES:
        return x
    return jax.lax.with_sharding_constraint(x, PartitionSpec(*axes))
