"""Student's t over seeds: intervals, verdicts, what a test could detect, and Holm's correction."""

from collections.abc import Sequence

import numpy as np
from scipy import stats

LEVEL, POWER = 0.05, 0.8
HIGHER, LOWER, NO_EVIDENCE = "higher", "lower", "no evidence of a difference"


def verdict_of(low: float, high: float) -> str:
    """From the interval of a difference."""
    return HIGHER if low > 0 else LOWER if high < 0 else NO_EVIDENCE


def interval(values: Sequence[float]) -> tuple[float, float] | tuple[None, None]:
    """The 95% Student's t interval of the mean, if there are two values or more."""
    if len(values) < 2:
        return None, None
    mean, error = np.mean(values), stats.sem(values)
    low, high = stats.t.interval(1 - LEVEL, df=len(values) - 1)
    return float(mean + low * error), float(mean + high * error)


def p_value(differences: Sequence[float]) -> float:
    """Two-sided, for a true mean of 0. `ttest_1samp` fails or warns if they are all alike."""
    mean, error = abs(np.mean(differences)), stats.sem(differences)
    if not error:
        return float(mean == 0)
    return float(2 * stats.t.sf(mean / error, df=len(differences) - 1))


def detectable(differences: Sequence[float]) -> float:
    """The true mean that the test would find 80% of the time, with this spread and these seeds."""
    from statsmodels.stats.power import TTestPower  # it takes a second to import

    effect_size = TTestPower().solve_power(nobs=len(differences), alpha=LEVEL, power=POWER)
    return float(effect_size * np.std(differences, ddof=1))


def holm(p_values: Sequence[float]) -> list[float]:
    """Corrected, so that the chance of any false finding among them all is at most the level."""
    from statsmodels.stats.multitest import multipletests

    return multipletests(p_values, method="holm")[1].tolist() if p_values else []
