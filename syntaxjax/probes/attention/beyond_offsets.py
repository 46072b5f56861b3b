"""Attention UAS on the arcs that a fixed offset gets wrong: syntax, told apart from position."""

import collections
import logging
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from syntaxjax.corpus.readers.passages import TextData, is_named
from syntaxjax.corpus.sentence import Sentence
from syntaxjax.errors import UserError
from syntaxjax.inference.batches import map_rows
from syntaxjax.inference.text import Text
from syntaxjax.inference.trees import tree_rows, trees_summary
from syntaxjax.objectives.base import Row
from syntaxjax.probes.attention.uas import credit_of_heads, is_scored
from syntaxjax.probes.base import Headline, Probe
from syntaxjax.probes.results import Result, result, seeded, wilson_interval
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


class _Counts(NamedTuple):
    """Of some arcs. The hard ones are those that their relation's best offset gets wrong."""

    arcs: float
    right: float
    right_by_offset: float
    hard: float
    hard_right: float
    hard_right_by_offset: float
    hard_visible: float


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
        model: A run, `RUN/checkpoints/STEP`, or a Hugging Face name or folder.
        data: CoNLL-U files or a dataset; by default the run's held-out trees.
        limit: Use the first N sentences of files, or N evenly spaced ones of a dataset.
        select_on: Choose heads and offsets on these trees (of a dataset, its training part).
        control: Whether to measure shuffled sentences too.
        seed: The seed of the shuffles.
        encoding: The encoding of the input files.
    """
    model, random = load_model(model), seeded(seed)
    text, skipped = Text(model, data, limit, encoding), collections.Counter[str]()
    other = Text(model, select_on, limit, encoding, "train") if is_named(select_on) else None
    if other and text.shares_files_with(other):
        raise UserError("--select_on names a file of --data. Name other trees, or drop it.")
    read: dict[str, Any] = {}

    def counted(shuffler: np.random.Generator | None) -> list[tuple[str, int, _Counts]]:
        skipped.clear()
        first, second = _tallies(model, text, 2, skipped, shuffler)
        choosers = [second, first]
        if other:
            choosers = 2 * _tallies(model, other, 1, collections.Counter(), shuffler)
        read.update(trees_summary(text, skipped))
        if not all(choosers):
            return []
        return [
            cell
            for scored, chooser in zip((first, second), choosers, strict=True)
            for cell in _cells(scored, chooser, model.objective.causal)
        ]

    cells = counted(None)
    if not cells:
        log.warning("%s has too few arcs to choose heads on and to score.", text.name)
        return result(model, {"beyond": None, "arcs": 0} | read)
    values = _shares([counts for _, _, counts in cells])
    if control:
        values["shuffled"] = _shares([counts for _, _, counts in counted(random)])["beyond"]
    if model.objective.causal:
        values["arcs_seen"] = _CAUSAL
    groups: dict[str, dict[str, list[_Counts]]] = {
        "by_length": {name: [] for name in _LENGTHS.values()},
        "by_side": {"parent_left": [], "parent_right": []},
        "relations": collections.defaultdict(list),
    }
    for relation, offset, counts in cells:
        length = _LENGTHS[max(shortest for shortest in _LENGTHS if shortest <= abs(offset))]
        groups["by_length"][length].append(counts)
        groups["by_side"]["parent_left" if offset < 0 else "parent_right"].append(counts)
        groups["relations"][relation].append(counts)
    tables = {
        table: {name: _shares(own) for name, own in sorted(rows.items()) if own}
        for table, rows in groups.items()
    }
    chosen_on = other.name if other else "the other half of the sentences"
    return result(model, values | {"chosen_on": chosen_on} | read | tables)


def _tallies(
    model: Model,
    text: Text,
    parts: int,
    skipped: collections.Counter[str],
    shuffler: np.random.Generator | None,
) -> list[_Tally]:
    """The sentences are dealt out to `parts` tallies in turn."""

    def rows() -> Iterator[tuple[tuple[int, Sentence], Row]]:
        for number, (sentence, row) in enumerate(tree_rows(model, text, skipped)):
            if shuffler:
                is_text = row["word_ids"] >= 0
                row["tokens"][is_text] = shuffler.permutation(row["tokens"][is_text])
            yield (number, sentence), row

    tallies: list[_Tally] = [{} for _ in range(parts)]
    for (number, sentence), credit in map_rows(credit_of_heads, model, rows(), "standard"):
        for index, word in enumerate(sentence.words):
            if is_scored(word):
                by_offset = tallies[number % parts].setdefault(word.relation.lower(), {})
                offset = word.head - 1 - index
                by_offset[offset] = by_offset.get(offset, 0) + np.append(1, credit[index])
    return tallies


def _cells(scored: _Tally, chooser: _Tally, is_causal: bool) -> Iterator[tuple[str, int, _Counts]]:
    """For each relation and offset. One that `chooser` lacks gets the choice for all arcs."""
    pooled: dict[int, Any] = collections.defaultdict(int)
    for by_offset in chooser.values():
        for offset, sums in by_offset.items():
            pooled[offset] = pooled[offset] + sums

    def best_head(by_offset: Mapping[int, np.ndarray], offsets: list[int]) -> int:
        return 1 + int(np.argmax(np.sum([by_offset[each][1:] for each in offsets], axis=0)))

    for relation, by_offset in scored.items():
        known = chooser.get(relation, pooled)
        commonest, *others = sorted(known, key=lambda each: (-known[each][0], abs(each), each))
        head, hard_head = best_head(known, [*known]), best_head(known, others or [commonest])
        for offset, sums in by_offset.items():
            arcs, direction = sums[0], (hard_head - 1) // (len(sums) // 2)
            hard = 0 if offset == commonest else arcs
            is_visible = not is_causal or (offset < 0) == (direction == _UPWARD)
            counts = _Counts(
                *(arcs, sums[head], arcs - hard),
                *(hard, sums[hard_head] if hard else 0),
                hard_right_by_offset=hard if offset in others[:1] else 0,
                hard_visible=hard if is_visible else 0,
            )
            yield relation, offset, counts


def _shares(cells: list[_Counts]) -> dict[str, Any]:
    total = _Counts(*np.sum(cells, axis=0))
    hard = total.hard or np.nan
    return {
        "beyond": total.hard_right / hard,
        "interval": wilson_interval(total.hard_right / hard, hard) if total.hard else None,
        "offset_floor": total.hard_right_by_offset / hard,
        "visible": total.hard_visible / hard,
        "arcs": int(total.hard),
        "all_arcs": int(total.arcs),
        "all_arcs_uas": total.right / total.arcs,
        "all_arcs_floor": total.right_by_offset / total.arcs,
    }


class BeyondOffsets(Probe):
    """Attention UAS on the arcs that a fixed offset gets wrong."""

    name = "beyond_offsets"
    measure = staticmethod(uas_beyond_offsets)
    needs = ("treebank",)
    headline = Headline(
        *("beyond", "UAS beyond fixed offsets (%)", 100, 1),
        control="offset_floor",
        control_label="The second best offset for each relation",
        trials="arcs",
    )
    comparable = ("arcs",)
    rank = 21
