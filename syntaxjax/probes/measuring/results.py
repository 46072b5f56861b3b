"""What all probes' results share."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from syntaxjax.errors import UserError
from syntaxjax.runs.models import Model, untrained_model
from syntaxjax.storage.records import plain

#: Plain JSON values. What is undefined is None.
Result = dict[str, Any]

_Z_95 = 1.959963984540054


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
    spread = _Z_95**2 / trials
    centre = (share + spread / 2) / (1 + spread)
    half = np.sqrt(share * (1 - share) * spread + spread**2 / 4) / (1 + spread)
    return [max(0.0, centre - half), min(1.0, centre + half)]


def pearson(x: np.ndarray, y: np.ndarray) -> float:
    """NaN if either is constant."""
    if len(x) < 2 or not np.ptp(x) or not np.ptp(y):
        return np.nan
    return float(np.corrcoef(x, y)[0, 1])
