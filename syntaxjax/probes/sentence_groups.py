"""Sums over groups of sentences: enough for an interval and for cross-validation.

A probe that keeps such sums, and nothing for each sentence, can stream text of any length.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from syntaxjax.probes.results import (
    Z_95,
    Result,
    jackknife,
    jackknife_interval,
    ratio_interval,
    ratio_jackknife,
    wilson_interval,
)
from syntaxjax.training.logs import JACKKNIFE_GROUPS

#: Twice as many as `jackknife` has, so that odd and even sentences never share a group.
GROUPS = 2 * JACKKNIFE_GROUPS
FOLDS = 5


def noise_of_mean(totals: np.ndarray, counts: np.ndarray) -> Result:
    """The `interval` and `jackknife` of sum(totals) / sum(counts), from an entry for each group."""
    totals, counts = totals[counts > 0], counts[counts > 0]
    interval = ratio_interval(totals, counts)
    return {"interval": interval, "jackknife": ratio_jackknife(totals, counts)}


def noise_of_share(hits: np.ndarray, counts: np.ndarray) -> Result:
    """The same for a share, whose interval stays within 0 and 1."""
    return noise_of_mean(hits, counts) | {"interval": share_interval(hits, counts)}


def share_interval(hits: ArrayLike, counts: ArrayLike) -> list[float] | None:
    """Wilson's, for the number of independent trials that would vary as much as the groups do."""
    has_items = np.greater(counts, 0)
    hits, counts = np.asarray(hits)[has_items], np.asarray(counts)[has_items]
    if not (normal := ratio_interval(hits, counts)):
        return None
    share, variance = hits.sum() / counts.sum(), (np.ptp(normal) / 2 / Z_95) ** 2
    trials = min(share * (1 - share) / variance, counts.sum()) if variance else len(counts)
    return wilson_interval(share, trials)


def noise_of(statistic: Callable[[np.ndarray], float], counts: np.ndarray) -> Result:
    """The same for any statistic, which gets the numbers of the groups to use."""
    groups = np.flatnonzero(counts)
    without_each = jackknife(lambda kept: statistic(groups[kept]), len(groups))
    interval = jackknife_interval(statistic(groups), without_each) if without_each else None
    return {"interval": interval, "jackknife": without_each if interval else []}


def folds_of(counts: np.ndarray) -> np.ndarray:
    """[groups] each one's fold. Those that have items are dealt out in turn."""
    return np.cumsum(counts > 0) % FOLDS
