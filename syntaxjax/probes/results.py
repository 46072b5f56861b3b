"""What all probes' results share."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from syntaxjax.errors import UserError
from syntaxjax.runs.loading import Model, untrained_model
from syntaxjax.storage.paths import PathLike, local_path
from syntaxjax.storage.records import plain

#: Plain JSON values. What is undefined is None.
Result = dict[str, Any]

Z_95 = 1.959963984540054
_RESAMPLES = 1000


def result(model: Model, values: Mapping[str, Any]) -> Result:
    step = {} if model.step is None else {"step": model.step}
    return plain({"model": model.name, **step, **values})


def controlled(
    model: Model, measure: Callable[[Model], Mapping[str, Any]], control: bool, *keys: str
) -> Result:
    """The measurement, with its `keys` on the untrained model as `untrained_KEY` after each."""
    values = measure(model)
    if control:
        twin = untrained_model(model)
        untrained = values if twin is model else measure(twin)
        of_keys = {f"untrained_{key}": untrained[key] for key in keys if key in untrained}
        values = with_untrained(values, of_keys)
    return result(model, values)


def with_untrained(values: Mapping[str, Any], control: Mapping[str, Any]) -> Result:
    """After each KEY of the values, the `untrained_KEY` of `control`, unless they have it."""
    merged = {}
    for key, value in values.items():
        merged[key] = value
        if (name := f"untrained_{key}") in control and name not in values:
            merged[name] = control[name]
    return merged


def seeded(seed: int) -> np.random.Generator:
    if seed < 0:
        raise UserError(f"seed must not be negative, and is {seed}.")
    return np.random.default_rng(seed)


def wilson_interval(share: float, trials: float) -> list[float]:
    """The 95% Wilson score interval of a proportion."""
    from statsmodels.stats.proportion import proportion_confint  # it takes a second to import

    return list(map(float, proportion_confint(share * trials, trials, method="wilson")))


def effective_count(counts: ArrayLike) -> float:
    """A mean over groups of these sizes is as uncertain as a plain mean over this many items."""
    sizes = np.asarray(counts)
    return float(len(sizes) ** 2 / np.sum(1 / sizes))


def mean_accuracy(correct: ArrayLike, counts: ArrayLike) -> Result:
    """The mean over groups of each one's accuracy, and its interval."""
    accuracy = float(np.mean(np.divide(correct, counts)))
    return {"accuracy": accuracy, "interval": wilson_interval(accuracy, effective_count(counts))}


def bootstrap_interval(
    statistic: Callable[[np.ndarray], Any], items: int, seed: int = 0
) -> list[float] | None:
    """The central 95% of `statistic`, which gets the indices of items drawn with replacement."""
    random = seeded(seed)
    with np.errstate(invalid="ignore", divide="ignore"):
        values = np.array(
            [statistic(random.integers(items, size=items)) for _ in range(_RESAMPLES)]
        )
    is_defined = items > 1 and np.isfinite(values).any()
    return np.nanpercentile(values, [2.5, 97.5]).tolist() if is_defined else None


def ratio_interval(totals: ArrayLike, counts: ArrayLike) -> list[float] | None:
    """For sum(totals) / sum(counts), where the entries are independent, as sentences are."""
    totals, counts = np.asarray(totals, float), np.asarray(counts, float)
    if len(counts) < 2 or not counts.sum():
        return None
    ratio = totals.sum() / counts.sum()
    half = Z_95 * np.std(totals - ratio * counts, ddof=1) * len(counts) ** 0.5 / counts.sum()
    return [ratio - half, ratio + half]


@contextlib.contextmanager
def item_writer(
    items: PathLike | None, inputs: Sequence[PathLike]
) -> Iterator[Callable[[Mapping[str, Any]], Any]]:
    """What writes one line of the JSON Lines file `items`; without a file, it does nothing."""
    if not items:
        yield lambda item: None
        return
    path = local_path(items)
    if path.exists() and any(Path(name).exists() and path.samefile(name) for name in inputs):
        raise UserError(f"--items {items} is one of the inputs. Name a file outside --data.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        yield lambda item: file.write(json.dumps(plain(item)) + "\n")


def pearson(x: np.ndarray, y: np.ndarray) -> float:
    """NaN if either is constant."""
    if len(x) < 2 or not np.ptp(x) or not np.ptp(y):
        return np.nan
    return float(np.corrcoef(x, y)[0, 1])
