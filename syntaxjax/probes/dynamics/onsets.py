"""Onsets (Chen et al., 2024): the step at which a curve bends upwards most sharply."""

import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

from syntaxjax.config.catalogue import Catalogue
from syntaxjax.errors import UserError, require_positive
from syntaxjax.probes.base import Headline, Probe
from syntaxjax.probes.records import HELD_OUT_LOSS, LOSS_HEADLINE, History, history_of
from syntaxjax.probes.results import Result
from syntaxjax.runs.loading import ModelLike
from syntaxjax.storage.records import plain

# The paper's window is 5,000 steps of 300,000.
_WINDOWS_IN_A_RUN = 60
_CLEAR_SHARE, _SIGNIFICANCE = 0.1, 0.05
_NEAREST = 15  # points that show the noise around an onset
_BEYOND_SAMPLING = 3  # scatter of this many times the sampling error has another cause
_WEIGHT = "attention_penalty_weight"


def find_onset(
    steps: ArrayLike,
    values: ArrayLike,
    window: float,
    *,
    falling: bool = False,
    standard_error: float = 0.0,
) -> Result:
    """The observed step t with the largest f(t + window) - 2 f(t) + f(t - window).

    f is interpolated linearly, and the earliest step wins a tie. Set `falling` for a loss, or you
    find where its drop ends. `step` is None if the curve never bends upwards, and is only known to
    lie `between` its two measured neighbours. Noise bends too: the onset is `clear` if its second
    difference is at least a tenth of the curve's largest change over one window, and is more than
    noise would give at any step tried, 95 times in 100, and if most of the rise that follows does
    more than undo a dip. The noise is the curve's own scatter, or `standard_error` if that is more.
    `at_edge` says that it is the first or last step that could be tried.

    Args:
        steps: The steps at which the curve was measured.
        values: Its value at each.
        window: Steps on either side.
        falling: Whether the curve falls as the model learns.
        standard_error: That of one value, if it is known.

    >>> find_onset([0, 10, 20, 30, 40], [0, 0, 0, 1, 1], window=10)["step"]
    20
    """
    require_positive(window=window)
    at, curve = np.asarray(steps), np.asarray(values, np.float64) * (-1 if falling else 1)
    if at.ndim != 1 or at.shape != curve.shape or len(np.unique(at)) < len(at):
        raise UserError("An onset needs one value at each step, and each step once.")
    if not np.isfinite(curve).all():
        raise UserError("An onset needs finite values.")
    at, curve = np.sort(at), curve[np.argsort(at)]
    tried = at[(at - window >= at[0]) & (at + window <= at[-1])] if len(at) else at
    if not len(tried):
        raise UserError(
            f"No measured step is {window:g} steps away from both ends of the curve. Measure more "
            "checkpoints, or use a smaller window."
        )
    before, now, after = (np.interp(tried + shift, at, curve) for shift in (-window, 0, window))
    bends = (after - now) - (now - before)
    noise = 1e-12 * np.abs(curve).max()
    best = int(np.argmax(bends >= bends.max() - noise))
    starts = np.clip(np.concatenate([at, at - window]), at[0], at[-1] - window)
    steepest = np.abs(np.interp(starts + window, at, curve) - np.interp(starts, at, curve)).max()
    by_chance = _largest_by_chance(at, curve, window, tried[best], len(tried), standard_error)
    bends_up, index = bends[best] > noise, np.searchsorted(at, tried[best])
    is_large = bends[best] >= max(_CLEAR_SHARE * steepest, by_chance)
    is_new_ground = after[best] - curve[: index + 1].max() > (after[best] - now[best]) / 2
    return plain(
        {
            "step": tried[best] if bends_up else None,
            "between": at[[index - 1, index + 1]] if bends_up else None,
            "second_difference": bends[best],
            "clear": bends_up and is_large and is_new_ground,
            "at_edge": best in (0, len(tried) - 1),
            "points": len(at),
        }
    )


def _largest_by_chance(
    at: np.ndarray, curve: np.ndarray, window: float, onset: float, tries: int, error: float
) -> float:
    """The second difference that noise would reach. `error` is one value's, if it is known."""
    level = _SIGNIFICANCE / tries  # Bonferroni's correction for the steps tried
    known = stats.norm.isf(level) * error
    # Noise may drift, as a random walk does, and then grows with the root of the distance. Points a
    # quarter of a window apart show that, and yet show little of a real bend.
    in_a_window = max(1, np.sum(np.abs(at - onset) < window) / 2)
    stride = max(1, int(in_a_window / 4))
    seen = _rare_error(at[::stride], curve[::stride], onset, level)
    if seen > _BEYOND_SAMPLING * known:  # sampling error does not drift
        drifting, wide = seen * (in_a_window / stride) ** 0.5, math.ceil(in_a_window)
        if len(at) / wide > _NEAREST:  # points a whole window apart show how far it does drift
            drifting = min(drifting, _rare_error(at[::wide], curve[::wide], onset, level))
        seen = max(seen, drifting)
    # A second difference has 1 + 4 + 1 times a value's variance.
    return 6**0.5 * max(known, seen)


def _rare_error(at: np.ndarray, curve: np.ndarray, onset: float, level: float) -> float:
    """What one value's noise exceeds with probability `level`, by the curve's own scatter.

    Its scale is from a median, which a few real bends do not move. That is as uncertain as a
    standard deviation of about a third as many points.
    """
    at, scatter = at[1:-1], _scatter(at, curve)
    if len(at) > _NEAREST:
        # A smooth bend leaves a smooth scatter, which a second pass removes. Noise grows by 1.39.
        again = _scatter(at, scatter) / 1.39
        if np.median(np.abs(again)) < np.median(np.abs(scatter)) / 2:
            at, scatter = at[1:-1], again
    nearest = scatter[np.argsort(np.abs(at - onset))[:_NEAREST]]  # it may be noisier there
    scale = max(np.median(np.abs(scatter)), np.median(np.abs(nearest))) / stats.norm.isf(0.25)
    return float(scale * stats.t.isf(level, df=max(1, len(scatter) / 3)))


def _scatter(at: np.ndarray, curve: np.ndarray) -> np.ndarray:
    """Each inner point's distance from the line through its neighbours (Gasser et al., 1986).

    They are scaled to have the variance of one value's noise.
    """
    left = (at[2:] - at[1:-1]) / (at[2:] - at[:-2])
    distances = left * curve[:-2] + (1 - left) * curve[2:] - curve[1:-1]
    return distances / np.sqrt(1 + left**2 + (1 - left) ** 2)


def onsets(model: ModelLike, *, window: int | None = None) -> Result:
    """The onsets in a run's curves: `structure` in UAS, and `capability` in minimal pairs.

    `beyond_offsets` and `margin` are those of these two curves' more sensitive forms. If the run
    suppressed attention syntax, it also has `alternative_strategy`, in the held-out loss while
    suppression was on. The curves are the longest that training or `track` recorded.

    Args:
        model: A run, or the folder in which `track` keeps a published series' results.
        window: Steps on either side; by default a sixtieth of the run, or twice the probes' usual
            spacing if that is more.
    """
    folder, history = history_of(model)
    return {"model": str(folder), **onsets_in(history, window)}


def onsets_in(history: History, window: int | None = None) -> Result:
    window = _usual_window(history) if window is None else window
    require_positive(window=window)
    curves = {
        name: _longest_curve(history, probe, headline)
        for name, (probe, headline) in _declared_onsets(history).items()
    }
    weights = {line["step"]: line[_WEIGHT] for line in history.log if _WEIGHT in line}
    if suppressed := [step for step, weight in weights.items() if weight > 0]:
        loss, _ = _longest_curve(history, HELD_OUT_LOSS, LOSS_HEADLINE)
        start = 0 if suppressed[0] == min(weights) else suppressed[0]
        negated = {step: -value for step, value in loss.items() if start <= step <= suppressed[-1]}
        curves[LOSS_HEADLINE.onset] = negated, 0.0

    by_name, missing = {}, {}
    for name, (curve, noise) in curves.items():
        try:
            steps, values = list(curve), list(curve.values())
            by_name[name] = find_onset(steps, values, window, standard_error=noise)
        except UserError as error:
            missing[name] = str(error) if curve else "Not measured. Run `syntaxjax track`."
    if not by_name:
        raise UserError(" ".join(f"{name}: {reason}" for name, reason in missing.items()))
    return {"window": window, "onsets": by_name, "missing": missing}


def _declared_onsets(history: History) -> dict[str, tuple[str, Headline]]:
    """By an onset's name, its probe and headline. A user's probe is known by its stored results."""
    shipped = [(probe.name, probe().headlines) for probe in Catalogue().all(Probe)]
    stored = [(x.probe, [x.headline, *x.further_headlines]) for x in history.points if x.headline]
    return {
        headline.onset: (probe, headline)
        for probe, headlines in shipped + stored
        for headline in headlines
        if headline.onset and probe != HELD_OUT_LOSS
    }


def _usual_window(history: History) -> int:
    """One narrower than the probes' spacing would see only interpolation, and miss a bend."""
    probed = np.unique([p.step or 0 for p in history.points if p.probe != HELD_OUT_LOSS])
    last = max([0, *probed, *(line["step"] for line in history.log)])
    window = max(1, int(last) // _WINDOWS_IN_A_RUN)
    if len(probed) < 3:
        return window
    widest = np.minimum(probed - probed[0], probed[-1] - probed).max()  # that leaves a step to try
    return max(window, int(min(2 * np.median(np.diff(probed)), widest)))


def _longest_curve(
    history: History, probe: str, headline: Headline
) -> tuple[dict[int, float], float]:
    """The latest of the longest curves and, for a share, its largest binomial standard error."""
    points = max(reversed(history.curves(probe).values()), key=len, default={})
    curve, variances = {}, [0.0]
    for step, point in points.items():
        if (value := point.values.get(headline.key)) is None:
            continue
        curve[step] = value
        if trials := point.values.get(headline.trials):
            variances.append(value * (1 - value) / trials)
    return curve, max(variances) ** 0.5


class Onsets(Probe):
    """When a run's UAS, accuracy and loss broke."""

    name = "onsets"
    measure = staticmethod(onsets)
    commands = ("eval",)
    in_every_study = False
    reads_weights = False
