"""Anisotropy (Ethayarajh, 2019): the mean cosine between unrelated vectors."""

import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from syntaxjax.corpus.readers.passages import TextData
from syntaxjax.errors import UserError
from syntaxjax.inference.batches import map_rows
from syntaxjax.inference.hidden_states import embedding_tables, unit_rows
from syntaxjax.inference.text import Text
from syntaxjax.models.architecture import Architecture, Params
from syntaxjax.models.networks import bind
from syntaxjax.models.transformer import Rows
from syntaxjax.probes.base import TEXT_HELP, Headline, Probe, with_help
from syntaxjax.probes.plots import ArmResults, Plot, by_layer
from syntaxjax.probes.results import Result, controlled
from syntaxjax.probes.sentence_groups import GROUPS, noise_of
from syntaxjax.runs.loading import Model, ModelLike, load_model


@with_help(TEXT_HELP)
def anisotropy(
    model: ModelLike,
    data: TextData | None = None,
    *,
    limit: int | None = None,
    control: bool = True,
    encoding: str = "utf-8",
) -> Result:
    """The mean cosine of two text tokens from different sentences, averaged over the blocks.

    It is exact over all such pairs: with S the sum of a sentence's n unit vectors, it is
    (|sum S|^2 - sum |S|^2) / ((sum n)^2 - sum n^2). `per_layer` starts with the embeddings, which
    the mean leaves out. An untrained model is far from 0: compare with `untrained_anisotropy`.
    """
    model = load_model(model)
    text = Text(model, data, limit, encoding)

    def measure(model: Model) -> Result:
        layers = model.architecture.layers + 1
        total = np.zeros((GROUPS, layers, model.architecture.width))
        within = np.zeros((GROUPS, layers))
        tokens, pairs_within = np.zeros((2, GROUPS), np.int64)
        rows = (
            ((place.number % GROUPS, len(sequence.text_positions)), sequence._asdict())
            for place, sequence in text.sequences(model)
        )
        for (group, count), sums in map_rows(_unit_sums, model, rows):
            sums = sums.astype(np.float64)
            total[group] += sums
            within[group] += np.square(sums).sum(axis=1)
            tokens[group] += count
            pairs_within[group] += count**2

        def pairs(groups: np.ndarray) -> int:
            return int(tokens[groups].sum()) ** 2 - int(pairs_within[groups].sum())

        def per_layer(groups: np.ndarray) -> np.ndarray:
            of_all_pairs = np.square(total[groups].sum(axis=0)).sum(axis=1)
            return (of_all_pairs - within[groups].sum(axis=0)) / pairs(groups)

        every = np.arange(GROUPS)
        if not pairs(every):
            raise UserError(f"Anisotropy needs two sentences or more, and {text.name} gave one.")
        tables = embedding_tables(model)
        return {
            "anisotropy": per_layer(every)[1:].mean(),
            **noise_of(lambda groups: per_layer(groups)[1:].mean(), tokens),
            "per_layer": per_layer(every),
            "embedding_tables": {name: mean_cosine(table) for name, table in tables.items()},
            "token_pairs": pairs(every),
            **text.summary(),
        }

    return controlled(model, measure, control, "anisotropy", "per_layer", "embedding_tables")


def mean_cosine(vectors: np.ndarray) -> float:
    """Over all pairs of different rows."""
    units, count = unit_rows(vectors), len(vectors)
    return float((np.square(units.sum(axis=0)).sum() - np.square(units).sum()) / (count**2 - count))


@functools.partial(jax.jit, static_argnums=0)
def _unit_sums(architecture: Architecture, params: Params, rows: Rows) -> jax.Array:
    """[B, layers + 1, D]"""
    is_text = (rows["word_ids"] >= 0)[..., None]

    def unit_sum(x: jax.Array) -> jax.Array:
        norms = jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 1e-30)
        return jnp.where(is_text, x / norms, 0).sum(axis=1)

    return jnp.stack([unit_sum(x) for x in bind(architecture, params).body(rows).layers], 1)


class Anisotropy(Probe):
    """The mean cosine of unrelated tokens."""

    name = "anisotropy"
    measure = staticmethod(anisotropy)
    needs = ("text",)
    headline = Headline(key="anisotropy", label="Anisotropy (x 100)", scale=100, digits=1)
    comparable = ("tokens",)
    rank = 40
    version = 2
    section = "Frequency and anisotropy"

    def figures(self, arms: Sequence[ArmResults]) -> Iterator[Plot]:
        axes = by_layer(arms, "Mean cosine (x 100)")
        caption = "Anisotropy by layer: the mean and the range over seeds."
        yield Plot("anisotropy_by_layer", caption, axes)
