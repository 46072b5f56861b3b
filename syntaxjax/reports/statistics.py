"""Student's t over seeds: intervals, what a test could have detected, and Holm's correction."""

import functools
from collections.abc import Sequence

import numpy as np
from scipy import optimize, stats

LEVEL, POWER = 0.05, 0.8


def interval(values: Sequence[float]) -> tuple[float, float | None, float | None]:
    """The mean, and its 95% Student's t interval if there are two values or more."""
    mean = float(np.mean(values))
    if len(values) < 2:
        return mean, None, None
    half = float(stats.t.ppf(1 - LEVEL / 2, len(values) - 1)) * _standard_error(values)
    return mean, mean - half, mean + half


def _standard_error(values: Sequence[float]) -> float:
    return float(np.std(values, ddof=1) / len(values) ** 0.5)


def p_value(differences: Sequence[float]) -> float:
    """Two-sided, for a true mean of 0."""
    mean, error = abs(float(np.mean(differences))), _standard_error(differences)
    if not error:
        return float(not mean)
    return float(2 * stats.t.sf(mean / error, len(differences) - 1))


def detectable(differences: Sequence[float]) -> float:
    """The true mean that the test would find 80% of the time, with this spread and these seeds."""
    return _shift_for_power(len(differences) - 1) * _standard_error(differences)


@functools.cache
def _shift_for_power(freedom: int) -> float:
    """In standard errors. The square of a shifted t is a shifted F."""
    critical = stats.f.isf(LEVEL, 1, freedom)
    return optimize.brentq(lambda x: stats.ncf.sf(critical, 1, freedom, x**2) - POWER, 1, 100)


def holm(p_values: Sequence[float]) -> list[float]:
    """Corrected, so that the chance of any false finding among them all is at most the level."""
    order, count = np.argsort(p_values), len(p_values)
    corrected = np.empty(count)
    corrected[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(count, 0, -1))
    return np.minimum(corrected, 1).tolist()
