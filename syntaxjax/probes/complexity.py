"""Measures of a model's complexity: weight norm, empirical Fisher and attention entropy."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from syntaxjax.corpus.files import Paths
from syntaxjax.layers.architecture import Architecture
from syntaxjax.layers.transformer import Params
from syntaxjax.losses.smoothing import cross_entropy
from syntaxjax.probes.batches import Row, Rows, bound, map_rows
from syntaxjax.probes.results import Result, controlled, result, seeded
from syntaxjax.probes.scoring import question
from syntaxjax.probes.text import Framed, Text
from syntaxjax.runs.models import Model, ModelLike, load_model

_MASKED_SHARE = 0.15


def weight_norm(model: ModelLike, *, control: bool = True) -> Result:
    """The L2 norm of all parameters, with tied ones counted once."""

    def measure(model: Model) -> dict[str, Any]:
        leaves = jax.tree.leaves(model.params)
        squares = sum(np.square(np.asarray(leaf), dtype=np.float64).sum() for leaf in leaves)
        return {"weight_norm": np.sqrt(squares), "parameters": sum(leaf.size for leaf in leaves)}

    return controlled(load_model(model), measure, control, "weight_norm")


def empirical_fisher(
    model: ModelLike,
    data: Paths | None = None,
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

    def measure(model: Model) -> dict[str, Any]:
        generator, sums = seeded(seed), np.zeros(3)
        rows = ((None, fisher_row(model, each, generator)) for _, each in text.sequences(model))
        for _, square in map_rows(_squared_gradient, model, rows, batch_rows=1):
            sums += float(square) ** np.arange(3)
        count, mean = sums[0], sums[1] / sums[0]
        variance = max(sums[2] / count - mean**2, 0)
        error = np.sqrt(variance / (count - 1)) if count > 1 else None
        return {"fisher": mean, "standard_error": error, **text.summary()}

    return controlled(model, measure, control, "fisher")


def fisher_row(model: Model, sequence: Framed, generator: np.random.Generator) -> Row:
    if model.architecture.causal:
        return {"tokens": sequence.tokens[:-1], "labels": sequence.tokens[1:]}
    positions = sequence.text_positions
    if model.architecture.seq2seq:
        return question(model, sequence, generator.choice(positions))
    masked = generator.permutation(positions)[: max(1, round(_MASKED_SHARE * len(positions)))]
    tokens, labels = sequence.tokens.copy(), np.full_like(sequence.tokens, -1)
    tokens[masked], labels[masked] = model.tokenizer.special("mask"), sequence.tokens[masked]
    return {"tokens": tokens, "labels": labels}


@functools.partial(jax.jit, static_argnums=0)
def _squared_gradient(architecture: Architecture, params: Params, row: Rows) -> jax.Array:
    def loss(params: Params) -> jax.Array:
        network = bound(architecture, params)
        if architecture.seq2seq:
            return cross_entropy(network.logits(network.hidden_at(row, row["at"])), row["label"])[0]
        losses = cross_entropy(network.logits(network.body(row).final), row["labels"])
        return losses.sum() / (row["labels"] >= 0).sum()

    return optax.tree.norm(jax.grad(loss)(params), squared=True)[None]


def attention_entropy(
    model: ModelLike,
    data: Paths | None = None,
    *,
    limit: int | None = 1000,
    encoding: str = "utf-8",
) -> Result:
    """The mean entropy of a token's attention in nats, overall and by [layer][head].

    Start and end tokens count. The ceiling, `uniform_entropy`, is that of even attention.
    """
    model = load_model(model)
    text = Text(model, data, limit, encoding)
    architecture = model.architecture
    total, uniform, tokens = np.zeros((architecture.layers, architecture.heads)), 0.0, 0
    rows = ((len(each.tokens), each._asdict()) for _, each in text.sequences(model))
    for length, entropies in map_rows(_entropy_sums, model, rows):
        visible = np.arange(1, length + 1) if architecture.causal else np.full(length, length)
        total, uniform, tokens = total + entropies, uniform + np.log(visible).sum(), tokens + length
    values = {"entropy": total.mean() / tokens, "uniform_entropy": uniform / tokens}
    return result(model, values | text.summary() | {"per_head": total / tokens})


@functools.partial(jax.jit, static_argnums=0)
def _entropy_sums(architecture: Architecture, params: Params, rows: Rows) -> jax.Array:
    """[B, L, H]"""

    def observe(weights: jax.Array) -> jax.Array:
        return (jax.scipy.special.entr(weights).sum(-1) * rows["segments"][:, None]).sum(-1)

    return jnp.stack(bound(architecture, params).body(rows, observe=observe).observed, 1)
