"""How spread out attention is."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from syntaxjax.corpus.readers.passages import TextData
from syntaxjax.inference.batches import map_rows
from syntaxjax.inference.text import Text
from syntaxjax.models.architecture import Architecture, Params
from syntaxjax.models.attention import Heads
from syntaxjax.models.networks import bind
from syntaxjax.models.transformer import Rows
from syntaxjax.probes.base import TEXT_HELP, Headline, Probe, with_help
from syntaxjax.probes.results import Result, result
from syntaxjax.probes.sentence_groups import GROUPS, noise_of_mean
from syntaxjax.runs.loading import ModelLike, load_model


@with_help(TEXT_HELP)
def attention_entropy(
    model: ModelLike,
    data: TextData | None = None,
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
    total, uniform = np.zeros((architecture.layers, architecture.heads)), 0.0
    sums, tokens = np.zeros((2, GROUPS))
    rows = (((at.number % GROUPS, len(s.tokens)), s._asdict()) for at, s in text.sequences(model))
    for (group, length), entropies in map_rows(_entropy_sums, model, rows):
        visible = np.arange(1, length + 1) if model.objective.causal else np.full(length, length)
        total += entropies
        uniform += np.log(visible).sum()
        sums[group] += entropies.mean(dtype=np.float64)
        tokens[group] += length
    values = {"entropy": total.mean() / tokens.sum(), **noise_of_mean(sums, tokens)}
    values["uniform_entropy"] = uniform / tokens.sum()
    return result(model, values | text.summary() | {"per_head": total / tokens.sum()})


@functools.partial(jax.jit, static_argnums=0)
def _entropy_sums(architecture: Architecture, params: Params, rows: Rows) -> jax.Array:
    """[B, L, H]"""

    def observe(heads: Heads) -> jax.Array:
        return (jax.scipy.special.entr(heads.weights).sum(-1) * rows["segments"][:, None]).sum(-1)

    return jnp.stack(bind(architecture, params).body(rows, observe=observe).observed, 1)


class AttentionEntropy(Probe):
    """How spread out attention is."""

    name = "attention_entropy"
    measure = staticmethod(attention_entropy)
    needs = ("text",)
    headline = Headline(key="entropy", label="Attention entropy (nats)", control="")
    in_every_study = False
    version = 2
