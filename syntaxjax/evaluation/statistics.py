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
    if not np.ptp(values):  # SciPy would divide by 0
        return float(values[0]), float(values[0])
    low, high = stats.ttest_1samp(values, 0).confidence_interval(1 - LEVEL)
    return float(low), float(high)


def p_value(differences: Sequence[float]) -> float:
    """Two-sided, for a true mean of 0."""
    if not np.ptp(differences):
        return float(differences[0] == 0)
    return float(stats.ttest_1samp(differences, 0).pvalue)


def detectable(differences: Sequence[float]) -> float:
    """The true mean that the test would find 80% of the time, with this spread and these seeds."""
    from statsmodels.stats.power import TTestPower  # it takes a second to import

    effect_size = TTestPower().solve_power(nobs=len(differences), alpha=LEVEL, power=POWER)
    return float(effect_size * np.std(differences, ddof=1))


def holm(p_values: Sequence[float]) -> list[float]:
    """Corrected, so that the chance of any false finding among them all is at most the level."""
    from statsmodels.stats.multitest import multipletests

    return multipletests(p_values, method="holm")[1].tolist() if p_values else []
