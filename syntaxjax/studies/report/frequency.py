"""Frequency bias, anisotropy and the frequency direction, at the end of training."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from syntaxjax.studies.report import exhibits
from syntaxjax.studies.report.arms import Arm
from syntaxjax.studies.report.exhibits import GREY, Exhibit, Plot, Table

_GROUPS = {"low": "rarer", "middle": "about as common", "high": "commoner"}
_LISTED_TOKENS = 5


def frequency(arms: Sequence[Arm]) -> Iterator[Exhibit]:
    yield from _bias_by_group(arms)
    yield from _anisotropy_by_layer(arms)
    yield from _scatters(arms)
    rows = [
        [arm.name, each["token"], each.get("count"), each["indicator"], found["median_indicator"]]
        for arm in arms
        if (found := arm.members[0].result("undertrained"))
        for each in found["candidates"][:_LISTED_TOKENS]
    ]
    if rows:
        caption = (
            "The tokens that look least trained, in each arm's first seed. The indicator is the "
            "distance to unused tokens or, with untied embeddings, the input row's norm."
        )
        yield Table("undertrained", caption, ["Arm", "Token", "Count", "Indicator", "Median"], rows)


def _draw(axes: Axes, arm: Arm, by_seed: np.ndarray, shift: float = 0) -> None:
    """[seeds, points] as their mean, with a bar over their range."""
    at, style = np.arange(by_seed.shape[1]) + shift, exhibits.line_style(arm)
    axes.plot(at, by_seed.mean(axis=0), marker=exhibits.marker(arm), markersize=5, **style)
    axes.vlines(at, by_seed.min(axis=0), by_seed.max(axis=0), color=style["color"], linewidth=1)


def _shift(arms: Sequence[Arm], arm: Arm) -> float:
    return (0.2 / len(arms)) * ([each.name for each in arms].index(arm.name) - (len(arms) - 1) / 2)


def _bias_by_group(arms: Sequence[Arm]) -> Iterator[Plot]:
    axes = exhibits.new_axes("The grammatical sentence's own tokens are", "Accuracy (%)", 4.0)
    for arm in arms:
        if results := arm.results("frequency_bias"):
            shares = [[each["groups"][name]["accuracy"] for name in _GROUPS] for each in results]
            _draw(axes, arm, 100 * np.array(shares, float), _shift(arms, arm))
    if axes.lines:
        axes.set_xticks(range(len(_GROUPS)), list(_GROUPS.values()))
        exhibits.add_legend(axes)
        caption = (
            "Minimal-pair accuracy by relative frequency: the mean and the range over seeds. "
            "Frequency bias is the right end less the left."
        )
        yield Plot("frequency_bias_by_group", caption, axes)


def _anisotropy_by_layer(arms: Sequence[Arm]) -> Iterator[Plot]:
    axes = exhibits.new_axes("Layer (0 is the embeddings)", "Mean cosine (x 100)", 4.0)
    for arm in arms:
        if results := arm.results("anisotropy"):
            _draw(axes, arm, 100 * np.array([r["per_layer"] for r in results]), _shift(arms, arm))
    if results := arms[0].results("anisotropy"):
        untrained = 100 * np.mean([each["untrained_per_layer"] for each in results], axis=0)
        axes.plot(untrained, color=GREY, linestyle=":", label="untrained baseline")
    if axes.lines:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        exhibits.add_legend(axes)
        caption = "Anisotropy by layer: the mean and the range over seeds."
        yield Plot("anisotropy_by_layer", caption, axes)


def _scatters(arms: Sequence[Arm]) -> Iterator[Plot]:
    for arm in arms:
        member = arm.members[0]
        if not (points := member.result("frequency_points")):
            continue
        true, guess = np.log10(np.array(points["count"]) + 1), np.array(points["guess"])
        suspect = np.array(points["undertrained"], bool)
        axes = exhibits.new_axes("log10(count + 1)", "Read from the embedding", title=arm.name)
        dots: Any = {"linestyle": "", "color": exhibits.colour(arm), "rasterized": True}
        axes.plot(true, guess, marker=".", markersize=3, alpha=0.3, label="a token", **dots)
        ring: Any = {
            "marker": "o",
            "markersize": 5,
            "mfc": "white",
            "mec": "black",
            "linestyle": "",
        }
        axes.plot(true[suspect], guess[suspect], label="under-trained", **ring)
        axes.axline((0, 0), slope=1, color=GREY, linestyle=":", label="exact")
        exhibits.add_legend(axes)
        caption = (
            f"{arm.name}, seed {member.seed}: a ridge probe's held-out guess at each token's "
            f"frequency, for {len(true):,} of {points['tokens']:,} tokens. Rings mark the 2% that "
            "look least trained."
        )
        yield Plot(f"frequency_scatter_{arm.number}", caption, axes)
