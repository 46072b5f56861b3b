"""The geometry of sentence vectors: intrinsic dimension, and similarity between models."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import distance as distances

from syntaxjax.corpus.files import Paths
from syntaxjax.errors import UserError, require_choice
from syntaxjax.layers.architecture import Architecture
from syntaxjax.layers.block import take_positions
from syntaxjax.layers.transformer import Params
from syntaxjax.probes.batches import Rows, bound, map_rows
from syntaxjax.probes.results import Result, controlled, result, seeded
from syntaxjax.probes.text import Text
from syntaxjax.runs.models import Model, ModelLike, load_model, untrained_model

POOLINGS = ("cls", "mean")
DISTANCES = ("euclidean", "cosine")


def intrinsic_dimension(
    model: ModelLike,
    data: Paths | None = None,
    *,
    limit: int | None = 1000,
    pooling: str = "cls",
    distance: str = "euclidean",
    fraction: float = 0.9,
    control: bool = True,
    encoding: str = "utf-8",
) -> Result:
    """The TwoNN dimension of the last block's sentence vectors, and of each block's.

    A vector is the start token's (`cls`; the last token of a causal model or T5), or the
    text's `mean`. Repeated sentences count once. See `twonn` for `distance` and `fraction`.
    """
    require_choice("pooling", pooling, POOLINGS)
    model = load_model(model)
    text = Text(model, data, limit, encoding)

    def measure(model: Model) -> dict[str, Any]:
        vectors = _sentence_vectors(model, text, pooling, distinct=True)
        per_block = [twonn(block, distance=distance, fraction=fraction) for block in vectors]
        values = {"dimension": per_block[-1], "per_block": per_block, "points": vectors.shape[1]}
        settings = {"pooling": pooling, "distance": distance, "fraction": fraction}
        return values | {"width": model.architecture.width} | settings | text.summary()

    return controlled(model, measure, control, "dimension", "per_block")


def twonn(points: ArrayLike, *, distance: str = "euclidean", fraction: float = 0.9) -> float:
    """The dimension of [N, D] points from their two nearest neighbours (Facco et al., 2017).

    With mu = r2 / r1 in rising order, it is the slope through the origin of -ln(1 - n / N)
    against ln mu, over the first `fraction` of the points. `cosine` is a squared distance, so it
    gives half of the Euclidean estimate on unit vectors. NaN if too few points are distinct.
    """
    require_choice("distance", distance, DISTANCES)
    if not 0 < fraction <= 1:
        raise UserError(f"fraction must be above 0 and at most 1, not {fraction}.")
    points = np.asarray(points, np.float64)
    if len(points) < 3:
        return np.nan
    # In blocks, so that memory grows with N and not with its square.
    blocks = np.array_split(points, len(points) // 256 + 1)
    nearest = [np.sort(distances.cdist(block, points, distance))[:, 1:3].copy() for block in blocks]
    first, second = np.concatenate(nearest).T
    usable = (first > 0) & (second > first)
    x = np.sort(np.log(second[usable] / first[usable]))
    kept = min(int(fraction * len(x)), len(x) - 2)
    if kept < 1:
        return np.nan
    y = -np.log(1 - np.arange(1, kept + 1) / len(x))
    return float(x[:kept] @ y / (x[:kept] @ x[:kept]))


def cka(
    model: ModelLike,
    data: Paths | None = None,
    *,
    other: ModelLike | None = None,
    limit: int | None = 1000,
    pooling: str = "mean",
    seed: int = 0,
    encoding: str = "utf-8",
) -> Result:
    """Linear CKA between the sentence vectors of two models; by default, with the untrained one.

    `cka` compares the last blocks, and `between_blocks[i][j]` block i of `model` with block j of
    `other`. The floor, `shuffled_cka`, pairs the sentences at random.
    """
    require_choice("pooling", pooling, POOLINGS)
    model = load_model(model)
    second = untrained_model(model) if other is None else load_model(other)
    text = Text(model, data, limit, encoding)
    ours, theirs = (
        _sentence_vectors(each, text, pooling, distinct=False) for each in (model, second)
    )
    between = [[linear_cka(x, y) for y in theirs] for x in ours]
    shuffled = linear_cka(ours[-1], seeded(seed).permutation(theirs[-1]))
    name = second.name + (f", step {second.step}" if second.step is not None else "")
    values = {"cka": between[-1][-1], "shuffled_cka": shuffled, "other": name, "pooling": pooling}
    return result(model, values | text.summary() | {"between_blocks": between})


def linear_cka(x: np.ndarray, y: np.ndarray) -> float:
    """|Y'X|^2 / (|X'X| |Y'Y|) for column-centred [N, D] matrices (Kornblith et al., 2019)."""
    x, y = x - x.mean(axis=0), y - y.mean(axis=0)
    scale = np.linalg.norm(x.T @ x) * np.linalg.norm(y.T @ y)
    return float(np.linalg.norm(y.T @ x) ** 2 / scale) if scale else np.nan


def _sentence_vectors(model: Model, text: Text, pooling: str, distinct: bool) -> np.ndarray:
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
    rows = ((index, part._asdict()) for index, each in enumerate(sentences) for part in each)
    for index, pooled in map_rows(_pooled, model, rows, pooling):
        vectors[:, index] += pooled / len(sentences[index])
    return vectors


@functools.partial(jax.jit, static_argnums=(0, 3))
def _pooled(architecture: Architecture, params: Params, rows: Rows, pooling: str) -> jax.Array:
    """[B, blocks, D]"""
    states = jnp.stack(bound(architecture, params).body(rows).layers[1:], axis=2)
    if pooling == "cls":
        at = rows["positions"].max(axis=1, keepdims=True)
        at *= architecture.causal or architecture.seq2seq
        return take_positions(states, at)[:, 0]
    return states.mean(axis=1, where=(rows["word_ids"] >= 0)[..., None, None])
