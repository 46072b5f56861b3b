"""Is token frequency a direction in an embedding table, and did training put it there?

Throughout, the target is y = log10(count + 1), and special tokens are left out.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import stats

from syntaxjax.corpus.readers.passages import TextData
from syntaxjax.inference.hidden_states import embedding_tables, ordinary_ids, unit_rows
from syntaxjax.inference.interventions import note_on_weights
from syntaxjax.inference.text import counts_source, frequency_bins, token_counts
from syntaxjax.probes.base import COMMON_HELP, Headline, Probe, with_help
from syntaxjax.probes.results import Result, pearson, result, seeded
from syntaxjax.runs.loading import ModelLike, initial_model, load_model, untrained_model

_FOLDS = 5
_RIDGE = 1e-3
_FEWEST_TOKENS = 4 * _FOLDS


@with_help(COMMON_HELP)
def frequency_direction(
    model: ModelLike,
    *,
    counts: TextData | None = None,
    well_trained: int = 1000,
    seed: int = 0,
    encoding: str = "utf-8",
) -> Result:
    """How well a ridge probe on a token's embedding predicts its log count, on held-out tokens.

    `held_out_pearson` is that of the input table. Each table, under its name, has the PCA method
    too, and four controls: the untrained table and shuffled counts; tokens seen at least
    `well_trained` times alone; what norm and displacement explain; and displacement by count.
    Displacement needs a run's own step-0 weights.

    Args:
        well_trained: The count from which a token is well trained.
    """
    model = load_model(model)
    ids = ordinary_ids(model)
    frequencies = token_counts(model, counts, encoding)[ids]
    initial = initial_model(model)
    untrained = embedding_tables(initial or untrained_model(model))
    tables = {}
    for name, table in embedding_tables(model).items():
        rows, start = table[ids], untrained[name][ids]
        tables[name] = probe_table(rows, start, bool(initial), frequencies, well_trained, seed)
    first = next(iter(tables.values()))
    values = {key: first[key] for key in ("held_out_pearson", "untrained_pearson")}
    values |= {"tokens": len(ids), "unseen_tokens": (frequencies == 0).sum()}
    values["tokens_counted"] = frequencies.sum()
    return result(model, values | note_on_weights(model) | counts_source(counts, model) | tables)


def probe_table(
    table: np.ndarray,
    untrained: np.ndarray,
    started_there: bool,
    counts: np.ndarray,
    well_trained: int,
    seed: int,
) -> Result:
    """The result for one [V, D] table. `started_there` says that training began at `untrained`."""
    y = np.log10(counts + 1)
    predicted = held_out_predictions(table, y, seed)
    (generator,) = seeded(seed).spawn(1)
    shuffled, often = generator.permutation(y), counts >= well_trained
    as_many = generator.permutation(often)
    direction, components = pca_direction(table, y)
    by_pca = held_out_predictions(table, y, seed, lambda moments: _pca_weights(moments)[0])
    sizes = {"norm": np.linalg.norm(table, axis=1)}
    if started_there:
        sizes["displacement"] = np.linalg.norm(table - untrained, axis=1)

    def held_out(rows: np.ndarray, target: np.ndarray) -> float:
        enough = len(target) >= _FEWEST_TOKENS
        return pearson(held_out_predictions(rows, target, seed), target) if enough else np.nan

    values = {
        "held_out_pearson": pearson(predicted, y),
        "held_out_spearman": pearson(stats.rankdata(predicted), stats.rankdata(y)),
        "held_out_r2": 1 - np.mean((predicted - y) ** 2) / y.var() if y.var() else None,
        "pca_held_out_pearson": pearson(by_pca, y) if components else None,
        "pca_in_sample_pearson": pearson(table @ direction, y),
        "pca_components": components,
        "untrained_pearson": held_out(untrained, y),
        "shuffled_counts_pearson": held_out(table, shuffled),
        "well_trained_pearson": held_out(table[often], y[often]),
        "as_many_random_pearson": held_out(table[as_many], y[as_many]),
        "well_trained_tokens": often.sum(),
        **{f"{name}_pearson": pearson(size, y) for name, size in sizes.items()},
        "partial_pearson": _partial_correlation(predicted, y, list(sizes.values())),
    }
    if started_there:
        cosines = np.sum(unit_rows(table) * unit_rows(untrained), axis=1)
        bins, names = frequency_bins(counts)
        values["by_count"] = {
            names[number]: {
                "tokens": np.sum(bins == number),
                "displacement": sizes["displacement"][bins == number].mean(),
                "cosine_to_start": cosines[bins == number].mean(),
            }
            for number in np.unique(bins)
        }
    return values


class _Moments(NamedTuple):
    """All that a linear fit needs of centred rows E and centred targets y."""

    gram: np.ndarray  # E'E
    products: np.ndarray  # E'y
    squares: float  # y'y
    rows: int


def _moments(table: np.ndarray, y: np.ndarray) -> _Moments:
    centred, target = table - table.mean(axis=0), y - y.mean()
    return _Moments(centred.T @ centred, centred.T @ target, target @ target, len(y))


def ridge_weights(table: np.ndarray, y: np.ndarray) -> np.ndarray:
    """[D], on centred rows E, with a penalty of 0.001 times the mean eigenvalue of E'E."""
    return _ridge_weights(_moments(table, y))


def _ridge_weights(moments: _Moments) -> np.ndarray:
    gram = moments.gram
    penalty = _RIDGE * np.trace(gram) / len(gram) or 1.0
    return np.linalg.solve(gram + penalty * np.eye(len(gram)), moments.products)


def held_out_predictions(
    table: np.ndarray,
    y: np.ndarray,
    seed: int,
    fit: Callable[[_Moments], np.ndarray] = _ridge_weights,
) -> np.ndarray:
    """[V], each from a probe that was fitted and centred without that token's fold."""
    folds = seeded(seed).permutation(len(y)) % _FOLDS
    both = np.column_stack([table - table.mean(axis=0, dtype=np.float64), y - y.mean()])
    parts = [both[folds == fold] for fold in range(_FOLDS)]
    # Each fold's sums of products are taken once, and serve the four fits that it is part of.
    grams, sums = [part.T @ part for part in parts], [part.sum(axis=0) for part in parts]
    all_grams, all_sums, predicted = sum(grams), sum(sums), np.empty(len(y))
    for fold, part in enumerate(parts):
        count = len(y) - len(part)
        mean = (all_sums - sums[fold]) / count
        gram = all_grams - grams[fold] - count * np.outer(mean, mean)
        weights = fit(_Moments(gram[:-1, :-1], gram[:-1, -1], gram[-1, -1], count))
        predicted[folds == fold] = (part - mean)[:, :-1] @ weights + mean[-1] + y.mean()
    return predicted


def pca_direction(table: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, int]:
    """Least squares on the principal components that predict y at p <= 0.05 / D; and how many."""
    weights, components = _pca_weights(_moments(table, y))
    return unit_rows(weights), components


def _pca_weights(moments: _Moments) -> tuple[np.ndarray, int]:
    variances, axes = np.linalg.eigh(moments.gram)
    real = variances > variances[-1] * 1e-12
    variances, axes = variances[real], axes[:, real]
    products = moments.products @ axes
    critical_t = stats.t.isf(0.05 / len(moments.gram) / 2, moments.rows - 2)
    critical_r2 = critical_t**2 / (critical_t**2 + moments.rows - 2)
    kept = products**2 > critical_r2 * variances * moments.squares
    return axes[:, kept] @ (products[kept] / variances[kept]), int(kept.sum())


def _partial_correlation(x: np.ndarray, y: np.ndarray, given: list[np.ndarray]) -> float:
    design, both = np.stack([np.ones(len(x)), *given], axis=1), np.stack([x, y], axis=1)
    residuals = both - design @ np.linalg.lstsq(design, both)[0]
    return pearson(*residuals.T) if np.ptp(y) else np.nan


class FrequencyDirection(Probe):
    """How well an embedding predicts its token's frequency."""

    name = "frequency_direction"
    measure = staticmethod(frequency_direction)
    needs = ("counts",)
    headline = Headline(
        key="held_out_pearson",
        label="Frequency direction (held-out r)",
        control="untrained_pearson",
    )
    suits_t5 = False
    rank = 50
