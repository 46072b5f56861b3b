"""One vector for each sentence, in each block."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from syntaxjax.errors import UserError
from syntaxjax.inference.batches import map_rows
from syntaxjax.inference.text import Text
from syntaxjax.models.architecture import Architecture, Params
from syntaxjax.models.layers.basic import take_positions
from syntaxjax.models.layers.transformer import Rows
from syntaxjax.models.networks import bind
from syntaxjax.runs.loading import Model

POOLINGS = ("cls", "mean")


def sentence_vectors(model: Model, text: Text, pooling: str, distinct: bool) -> np.ndarray:
    """[blocks, sentences, D]. A sentence that comes in parts gets the mean of their vectors."""
    parts: dict[int, list[Any]] = {}
    for place, sequence in text.sequences(model):
        parts.setdefault(place.number, []).append(sequence)
    if len(parts) < text.counts["sentences"] and not distinct:
        raise UserError(f"{model.name} finds no tokens in a sentence of {text.name}. Remove it.")
    sentences = list(parts.values())
    if distinct:
        sentences = list(
            {b"".join(s.tokens.tobytes() for s in each): each for each in sentences}.values()
        )
    vectors = np.zeros((model.architecture.layers, len(sentences), model.architecture.width))
    reads_last = model.objective.causal or not model.objective.starts_text
    rows = (
        (index, part._asdict() | {"at": len(part.tokens) - 1 if reads_last else 0})
        for index, each in enumerate(sentences)
        for part in each
    )
    for index, pooled in map_rows(_pooled, model, rows, pooling):
        vectors[:, index] += pooled / len(sentences[index])
    return vectors


@functools.partial(jax.jit, static_argnums=(0, 3))
def _pooled(architecture: Architecture, params: Params, rows: Rows, pooling: str) -> jax.Array:
    """[B, blocks, D]"""
    states = jnp.stack(bind(architecture, params).body(rows).layers[1:], axis=2)
    if pooling == "cls":
        return take_positions(states, rows["at"][:, None])[:, 0]
    return states.mean(axis=1, where=(rows["word_ids"] >= 0)[..., None, None])
