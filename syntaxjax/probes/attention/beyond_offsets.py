"""Attention UAS on the arcs that a fixed offset gets wrong: syntax, told apart from position."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from syntaxjax.corpus.readers.passages import TextData, is_named
from syntaxjax.inference.text import NumberedTree, Text
from syntaxjax.objectives.base import ModelInput
from syntaxjax.probes.attention.uas import scored_arcs
from syntaxjax.probes.base import TREE_HELP, Headline, Probe, with_help
from syntaxjax.probes.results import Result, result, seeded
from syntaxjax.probes.sentence_groups import GROUPS, noise_of_share, share_interval
from syntaxjax.runs.loading import Model, ModelLike, load_model

log = logging.getLogger(__name__)

#: The shortest arc of each group, and the group's name.
_LENGTHS = {1: "1", 2: "2", 3: "3", 4: "4-6", 7: "7+"}
_UPWARD = 0  # of the two directions, that in which a word attends to its parent
_CAUSAL = (
    "A causal model shows an arc only from its later word. So a head finds parents to the left by "
    "the dependent's attention, or parents to the right by the parent's, and never both."
)

#: By relation and then by the parent's offset: [1 + directions x layers x heads], the number of
#: arcs and then how many of them each head gets right.
_Tally = dict[str, dict[int, np.ndarray]]


class _Cell(NamedTuple):
    """The arcs of one relation and offset in one group of sentences.

    Hard arcs are not at their relation's commonest offset.
    """

    group: int
    relation: str
    offset: int
    arcs: float
    right: float
    hard: float
    hard_right: float
    hard_right_by_offset: float
    hard_visible: float


@with_help(TREE_HELP)
def uas_beyond_offsets(
    model: ModelLike,
    data: TextData | None = None,
    *,
    limit: int | None = None,
    select_on: TextData | None = None,
    control: bool = True,
    seed: int = 0,
    encoding: str = "utf-8",
) -> Result:
    """Of the arcs that their relation's commonest offset gets wrong, the share that a head finds.

    Each relation gets the head that is best on such arcs in other sentences: the odd sentences
    choose for the even ones, and the reverse. `offset_floor` is what the second commonest offset
    scores, which is the most that a head with a fixed offset can expect. `shuffled` is the same
    probe with each sentence's tokens in a random order, which leaves a head its positions only.

    Args:
        select_on: Choose heads and offsets on these trees (of a dataset, its training part).
        control: Whether to measure shuffled sentences too.
        seed: The seed of the shuffles.
    """
    model, random = load_model(model), seeded(seed)
    text = Text(model, data, limit, encoding)
    other = text.separate(select_on, limit, "--select_on") if is_named(select_on) else None

    def cells_of(shuffler: np.random.Generator | None) -> list[_Cell]:
        groups = _tallies(model, text, GROUPS, shuffler)
        for_even, for_odd = _merged(groups[1::2]), _merged(groups[::2])
        if other:
            for_even = for_odd = _tallies(model, other, 1, shuffler)[0]
        if not (for_even and for_odd):
            return []
        numbered, is_causal = list(enumerate(groups)), model.objective.causal
        even, odd = numbered[::2], numbered[1::2]
        return [*_cells(even, for_even, is_causal), *_cells(odd, for_odd, is_causal)]

    cells = cells_of(None)
    read = text.trees_summary()
    if not cells:
        log.warning("%s has too few different sentences to choose heads on others.", text.name)
        return result(model, {"beyond": None, "arcs": 0} | read)
    values: Result = _shares(cells)
    values |= noise_of_share(*_hard_arcs_by_group(cells))
    if control:
        values["shuffled"] = _shares(cells_of(random))["beyond"]
    if model.objective.causal:
        values["arcs_seen"] = _CAUSAL
    values["chosen_on"] = other.name if other else "the other half of the sentences"
    groupings: dict[str, Callable[[_Cell], str]] = {
        "by_length": lambda cell: _LENGTHS[max(n for n in _LENGTHS if n <= abs(cell.offset))],
        "by_side": lambda cell: "parent_left" if cell.offset < 0 else "parent_right",
        "relations": lambda cell: cell.relation,
    }
    values |= read
    for table, name_of in groupings.items():
        groups = itertools.groupby(sorted(cells, key=name_of), name_of)
        values[table] = {name: _shares(list(group)) for name, group in groups}
    return result(model, values)


def _tallies(
    model: Model, text: Text, parts: int, shuffler: np.random.Generator | None
) -> list[_Tally]:
    """The sentences are dealt out to `parts` tallies in turn. A copy joins its original."""

    def rows() -> Iterator[tuple[NumberedTree, ModelInput]]:
        numbers: dict[str, int] = {}
        for tree, row in text.trees(model):
            if shuffler:
                is_text = row["word_ids"] >= 0
                row["tokens"][is_text] = shuffler.permutation(row["tokens"][is_text])
            words = " ".join(word.form for word in tree.sentence.words)
            yield tree._replace(number=numbers.setdefault(words, len(numbers))), row

    tallies: list[_Tally] = [{} for _ in range(parts)]
    for arc in scored_arcs(model, rows(), "standard"):
        by_offset = tallies[arc.tree.number % parts].setdefault(arc.relation, {})
        by_offset[arc.offset] = by_offset.get(arc.offset, 0) + np.append(1, arc.credit)
    return tallies


def _merged(tallies: Iterable[_Tally]) -> _Tally:
    merged: _Tally = {}
    for tally in tallies:
        for relation, by_offset in tally.items():
            total = merged.setdefault(relation, {})
            for offset, sums in by_offset.items():
                total[offset] = total.get(offset, 0) + sums
    return merged


def _cells(groups: list[tuple[int, _Tally]], chooser: _Tally, is_causal: bool) -> Iterator[_Cell]:
    """A relation that `chooser` lacks gets the choice for all arcs."""
    pooled = _merged({"": by_offset} for by_offset in chooser.values())[""]

    def best_head(by_offset: Mapping[int, np.ndarray], offsets: Iterable[int]) -> int:
        return 1 + int(np.argmax(np.sum([by_offset[offset][1:] for offset in offsets], axis=0)))

    for relation in dict.fromkeys(name for _, tally in groups for name in tally):
        known = chooser.get(relation, pooled)
        commonest, *others = sorted(known, key=lambda at: (-known[at][0], abs(at), at))
        head, hard_head = best_head(known, known), best_head(known, others or [commonest])
        scored = ((n, *item) for n, tally in groups for item in tally.get(relation, {}).items())
        for group, offset, sums in scored:
            direction = (hard_head - 1) // (len(sums) // 2)
            hard = 0 if offset == commonest else sums[0]
            is_visible = not is_causal or (offset < 0) == (direction == _UPWARD)
            yield _Cell(
                group,
                relation,
                offset,
                arcs=sums[0],
                right=sums[head],
                hard=hard,
                hard_right=sums[hard_head] if hard else 0,
                hard_right_by_offset=hard if offset in others[:1] else 0,
                hard_visible=hard if is_visible else 0,
            )


def _hard_arcs_by_group(cells: list[_Cell]) -> tuple[np.ndarray, np.ndarray]:
    """[groups] those that the heads find, and all."""
    groups = [cell.group for cell in cells]
    right, hard = [cell.hard_right for cell in cells], [cell.hard for cell in cells]
    return np.bincount(groups, right), np.bincount(groups, hard)


def _shares(cells: list[_Cell]) -> dict[str, float | list[float] | None]:
    arcs, hard = sum(cell.arcs for cell in cells), sum(cell.hard for cell in cells)
    beyond = sum(cell.hard_right for cell in cells) / (hard or np.nan)
    return {
        "beyond": beyond,
        "interval": share_interval(*_hard_arcs_by_group(cells)),
        "offset_floor": sum(cell.hard_right_by_offset for cell in cells) / (hard or np.nan),
        "visible": sum(cell.hard_visible for cell in cells) / (hard or np.nan),
        "arcs": int(hard),
        "all_arcs": int(arcs),
        "all_arcs_uas": sum(cell.right for cell in cells) / arcs,
        "all_arcs_floor": (arcs - hard) / arcs,
    }


class BeyondOffsets(Probe):
    """Attention UAS on the arcs that a fixed offset gets wrong."""

    name = "beyond_offsets"
    measure = staticmethod(uas_beyond_offsets)
    needs = ("treebank",)
    headline = Headline(
        key="beyond",
        label="UAS beyond fixed offsets (%)",
        scale=100,
        digits=1,
        control="offset_floor",
        control_label="The second best offset for each relation",
        onset="beyond_offsets",
        trials="arcs",
    )
    better = {"beyond": "higher"}
    comparable = ("arcs",)
    rank = 21
    version = 2
