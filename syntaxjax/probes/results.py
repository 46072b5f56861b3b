"""What all probes' results share."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from syntaxjax.config.catalogue import Catalogue
from syntaxjax.config.shipped import SHIPPED
from syntaxjax.errors import UserError
from syntaxjax.probes.base import Probe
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
    untrained: Mapping[str, Any] = {}
    if control:
        twin = untrained_model(model)
        untrained = values if twin is model else measure(twin)
    merged = {}
    for key, value in values.items():
        merged[key] = value
        if key in keys and key in untrained:
            merged[f"untrained_{key}"] = untrained[key]
    return result(model, merged)


def seeded(seed: int) -> np.random.Generator:
    if seed < 0:
        raise UserError(f"seed must not be negative, and is {seed}.")
    return np.random.default_rng(seed)


def wilson_interval(share: float, trials: float) -> list[float]:
    """The 95% Wilson score interval of a proportion."""
    spread = Z_95**2 / trials
    centre = (share + spread / 2) / (1 + spread)
    half = np.sqrt(share * (1 - share) * spread + spread**2 / 4) / (1 + spread)
    return [max(0.0, centre - half), min(1.0, centre + half)]


def effective_count(counts: ArrayLike) -> float:
    """A mean over groups of these sizes is as uncertain as a plain mean over this many items."""
    sizes = np.asarray(counts)
    return float(len(sizes) ** 2 / np.sum(1 / sizes))


def mean_accuracy(correct: ArrayLike, counts: ArrayLike) -> dict[str, Any]:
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
    if path.exists() and any(Path(each).exists() and path.samefile(each) for each in inputs):
        raise UserError(f"--items {items} is one of the inputs. Name a file outside --data.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", encoding="utf-8") as file:
        yield lambda item: file.write(json.dumps(plain(item)) + "\n")


def pearson(x: np.ndarray, y: np.ndarray) -> float:
    """NaN if either is constant."""
    if len(x) < 2 or not np.ptp(x) or not np.ptp(y):
        return np.nan
    return float(np.corrcoef(x, y)[0, 1])


def declared_of(probe: Probe) -> dict[str, Any]:
    """Stored with each result, so that a report shows it without the probe's code."""
    if not probe.headline:
        return {}
    label = probe.headline.label or f"{probe.name}: {probe.headline.key}".replace("_", " ")
    about = {"comparable": probe.comparable, "has_verdict": probe.has_verdict, "rank": probe.rank}
    about["may_differ"] = probe.may_differ
    return plain({"headline": probe.headline._replace(label=label)._asdict() | about})


def headline_of(record: Mapping[str, Any]) -> dict[str, Any] | None:
    """That of a stored result. Those of format version 1 were all made by shipped probes."""
    if "headline" in record or record["probe"] not in SHIPPED[Probe.component_type]:
        return record.get("headline")
    return declared_of(Catalogue().find(Probe, record["probe"])()).get("headline")
