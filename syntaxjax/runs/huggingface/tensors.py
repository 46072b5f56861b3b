"""How a tensor of a checkpoint is made of our parameters."""

from typing import NamedTuple


class Tensor(NamedTuple):
    """One of their tensors: ours at these paths, joined along the last axis."""

    paths: tuple[str, ...]
    transposed: bool = False


Names = dict[str, Tensor]


def table(theirs: str, ours: str) -> Names:
    return {f"{theirs}.weight": Tensor((f"{ours}.embedding",))}
