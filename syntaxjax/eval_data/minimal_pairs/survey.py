"""One pass over a source's pairs, which finds their groups and refuses what are not pairs."""

import array
import collections
import logging
import re
from collections.abc import Sequence

from syntaxjax.errors import UserError, abridged
from syntaxjax.eval_data import summaries, tables
from syntaxjax.eval_data.minimal_pairs.pair import Pair
from syntaxjax.eval_data.minimal_pairs.sources import PairSource

log = logging.getLogger(__name__)

_JUDGEMENT = re.compile(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?%?|true|false|yes|no|[ynx*?-]", re.IGNORECASE)
_INVISIBLE = re.compile(r"[\x00-\x08\x1b\u00a0\u200b\ufeff]")
_CONTEXT_COLUMNS = ("sentence", "context", "prefix", "prompt")

#: A paradigm and a phenomenon.
Group = tuple[str, str]


class Survey:
    def __init__(self, source: PairSource, limit: int | None) -> None:
        self.source = source
        self.groups = collections.Counter[Group]()
        #: A number for each pair's two sentences, by which files are compared.
        self.contents = array.array("q")
        #: With a limit, the first pairs of each group, so that the source is read only once.
        self.first_pairs: list[Pair] = []
        self.starred = 0
        #: The places of pairs in which only one sentence has an invisible character.
        self.uneven: list[str] = []
        judgements = collections.Counter[str]()
        blank: dict[str, list[str]] = {"paradigm": [], "phenomenon": []}
        for pair in source.pairs():
            group = pair.paradigm, pair.phenomenon
            self.groups[group] += 1
            self.contents.append(hash(f"{pair.good}\0{pair.bad}"))
            if limit and self.groups[group] <= limit:
                self.first_pairs.append(pair)
            self.starred += pair.good.startswith("*") or pair.bad.startswith("*")
            if bool(_INVISIBLE.search(pair.good)) != bool(_INVISIBLE.search(pair.bad)):
                self.uneven.append(pair.place)
            judgements["good"] += bool(_JUDGEMENT.fullmatch(pair.good))
            judgements["bad"] += bool(_JUDGEMENT.fullmatch(pair.bad))
            for places, name in zip(blank.values(), group, strict=True):
                if not name and len(places) < 5:
                    places.append(pair.place.rpartition(", ")[2])
        if 2 * max(judgements.values(), default=0) > len(self.contents):
            raise UserError(
                f"{source.rows.name} has judgements or numbers where the good and bad sentences "
                "should be. Put each pair's two sentences in one row, and name their columns "
                "with --columns."
            )
        for index, (column, places) in enumerate(blank.items()):
            count = sum(size for group, size in self.groups.items() if not group[index])
            if 0 < count < len(self.contents):
                raise UserError(
                    f"{source.rows.name}: the {column} is blank in {count} of "
                    f"{len(self.contents)} pairs, starting with {', '.join(places)}. Merged "
                    "cells are saved as blank ones. Fill in every row."
                )


def without_copies(surveys: Sequence[Survey]) -> list[Survey]:
    """Leaves out a file that is a copy of an earlier one, and warns of any that mostly is."""
    originals: dict[object, Survey] = {}
    copies, overlapping = [], []
    first_seen_in: dict[int, str] = {}
    for survey in surveys:
        name = survey.source.rows.name
        # Without groups of its own, a file under another name is another paradigm.
        groups = frozenset(
            (tables.group_key(paradigm or phenomenon or survey.source.paradigm), phenomenon)
            for paradigm, phenomenon in survey.groups
        )
        original = originals.setdefault((groups, sum(survey.contents)), survey)
        earlier = [first_seen_in[each] for each in survey.contents if each in first_seen_in]
        if original is not survey and earlier:
            copies.append(f"{name} repeats {original.source.rows.name}")
        elif 2 * len(earlier) > len(survey.contents):
            overlapping.append(f"{name} repeats {len(earlier)} pairs, first of {earlier[0]}")
        if survey is not surveys[-1]:  # so one long file needs no table of its pairs
            first_seen_in |= dict.fromkeys(survey.contents, name)
    if copies:
        log.warning("%s. Each copy is left out.", abridged(copies, 2))
    if overlapping:
        log.warning(
            "%s. Those pairs count twice, unless --data names only one of the files.",
            abridged(overlapping, 2),
        )
    return list(originals.values())


def warn_of_doubts(surveys: Sequence[Survey], order: str | None) -> None:
    sources = [survey.source for survey in surveys]
    if assumed := [source.rows.name for source in sources if source.order_is_assumed]:
        log.warning(
            "%s: taking the first line of each pair as the ungrammatical one, as in Zorro. If it "
            "is the grammatical one, add --order good_first; --order bad_first ends this warning.",
            abridged(assumed, 2),
        )
    if order and not any(source.order for source in sources):
        log.warning("--order has no effect: the data says which sentence is the good one.")
    if starred := sum(survey.starred for survey in surveys):
        log.warning(
            "In %d pairs a sentence starts with *, which is scored as text. Remove it if it "
            "marks a judgement.",
            starred,
        )
    if uneven := [place for survey in surveys for place in survey.uneven]:
        log.warning(
            "%s: only one sentence of the pair has a no-break space or another invisible "
            "character, which changes its score. Remove it unless it is the contrast.",
            abridged(uneven, 2),
        )
    unused = summaries.unused_columns(source.rows for source in sources)
    if context := tables.first_present(_CONTEXT_COLUMNS, unused):
        log.warning(
            "The column %s is not scored: the good and bad cells must be whole sentences. To score "
            "them after a prefix, name the columns prefix, continuation_good and continuation_bad.",
            context,
        )
