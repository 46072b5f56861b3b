"""What one pass over each file of pairs shows: its faults, its copies and its groups."""

import array
import collections
import hashlib
import json
import logging
import pickle
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from syntaxjax.corpus.scripts import is_unspaced
from syntaxjax.errors import UserError, abridged
from syntaxjax.eval_data.minimal_pairs.formats import (
    JUDGEMENT,
    MinimalPair,
    PairSource,
)
from syntaxjax.eval_data.stray_rows import StrayRows, is_number
from syntaxjax.eval_data.tables import (
    first_present,
    group_key,
    is_missing,
    usual_spellings,
)

log = logging.getLogger(__name__)

_CONTROL = re.compile(r"[\x00-\x1f\u200e\u200f]")
# What file managers add to a copy's name, in a `group_key`.
_COPY = re.compile(r"^copy_of_|(_copy(_\d+)?|_?\(\d+\))+$")
# What the Hugging Face Hub adds to the name of each part of one table.
_SHARD = re.compile(r"-\d+-of-\d+.*")
_CONTEXT_COLUMNS = ("sentence", "context", "prefix", "prompt")
_FIGURE = re.compile(r"\W*\d[\W\d]*")  # such as 85 % or 17/20
# BLiMP's paper counts its two s-selection paradigms under argument structure.
_BLIMP_PHENOMENA = {"s-selection": "argument_structure"}
_PACKED_AT_ONCE = 100

#: A paradigm and a phenomenon.
Group = tuple[str, str]


class PackedPairs:
    """A list of pairs that is kept compressed, in about a tenth of the memory."""

    def __init__(self) -> None:
        self._packed: list[bytes] = []
        self._rest: list[tuple[object, ...]] = []

    def append(self, pair: MinimalPair) -> None:
        self._rest.append(tuple(pair))
        if len(self._rest) == _PACKED_AT_ONCE:
            self._packed.append(zlib.compress(pickle.dumps(self._rest), level=1))
            self._rest = []

    def __iter__(self) -> Iterator[MinimalPair]:
        for packed in self._packed:
            yield from map(MinimalPair._make, pickle.loads(zlib.decompress(packed)))
        yield from map(MinimalPair._make, self._rest)


class FileStatistics:
    """Counts the pairs of one source, and refuses it if they are not pairs."""

    def __init__(self, source: PairSource, limit: int | None) -> None:
        self.source = source
        self.groups = collections.Counter[Group]()
        #: A number for each pair's two sentences, by which files are compared.
        self.contents = array.array("q")
        #: All of them, or with a limit the first of each group. The source is read only once.
        self.pairs = PackedPairs()
        #: The place of the first pair of which only one sentence has a control character.
        self.uneven_control = ""
        judgements, strays = collections.Counter[str](), StrayRows(source.is_header)
        blank: dict[str, list[str]] = {"paradigm": [], "phenomenon": []}
        self._digest = 0
        single_words, no_sentence = 0, ""
        for pair in source.pairs():
            group, texts = (pair.paradigm, pair.phenomenon), (pair.good, pair.bad)
            self.groups[group] += 1
            self.contents.append(hash(f"{pair.good}\0{pair.bad}"))
            if not limit or self.groups[group] <= limit:
                self.pairs.append(pair)
            if not limit:
                self._digest += pair_digest(pair, self._usual_paradigm(group))
            strays.see(pair.place, texts)
            if not self.uneven_control and _has_uneven_control(*texts):
                self.uneven_control = pair.place
            figure = next(filter(_FIGURE.fullmatch, texts), "")
            if figure and any(text[:1].isalpha() for text in texts):
                no_sentence = no_sentence or f"{pair.place}: {figure!r}"
            if words := [text for text in texts if " " not in text]:
                judgements["good"] += bool(JUDGEMENT.fullmatch(pair.good))
                judgements["bad"] += bool(JUDGEMENT.fullmatch(pair.bad))
                has_sentence = len(words) == 1 or any(map(is_unspaced, texts))
                single_words += not has_sentence
                if has_sentence and (gaps := [w for w in words if is_missing(w) or is_number(w)]):
                    no_sentence = no_sentence or f"{pair.place}: {gaps[0]!r}"
            if not all(group):
                for places, name in zip(blank.values(), group, strict=True):
                    if not name and len(places) < 5:
                        places.append(pair.place.rpartition(", ")[2])
        self.repeated = len(self.contents) - len(np.unique(self.contents))
        name = source.rows.name
        if 2 * max(judgements.values(), default=0) > len(self.contents):
            raise UserError(
                f"{name} has judgements or numbers where the good and bad sentences should be. "
                "Put each pair's two sentences in one row, and name their columns with --columns."
            )
        strays.refuse_any()
        if no_sentence:
            raise UserError(f"{no_sentence} is no sentence. Fill it in, or remove the row.")
        unused = source.rows.columns.keys() - source.rows.columns_used
        context = first_present(_CONTEXT_COLUMNS, unused)
        if context and 2 * single_words > len(self.contents):
            raise UserError(
                f"{name} has single words for its good and bad sentences, and a column {context}. "
                "To score them after it, name the columns prefix, continuation_good and "
                "continuation_bad. To score them alone, remove it."
            )
        for index, (column, places) in enumerate(blank.items()):
            count = sum(size for group, size in self.groups.items() if not group[index])
            if 0 < count < len(self.contents):
                raise UserError(
                    f"{name}: the {column} is blank in {count} of "
                    f"{len(self.contents)} pairs, starting with {', '.join(places)}. This usually "
                    "means that the spreadsheet had merged cells. Fill in every row; NA and null "
                    "count as blank."
                )

    @property
    def named_paradigms(self) -> set[str]:
        return {group_key(paradigm) for paradigm, _ in self.groups if paradigm}

    def digest(self, names: Mapping[Group, Group]) -> int:
        """Of all its pairs, with these names. They are hashed again only if those are unusual."""
        if all(names[group][0] == self._usual_paradigm(group) for group in self.groups):
            return self._digest
        return sum(pair_digest(x, names[x.paradigm, x.phenomenon][0]) for x in self.pairs)

    def _usual_paradigm(self, group: Group) -> str:
        return group[0] or group[1] or self.source.paradigm


def _has_uneven_control(good: str, bad: str) -> bool:
    """It may be the contrast, and may be a slip that changes a score."""
    is_printable = good.isprintable() and bad.isprintable()  # which is quicker to test
    return not is_printable and bool(_CONTROL.search(good)) != bool(_CONTROL.search(bad))


def without_copies(statistics: Sequence[FileStatistics]) -> list[FileStatistics]:
    """Leaves out a file that is a copy of an earlier one.

    One that mostly is would count the same pairs twice, so it must be another paradigm.
    """
    originals: dict[tuple[frozenset[Group], int], FileStatistics] = {}
    copies, overlapping = [], []
    first_seen_in: dict[int, FileStatistics] = {}
    # "pairs (1).csv" is listed before "pairs.csv", but is the copy.
    by_age = sorted(
        statistics, key=lambda file: bool(_COPY.search(group_key(file.source.paradigm)))
    )
    for file in by_age:
        name = file.source.rows.name
        # Without groups of its own, a file under another name is another paradigm.
        own_name = _COPY.sub("", group_key(file.source.paradigm))
        groups = frozenset(
            (group_key(paradigm or phenomenon) or own_name, phenomenon)
            for paradigm, phenomenon in file.groups
        )
        original = originals.setdefault((groups, sum(file.contents)), file)
        earlier = [first_seen_in[key] for key in file.contents if key in first_seen_in]
        if original is not file and earlier:
            copies.append(f"{name} repeats {original.source.rows.name}")
        elif 2 * len(earlier) > len(file.contents):
            overlap = f"{name} repeats {len(earlier)} pairs, first of {earlier[0].source.rows.name}"
            if file.named_paradigms & earlier[0].named_paradigms:
                raise UserError(f"{overlap}, in the same paradigm. Name only one of the files.")
            overlapping.append(overlap)
        if file is not by_age[-1]:  # so one long file needs no table of its pairs
            first_seen_in |= dict.fromkeys(file.contents, file)
    if copies:
        log.warning("%s. Each copy is left out.", abridged(copies, 2))
    if overlapping:
        log.warning(
            "%s. Each file is another paradigm, and those pairs count in both.",
            abridged(overlapping, 2),
        )
    kept = set(originals.values())
    return [file for file in statistics if file in kept]


def warn_of_doubts(statistics: Sequence[FileStatistics], order: str | None) -> None:
    if order and not any(file.source.order == order for file in statistics):
        log.warning("--order has no effect: the data says which sentence is the good one.")
    if place := next((file.uneven_control for file in statistics if file.uneven_control), ""):
        log.warning(
            "%s: only one sentence of the pair has a tab, a line break or a control character. It "
            "is scored as it is written.",
            place,
        )


def name_groups(statistics: Sequence[FileStatistics]) -> list[dict[Group, Group]]:
    """For each file, a map from its groups as they are written to the ones that are reported.

    Accuracy is a mean over paradigms, so these names change the score.
    """
    files_having = collections.defaultdict(set)
    for file in statistics:
        for paradigm, phenomenon in file.groups:
            if not paradigm:
                files_having[group_key(phenomenon)].add(file.source.paradigm)
    shared = {phenomenon for phenomenon, names in files_having.items() if len(names) > 1}
    named_by_file = _files_sharing_a_paradigm(statistics)
    filled = [_filled_in(file, shared, file in named_by_file) for file in statistics]

    paradigm_sizes, phenomenon_sizes = collections.Counter[str](), collections.Counter[str]()
    for file, groups in zip(statistics, filled, strict=True):
        for written, (paradigm, phenomenon) in groups.items():
            paradigm_sizes[paradigm] += file.groups[written]
            phenomenon_sizes[phenomenon] += file.groups[written]
    paradigms, phenomena = usual_spellings(paradigm_sizes), usual_spellings(phenomenon_sizes)
    return [
        {written: (paradigms[group[0]], phenomena[group[1]]) for written, group in groups.items()}
        for groups in filled
    ]


def _files_sharing_a_paradigm(statistics: Sequence[FileStatistics]) -> set[FileStatistics]:
    """Files that each hold one paradigm, of the same name, are a paradigm each, as in SLING."""
    by_paradigm = collections.defaultdict(list)
    for file in statistics:
        keys = {group_key(paradigm) for paradigm, _ in file.groups}
        if len(keys) == 1 and all(keys) and file.source.rows.path:
            by_paradigm[keys.pop()].append(file)
    sharing = set()
    for paradigm, holders in by_paradigm.items():
        names = [file.source.paradigm for file in holders]
        if len({_SHARD.sub("", name) for name in names}) > 1:
            sharing.update(holders)
            is_sling = all("pair_id" in file.source.rows.columns for file in holders)
            log.log(
                logging.INFO if is_sling else logging.WARNING,
                "%s all name the paradigm %s, and each file counts as a paradigm. To count them as "
                "one, join the files.",
                abridged(names, 3),
                paradigm,
            )
    return sharing


def _filled_in(
    file: FileStatistics, shared_phenomena: set[str], is_named_by_file: bool
) -> dict[Group, Group]:
    file_name, groups = file.source.paradigm, {}
    has_one_phenomenon = len({group_key(name) for _, name in file.groups}) == 1
    for written in file.groups:
        paradigm, phenomenon = written
        if not paradigm and phenomenon and group_key(phenomenon) in shared_phenomena:
            # Files that share a phenomenon are its paradigms, as in TurBLiMP.
            paradigm = file_name if has_one_phenomenon else f"{file_name}/{phenomenon}"
        paradigm = paradigm or phenomenon or file_name
        phenomenon = phenomenon or file.source.phenomenon or paradigm
        paradigm = file_name if is_named_by_file else paradigm
        groups[written] = paradigm, _BLIMP_PHENOMENA.get(phenomenon, phenomenon)
    return groups


def pair_digest(pair: MinimalPair, paradigm: str = "") -> int:
    prefixes = pair.prefixes if any(pair.prefixes) else ()
    content = json.dumps([paradigm or pair.paradigm, pair.good, pair.bad, *prefixes]).encode()
    return int.from_bytes(hashlib.sha256(content).digest())
