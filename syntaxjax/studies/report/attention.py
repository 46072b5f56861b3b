"""What single heads do. Heads differ between seeds, so each figure is of an arm's first."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from syntaxjax.studies.report import exhibits
from syntaxjax.studies.report.arms import Arm
from syntaxjax.studies.report.exhibits import GREY, Exhibit, Plot, Table

_MOST_RELATIONS, _MOST_NAMED_HEADS = 14, 12


def attention(arms: Sequence[Arm]) -> Iterator[Exhibit]:
    measured = [(arm, found) for arm in arms if (found := arm.members[0].result("heads"))]
    for arm, views in measured:
        relations = dict(list(views["relations"].items())[:_MOST_RELATIONS])
        caption = (
            f"{_whose(arm)}: how often each head names the parent, for the {len(relations)} "
            f"commonest of {len(views['relations'])} relations."
        )
        yield Plot(f"heads_{arm.number}", caption, _head_map(arm, relations, "Attention UAS (%)"))
    for arm, views in measured:
        caption = (
            f"{_whose(arm)}. Below, the given tree. Above, the parent that each relation's best "
            "head names; a dashed arc is wrong. Arrows point at the parent."
        )
        yield Plot(f"arcs_{arm.number}", caption, _arcs(arm, views["sentence"]))


def lookup_heads(arms: Sequence[Arm]) -> Iterator[Exhibit]:
    rows: list[list[Any]] = []
    for arm in arms:
        member = arm.members[0]
        if not (found := member.result("lookup_heads")):
            continue
        shape = member.run.architecture.layers, member.run.architecture.heads
        relations: dict[str, np.ndarray] = {}
        for head in found["heads"]:
            shares = relations.setdefault(head["relation"], np.zeros(shape))
            shares[head["layer"], head["head"]] = head["share"]
            rows.append([arm.name, *head.values()])
        if not relations:
            rows.append([arm.name, "none found", None, None, None, None])
            continue
        caption = (
            f"{_whose(arm)}: {found['lookup_heads']} of {found['encoder_heads']} encoder heads "
            "attend from a word to the rule for its relation."
        )
        axes = _head_map(arm, relations, "Confident attention on the rule (%)")
        yield Plot(f"lookup_heads_{arm.number}", caption, axes)
    if rows:
        caption = "Look-up heads, and how many confident words each rests on."
        columns = ["Arm", "Relation", "Layer", "Head", "Words", "Share"]
        yield Table("lookup_heads", caption, columns, rows)


def _whose(arm: Arm) -> str:
    return f"{arm.name}, seed {arm.members[0].seed}"


def _head_map(arm: Arm, relations: dict[str, Any], meaning: str) -> Axes:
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


def _arcs(arm: Arm, words: Sequence[dict[str, Any]]) -> Axes:
    axes = exhibits.new_axes("", "", 3.4, arm.name)
    axes.set_axis_off()
    reach = 0

    def arc(child: int, parent: int, side: int, colour: str, dashes: str = "-") -> None:
        nonlocal reach
        reach, turn = max(reach, abs(parent - child)), np.linspace(0, np.pi, 40)
        end = parent + 0.12 * np.sign(child - parent)
        x = child + (end - child) * (1 - np.cos(turn)) / 2
        y = side * (0.55 + abs(parent - child) ** 0.5 * 0.7 * np.sin(turn))
        axes.plot(x, y, color=colour, linestyle=dashes, linewidth=1.3)
        axes.plot(end, y[-1], "v" if side > 0 else "^", color=colour, markersize=4)

    for number, word in enumerate(words, 1):
        form = exhibits.label(word["form"])
        axes.text(number, 0, form, ha="center", va="center", fontsize=9, rotation=35)
        if word["head"] > 0:
            arc(number, word["head"], -1, GREY)
        if word["named"]:
            is_right = word["named"] == word["head"]
            arc(number, word["named"], 1, exhibits.colour(arm), "-" if is_right else "--")
    height = 0.7 + 0.7 * reach**0.5
    axes.set(xlim=(0, len(words) + 0.6), ylim=(-height, height))
    for side, name in ((1, "attention"), (-1, "tree")):
        axes.text(0, side * height / 2, name, rotation=90, va="center", color=GREY)
    return axes
