"""The axes of a mesh, by which layers say how their weights may be split.

`data` splits a batch's rows. `fsdp` splits them too, and the model's width in each weight.
`tensor` splits heads, feed-forward units and the vocabulary.
"""

from collections.abc import Mapping

DATA, FSDP, TENSOR = AXES = ("data", "fsdp", "tensor")
ROWS = (DATA, FSDP)

#: For each dimension of a weight, the mesh axis that splits it, or None.
Axes = tuple[str | None, ...]
#: By a weight's path in the parameters. A weight that is absent is kept whole.
WeightAxes = Mapping[tuple[str, ...], Axes]
