"""Turning the arrays that a function closes over into inputs of its compiled program."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def with_constants_as_inputs(
    function: Callable[..., Any], *example: Any
) -> tuple[Callable[..., Any], list[np.ndarray]]:
    """Gives `f` and `constants`, so that `f(constants, *arguments)` is `function(*arguments)`.

    The arguments must have the shapes of `example`. Functions that differ only in the values of
    such arrays, as smoothing's counts do between controls, then compile to one program.
    """
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), example)
    traced, outputs = jax.make_jaxpr(function, return_shape=True)(*shapes)

    # Equal arrays become one input, so that the compiler can still share what it computes of them.
    constants: list[np.ndarray] = []
    index_by_content: dict[tuple[Any, ...], int] = {}
    index_by_position: dict[int, int] = {}
    for position, constant in enumerate(traced.consts):
        dtype = jax.typeof(constant).dtype
        if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):  # NumPy cannot hold one
            continue
        array = np.asarray(constant, dtype)
        content = array.dtype, array.shape, array.tobytes()
        if content not in index_by_content:
            index_by_content[content] = len(constants)
            constants.append(array)
        index_by_position[position] = index_by_content[content]

    def converted(inputs: list[jax.Array], *arguments: Any) -> Any:
        values = list(traced.consts)
        for position, index in index_by_position.items():
            values[position] = inputs[index]
        results = jax.core.eval_jaxpr(traced.jaxpr, values, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(outputs), results)

    return converted, constants
