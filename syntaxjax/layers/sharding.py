"""How weights and activations are split over a mesh.

`data` splits a batch's rows. `fsdp` splits them too, and the model's width in each weight.
`tensor` splits heads, feed-forward units and the vocabulary.
"""

from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import PartitionSpec

DATA, FSDP, TENSOR = AXES = ("data", "fsdp", "tensor")
ROWS = (DATA, FSDP)

_WIDENING = ("query", "key", "value", "feedforward_in", "activated", "gated")
_NARROWING = ("attention_out", "feedforward_out", "out")
# By the end of a path, so that an optimiser's moments are split as their weight is.
_RULES: dict[tuple[str, str], tuple[str | None, ...]] = {
    **{(name, "kernel"): (FSDP, TENSOR) for name in _WIDENING},
    **{(name, "bias"): (TENSOR,) for name in _WIDENING},
    **{(name, "kernel"): (TENSOR, FSDP) for name in _NARROWING},
    ("head_dense", "kernel"): (FSDP, None),
    ("tokens", "embedding"): (TENSOR, FSDP),
    ("output", "embedding"): (TENSOR, FSDP),
}


def weight_partition(
    path: jax.tree_util.KeyPath, shape: tuple[int, ...], sizes: Mapping[str, int]
) -> PartitionSpec:
    """Small weights are kept whole, as is a dimension that its axis does not divide."""
    names: Any = tuple(jax.tree_util.keystr(path, simple=True, separator="/").split("/"))
    axes = _RULES.get(names[-2:], ())
    if len(axes) != len(shape):
        return PartitionSpec()
    pairs = zip(axes, shape, strict=True)
    return PartitionSpec(*(axis if axis and n % sizes[axis] == 0 else None for axis, n in pairs))


def split(x: jax.Array, *axes: Any) -> jax.Array:
    """Holds `x` to a partition, where weights are split. Unnamed dimensions are kept whole.

    Left alone, the compiler may follow the weights and gather a whole batch on every device.
    """
    sizes = jax.sharding.get_abstract_mesh().shape
    if sizes.get(FSDP, 1) == sizes.get(TENSOR, 1) == 1 or tuple(sizes) != AXES:
        return x
    return jax.lax.with_sharding_constraint(x, PartitionSpec(*axes))
