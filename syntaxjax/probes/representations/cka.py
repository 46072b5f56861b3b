"""How alike two models' sentence vectors are."""

import numpy as np

from syntaxjax.corpus.readers.passages import TextData
from syntaxjax.inference.hidden_states import sentence_vectors
from syntaxjax.inference.text import Text
from syntaxjax.probes.base import TEXT_HELP, Headline, Probe, with_help
from syntaxjax.probes.results import Result, result, seeded
from syntaxjax.runs.loading import ModelLike, load_model, untrained_model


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
