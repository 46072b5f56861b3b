"""The intrinsic dimension of sentence vectors, by two nearest neighbours."""

import numpy as np
from jax.typing import ArrayLike
from scipy.spatial import distance as distances

from syntaxjax.corpus.readers.passages import TextData
from syntaxjax.errors import UserError, require_choice
from syntaxjax.inference.hidden_states import sentence_vectors
from syntaxjax.inference.text import Text
from syntaxjax.probes.base import TEXT_HELP, Headline, Probe, with_help
from syntaxjax.probes.results import Result, controlled
from syntaxjax.runs.loading import Model, ModelLike, load_model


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
    require_choice("distance", distance, ("euclidean", "cosine"))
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
