"""Drawings that several probes' figures share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from syntaxjax.probes.reporting import exhibits
from syntaxjax.probes.reporting.exhibits import GREY, ArmResults

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_NAMED_HEADS = 12


def draw_over_seeds(axes: Axes, arms: Sequence[ArmResults], points: Callable[[Any], Any]) -> None:
    """For each arm, the mean of its results' `points` x 100, with a bar over their range."""
    for place, arm in enumerate(arms):
        by_seed = 100 * np.array([points(result) for result in arm.results.values()], float)
        at = np.arange(by_seed.shape[1]) + 0.2 / len(arms) * (place - (len(arms) - 1) / 2)
        style = exhibits.line_style(arm)
        axes.plot(at, by_seed.mean(axis=0), marker=exhibits.marker(arm), markersize=5, **style)
        axes.vlines(at, by_seed.min(axis=0), by_seed.max(axis=0), color=style["color"], linewidth=1)


def by_layer(arms: Sequence[ArmResults], key: str, label: str, floors: Mapping[str, str]) -> Axes:
    """Of results with a row for each layer under `per_layer`. `floors` has keys by their label."""
    axes = exhibits.new_axes("Layer (0 is the embeddings)", label, 4.0)
    draw_over_seeds(axes, arms, lambda found: [row[key] for row in found["per_layer"]])
    untrained = [[row[key] for row in x["untrained_per_layer"]] for x in arms[0].results.values()]
    mean = 100 * np.array(untrained, float).mean(axis=0)
    axes.plot(mean, color=GREY, linestyle=":", label=exhibits.label(f"untrained {arms[0].name}"))
    for name, floor in floors.items():
        axes.axhline(100 * (arms[0].first[floor] or np.nan), color=GREY, linestyle="--", label=name)
    axes.locator_params(axis="x", integer=True)
    exhibits.add_legend(axes)
    return axes


def by_category(
    arms: Sequence[ArmResults], names: Sequence[str], points: Callable[[Any], Any], label: str
) -> Axes:
    """A row for each name, with each arm's mean of its results' `points` x 100, and their range."""
    axes = exhibits.new_axes(label, "", 1.6 + len(names) * max(0.25, 0.06 * len(arms)))
    for place, arm in enumerate(arms):
        by_seed = 100 * np.array([points(result) for result in arm.results.values()], float)
        at = np.arange(len(names)) + 0.7 / len(arms) * (place - (len(arms) - 1) / 2)
        style: dict[str, Any] = exhibits.line_style(arm) | {"linestyle": "", "markersize": 4}
        axes.plot(by_seed.mean(axis=0), at, marker=exhibits.marker(arm), **style)
        axes.hlines(at, by_seed.min(axis=0), by_seed.max(axis=0), color=style["color"], linewidth=1)
    axes.set_yticks(range(len(names)), [exhibits.label(n.replace("_", " ")) for n in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    for row in range(1, len(names), 2):
        axes.axhspan(row - 0.5, row + 0.5, color="#f2f2f2", zorder=0)
    return axes


def head_map(arm: ArmResults, relations: dict[str, Any], meaning: str) -> Axes:
    shares = 100 * np.array(list(relations.values()))
    count, layers, heads = shares.shape
    named = layers * heads <= _MOST_NAMED_HEADS
    x_label = "Layer.head" if named else f"Layer ({heads} heads in each)"
    axes = exhibits.new_axes(x_label, "Relation", max(3.0, 1.2 + 0.19 * count), arm.name)
    image = axes.imshow(
        shares.reshape(count, -1),
        "cividis",
        aspect="auto",
        interpolation="nearest",
        vmin=0,
        vmax=100,
    )
    axes.figure.colorbar(image, label=meaning)
    axes.set_yticks(range(count), list(map(exhibits.label, relations)))
    if named:
        names = [f"{layer}.{head}" for layer, head in np.ndindex(layers, heads)]
        axes.set_xticks(range(len(names)), names, fontsize=8)
    else:
        ticks = np.arange(0, layers, -(-layers // _MOST_NAMED_HEADS))
        axes.set_xticks(ticks * heads + (heads - 1) / 2, list(map(str, ticks)))
    axes.vlines(np.arange(1, layers) * heads - 0.5, -0.5, count - 0.5, "white", linewidth=1)
    return axes
