"""Intervals, p-values and verdicts for differences that are noisy in their seeds and their items.

A difference between two arms is a mean over seeds and over test items. Its variance has a part
from each, and each part is estimated with its own degrees of freedom. The half-width of its
interval is sqrt(t_seeds^2 var_seeds + t_items^2 var_items), after Banerjee (1960), which keeps its
level however few the seeds are. The parts come from an analysis of variance of jackknife
pseudo-values, as in Dorfman, Berbaum and Metz (1992).
"""

import bisect
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize, special, stats

from syntaxjax.probes.results import Z_95

LEVEL, POWER = 0.05, 0.8
HIGHER, LOWER, NO_EVIDENCE = "higher", "lower", "no evidence of a difference"
#: `seeds_needed` counts no further.
MOST_SEEDS = 10_000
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

    def detectable(self, level: float = LEVEL, seeds: int | None = None) -> float | None:
        """About the true difference that a test at this level finds 80% of the time.

        With another number of `seeds`, on the same items, only the items' shared noise stays.
        """
        if not self._has_spread:
            return None
        seeds = seeds or len(self.differences)
        shrinks, items = len(self.differences) / seeds, self.items
        of_items = self._shift_of_items(level) ** 2
        of_seeds = _shift(level, seeds - 1) ** 2 * self._seed_variance * shrinks
        items_alone = of_items * (items.shared + (items.total - items.shared) * shrinks)
        return math.sqrt(max(of_seeds + of_items * items.shared, items_alone))

    def item_limit(self, level: float = LEVEL) -> float:
        """What `detectable` falls to with ever more seeds."""
        return self._shift_of_items(level) * math.sqrt(self.items.shared)

    def seeds_needed(self, difference: float, level: float = LEVEL) -> int | None:
        """To find a true difference of this size 80% of the time. None if no number would."""
        if not self._has_spread or difference <= self.item_limit(level):
            return None
        return _fewest_seeds(lambda seeds: (self.detectable(level, seeds) or 0) <= difference)

    def _shift_of_items(self, level: float) -> float:
        return _critical(level, self.items.degrees_of_freedom) + float(special.ndtri(POWER))


@dataclasses.dataclass(frozen=True)
class ShareTest:
    """McNemar's exact test, two-sided, of whether two arms succeed in equal shares of seeds.

    Its power is that for independent arms whose shares lie on either side of 50%, where they are
    hardest to tell apart.

    Args:
        differences: For each seed, 100 if only the first arm succeeded, -100 if only the second
            did, and otherwise 0.
    """

    differences: Sequence[float]

    @property
    def mean(self) -> float:
        return float(np.mean(self.differences))

    @property
    def _wins_and_losses(self) -> tuple[int, int]:
        return sum(x > 0 for x in self.differences), sum(x < 0 for x in self.differences)

    def interval(self) -> tuple[float, float]:
        seeds, (wins, losses) = len(self.differences), self._wins_and_losses
        centre, error = agresti_min(wins / seeds, losses / seeds, seeds)
        return 100 * max(-1, centre - Z_95 * error), 100 * min(1, centre + Z_95 * error)

    def p_value(self) -> float:
        wins, losses = self._wins_and_losses
        return min(1.0, 2 * float(stats.binom.cdf(min(wins, losses), wins + losses, 0.5)))

    def detectable(self, level: float = LEVEL) -> float | None:
        """None if there are too few seeds for any outcome to count."""
        seeds = len(self.differences)
        if _power_of_shares(100, seeds, level) < POWER:
            return None
        return optimize.brentq(lambda gap: _power_of_shares(gap, seeds, level) - POWER, 0, 100)

    def item_limit(self, level: float = LEVEL) -> float:
        return 0.0

    def seeds_needed(self, difference: float, level: float = LEVEL) -> int:
        return _fewest_seeds(lambda seeds: _power_of_shares(difference, seeds, level) >= POWER)


def agresti_min(won: float, lost: float, count: float) -> tuple[float, float]:
    """The centre and the standard error of an interval for a difference of two paired shares.

    `won` and `lost` are the shares of `count` pairs in which only one side succeeded. Agresti and
    Min (2005) add half a pair to each of the four outcomes, so that the error is never 0.
    """
    up, down = ((share * count + 0.5) / (count + 2) for share in (won, lost))
    return up - down, math.sqrt((up + down - (up - down) ** 2) / (count + 2))


@functools.cache
def _power_of_shares(difference: float, seeds: int, level: float) -> float:
    wins, losses = (0.5 + difference / 200) ** 2, (0.5 - difference / 200) ** 2
    disagreements = np.arange(1, seeds + 1)
    most_losses = stats.binom.ppf(level / 2, disagreements, 0.5) - 1
    is_found = stats.binom.cdf(most_losses, disagreements, losses / (wins + losses))
    return float(stats.binom.pmf(disagreements, seeds, wins + losses) @ is_found)


def _fewest_seeds(are_enough: Callable[[int], bool]) -> int:
    enough = 4
    while enough < MOST_SEEDS and not are_enough(enough):
        enough = min(2 * enough, MOST_SEEDS)
    return bisect.bisect_left(range(enough), True, lo=enough // 2, key=are_enough)


@functools.cache
def _shift(level: float, degrees_of_freedom: int) -> float:
    """The effect, in standard errors, that Student's test finds 80% of the time."""
    critical, quantiles = _critical(level, degrees_of_freedom), (np.arange(1000) + 0.5) / 1000
    # The test misses an effect if shift + Z < critical x S.
    spreads = np.sqrt(special.chdtri(degrees_of_freedom, quantiles) / degrees_of_freedom)
    return optimize.brentq(
        lambda shift: special.ndtr(shift - critical * spreads).mean() - POWER, 0, 10 * critical
    )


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
