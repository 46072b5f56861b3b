"""What all probes' results share."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from syntaxjax.errors import UserError
from syntaxjax.runs.loading import Model, untrained_model
from syntaxjax.storage.paths import PathLike, local_path
from syntaxjax.storage.records import plain
from syntaxjax.training.logs import JACKKNIFE_GROUPS

#: Plain JSON values. What is undefined is None.
Result = dict[str, Any]

#: The key of a result that gets no verdict. Its value says why.
NOT_COMPARABLE = "not_comparable"
Z_95 = 1.959963984540054
_RESAMPLES = 1000


def result(model: Model, values: Mapping[str, Any]) -> Result:
    step = {} if model.step is None else {"step": model.step}
    order = {"word_order": str(model.reordering)} if model.reordering else {}
    return plain({"model": model.name, **step, **order, **values})


def read_as_written(model: Model, values: Mapping[str, Any]) -> Result:
    """Marks the values of a probe that does not reorder its text, if the model needs that."""
    reason = "this probe does not follow the model's word order"
    return {NOT_COMPARABLE: reason, **values} if model.reordering else dict(values)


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
    spread = Z_95**2 / trials
    centre = (share + spread / 2) / (1 + spread)
    half = (spread * share * (1 - share) + spread**2 / 4) ** 0.5 / (1 + spread)
    return np.clip([centre - half, centre + half], 0, 1).tolist()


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


def jackknife(
    statistic: Callable[[np.ndarray], Any], items: int, keys: Sequence[Hashable] | None = None
) -> list[float]:
    """The statistic with each group of items left out in turn. It gets the indices of the rest.

    Item i is in group i mod 41, so runs that read the same items have the same groups. A report
    learns from these how much a difference between two arms depends on the choice of items.

    Args:
        statistic: From an array of indices to the headline on those items.
        items: How many there are.
        keys: One for each item, such as its text. Items with equal keys are copies, and count once.
    """
    groups = jackknife_groups(range(items) if keys is None else keys)
    left_out = range(groups.max() + 1 if groups.any() else 0)
    with np.errstate(invalid="ignore", divide="ignore"):
        return [float(statistic(np.flatnonzero(groups != group))) for group in left_out]


def jackknife_groups(keys: Sequence[Hashable]) -> np.ndarray:
    """[items] each one's group."""
    number_of: dict[Hashable, int] = {}
    numbers = np.array([number_of.setdefault(key, len(number_of)) for key in keys], int)
    return numbers % JACKKNIFE_GROUPS


def jackknife_interval(value: float, left_out: Sequence[float]) -> list[float] | None:
    """At 95%, from the statistic on all items and its `jackknife`."""
    if not left_out or not np.isfinite(left_out).all():
        return None
    half = Z_95 * float(np.std(left_out)) * (len(left_out) - 1) ** 0.5
    return [value - half, value + half]


def ratio_jackknife(
    totals: ArrayLike, counts: ArrayLike, keys: Sequence[Hashable] | None = None
) -> list[float]:
    """For sum(totals) / sum(counts), with an entry for each item."""
    tops, bottoms = np.asarray(totals, float), np.asarray(counts, float)
    return jackknife(lambda kept: tops[kept].sum() / bottoms[kept].sum(), len(tops), keys)


@contextlib.contextmanager
def item_writer(
    items: PathLike | None, inputs: Sequence[PathLike], keys: Sequence[str] = ()
) -> Iterator[Callable[[Mapping[str, Any]], Any]]:
    """What writes one line of the JSON Lines file `items`; without a file, it does nothing.

    It replaces only an earlier file of its own, which is known by the `keys` that every line has,
    and only once the last line is written.
    """
    if not items:
        yield lambda item: None
        return
    path = local_path(items)
    if path.exists() and any(Path(name).exists() and path.samefile(name) for name in inputs):
        raise UserError(f"--items {items} is one of the inputs. Name a file outside --data.")
    if path.is_dir() or (path.is_file() and not _holds_only_items(path, keys)):
        raise UserError(
            f"--items {items} exists, and is not an earlier output of this command. It is left "
            "as it is. Name a new file."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile() as lines, path.open("ab"):  # fails early if it is read-only
        yield lambda item: lines.write(f"{json.dumps(plain(item))}\n".encode())
        lines.seek(0)
        with path.open("wb") as file:
            shutil.copyfileobj(lines, file)


def _holds_only_items(path: Path, keys: Sequence[str]) -> bool:
    with path.open("rb") as file:
        try:
            return all(keys and json.loads(line).keys() >= set(keys) for line in file)
        except (ValueError, AttributeError, RecursionError):  # it is not JSON objects
            return False


def pearson(x: np.ndarray, y: np.ndarray) -> float:
    """NaN if either is constant."""
    if len(x) < 2 or not np.ptp(x) or not np.ptp(y):
        return np.nan
    return float(np.corrcoef(x, y)[0, 1])
