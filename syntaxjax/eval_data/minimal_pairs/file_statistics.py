"""What one pass over each file of pairs finds: its paradigms, its faults, and if it is a copy."""

import array
import collections
import logging
import re
from collections.abc import Sequence

from syntaxjax.errors import UserError, abridged
from syntaxjax.eval_data.minimal_pairs.formats import MinimalPair, PairSource
from syntaxjax.eval_data.tables import first_present, group_key, usual_spellings

log = logging.getLogger(__name__)

_JUDGEMENT = re.compile(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?%?|true|false|yes|no|[ynx*?-]", re.IGNORECASE)
_INVISIBLE = re.compile(r"[\x00-\x08\x1b\u00a0\u200b\ufeff]")
_CONTEXT_COLUMNS = ("sentence", "context", "prefix", "prompt")
# BLiMP's paper counts its two s-selection paradigms under argument structure.
_BLIMP_PHENOMENA = {"s-selection": "argument_structure"}

#: A paradigm and a phenomenon.
Group = tuple[str, str]


class FileStatistics:
    """Counts the pairs of one source, and refuses it if they are not pairs."""

    def __init__(self, source: PairSource, limit: int | None) -> None:
        self.source = source
        self.groups = collections.Counter[Group]()
        #: A number for each pair's two sentences, by which files are compared.
        self.contents = array.array("q")
        #: With a limit, the first pairs of each group, so that the source is read only once.
        self.first_pairs: list[MinimalPair] = []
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
                    f"{len(self.contents)} pairs, starting with {', '.join(places)}. This usually "
                    "means that the spreadsheet had merged cells. Fill in every row."
                )


def without_copies(files: Sequence[FileStatistics]) -> list[FileStatistics]:
    """Leaves out a file that is a copy of an earlier one, and warns of any that mostly is."""
    originals: dict[tuple[frozenset[Group], int], FileStatistics] = {}
    copies, overlapping = [], []
    first_seen_in: dict[int, str] = {}
    for file in files:
        name = file.source.rows.name
        # Without groups of its own, a file under another name is another paradigm.
        groups = frozenset(
            (group_key(paradigm or phenomenon or file.source.paradigm), phenomenon)
            for paradigm, phenomenon in file.groups
        )
        original = originals.setdefault((groups, sum(file.contents)), file)
        earlier = [first_seen_in[key] for key in file.contents if key in first_seen_in]
        if original is not file and earlier:
            copies.append(f"{name} repeats {original.source.rows.name}")
        elif 2 * len(earlier) > len(file.contents):
            overlapping.append(f"{name} repeats {len(earlier)} pairs, first of {earlier[0]}")
        if file is not files[-1]:  # so one long file needs no table of its pairs
            first_seen_in |= dict.fromkeys(file.contents, name)
    if copies:
        log.warning("%s. Each copy is left out.", abridged(copies, 2))
    if overlapping:
        log.warning(
            "%s. Those pairs count twice, unless --data names only one of the files.",
            abridged(overlapping, 2),
        )
    return list(originals.values())


def warn_of_doubts(
    files: Sequence[FileStatistics], order: str | None, unused_columns: Sequence[str]
) -> None:
    sources = [file.source for file in files]
    if assumed := [source.rows.name for source in sources if source.order_is_assumed]:
        log.warning(
            "%s: taking the first line of each pair as the ungrammatical one, as in Zorro. If it "
            "is the grammatical one, add --order good_first; --order bad_first ends this warning.",
            abridged(assumed, 2),
        )
    if order and not any(source.order for source in sources):
        log.warning("--order has no effect: the data says which sentence is the good one.")
    if starred := sum(file.starred for file in files):
        log.warning(
            "In %d pairs a sentence starts with *, which is scored as text. Remove it if it "
            "marks a judgement.",
            starred,
        )
    if uneven := [place for file in files for place in file.uneven]:
        log.warning(
            "%s: only one sentence of the pair has a no-break space or another invisible "
            "character, which changes its score. Remove it unless it is the contrast.",
            abridged(uneven, 2),
        )
    if context := first_present(_CONTEXT_COLUMNS, unused_columns):
        log.warning(
            "The column %s is not scored: the good and bad cells must be whole sentences. To score "
            "them after a prefix, name the columns prefix, continuation_good and continuation_bad.",
            context,
        )


def name_groups(files: Sequence[FileStatistics]) -> list[dict[Group, Group]]:
    """For each file, a map from its groups as they are written to the ones that are reported.

    Accuracy is a mean over paradigms, so these names change the score.
    """
    files_having = collections.defaultdict(set)
    for file in files:
        for paradigm, phenomenon in file.groups:
            if not paradigm:
                files_having[group_key(phenomenon)].add(file.source.paradigm)
    shared = {phenomenon for phenomenon, names in files_having.items() if len(names) > 1}
    filled = [{group: _filled_in(group, file, shared) for group in file.groups} for file in files]

    paradigm_sizes, phenomenon_sizes = collections.Counter[str](), collections.Counter[str]()
    for file, groups in zip(files, filled, strict=True):
        for written, (paradigm, phenomenon) in groups.items():
            paradigm_sizes[paradigm] += file.groups[written]
            phenomenon_sizes[phenomenon] += file.groups[written]
    paradigms, phenomena = usual_spellings(paradigm_sizes), usual_spellings(phenomenon_sizes)
    return [
        {written: (paradigms[group[0]], phenomena[group[1]]) for written, group in groups.items()}
        for groups in filled
    ]


def _filled_in(group: Group, file: FileStatistics, shared_phenomena: set[str]) -> Group:
    paradigm, phenomenon = group
    file_name = file.source.paradigm
    if not paradigm and phenomenon and group_key(phenomenon) in shared_phenomena:
        # Files that share a phenomenon are its paradigms, as in TurBLiMP.
        alone = len({group_key(name) for _, name in file.groups}) == 1
        paradigm = file_name if alone else f"{file_name}/{phenomenon}"
    paradigm = paradigm or phenomenon or file_name
    phenomenon = phenomenon or file.source.phenomenon or paradigm
    return paradigm, _BLIMP_PHENOMENA.get(phenomenon, phenomenon)
