"""Erasure (LEACE; Belrose et al., 2023): does the model use what a linear probe can read?

Shape letters: N vectors, T tokens, D width, C columns of a concept, R rank.
"""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from syntaxjax.corpus.readers.passages import TextData, is_named
from syntaxjax.corpus.sentence import ROOT, Sentence
from syntaxjax.errors import UserError, require_choice, require_positive
from syntaxjax.eval_data.minimal_pairs.reader import PairData, PairFiles
from syntaxjax.inference.batches import chunks, map_rows
from syntaxjax.inference.hidden_states import embedding_tables, ordinary_ids
from syntaxjax.inference.interventions import intervene, select
from syntaxjax.inference.pair_scores import PairScorer
from syntaxjax.inference.text import (
    MissingData,
    Text,
    counts_source,
    knows_its_counts,
    token_counts,
)
from syntaxjax.models.architecture import Architecture, Params
from syntaxjax.models.networks import bind
from syntaxjax.models.transformer import Rows
from syntaxjax.probes.base import with_help
from syntaxjax.probes.behaviour.frequency_bias import bias_and_jackknife
from syntaxjax.probes.causal.effects import (
    EFFECT_HELP,
    EffectProbe,
    Score,
    ScoredItems,
    Scores,
    excess_headlines,
    measure_effects,
    save_effects,
)
from syntaxjax.probes.figure_files import figure_path
from syntaxjax.probes.results import Result, result, seeded
from syntaxjax.runs.loading import Model, ModelLike, load_model
from syntaxjax.storage.paths import PathLike

CONCEPTS = {
    "tags": "each word's part of speech",
    "depth": "each word's depth in its tree",
    "frequency": "each token's log count",
    "output_frequency": "each token's log count",
}
#: Sentences take turns in these parts: to fit the eraser, to fit a new probe, and to score that.
_PARTS = ("eraser", "eraser", "eraser", "probe", "test")
_NO_VARIANCE = 1e-12  # of the largest; less is float32's rounding
_NO_CORRELATION = 1e-6
_SUMMED_AT_ONCE = 256

#: A sentence's number, [N, D] vectors, and their [N, C] concept, which is NaN where they have none.
Sample = tuple[int, np.ndarray, np.ndarray]
#: The same, with [T] tokens in place of the vectors.
LabelledRow = tuple[int, np.ndarray, np.ndarray]


@with_help(EFFECT_HELP)
def concept_erasure(
    model: ModelLike,
    data: TextData | None = None,
    *,
    concept: str = "tags",
    layer: int | None = None,
    pairs: PairData | None = None,
    limit: int | None = None,
    pairs_limit: int | None = None,
    treebank: TextData | None = None,
    treebank_limit: int = 3000,
    counts: TextData | None = None,
    draws: int = 5,
    seed: int = 0,
    scoring: str | None = None,
    figure: PathLike | None = None,
    order: str | None = None,
    columns: Sequence[str] = (),
    encoding: str = "utf-8",
) -> Result:
    """What erasing a concept does to the loss, the pairs and the frequency bias.

    LEACE makes the least change to a layer after which no linear probe can read the concept. The
    control removes random subspaces of the same rank. A change is the erased model's score less
    the intact one's, and its `excess` is what it exceeds the controls' mean change by. `check` has
    the R^2 of a new linear probe, on sentences that the eraser was not fitted on.

    Args:
        concept: `tags`, `depth` or `frequency`, of the word or token that a position reads; or
            `output_frequency`, which is erased from the rows of the output table.
        layer: 0 is the embeddings. By default 0 for `frequency`, and otherwise the middle one.
        treebank: Sentences to fit on; by default a dataset's training part. For `frequency`, plain
            text will do.
        treebank_limit: How many of those to read. Three in five fit the eraser; the rest check it.
    """
    require_choice("concept", concept, CONCEPTS)
    require_positive(draws=draws, treebank_limit=treebank_limit)
    require_positive(limit=limit, pairs_limit=pairs_limit)
    random, path = seeded(seed), figure_path(figure)
    opened = None
    if is_named(pairs):
        opened = PairFiles.of(pairs, pairs_limit or limit, encoding, order, columns)
    items, model = ScoredItems(data, limit, opened, scoring, encoding), load_model(model)
    frequencies = None
    if concept.endswith("frequency") or is_named(counts) or knows_its_counts(model):
        frequencies = token_counts(model, counts, encoding)

    if concept == "output_frequency":
        if layer is not None:
            raise UserError("output_frequency is erased from the output table. Drop --layer.")
        source, samples = "the output table", _table_samples(model, frequencies)
    else:
        if layer is None:
            layer = 0 if concept == "frequency" else model.architecture.layers // 2
        select(model, "residual", layers=layer)  # refuses a layer that does not exist
        text = items.other_text(model, treebank, treebank_limit)
        if concept == "frequency":
            rows = _token_rows(model, text, frequencies)
        else:
            rows = _word_rows(model, text, concept)
        source, samples = text.name, _state_samples(model, rows, layer)

    parts = _moments_by_part(samples, model.architecture.width, source)
    eraser = leace(parts["eraser"])
    if not eraser.rank:
        raise UserError(
            f"There is nothing to erase: in {source}, {CONCEPTS[concept]} is always the same, or "
            "is uncorrelated with the vectors. Name other sentences, or another layer."
        )
    controls = [random_eraser(eraser, random) for _ in range(draws)]

    def score(measured: Model) -> Scores:
        scores = items.scores(measured)
        if opened is not None and frequencies is not None:
            scorer = PairScorer(measured, opened, scoring)  # the scores have been kept
            scores.overall["bias"] = Score.of(*bias_and_jackknife(scorer, frequencies))
        return scores

    erased, *random_models = (_erased(model, one, layer) for one in [eraser, *controls])
    headlines, tables = measure_effects(score, model, erased, random_models)
    settings = {"concept": concept, "layer": layer, "rank": eraser.rank, "draws": draws}
    settings |= {"fitted_on": source, "fitted_vectors": parts["eraser"].count}
    if frequencies is not None:
        settings |= counts_source(counts, model)
    check = _check(parts["probe"], parts["test"], eraser, controls)
    measured = result(model, headlines | settings | {"check": check} | tables)
    if path:
        save_effects(measured, f"Erasing {concept.replace('_', ' ')}", "erased", path)
    return measured


class Eraser(NamedTuple):
    """x -> x - (x - mean) @ read @ write, a projection of rank D - R."""

    mean: np.ndarray  # [D]
    read: np.ndarray  # [D, R]
    write: np.ndarray  # [R, D]

    @property
    def rank(self) -> int:
        return len(self.write)


def _erased(model: Model, eraser: Eraser, layer: int | None) -> Model:
    """Without a layer, the model predicts as if each row of its output table had been erased."""
    mean, read, write = (array.astype(np.float32) for array in eraser)
    if layer is not None:
        return intervene(model, "residual", lambda x: x - (x - mean) @ read @ write, layers=layer)
    # h . erased(e) is (h - read @ write @ h) . e, plus a constant that the softmax ignores.
    return intervene(model, "features", lambda h: h - read @ (write @ h))


class Moments:
    """Sums of products of vectors x and their concept z, so that no vector need be kept."""

    def __init__(self) -> None:
        self._with_concept: Any = 0.0  # of [1, x, z] with itself
        self._all: Any = 0.0  # of [1, x] with itself

    def add(self, x_ND: np.ndarray, z_NC: np.ndarray) -> None:
        x = np.c_[np.ones(len(x_ND)), x_ND]
        has_concept = ~np.isnan(z_NC).any(axis=1)
        both, rest = np.c_[x, z_NC][has_concept], x[~has_concept]
        products = both.T @ both
        self._with_concept += products
        self._all += products[: x.shape[1], : x.shape[1]] + rest.T @ rest

    @property
    def count(self) -> int:
        """Of the vectors that have the concept. The next two are of those alone, too."""
        return int(np.ravel(self._with_concept)[0])

    @property
    def mean(self) -> np.ndarray:
        return self._with_concept[0, 1 : len(self._all)] / self.count

    def covariances(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Cov(x, x), Cov(x, z) and Cov(z, z)."""
        moments, width = self._with_concept / self.count, len(self._all) - 1
        joint = moments[1:, 1:] - np.outer(moments[0, 1:], moments[0, 1:])
        return joint[:width, :width], joint[:width, width:], joint[width:, width:]

    def spread(self) -> np.ndarray:
        """[D, D] the mean of (x - mean)(x - mean)^T over all vectors."""
        centring = np.c_[-self.mean, np.eye(len(self.mean))]
        return centring @ self._all @ centring.T / self._all[0, 0]


def leace(moments: Moments) -> Eraser:
    """With W whitening x, and U spanning W Cov(x, z), it subtracts W^+ U U^T W (x - mean).

    Vectors without the concept are edited too, so they count in W, and the change is least over all
    vectors. That spares a start token, whose state is often far larger than the others.
    """
    variances, axes = np.linalg.eigh(moments.spread())
    varies = variances > _NO_VARIANCE * variances.max()
    deviations, axes = np.sqrt(variances[varies]), axes[:, varies]
    _, cross, of_concept = moments.covariances()
    whitened = (axes / deviations).T @ cross
    directions, sizes, _ = np.linalg.svd(whitened, full_matrices=False)
    least = _NO_CORRELATION * max(1, np.trace(of_concept)) ** 0.5
    directions = directions[:, sizes > least]
    return Eraser(moments.mean, axes / deviations @ directions, (axes * deviations @ directions).T)


def random_eraser(like: Eraser, random: np.random.Generator) -> Eraser:
    """It sets a random subspace of the same rank to the mean."""
    basis = np.linalg.qr(random.normal(size=like.read.shape))[0]
    return Eraser(like.mean, basis, basis.T)


def _check(fitted: Moments, scored: Moments, eraser: Eraser, controls: Sequence[Eraser]) -> Result:
    """How well a new ridge regression reads the concept, and the share of variance that is gone."""
    (fit_xx, fit_xz, _), (xx, xz, zz) = fitted.covariances(), scored.covariances()
    width = len(xx)

    def after(removed_DD: np.ndarray) -> list[float]:
        kept = np.eye(width) - removed_DD
        covariance = kept.T @ fit_xx @ kept
        ridge = width / fitted.count * np.diag(covariance) + _NO_VARIANCE * np.trace(fit_xx)
        weights = kept @ np.linalg.solve(covariance + np.diag(ridge), kept.T @ fit_xz)
        error = np.trace(zz - 2 * weights.T @ xz + weights.T @ xx @ weights)
        r2 = 1 - error / np.trace(zz) if np.trace(zz) > 0 else np.nan
        return [r2, np.trace(removed_DD.T @ xx @ removed_DD) / np.trace(xx)]

    rows = {
        "intact": after(np.zeros((width, width))),
        "erased": after(eraser.read @ eraser.write),
        "random": np.mean([after(one.read @ one.write) for one in controls], axis=0).tolist(),
    }
    return {name: {"probe_r2": r2, "variance_removed": share} for name, (r2, share) in rows.items()}


def _moments_by_part(samples: Iterable[Sample], width: int, source: str) -> dict[str, Moments]:
    parts = {name: Moments() for name in _PARTS}
    for chunk in chunks(samples, _SUMMED_AT_ONCE):
        for name, moments in parts.items():
            if own := [(x, z) for number, x, z in chunk if _PARTS[number % len(_PARTS)] == name]:
                moments.add(*map(np.concatenate, zip(*own, strict=True)))
    if parts["eraser"].count < 2 * width or min(part.count for part in parts.values()) < 2:
        total = sum(part.count for part in parts.values())
        raise UserError(
            f"Only {total:,} vectors of {source} have the concept, which is too few to fit an "
            f"eraser of width {width} and to check it. Give it more sentences, with --treebank and "
            "--treebank_limit."
        )
    return parts


def _table_samples(model: Model, counts: Any) -> Iterator[Sample]:
    *_, table = embedding_tables(model).values()
    for number, token in enumerate(ordinary_ids(model)):
        yield number, table[token, None], np.log1p(counts[token, None, None])


def _token_rows(model: Model, text: Text, counts: Any) -> Iterator[LabelledRow]:
    for place, sequence in text.sequences(model):
        log_counts = np.where(sequence.word_ids >= 0, np.log1p(counts[sequence.tokens]), np.nan)
        yield place.number, sequence.tokens, log_counts[:, None]


def _word_rows(model: Model, text: Text, concept: str) -> Iterator[LabelledRow]:
    """Every piece of a word has the word's concept. A tag is one-hot."""
    advice = "Name a CoNLL-U file with --treebank."
    tags = sorted({word.tag for _, sentence in text.sentences() for word in sentence.words} - {""})
    if concept == "tags" and not tags:
        raise MissingData(f"{text.name} has no tags.", advice)
    one_hot = {"": np.full(len(tags), np.nan), **dict(zip(tags, np.eye(len(tags)), strict=True))}
    for (number, sentence), row in text.trees(model):
        if concept == "tags":
            by_word = np.array([one_hot[word.tag] for word in sentence.words])
        else:
            by_word = _depths(sentence)[:, None]
        length = row["segments"].sum()
        word_ids = row["word_ids"][:length]
        by_token = np.where(word_ids[:, None] >= 0, by_word[word_ids], np.nan)
        yield number, row["tokens"][:length], by_token
    try:
        text.trees_summary()
    except MissingData as error:
        raise MissingData(error.cause, advice) from None


def _depths(sentence: Sentence) -> np.ndarray:
    """The arcs from each word up to the root; NaN if they do not lead there."""
    heads = np.array([word.head for word in sentence.words])
    depths = np.where(heads == ROOT, 0, np.nan)
    for _ in sentence.words:
        depths = np.where(heads > ROOT, depths[heads - 1] + 1, depths)
    return depths


def _state_samples(model: Model, rows: Iterable[LabelledRow], layer: int) -> Iterator[Sample]:
    """A hybrid is scored in both ways, so it reads every second sentence from left to right."""
    ways = sorted(set(map(model.objective.scores_left_to_right, model.objective.scorings)))
    keyed = (
        ((number, concept), {"tokens": tokens, "causal": ways[number % len(ways)]})
        for number, tokens, concept in rows
    )
    for (number, concept), states in map_rows(_states, model, keyed, layer):
        yield number, states[: len(concept)], concept


@functools.partial(jax.jit, static_argnums=(0, 3))
def _states(architecture: Architecture, params: Params, rows: Rows, layer: int) -> jax.Array:
    return bind(architecture, params).body(rows).layers[layer]


class Erasure(EffectProbe):
    """Whether the model uses tags, depth or frequency."""

    name = "erasure"
    measure = staticmethod(concept_erasure)
    also_reads = ("pairs", "treebank", "counts")
    headline, *further_headlines = excess_headlines(
        "Erasure", "A random subspace", "loss", "accuracy", "margin", "bias"
    )

    def methods_sentences(self, result: Mapping[str, Any]) -> Iterator[str]:
        place = "the output table" if result["layer"] is None else f"layer {result['layer']}"
        yield (
            f"LEACE (Belrose et al., 2023) erased {CONCEPTS[result['concept']]} from {place}. The "
            f"control is the mean over {result['draws']} random subspaces of the same rank."
        )
