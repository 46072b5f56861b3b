"""Anisotropy (Ethayarajh, 2019): the mean cosine between unrelated vectors."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from syntaxjax.corpus.files import Paths
from syntaxjax.errors import UserError
from syntaxjax.layers.architecture import Architecture
from syntaxjax.layers.transformer import Params
from syntaxjax.probes.batches import Rows, bound, map_rows
from syntaxjax.probes.embeddings import embedding_tables, unit_rows
from syntaxjax.probes.results import Result, controlled
from syntaxjax.probes.text import Text
from syntaxjax.runs.models import Model, ModelLike, load_model


def anisotropy(
    model: ModelLike,
    data: Paths | None = None,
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

    def measure(model: Model) -> dict[str, Any]:
        layers = model.architecture.layers + 1
        total, own = np.zeros((layers, model.architecture.width)), np.zeros(layers)
        tokens = own_pairs = 0
        rows = ((len(s.text_positions), s._asdict()) for _, s in text.sequences(model))
        for count, sums in map_rows(_unit_sums, model, rows):
            sums = sums.astype(np.float64)
            total, own = total + sums, own + np.square(sums).sum(axis=1)
            tokens, own_pairs = tokens + count, own_pairs + count**2
        pairs = tokens**2 - own_pairs
        if not pairs:
            raise UserError(f"Anisotropy needs two sentences or more, and {text.name} gave one.")
        per_layer = (np.square(total).sum(axis=1) - own) / pairs
        tables = embedding_tables(model)
        return {
            "anisotropy": per_layer[1:].mean(),
            "per_layer": per_layer,
            "embedding_tables": {name: mean_cosine(table) for name, table in tables.items()},
            "token_pairs": pairs,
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

    return jnp.stack([unit_sum(x) for x in bound(architecture, params).body(rows).layers], 1)
