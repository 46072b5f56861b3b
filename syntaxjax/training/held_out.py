"""Cross-entropy on fixed held-out batches, during training."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from syntaxjax.models.architecture import Params
from syntaxjax.models.batch import Batch
from syntaxjax.training.program import Program


def held_out_loss(
    program: Program, batches: Callable[[], Iterable[dict[str, np.ndarray]]]
) -> Callable[[int, Params], Iterator[dict[str, float]]]:
    """A monitor's `look`: unsmoothed, without dropout, and divided once by all the targets."""
    task, mesh = program.turns[0].task, program.mesh

    @functools.partial(jax.jit, out_shardings=mesh.replicated)
    def totals(params: Params, parts: Batch) -> tuple[dict[str, jax.Array], jax.Array]:
        """Each cross-entropy's total and divisor, and the number of labels."""
        batch = jax.tree.map(lambda x: x[0], parts)
        terms = task.loss_terms(params, batch, jnp.int32(0), None, {})
        names = [name for name in terms if name.endswith("cross_entropy")]
        sums = {name: jnp.array(terms[name][:2], jnp.float32) for name in names}
        return sums, jnp.sum(batch["labels"] >= 0)

    # Compiled now, so that a resumed run does not compile in mid-stage.
    with mesh.tracing():
        first = mesh.place(next(iter(batches())))
        compiled = totals.lower(program.state_shapes.params, first).compile()

    def look(step: int, params: Params) -> Iterator[dict[str, float]]:
        sums: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(2))
        targets = 0
        started = (compiled(params, mesh.place(batch)) for batch in batches())
        # Each batch is read after the next has started, so that host and device work at once.
        for result, _ in itertools.pairwise(itertools.chain(started, [None])):
            of_batch, count = jax.device_get(result)
            targets += int(count)
            for name, values in of_batch.items():
                sums[name] += values
        if targets:
            means = {f"dev_{name}": float(total / n) for name, (total, n) in sums.items() if n}
            yield means | {"dev_targets": targets}

    return look
