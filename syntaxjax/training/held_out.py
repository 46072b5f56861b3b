"""Cross-entropy on fixed held-out batches, during training."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from syntaxjax.models.architecture import Params
from syntaxjax.models.batch import Batch, HostBatch
from syntaxjax.training.trainer import Trainer


def held_out_loss(
    trainer: Trainer, batches: Callable[[], Iterable[HostBatch]]
) -> Callable[[int, Params], Iterator[dict[str, float]]]:
    """For a `Callback`: the task's own terms, without dropout, each divided once by all targets."""
    task, mesh = trainer.task, trainer.mesh

    @functools.partial(jax.jit, out_shardings=mesh.replicated)
    def totals(params: Params, batch: Batch) -> tuple[dict[str, jax.Array], jax.Array]:
        """Each term's total and divisor, and the number of labels."""
        terms = task.loss_terms(params, batch, step=jnp.int32(0), key=None, scheduled={})
        sums = {name: jnp.float32([term.total, term.divisor]) for name, term in terms.items()}
        return sums, jnp.sum(batch["labels"] >= 0)

    # Compiled now, so that a resumed run does not compile in mid-stage.
    with mesh.tracing():
        first = mesh.place_rows(next(iter(batches())))
        compiled = totals.lower(trainer.state_shapes.params, first).compile()

    def evaluate(step: int, params: Params) -> Iterator[dict[str, float]]:
        sums: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(2))
        targets = 0
        started = (compiled(params, mesh.place_rows(batch)) for batch in batches())
        # Each batch is read after the next has started, so that host and device work at once.
        for result, _ in itertools.pairwise(itertools.chain(started, [None])):
            of_batch, count = jax.device_get(result)
            targets += int(count)
            for name, values in of_batch.items():
                sums[name] += values
        if targets:
            means = {f"dev_{name}": float(total / n) for name, (total, n) in sums.items() if n}
            yield means | {"dev_targets": targets}

    return evaluate
