"""Intervals, p-values and verdicts for differences that are noisy in their seeds and their items.

A difference between two arms is a mean over seeds and over test items. Its variance has a part
from each, and each part is estimated with its own degrees of freedom. The half-width of its
interval is sqrt(t_seeds^2 var_seeds + t_items^2 var_items), after Banerjee (1960), which keeps its
level however few the seeds are. The parts come from an analysis of variance of jackknife
pseudo-values, as in Dorfman, Berbaum and Metz (1992).
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, special, stats

LEVEL, POWER = 0.05, 0.8
HIGHER, LOWER, NO_EVIDENCE = "higher", "lower", "no evidence of a difference"
_SMALLEST_P = 1e-30


class ItemNoise(NamedTuple):
    """Variances of a difference that is averaged over seeds, from the choice of test items."""

    total: float = 0.0
    shared: float = 0.0  # the part that is the same in every seed, so that their spread hides it
    degrees_of_freedom: float = math.inf


def noise_from_jackknife(differences: ArrayLike) -> ItemNoise:
    """`differences` is [seeds, groups]: each seed's, with one group of items left out."""
    left_out = np.asarray(differences, float)
    seeds, groups = left_out.shape
    pseudo_values = (groups - 1) * (left_out.mean(axis=1, keepdims=True) - left_out)
    of_groups = pseudo_values.mean(axis=0)
    total = of_groups.var(ddof=1) / groups
    residual = np.sum((pseudo_values - of_groups) ** 2) / ((seeds - 1) * (groups - 1))
    shared = max(0.0, total - residual / (seeds * groups))
    return ItemNoise(float(total), float(shared), degrees_of_freedom=groups - 1)


def noise_from_errors(errors: ArrayLike) -> ItemNoise:
    """A cautious stand-in, from each run's own standard error. `errors` is [seeds, 2 arms].

    It supposes that the two arms' errors do not cancel, and that every seed repeats them.
    """
    variances = np.square(errors).sum(axis=1)
    total = float(variances.mean())
    return ItemNoise(total, shared=total * (1 - 1 / len(variances)))


@dataclasses.dataclass(frozen=True)
class PairedTest:
    """Two-sided, of whether the true mean of the seeds' differences is 0.

    Args:
        differences: One for each of two seeds or more.
        items: Without it, this is Student's paired t-test.
        resolution: What one item adds to a score that counts items. Seeds whose differences are
            equal may really differ by less than this.
    """

    differences: Sequence[float]
    items: ItemNoise = ItemNoise()  # noqa: RUF009 (a tuple cannot change)
    resolution: float = 0.0

    @functools.cached_property
    def mean(self) -> float:
        return float(np.mean(self.differences))

    @functools.cached_property
    def _seed_variance(self) -> float:
        rounding = 2 * self.resolution**2 / 12  # of two scores, each uniform within one step
        return max(float(np.var(self.differences, ddof=1)), rounding) / len(self.differences)

    @property
    def _has_spread(self) -> bool:
        """Beyond floating-point error."""
        return math.sqrt(self._seed_variance + self.items.total) > 1e-9 * abs(self.mean)

    def _half_width(self, level: float) -> float:
        """It is never less than the items alone would give."""
        of_seeds = _critical(level, len(self.differences) - 1)
        of_items = _critical(level, self.items.degrees_of_freedom)
        both = of_seeds**2 * self._seed_variance + of_items**2 * self.items.shared
        return math.sqrt(max(both, of_items**2 * self.items.total))

    def interval(self) -> tuple[float, float] | tuple[None, None]:
        """At 95%. There is none if nothing is known of the noise."""
        if not self._has_spread:
            return None, None
        half_width = self._half_width(LEVEL)
        return self.mean - half_width, self.mean + half_width

    def p_value(self) -> float:
        """The level at which the interval just reaches 0, or without one the sign test's."""
        if not self.mean:
            return 1.0
        if not self._has_spread:
            return 2 * 0.5 ** len(self.differences)

        def excess(log_level: float) -> float:
            return self._half_width(math.exp(log_level)) - abs(self.mean)

        if excess(math.log(_SMALLEST_P)) <= 0:
            return _SMALLEST_P
        if excess(0) >= 0:
            return 1.0
        return math.exp(optimize.brentq(excess, math.log(_SMALLEST_P), 0))

    def detectable(self, level: float = LEVEL) -> float | None:
        """About the true difference that a test at this level finds 80% of the time."""
        if not self._has_spread:
            return None
        freedom = len(self.differences) - 1
        critical = _critical(level, freedom)
        # Student's test misses an effect of `shift` standard errors if shift + Z < critical x S.
        spreads = np.sqrt(stats.chi2.ppf((np.arange(1000) + 0.5) / 1000, freedom) / freedom)
        shift = optimize.brentq(
            lambda shift: stats.norm.sf(critical * spreads - shift).mean() - POWER, 0, 10 * critical
        )
        of_items = _critical(level, self.items.degrees_of_freedom) + stats.norm.ppf(POWER)
        both = shift**2 * self._seed_variance + of_items**2 * self.items.shared
        return math.sqrt(max(both, of_items**2 * self.items.total))


def _critical(level: float, degrees_of_freedom: float) -> float:
    """Student's two-sided critical value."""
    return -float(special.stdtrit(degrees_of_freedom, level / 2))


def holm(p_values: Sequence[float]) -> list[float]:
    """Corrected, so that the chance of any false finding among them all is at most the level."""
    from statsmodels.stats.multitest import multipletests  # it takes a second to import

    return multipletests(p_values, method="holm")[1].tolist() if p_values else []


def verdict_of(difference: float, corrected_p: float) -> str:
    if corrected_p >= LEVEL:
        return NO_EVIDENCE
    return HIGHER if difference > 0 else LOWER
