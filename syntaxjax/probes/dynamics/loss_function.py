"""A model's loss as a pure function, for derivatives of any order."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from syntaxjax.corpus.readers.passages import TextData
from syntaxjax.inference.batches import stack
from syntaxjax.inference.scoring import log_probabilities
from syntaxjax.inference.text import Text
from syntaxjax.models.architecture import Architecture, Params
from syntaxjax.models.batch import Batch
from syntaxjax.probes.results import seeded
from syntaxjax.runs.loading import ModelLike, load_model


def loss_function(model: ModelLike) -> Callable[[Params, Batch], jax.Array]:
    """The function (params, batch) -> the objective's mean cross-entropy, without dropout.

    Every label of the batch counts alike, also where a hybrid's training weights its rows.
    It works under `jax.jit`, `jax.grad` and `jax.jvp`. A Hessian-vector product is
    `jax.jvp(lambda p: jax.grad(loss)(p, batch), (model.params,), (vector,))[1]`.

    Args:
        model: Gives the architecture. Any parameters of its shape can be passed in.
    """
    architecture = load_model(model).architecture.replace(custom_gradients=False)
    return functools.partial(mean_cross_entropy, architecture)


def example_batch(
    model: ModelLike,
    data: TextData | None = None,
    *,
    limit: int | None = 32,
    seed: int = 0,
    encoding: str = "utf-8",
) -> dict[str, np.ndarray]:
    """A batch for `loss_function`, with one sentence in each row, labelled by the objective.

    Args:
        model: A run, `RUN/checkpoints/STEP`, or a Hugging Face name or folder.
        data: Text files, a dataset, or sentences in a list or a DataFrame; by default the run's
            held-out text.
        limit: Use the first N sentences of files, or N evenly spaced ones of a dataset.
        seed: The seed of the random draws.
        encoding: The encoding of the input files.
    """
    model, random = load_model(model), seeded(seed)
    rows = [
        {"causal": model.objective.causal, **model.objective.example(model.tokenizer, each, random)}
        for _, each in Text(model, data, limit, encoding).sequences(model)
    ]
    return stack(rows, len(rows), max(len(row["tokens"]) for row in rows))


def mean_cross_entropy(architecture: Architecture, params: Params, rows: Batch) -> jax.Array:
    targets = jnp.sum(rows["labels"] >= 0) if "labels" in rows else len(rows["label"])
    return -log_probabilities(architecture, params, rows).sum() / targets
