"""What a program costs: its matrix products, and what its devices send each other."""

import functools
import math
import re
from typing import Any, NamedTuple

import jax
import jax.extend.core

from syntaxjax.training.train_step import new_state, train_step
from syntaxjax.training.trainer import Trainer

_COLLECTIVE = re.compile(
    r" = (.*?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?:-done)?\("
)
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\[([\d,]*)\]")


class Transfer(NamedTuple):
    kind: str
    shape: tuple[int, ...]  # of the result, on one device
    bytes: int


def step_flops(trainer: Trainer, step: int) -> int:
    """Of one step's matmuls, over all devices, with padding and any recomputation."""
    params = jax.eval_shape(trainer.task.initial_params, jax.random.key(0))
    state = jax.eval_shape(functools.partial(new_state, trainer.optimizer), params)
    inputs, total = trainer.inputs(step), 0
    for task in trainer.tasks:
        count, batch = task.pipeline.microbatches, task.pipeline.batch(0)
        first = {name: rows[None, : len(rows) // count] for name, rows in batch.items()}
        traced = jax.make_jaxpr(functools.partial(train_step, task, trainer.optimizer))
        total += count * matmul_flops(traced(state, first, inputs).jaxpr)
        inputs = inputs._replace(scheduled={})  # the losses are the main task's
    return total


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
    transfers = []
    for results, kind in _COLLECTIVE.findall(compiled_text):
        for dtype, sizes in _ARRAY.findall(results):
            shape = tuple(int(size) for size in sizes.split(",") if size)
            bits = int(re.sub(r"\D", "", dtype) or 8)
            transfers.append(Transfer(kind, shape, math.prod(shape) * bits // 8))
    return transfers
