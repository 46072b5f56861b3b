"""The attention probe in detail: every head on every relation, and one sentence's arcs."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, TypedDict

import numpy as np

from syntaxjax.inference.batches import map_rows
from syntaxjax.inference.text import Text
from syntaxjax.probes import plots
from syntaxjax.probes.attention.uas import (
    best,
    credit_of_heads,
    group_of,
    in_groups,
    is_scored,
    tally_of,
)
from syntaxjax.probes.base import Probe
from syntaxjax.probes.plots import GREY, ArmResults, Plot, head_map
from syntaxjax.probes.results import Result
from syntaxjax.probes.sentence_groups import GROUPS, folds_of
from syntaxjax.runs.loading import Model

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_EXAMPLE_WORDS, _MOST_RELATIONS = 9, 14


class _Word(TypedDict):
    form: str
    head: int
    named: int | None  # the parent that its relation's best head names


def head_views(model: Model, limit: int | None) -> Result:
    """On the run's held-out trees.

    Returns:
        relations: From the commonest, each one's [layers, heads] UAS, in the direction that is
            better on other sentences.
        sentence: The first of about nine words, with the heads that are best on other sentences.
    """
    text = Text(model, None, limit)
    tally = tally_of(model, text, "standard", all_words=False)
    trees = ((tree.sentence, row) for tree, row in text.trees(model) if tree.sentence.words[1:])
    sentence, row = min(trees, key=lambda tree: abs(len(tree[0].words) - _EXAMPLE_WORDS))
    # A head gets credit for a parent only if it names it, so each word is offered as everyone's.
    count = len(sentence.words)
    offers = ((parent, {**row, "parents": [parent] * count}) for parent in range(1, count + 1))
    credits = dict(map_rows(credit_of_heads, model, offers, "standard"))
    on_others = in_groups(tally.heads, tally.words, np.arange(GROUPS) != group_of(sentence))
    words = []
    for index, word in enumerate(sentence.words):
        named = None
        if on_others and is_scored(word):
            head = best(on_others, word.relation.lower())
            named = next((parent for parent in credits if credits[parent][index][head]), None)
        words.append(_Word(form=word.form, head=word.head, named=named))
    folds = folds_of(tally.all_words)
    relations = {
        name: _in_the_better_direction(tally.heads[name], folds) / tally.words[name].sum()
        for name in tally.commonest_first()
    }
    return {"relations": relations, "sentence": words}


def _in_the_better_direction(credit: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """[L, H] from [groups, directions, L, H]. The other folds choose each fold's directions."""
    total = np.zeros(credit.shape[2:])
    for fold in np.unique(folds):
        direction = credit[folds != fold].sum(axis=0).argmax(axis=0)
        total += np.choose(direction, credit[folds == fold].sum(axis=0))
    return total


class HeadViews(Probe):
    """What single heads do. Heads differ between seeds, so each figure is of an arm's first."""

    name = "heads"
    measure = staticmethod(head_views)
    needs = ("treebank",)
    commands = ()
    rank = 60
    section = "Attention"
    version = 2

    def figures(self, arms: Sequence[ArmResults]) -> Iterator[Plot]:
        for arm in arms:
            every = arm.first["relations"]
            relations = dict(list(every.items())[:_MOST_RELATIONS])
            caption = (
                f"{arm.first_run}: how often each head names the parent, for the "
                f"{len(relations)} commonest of {len(every)} relations."
            )
            axes = head_map(arm, relations, "Attention UAS (%)")
            yield Plot(f"heads_{arm.file_name}", caption, axes)
        for arm in arms:
            caption = (
                f"{arm.first_run}. Below, the given tree. Above, the parent that each relation's "
                "best head names; a dashed arc is wrong. Arrows point at the parent."
            )
            yield Plot(f"arcs_{arm.file_name}", caption, _arcs(arm, arm.first["sentence"]))


def _arcs(arm: ArmResults, words: Sequence[_Word]) -> "Axes":
    axes = plots.new_axes("", "", 3.4, arm.name)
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
        form = plots.label(word["form"])
        axes.text(number, 0, form, ha="center", va="center", fontsize=9, rotation=35)
        if word["head"] > 0:
            arc(number, word["head"], -1, GREY)
        if word["named"]:
            is_right = word["named"] == word["head"]
            arc(number, word["named"], 1, plots.colour(arm), "-" if is_right else "--")
    height = 0.7 + 0.7 * reach**0.5
    axes.set(xlim=(0, len(words) + 0.6), ylim=(-height, height))
    for side, name in ((1, "attention"), (-1, "tree")):
        axes.text(0, side * height / 2, name, rotation=90, va="center", color=GREY)
    return axes
