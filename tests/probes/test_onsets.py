"""Noise is not taken for an onset, and a real onset is found in noise."""

import numpy as np
import pytest
from scipy import signal

import syntaxjax

REPEATS = 300


def share_clear(steps, curve, window, noise):
    random = np.random.default_rng(0)
    curves = (curve + noise(random, len(steps)) for _ in range(REPEATS))
    onsets = [syntaxjax.find_onset(steps, values, window, falling=True) for values in curves]
    return np.mean([onset["clear"] for onset in onsets])


def independent(random, count):
    return random.normal(0, 0.02, count)


def drifting(random, count):
    return np.cumsum(random.normal(0, 0.01, count))


def lingering(random, count):
    return signal.lfilter([1], [1, -0.8], random.normal(0, 0.005, count))


def shrinking(random, count):
    return random.normal(0, np.linspace(0.02, 0.001, count))


def spiky(random, count):
    return 0.01 * random.standard_t(3, count)


@pytest.mark.parametrize(
    ("steps", "window", "noise"),
    [
        (np.linspace(0, 6000, 7), 2000, independent),
        (np.linspace(0, 6000, 13), 1000, independent),
        (np.linspace(0, 6000, 61), 100, independent),
        (np.linspace(0, 6000, 61), 200, drifting),
        (np.linspace(0, 6000, 601), 100, drifting),
        (np.linspace(0, 6000, 301), 400, lingering),
        (np.linspace(0, 6000, 301), 100, shrinking),
        (np.linspace(0, 6000, 301), 100, spiky),
        (np.geomspace(1, 6000, 40), 100, independent),
    ],
)
def test_a_straight_noisy_curve_seldom_has_a_clear_onset(steps, window, noise):
    assert share_clear(steps, 7 - steps / 3000, window, noise) < 0.08


@pytest.mark.parametrize(("points", "window"), [(13, 1000), (31, 400), (121, 200)])
def test_a_sudden_drop_in_the_same_noise_is_clear(points, window):
    steps = np.linspace(0, 6000, points)
    curve = np.interp(steps, [0, 2000, 3000, 6000], [7, 6.8, 4.3, 4])
    assert share_clear(steps, curve, window, independent) > 0.9
