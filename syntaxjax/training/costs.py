"""What a program costs: its matrix products, and what its devices send each other."""

import math
import re
from typing import Any, NamedTuple

import jax.extend.core

_COLLECTIVE = re.compile(
    r" = (.*?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?:-done)?\("
)
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\[([\d,]*)\]")


class Transfer(NamedTuple):
    kind: str
    shape: tuple[int, ...]  # of the result, on one device
    bytes: int


def matmul_flops(jaxpr: Any) -> int:
    """2 x the multiplications of all matrix products. XLA's own count takes a scan's body once."""
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (contracted, _), _ = equation.params["dimension_numbers"]
            depth = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
            total += 2 * depth * math.prod(equation.outvars[0].aval.shape)
        inner = sum(map(matmul_flops, jax.extend.core.jaxprs_in_params(equation.params)))
        if inner and equation.primitive.name in ("while", "cond"):
            raise ValueError("The cost of this program depends on its data.")
        total += inner * (equation.params["length"] if equation.primitive.name == "scan" else 1)
    return total


def transfers(compiled_text: str) -> list[Transfer]:
    """One for each array that a collective operation of the compiled program gives."""
    found = []
    for results, kind in _COLLECTIVE.findall(compiled_text):
        for dtype, sizes in _ARRAY.findall(results):
            shape = tuple(int(size) for size in sizes.split(",") if size)
            bits = int(re.sub(r"\D", "", dtype) or 8)
            found.append(Transfer(kind, shape, math.prod(shape) * bits // 8))
    return found
