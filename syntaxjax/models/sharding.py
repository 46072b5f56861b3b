"""The axes of a mesh, by which weights and activations are sharded.

`data` splits a batch's rows. `fsdp` splits them too, and the model's width in each weight.
`tensor` splits heads, feed-forward units and the vocabulary.
"""

from collections.abc import Mapping
from typing import Any

import jax

DATA, FSDP, TENSOR = AXES = ("data", "fsdp", "tensor")
ROWS = (DATA, FSDP)
#: The axes of a weight from the model's width to heads or feed-forward units, and back.
WIDENING, NARROWING = (FSDP, TENSOR), (TENSOR, FSDP)

#: For each dimension of a weight, the mesh axis that splits it, or None.
Axes = tuple[str | None, ...]
#: By a weight's path in the parameters. A weight that is absent is kept whole.
WeightAxes = Mapping[tuple[str, ...], Axes]


def sharding_constraint(x: jax.Array, *axes: Any) -> jax.Array:
    """Holds `x` to a partition, if weights are sharded. Unnamed dimensions are kept whole.

    Left alone, the compiler may follow the weights and gather a whole batch on every device.
    """
    sizes = jax.sharding.get_abstract_mesh().shape
    if tuple(sizes) != AXES or sizes[FSDP] == sizes[TENSOR] == 1:
        return x
    return jax.lax.with_sharding_constraint(x, jax.P(*axes))
