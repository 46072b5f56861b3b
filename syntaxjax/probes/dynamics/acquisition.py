"""Age of acquisition (Chang and Bergen, 2022): are words learned in children's order?"""

import collections
import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy import optimize, special, stats

from syntaxjax.errors import UserError, require_positive
from syntaxjax.eval_data.babylm import MONTHS, ChildWord, read_child_words
from syntaxjax.inference.batches import with_progress
from syntaxjax.inference.regions import Regions, RegionScorer
from syntaxjax.probes.base import COMMON_HELP, Probe, with_help
from syntaxjax.probes.results import Result, pearson
from syntaxjax.runs.loading import Model, ModelLike, name_suffix
from syntaxjax.runs.series import open_series
from syntaxjax.storage.paths import PathLike, local_path
from syntaxjax.storage.records import plain

_SIGMOID_PARAMETERS = 4


@with_help(COMMON_HELP)
def age_of_acquisition(
    model: ModelLike,
    data: PathLike,
    *,
    revisions: Sequence[str] = (),
    limit: int | None = None,
    scoring: str | None = None,
    encoding: str = "utf-8",
) -> Result:
    """The correlation between when a model learns each word and when half of all children do.

    A sigmoid is fitted to a word's mean surprisal against log10 of the exposure. The model has
    learned the word where that curve is halfway from chance to the lowest surprisal measured.
    The control, `surprisal_pearson`, takes the last checkpoint's surprisal in place of that time.

    Args:
        model: A run, a folder of exports, or with `revisions` a Hugging Face name.
        data: A folder that holds BabyLM's cdi_childes.json and cdi_human.csv.
        revisions: Of a published model, such as chck_1M,chck_2M.
        limit: Use the first N contexts of each word.
        scoring: As for `pairs`, but a hybrid is read causally by default.
    """
    require_positive(limit=limit)
    words, without_norms = read_child_words(local_path(data), encoding)
    series = open_series(model, revisions)
    series = series._replace(checkpoints={n: name for n, name in series.checkpoints.items() if n})
    if len(series.checkpoints) < _SIGMOID_PARAMETERS:
        raise UserError(
            f"A sigmoid needs {_SIGMOID_PARAMETERS} checkpoints after step 0, and {series.name} "
            f"has {len(series.checkpoints)}. Save more, as with checkpoint.per_decade."
        )
    measured = [_surprisals(checkpoint, words, limit, scoring) for checkpoint in series.models()]
    exposure, rows = np.log10(list(series.checkpoints)), {}
    for word, entry in words.items():
        curve, chances = np.transpose([surprisals[word] for surprisals, _ in measured])
        rows[word] = {
            "log10_exposure": crossing(exposure, -curve, -(chances[0] + curve.min()) / 2),
            "child_months": crossing(np.array(MONTHS), entry.known, 0.5),
            "last_surprisal": curve[-1],
        }
    table = np.array([list(row.values()) for row in rows.values()])
    learned, months, last = table[np.isfinite(table).all(axis=1)].T
    correlation = pearson(learned, months)
    interval = p = None
    if len(months) > 3 and abs(correlation) < 1:
        test = stats.pearsonr(learned, months)
        interval, p = list(test.confidence_interval()), test.pvalue
    values = {
        "model": series.name + name_suffix(series.interventions),
        "pearson": correlation,
        "interval": interval,
        "p": p,
        "surprisal_pearson": pearson(last, months),
        "words": len(months),
        "words_without_model_age": np.isnan(table[:, 0]).sum(),
        "words_without_child_age": np.isnan(table[:, 1]).sum() + without_norms,
        "checkpoints": len(exposure),
        "exposure": series.unit,
    }
    return plain(values | measured[-1][1] | {"by_word": [{"word": w} | r for w, r in rows.items()]})


def _surprisals(
    model: Model, words: Mapping[str, ChildWord], limit: int | None, scoring: str | None
) -> tuple[dict[str, np.ndarray], Result]:
    """Each word's mean surprisal and that of a uniform guess; and what was scored."""
    scorer, by_word = RegionScorer(model, scoring), collections.defaultdict(list)
    texts = [
        (word, Regions.of_last_word(context, word))
        for word, entry in words.items()
        for context in entry.contexts[:limit]
    ]
    for word, (nats,) in with_progress(scorer(texts), "contexts", len(texts)):
        by_word[word].append((nats.sum(), len(nats) * math.log(model.architecture.vocab_size)))
    means = {word: np.mean(values, axis=0) for word, values in by_word.items()}
    return means, scorer.summary()


def crossing(x: np.ndarray, y: np.ndarray, level: float) -> float:
    """Where a rising sigmoid fitted to the points reaches `level`; NaN unless that is within x."""
    x, y = x[np.isfinite(y)], y[np.isfinite(y)]
    if len(x) < _SIGMOID_PARAMETERS:
        return np.nan

    def errors(parameters: np.ndarray) -> np.ndarray:
        low, rise, steepness, middle = parameters
        return low + rise * special.expit(steepness * (x - middle)) - y

    guess = y.min(), np.ptp(y) + 1e-6, 4 / np.ptp(x), x.mean()
    fitted = optimize.least_squares(errors, guess, bounds=([-np.inf, 0, 0, -np.inf], np.inf))
    low, rise, steepness, middle = fitted.x
    if not low < level < low + rise:
        return np.nan
    at = middle + special.logit((level - low) / rise) / steepness
    return float(at) if x[0] <= at <= x[-1] else np.nan


class Acquisition(Probe):
    """Whether a series of checkpoints learns words in the order that children do."""

    name = "acquisition"
    measure = staticmethod(age_of_acquisition)
    commands = ("eval",)
    in_every_study = False
    reads_weights = False
    version = 2
