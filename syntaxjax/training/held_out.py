"""Cross-entropy on fixed held-out batches, during training."""

import functools
from collections.abc import Callable, Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from syntaxjax.components.component import Batch, Params
from syntaxjax.training.program import Program


def held_out_loss(
    program: Program, batches: Callable[[], Iterable[dict[str, np.ndarray]]]
) -> Callable[[int, Params], Iterator[dict[str, float]]]:
    """A monitor's `look`: unsmoothed, without dropout, and divided once by all the targets."""
    task, mesh = program.turns[0].task, program.mesh

    @functools.partial(jax.jit, out_shardings=mesh.replicated)
    def totals(params: Params, parts: Batch) -> jax.Array:
        batch = jax.tree.map(lambda x: x[0], parts)
        term = task.loss_terms(params, batch, jnp.int32(0), None, {})["cross_entropy"]
        return jnp.array([term.total, term.divisor, jnp.sum(batch["labels"] >= 0)], jnp.float32)

    # Compiled now, so that a resumed run does not compile in mid-stage.
    with mesh.tracing():
        first = mesh.place(next(iter(batches())))
        compiled = totals.lower(program.state_shapes.params, first).compile()

    def look(step: int, params: Params) -> Iterator[dict[str, float]]:
        sums = np.zeros(3)
        for batch in batches():
            sums += np.asarray(compiled(params, mesh.place(batch)))
        total, divisor, targets = sums.tolist()
        if targets:
            yield {"dev_cross_entropy": total / divisor, "dev_targets": int(targets)}

    return look
