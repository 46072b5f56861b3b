"""The attention probe in detail: every head on every relation, and one sentence's arcs."""

import collections
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from syntaxjax.inference.batches import map_rows
from syntaxjax.inference.text import Text
from syntaxjax.inference.trees import tree_rows
from syntaxjax.probes.attention.uas import credit_of_heads, is_scored, tally_of
from syntaxjax.probes.base import Probe
from syntaxjax.probes.reporting import exhibits
from syntaxjax.probes.reporting.drawing import head_map
from syntaxjax.probes.reporting.exhibits import GREY, ArmResults, Plot
from syntaxjax.runs.loading import Model

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_EXAMPLE_WORDS, _MOST_RELATIONS = 9, 14


def head_views(model: Model, limit: int | None) -> dict[str, Any]:
    """On the run's held-out trees.

    Returns:
        relations: From the commonest, each one's [layers, heads] UAS, in the better direction.
        sentence: Each word's `form`, true `head`, and the one `named` by its relation's best head.
            It is the first sentence of about nine words, whatever the model makes of it.
    """
    text = Text(model, None, limit)
    tally = tally_of(model, text, "standard", all_words=False)
    sentence, row = min(
        (each for each in tree_rows(model, text, collections.Counter()) if len(each[0].words) > 1),
        key=lambda each: abs(len(each[0].words) - _EXAMPLE_WORDS),
    )
    # A head gets credit for a parent only if it names it, so each word is offered as everyone's.
    count = len(sentence.words)
    offers = ((parent, {**row, "parents": [parent] * count}) for parent in range(1, count + 1))
    credits = dict(map_rows(credit_of_heads, model, offers, "standard"))
    words = []
    for index, word in enumerate(sentence.words):
        named = None
        if is_scored(word):
            best = np.argmax(tally.heads[word.relation.lower()])
            named = next((n for n, each in credits.items() if each[index].flat[best]), None)
        words.append({"form": word.form, "head": word.head, "named": named})
    relations = {
        name: tally.heads[name].max(axis=0) / total for name, total in tally.words.most_common()
    }
    return {"relations": relations, "sentence": words}


class HeadViews(Probe):
    """What single heads do. Heads differ between seeds, so each figure is of an arm's first."""

    name = "heads"
    measure = staticmethod(head_views)
    needs = ("treebank",)
    commands = ()
    rank = 60
    section = "Attention"

    def figures(self, arms: Sequence[ArmResults]) -> Iterator[Plot]:
        for arm in arms:
            every = arm.first["relations"]
            relations = dict(list(every.items())[:_MOST_RELATIONS])
            caption = (
                f"{arm.first_run}: how often each head names the parent, for the "
                f"{len(relations)} commonest of {len(every)} relations."
            )
            yield Plot(
                f"heads_{arm.number}", caption, head_map(arm, relations, "Attention UAS (%)")
            )
        for arm in arms:
            caption = (
                f"{arm.first_run}. Below, the given tree. Above, the parent that each relation's "
                "best head names; a dashed arc is wrong. Arrows point at the parent."
            )
            yield Plot(f"arcs_{arm.number}", caption, _arcs(arm, arm.first["sentence"]))


def _arcs(arm: ArmResults, words: Sequence[dict[str, Any]]) -> "Axes":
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
