"""The geometry of hidden states: anisotropy (Ethayarajh, 2019), intrinsic dimension and CKA."""

import functools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from scipy.spatial import distance as distances

from syntaxjax.corpus.readers.passages import TextData
from syntaxjax.errors import UserError, require_choice
from syntaxjax.inference.batches import map_rows
from syntaxjax.inference.hidden_states import embedding_tables, sentence_vectors, unit_rows
from syntaxjax.inference.text import Text
from syntaxjax.models.architecture import Architecture, Params
from syntaxjax.models.networks import bind
from syntaxjax.models.transformer import Rows
from syntaxjax.probes.base import TEXT_HELP, Headline, Probe, with_help
from syntaxjax.probes.plots import ArmResults, Plot, by_layer
from syntaxjax.probes.results import Result, controlled, result, seeded
from syntaxjax.runs.loading import Model, ModelLike, load_model, untrained_model

DISTANCES = ("euclidean", "cosine")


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
        total, within = np.zeros((layers, model.architecture.width)), np.zeros(layers)
        tokens = pairs_within = 0
        rows = ((len(s.text_positions), s._asdict()) for _, s in text.sequences(model))
        for count, sums in map_rows(_unit_sums, model, rows):
            sums = sums.astype(np.float64)
            total, within = total + sums, within + np.square(sums).sum(axis=1)
            tokens, pairs_within = tokens + count, pairs_within + count**2
        pairs = tokens**2 - pairs_within
        if not pairs:
            raise UserError(f"Anisotropy needs two sentences or more, and {text.name} gave one.")
        per_layer = (np.square(total).sum(axis=1) - within) / pairs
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

    return jnp.stack([unit_sum(x) for x in bind(architecture, params).body(rows).layers], 1)


class Anisotropy(Probe):
    """The mean cosine of unrelated tokens."""

    name = "anisotropy"
    measure = staticmethod(anisotropy)
    needs = ("text",)
    headline = Headline(key="anisotropy", label="Anisotropy (x 100)", scale=100, digits=1)
    comparable = ("tokens",)
    rank = 40
    section = "Frequency and anisotropy"

    def figures(self, arms: Sequence[ArmResults]) -> Iterator[Plot]:
        axes = by_layer(arms, "Mean cosine (x 100)")
        caption = "Anisotropy by layer: the mean and the range over seeds."
        yield Plot("anisotropy_by_layer", caption, axes)


@with_help(TEXT_HELP)
def intrinsic_dimension(
    model: ModelLike,
    data: TextData | None = None,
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

    Args:
        pooling: The text's `mean`, or `cls`: the start token, or a causal model's or T5's last.
        distance: `euclidean` or `cosine`.
        fraction: The share of the points to fit.
    """
    model = load_model(model)
    text = Text(model, data, limit, encoding)

    def measure(model: Model) -> Result:
        vectors = sentence_vectors(model, text, pooling, distinct=True)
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

    Args:
        points: [N, D] vectors.
        distance: `euclidean` or `cosine`.
        fraction: The share of the points to fit.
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


class IntrinsicDimension(Probe):
    """The intrinsic dimension of sentence vectors."""

    name = "twonn"
    measure = staticmethod(intrinsic_dimension)
    needs = ("text",)
    headline = Headline(key="dimension", label="Intrinsic dimension", control="")
    in_every_study = False


@with_help(TEXT_HELP)
def cka(
    model: ModelLike,
    data: TextData | None = None,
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

    Args:
        other: The model to compare with; by default the untrained one.
        pooling: The text's `mean`, or `cls`: the start token, or a causal model's or T5's last.
    """
    model = load_model(model)
    second = untrained_model(model) if other is None else load_model(other)
    text = Text(model, data, limit, encoding)
    ours = sentence_vectors(model, text, pooling, distinct=False)
    theirs = sentence_vectors(second, text, pooling, distinct=False)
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


class Cka(Probe):
    """How alike two models' sentence vectors are."""

    name = "cka"
    measure = staticmethod(cka)
    needs = ("text",)
    headline = Headline(key="cka", label="CKA with the untrained model", control="")
    in_every_study = False
