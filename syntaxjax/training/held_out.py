"""Cross-entropy on fixed held-out batches, during training."""

import functools
from collections.abc import Callable, Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from syntaxjax.layers.transformer import Params
from syntaxjax.training.mesh import Mesh
from syntaxjax.training.task import Batch, Task


def held_out_loss(
    task: Task, mesh: Mesh, batches: Callable[[], Iterable[dict[str, np.ndarray]]]
) -> Callable[[int, Params], Iterator[dict[str, float]]]:
    """A monitor's `look`: unsmoothed, without dropout, and divided once by all the targets."""

    @functools.partial(jax.jit, out_shardings=mesh.replicated)
    def totals(params: Params, parts: Batch) -> tuple[jax.Array, jax.Array]:
        batch = jax.tree.map(lambda x: x[0], parts)
        term = task.loss_terms(params, batch, jnp.int32(0), None, False)["cross_entropy"]
        return jnp.asarray(term.total), jnp.asarray(term.divisor)

    # Compiled now, so that a resumed run does not compile in mid-stage.
    shapes = mesh.placed_shapes(jax.eval_shape(task.initial_params, jax.random.key(0)))
    with mesh.tracing():
        program = totals.lower(shapes, mesh.place(next(iter(batches())))).compile()

    def look(step: int, params: Params) -> Iterator[dict[str, float]]:
        total, targets = 0.0, 0
        for batch in batches():
            batch_total, batch_targets = program(params, mesh.place(batch))
            total, targets = total + float(batch_total), targets + int(batch_targets)
        if targets:
            yield {"dev_cross_entropy": total / targets, "dev_targets": targets}

    return look
