"""The trace of the empirical Fisher information."""

import functools
from typing import Any

import jax
import numpy as np
import optax

from syntaxjax.corpus.readers.passages import TextData
from syntaxjax.inference.batches import map_rows
from syntaxjax.inference.text import Text
from syntaxjax.models.architecture import Architecture, Params
from syntaxjax.models.layers.transformer import Rows
from syntaxjax.probes.base import Headline, Probe
from syntaxjax.probes.dynamics.loss_function import mean_cross_entropy
from syntaxjax.probes.results import Result, controlled, seeded
from syntaxjax.runs.loading import Model, ModelLike, load_model


def empirical_fisher(
    model: ModelLike,
    data: TextData | None = None,
    *,
    limit: int | None = 200,
    control: bool = True,
    seed: int = 0,
    encoding: str = "utf-8",
) -> Result:
    """The trace of the empirical Fisher: the mean squared norm of one sentence's gradient.

    A sentence's loss is the mean over its scored tokens. For a masked model those are 15%, and
    at least one, and for T5 one; `seed` fixes them, so all checkpoints get the same masks.

    Args:
        model: A run, `RUN/checkpoints/STEP`, or a Hugging Face name or folder.
        data: Text files, a dataset, or sentences in a list or a DataFrame; by default the run's
            held-out text.
        limit: Use the first N sentences of files, or N evenly spaced ones of a dataset.
        control: Whether to measure the untrained model too.
        seed: The seed of the random draws.
        encoding: The encoding of the input files.
    """
    model = load_model(model)
    text = Text(model, data, limit, encoding)

    def measure(model: Model) -> dict[str, Any]:
        generator, sums = seeded(seed), np.zeros(3)
        rows = (
            (None, model.objective.example(model.tokenizer, each, generator))
            for _, each in text.sequences(model)
        )
        for _, square in map_rows(_squared_gradient, model, rows, batch_rows=1):
            sums += float(square) ** np.arange(3)
        count, mean = sums[0], sums[1] / sums[0]
        variance = max(sums[2] / count - mean**2, 0)
        error = np.sqrt(variance / (count - 1)) if count > 1 else None
        return {"fisher": mean, "standard_error": error, **text.summary()}

    return controlled(model, measure, control, "fisher")


@functools.partial(jax.jit, static_argnums=0)
def _squared_gradient(architecture: Architecture, params: Params, row: Rows) -> jax.Array:
    gradients = jax.grad(mean_cross_entropy, argnums=1)(architecture, params, row)
    return optax.tree.norm(gradients, squared=True)[None]


class Fisher(Probe):
    """The trace of the empirical Fisher."""

    name = "fisher"
    measure = staticmethod(empirical_fisher)
    needs = ("text",)
    headline = Headline("fisher", "Trace of the empirical Fisher", control="")
    in_every_study = False
