"""Reading times: how much does a model's surprisal add to a regression that predicts them?"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from syntaxjax.corpus.readers.files import Paths
from syntaxjax.errors import UserError, require_positive
from syntaxjax.eval_data.reading_times import PREDICTORS, SELF_PACED, InContext, read_reading_times
from syntaxjax.eval_data.tables import NamedRows, is_path
from syntaxjax.inference.batches import with_progress
from syntaxjax.inference.regions import Regions, RegionScorer
from syntaxjax.probes.base import COMMON_HELP, Headline, Probe, with_help
from syntaxjax.probes.results import (
    Result,
    bootstrap_interval,
    jackknife,
    read_as_written,
    result,
    seeded,
)
from syntaxjax.runs.loading import ModelLike, load_model

_SHUFFLES = 20


@with_help(COMMON_HELP)
def reading_times(
    model: ModelLike,
    data: Paths | NamedRows,
    *,
    limit: int | None = None,
    times: Sequence[str] = (),
    scoring: str | None = None,
    trailing_space: bool = False,
    seed: int = 0,
    encoding: str = "utf-8",
) -> Result:
    """The gain 100 (R2 - baseline R2) / (1 - baseline R2) from adding surprisal to a regression.

    The baseline has a word's frequency, length and place, and their products in pairs. That of
    self-paced reading also has the previous word's length and surprisal. `gain` is the mean over
    the other measures, such as eye tracking's, if there are any. The control shuffles the
    surprisals among the words. A masked model does not see what follows a token.

    Args:
        data: A table in the columns of BabyLM's reading_data.csv, or a DataFrame.
        limit: Use the first N rows.
        times: The columns of reading times, if they are not BabyLM's.
        scoring: As for `pairs`, but a hybrid is read causally by default.
        seed: The seed of the shuffles and of the intervals.
    """
    require_positive(limit=limit)
    random, table = seeded(seed), read_reading_times(_one_table(data), times, limit, encoding)
    model = load_model(model)
    scorer = RegionScorer(model, scoring, incremental=True, trailing_space=trailing_space)
    distinct = list(dict.fromkeys([*table.words, *filter(None, table.previous)]))
    scored = scorer((word, Regions.of_last_word(*word)) for word in distinct)
    known: dict[InContext | None, float] = {None: np.nan}
    known |= {key: nats.sum() for key, (nats,) in with_progress(scored, "words", len(distinct))}
    surprisals = np.array([known[word] for word in table.words])

    baselines, usual = {}, [table.numbers[name] for name in PREDICTORS]
    for name in table.times:
        spillover = []
        if name == SELF_PACED:
            spillover = [table.numbers["prev_length"], np.array([known[x] for x in table.previous])]
        baselines[name] = _with_products([*usual, *spillover])

    def mean_gain(names: Sequence[str], added: np.ndarray, rows: Any = slice(None)) -> float:
        fits = ((table.numbers[name][rows], baselines[name][rows]) for name in names)
        return float(np.mean([gain_in_fit(times, terms, added[rows]) for times, terms in fits]))

    def summary(names: Sequence[str]) -> dict[str, float | list[float] | None]:
        shuffled = [mean_gain(names, random.permutation(surprisals)) for _ in range(_SHUFFLES)]
        gain = functools.partial(mean_gain, names, surprisals)
        return {
            "gain": gain(),
            "interval": bootstrap_interval(gain, len(surprisals), seed),
            "shuffled_gain": float(np.mean(shuffled)),
        }

    measures = {}
    for name, baseline in baselines.items():
        used = int(_is_complete(table.numbers[name], baseline, surprisals).sum())
        if used <= baseline.shape[1] + 1:
            raise UserError(
                f"{name} has {used} complete rows, too few for a regression on "
                f"{baseline.shape[1] + 1} terms. Use more rows."
            )
        measures[name] = summary([name]) | {"rows": used, "incomplete": len(surprisals) - used}
    main = [name for name in table.times if name != SELF_PACED] or table.times
    values = summary(main) | {"mean_of": main, "words": len(surprisals), **scorer.summary()}
    gain = functools.partial(mean_gain, main, surprisals)
    values |= {"jackknife": jackknife(gain, len(surprisals))}
    measured = result(model, values | {"read": table.read, "measures": measures})
    return read_as_written(model, measured)


def _one_table(data: Any) -> Any:
    """The command line gives a list of paths."""
    if not (isinstance(data, list | tuple) and data and all(map(is_path, data))):
        return data
    if len(data) > 1:
        raise UserError("Reading times are one table. Name one file.")
    return data[0]


def _with_products(predictors: Sequence[np.ndarray]) -> np.ndarray:
    """[rows, terms] a constant, the predictors, and the product of each two."""
    products = [a * b for a, b in itertools.combinations(predictors, 2)]
    return np.stack([np.ones(len(predictors[0])), *predictors, *products], axis=1)


def _is_complete(times: np.ndarray, baseline: np.ndarray, added: np.ndarray) -> np.ndarray:
    return np.isfinite(times) & np.isfinite(baseline).all(axis=1) & np.isfinite(added)


def gain_in_fit(times: np.ndarray, baseline: np.ndarray, added: np.ndarray) -> float:
    """The percentage of the baseline's squared error that `added` removes, on the complete rows.

    That is 100 times the squared correlation of what the baseline leaves of each of the two.
    """
    rows = _is_complete(times, baseline, added)
    both = np.stack([times[rows], added[rows]], axis=1)
    left = both - baseline[rows] @ np.linalg.lstsq(baseline[rows], both)[0]
    products = left.T @ left
    if (np.diag(products) <= 1e-20 * np.square(both).sum(axis=0)).any():
        return 0.0  # only rounding is left of one of them
    return float(100 * products[0, 1] ** 2 / (products[0, 0] * products[1, 1]))


class ReadingTimeGain(Probe):
    """How much surprisal adds to the prediction of reading times."""

    name = "reading_times"
    measure = staticmethod(reading_times)
    needs = ("files",)
    headline = Headline(
        key="gain",
        label="Reading times: gain in fit (%)",
        digits=2,
        control="shuffled_gain",
        control_label="Shuffled surprisals",
    )
    better = {"gain": "higher"}
    comparable = ("scoring",)
    in_every_study = False
    version = 2

    def study_options(self, limit: int | None) -> dict[str, int | None]:
        return {}  # a regression needs all its rows
