"""Derivatives of a model's loss: the loss as a pure function, and the empirical Fisher."""

import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import stats

from syntaxjax.corpus.readers.passages import TextData
from syntaxjax.inference.batches import map_rows, stack
from syntaxjax.inference.questions import log_probabilities
from syntaxjax.inference.text import Text
from syntaxjax.losses.checks import as_indices, one_if_valid, require_shape
from syntaxjax.models.architecture import Architecture, Params
from syntaxjax.models.edits import EDITS, with_edits, without_edits
from syntaxjax.models.transformer import Rows
from syntaxjax.objectives.base import ModelInput
from syntaxjax.probes.base import TEXT_HELP, Headline, Probe, with_help
from syntaxjax.probes.results import Result, controlled, seeded
from syntaxjax.runs.loading import Model, ModelLike, load_model


def loss_function(model: ModelLike) -> Callable[[Params, Rows], jax.Array]:
    """The function (params, batch) -> the objective's mean cross-entropy, without dropout.

    Every label of the batch counts alike, also where a hybrid's training weights its rows.
    It works under `jax.jit`, `jax.grad` and `jax.jvp`. A Hessian-vector product is
    `jax.jvp(lambda p: jax.grad(loss)(p, batch), (model.params,), (vector,))[1]`.
    A token or position out of its range raises a `UserError`; under `jit` it gives NaN.

    Args:
        model: Gives the architecture and any interventions. Any parameters of its shape can be
            passed in.
    """
    model = load_model(model)
    architecture = model.architecture.replace(custom_gradients=False)
    edits = model.params.get(EDITS, ())

    def loss(params: Params, batch: Rows) -> jax.Array:
        factor = _one_if_in_range(architecture, batch)
        params = with_edits(without_edits(params), *edits) if edits else params
        return factor * mean_cross_entropy(architecture, params, batch)

    return loss


def _one_if_in_range(architecture: Architecture, batch: Rows) -> jax.Array:
    """Indexing would wrap or clamp a wrong index. The cross-entropy checks the labels itself."""
    shape, factor = np.shape(batch["tokens"]), jnp.float32(1)
    require_shape("segments", batch["segments"], shape)
    sizes = {"tokens": architecture.vocab_size, "positions": architecture.max_positions}
    for name, size in (sizes | {"at": shape[1]} if "at" in batch else sizes).items():
        indices = as_indices(name, batch[name])
        require_shape(name, indices, shape[:1] if name == "at" else shape)
        is_valid = (indices >= 0) & (indices < size)
        factor *= one_if_valid(name, indices, is_valid, f"must be from 0 to {size - 1}").min()
    return factor


@with_help(TEXT_HELP)
def example_batch(
    model: ModelLike,
    data: TextData | None = None,
    *,
    limit: int | None = 32,
    seed: int = 0,
    encoding: str = "utf-8",
) -> dict[str, np.ndarray]:
    """A batch for `loss_function`, with one sentence in each row, labelled by the objective."""
    model = load_model(model)
    rows = list(_examples(model, Text(model, data, limit, encoding), seed))
    return stack(rows, len(rows), max(len(row["tokens"]) for row in rows))


def _examples(model: Model, text: Text, seed: int) -> Iterator[ModelInput]:
    objective, random = model.objective, seeded(seed)
    for _, sequence in text.sequences(model):
        yield {"causal": objective.causal, **objective.example(model.tokenizer, sequence, random)}


def mean_cross_entropy(architecture: Architecture, params: Params, rows: Rows) -> jax.Array:
    targets = jnp.sum(rows["labels"] >= 0) if "labels" in rows else len(rows["label"])
    return -log_probabilities(architecture, params, rows).sum() / targets


@with_help(TEXT_HELP)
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
    """
    model = load_model(model)
    text = Text(model, data, limit, encoding)

    def measure(model: Model) -> Result:
        rows = enumerate(_examples(model, text, seed))
        squares = [float(x) for _, x in map_rows(_squared_gradient, model, rows, batch_rows=1)]
        error = stats.sem(squares) if len(squares) > 1 else None
        return {"fisher": np.mean(squares), "standard_error": error, **text.summary()}

    return controlled(model, measure, control, "fisher")


@functools.partial(jax.jit, static_argnums=0)
def _squared_gradient(architecture: Architecture, params: Params, row: Rows) -> jax.Array:
    def loss(weights: Params) -> jax.Array:
        return mean_cross_entropy(architecture, params | weights, row)

    gradients = jax.grad(loss)(without_edits(params))
    return optax.tree.norm(gradients, squared=True)[None]


class Fisher(Probe):
    """The trace of the empirical Fisher."""

    name = "fisher"
    measure = staticmethod(empirical_fisher)
    needs = ("text",)
    headline = Headline(key="fisher", label="Trace of the empirical Fisher", control="")
    in_every_study = False
