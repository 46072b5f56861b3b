"""The formats of minimal pairs, and choosing the one that a source has.

A pair is one row in BLiMP, in the suites modelled on it and in a user's own tables. Zorro, SLING,
CLAMS and CLiMP have formats of their own.
"""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from syntaxjax.corpus.readers import files
from syntaxjax.corpus.scripts import is_unspaced
from syntaxjax.errors import UserError
from syntaxjax.eval_data.minimal_pairs.marks import without_marks
from syntaxjax.eval_data.minimal_pairs.suites import is_zorro, starts_as_zorro
from syntaxjax.eval_data.stray_rows import is_number
from syntaxjax.eval_data.tables import (
    RowData,
    RowSource,
    column_name,
    first_present,
    is_missing,
    tidied,
)

GOOD_FIRST, BAD_FIRST = "good_first", "bad_first"
ORDERS = (GOOD_FIRST, BAD_FIRST)

_NEEDS = "the columns sentence_good and sentence_bad (or good and bad; --columns names others)"
_GOOD = ("sentence_good", "good_sentence", "good", "grammatical", "acceptable")
_BAD = ("sentence_bad", "bad_sentence", "bad", "ungrammatical", "unacceptable")
_PARADIGM = ("paradigm", "uid")
_PHENOMENON = ("linguistics_term", "phenomenon")
_MULTIBLIMP = ("sen", "wrong_sen")
# All three are needed: in error correction, the source sentence is the bad one.
_RUBLIMP = ("source_sentence", "target_sentence", "pid")
_MARVIN_LINZEN = ("grammatical", "ungrammatical", "test_case")
_EWOK = ("target1", "target1", "context1", "context2")  # as BabyLM's pipeline scores it
#: The good and the bad continuation, and the prefix of each.
_CONTINUATIONS = (
    _EWOK,
    ("property_phrase", "property_phrase", "prefix_acceptable", "prefix_unacceptable"),  # COMPS
    ("continuation_good", "continuation_bad", "prefix_good", "prefix_bad"),
    ("continuation_good", "continuation_bad", "prefix", "prefix"),
    ("continuation", "continuation", "prefix_good", "prefix_bad"),
)

SLING_SEPARATOR = "@@@"
_CLAMS_LINE = re.compile(r'"?(true|false)"? *([\t,;|])(.*)', re.IGNORECASE)
#: The one file of CLiMP that has neither a header nor judgements.
CLIMP_BA = "ba_construction_1000"
_CLIMP_COLUMNS = ("0", "1", "2", "3")
# What may stand between two sentences on one line.
_BETWEEN_SENTENCES = re.compile(r"\||@@|##|[=-]>| / |[.?!\u3002]\"?[,;]")
_CONTEXT_COLUMN = re.compile(
    r"sentence|((good|bad)_)?(context|prefix|prompt|preamble)(_good|_bad|_?\d)?"
)
JUDGEMENT = re.compile(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?%?|true|false|yes|no|[ynx*?-]", re.IGNORECASE)
_ENCLOSED = re.compile(r'"([^"]|"")*"')


class MinimalPair(NamedTuple):
    """A format's reader leaves the paradigm and the phenomenon empty if the file names none."""

    good: str
    bad: str
    paradigm: str
    phenomenon: str
    place: str
    #: The characters of the good and of the bad sentence that are a prefix, and are not scored.
    prefixes: tuple[int, int] = (0, 0)

    def as_row(self) -> dict[str, str]:
        """In the columns from which it would be read again."""
        groups = {"paradigm": self.paradigm, "phenomenon": self.phenomenon}
        if not any(self.prefixes):
            return {"sentence_good": self.good, "sentence_bad": self.bad, **groups}
        row: dict[str, str] = {}
        for side, text, size in zip(("good", "bad"), self[:2], self.prefixes, strict=True):
            row |= {f"prefix_{side}": text[:size], f"continuation_{side}": text[size:].lstrip()}
        return row | groups


class PairSource:
    """One file, one TFDS config, or the rows in memory."""

    def __init__(
        self, data: RowData, encoding: str, order: str | None, named_columns: Sequence[str]
    ) -> None:
        self.rows = RowSource(data, encoding, name="pairs")
        #: What stands in for a paradigm and a phenomenon that the rows do not name.
        self.paradigm = files.stem(self.rows.path) if self.rows.path else self.rows.name
        self.phenomenon = ""
        #: None where the data itself says which sentence is the good one.
        self.order = (order or GOOD_FIRST) if self.rows.has_tuples else None
        self._named_columns = named_columns
        self._read: Callable[[RowSource], Iterator[MinimalPair]]
        self._read = functools.partial(read_table, named=named_columns, order=order)
        is_table = named_columns or not self.rows.is_plain_text
        if not (is_table or self.rows.find_header(is_header)):
            self._choose_line_format(order)

    def pairs(self) -> Iterator[MinimalPair]:
        return map(_as_scored, self._read(self.rows))

    def is_header(self, cells: Collection[str]) -> bool:
        return is_header(cells) or is_header(cells, self._named_columns[:2])

    def _choose_line_format(self, order: str | None) -> None:
        top = [line.strip(" ") for line in self.rows.top_lines()]
        if self.rows.find_header(is_climp_header):
            self.rows.format, self._read = "CLiMP", read_climp
        elif self.paradigm == CLIMP_BA:
            self.rows.format, self.order = "CLiMP", order or GOOD_FIRST
            self._read = functools.partial(read_climp_ba, order=self.order)
        elif any(SLING_SEPARATOR in line for line in top):
            self.rows.format, self.order = "SLING", order or GOOD_FIRST
            self._read = functools.partial(read_sling, order=self.order)
            first = next(line for line in top if SLING_SEPARATOR in line)
            if is_header([column_name(part) for part in first.split(SLING_SEPARATOR)]):
                self.order = None
        elif is_clams(top):
            self.rows.format, self._read = "CLAMS", read_clams
        elif files.extension(Path(self.rows.name)) == ".txt":
            lines = [line for _, line in itertools.islice(_filled_lines(self.rows), 100)]
            self.rows.format, self.order = "alternating lines", order
            if is_zorro(self.paradigm, lines):
                # An --order for the user's own files must not turn the published ones round.
                self.rows.format = "Zorro"
                self.order = BAD_FIRST if starts_as_zorro(lines) else order or BAD_FIRST
            self.phenomenon = self.paradigm.rpartition("-")[0]
            self._read = functools.partial(read_alternating, order=self.order)


def _as_scored(pair: MinimalPair) -> MinimalPair:
    """Tidied and without a linguist's marks, unless the two differ in no more."""
    if any(pair.prefixes):
        return pair
    good, bad = without_marks(tidied(pair.good), tidied(pair.bad), pair.place)
    is_unchanged = good == pair.good and bad == pair.bad
    return pair if is_unchanged or good == bad else pair._replace(good=good, bad=bad)


class _Columns(NamedTuple):
    good: str
    bad: str
    paradigm: str = ""
    phenomenon: str = ""
    good_prefix: str = ""
    bad_prefix: str = ""
    contexts: tuple[str, ...] = ()  # unused, but their text may belong before the sentences


class _JudgedSentence(NamedTuple):
    sentence: str
    is_good: bool
    place: str
    paradigm: str = ""
    phenomenon: str = ""


@functools.lru_cache(maxsize=64)
def _choose_columns(present: tuple[str, ...], named: tuple[str, ...]) -> _Columns | None:
    good, bad = first_present(_GOOD, present), first_present(_BAD, present)
    paradigm, phenomenon = first_present(_PARADIGM, present), first_present(_PHENOMENON, present)
    if named:
        options = [named]
    elif good and bad:
        options = [(good, bad)] if paradigm or phenomenon else [_MARVIN_LINZEN, (good, bad)]
    else:
        options = [_MULTIBLIMP, _RUBLIMP, *_CONTINUATIONS]
    names = next((names for names in options if set(names) <= set(present)), None)
    if names is None:
        return None
    if names in _CONTINUATIONS and not named:
        if names == _EWOK:
            paradigm = paradigm or first_present(["domain"], present)
        return _Columns(names[0], names[1], paradigm, phenomenon, names[2], names[3])
    paradigm = names[2] if len(names) > 2 else paradigm
    phenomenon = names[3] if len(names) > 3 else phenomenon
    columns = _Columns(names[0], names[1], paradigm, phenomenon)
    if names in (_MULTIBLIMP, _RUBLIMP):
        return columns
    contexts = (name for name in present if _CONTEXT_COLUMN.fullmatch(name) and name not in names)
    return columns._replace(contexts=tuple(contexts))


def is_header(present: Collection[str], named: Sequence[str] = ()) -> bool:
    return _choose_columns(tuple(present), tuple(named)) is not None


def read_table(source: RowSource, named: Sequence[str], order: str | None) -> Iterator[MinimalPair]:
    """One pair in each row. `named` is `--columns`. `order` matters to tuples only."""
    sentences = ("bad", "good") if order == BAD_FIRST else ("good", "bad")
    tuple_columns = [sentences, (*sentences, "paradigm"), (*sentences, "paradigm", "phenomenon")]
    needs = f"the columns {', '.join(named)}" if named else _NEEDS
    for row in source.rows(lambda present: is_header(present, named), needs, tuple_columns):
        columns = _choose_columns(tuple(row.cells), tuple(named))
        assert columns is not None
        source.use(*columns[:-1])
        good, bad = row.text(columns.good), row.text(columns.bad)
        paradigm = row.name(columns.paradigm) if columns.paradigm else ""
        phenomenon = row.name(columns.phenomenon) if columns.phenomenon else ""
        if columns[:3] == _MARVIN_LINZEN:
            # As in simple_agrmt--sing_MS_MV--0: the construction, its number and an index.
            paradigm = paradigm.partition("--")[0]
        prefixes = 0, 0
        if columns.good_prefix:
            parts = good, bad, row.text(columns.good_prefix), row.text(columns.bad_prefix)
            if "NA" in parts or any(part[0] == "#" and is_missing(part) for part in parts):
                raise UserError(f"{row.place}: NA or the like stands for a text. Fill it in.")
            good, bad, good_prefix, bad_prefix = _parts_as_scored(parts, row.place)
            good, bad = _joined(good_prefix, good), _joined(bad_prefix, bad)
            prefixes = len(good_prefix), len(bad_prefix)
        for column in columns.contexts:
            if _is_left_out(column, row.cells[column], good, bad):
                raise UserError(
                    f"{row.place}: the text in the column {column} is not part of the good and bad "
                    "sentences. To score them after it, name the columns prefix, continuation_good "
                    f"and continuation_bad. To score them alone, remove or rename {column}."
                )
        yield MinimalPair(good, bad, paradigm, phenomenon, row.place, prefixes)


def _parts_as_scored(parts: Sequence[str], place: str) -> Sequence[str]:
    """`_as_scored` for the good and the bad continuation, and then their prefixes."""
    good, bad, good_prefix, bad_prefix = (tidied(part) or part for part in parts)
    good_prefix, bad_prefix = without_marks(good_prefix, bad_prefix, place)
    if bad.startswith("*") or good.startswith("*"):  # a continuation may well start with ? or %
        good, bad = without_marks(good, bad, place)
    is_same = (good, good_prefix) == (bad, bad_prefix)
    return parts if is_same else (good, bad, good_prefix, bad_prefix)


def _is_left_out(column: str, cell: object, good: str, bad: str) -> bool:
    """Whether the cell holds a context that the sentences lack.

    Beside whole sentences it may instead name a condition, or be the sentence they were made from.
    """
    if not isinstance(cell, str) or is_missing(context := tidied(cell)) or is_number(context):
        return False
    if JUDGEMENT.fullmatch(good) and JUDGEMENT.fullmatch(bad):  # refused for that, later
        return False
    start, *sentences = (
        re.sub(r"\W", "", tidied(text).casefold()) for text in (context, good, bad)
    )
    if any(sentence.startswith(start) for sentence in sentences):
        return False
    is_whole = " " in good and not good[0].islower()
    is_name = " " not in context and not is_unspaced(context)
    return not (is_whole and (is_name or column == "sentence"))


def _joined(prefix: str, continuation: str) -> str:
    """With a space, unless the script has none or the continuation starts with punctuation."""
    touches = is_unspaced(prefix + continuation) or continuation[0] in ",.;:!?"
    return prefix + continuation if touches else f"{prefix} {continuation}"


def _filled_lines(source: RowSource) -> Iterator[tuple[str, str]]:
    """(place, line), without the lines that are empty or that are a spreadsheet's empty row."""
    for number, line in enumerate(source.lines(), 1):
        # Files that were joined with cat keep their byte-order marks.
        text = line.lstrip("\ufeff").strip()
        if text.strip(",;\t"):
            yield f"{source.name}, line {number}", text


def _ordered(first: str, second: str, order: str, place: str) -> MinimalPair:
    good, bad = (first, second) if order == GOOD_FIRST else (second, first)
    return MinimalPair(good, bad, "", "", place)


def _two_by_two(name: str, lines: list[tuple[str, str]], order: str) -> Iterator[MinimalPair]:
    if len(lines) % 2:
        raise UserError(
            f"{name} has an odd number of sentences, {len(lines)}. It should hold one sentence "
            "of each pair on one line, and its partner on the next."
        )
    for (place, first), (_, second) in zip(lines[::2], lines[1::2], strict=True):
        yield _ordered(first, second, order, place)


def read_alternating(source: RowSource, order: str | None) -> Iterator[MinimalPair]:
    """One sentence on each line and two lines to a pair, as in Zorro."""
    lines = list(_filled_lines(source))
    suspects = [place for place, line in lines if "\t" in line or SLING_SEPARATOR in line]
    if all(_BETWEEN_SENTENCES.search(line) for _, line in lines):
        suspects = [place for place, _ in lines]
    if suspects:
        raise UserError(
            f"{suspects[0]} looks like a table's row, not one sentence. Give the file a header "
            f"with {_NEEDS}."
        )
    if order is None and lines and not len(lines) % 2:
        raise UserError(
            f"{source.name} does not say which line of a pair is the good sentence. Add --order "
            "good_first or --order bad_first (Zorro's order). If the config key probes.pairs "
            "names the file, set probes.pairs_order instead."
        )
    if source.format != "Zorro":
        lines = _without_cell_quotes(lines)
        _require_in_step(lines)
    return _two_by_two(source.name, lines, order or GOOD_FIRST)


def _without_cell_quotes(lines: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """A spreadsheet that saves one column encloses each cell that has a comma or a quote."""
    if all(_ENCLOSED.fullmatch(line) for _, line in lines if '"' in line):
        return [(place, _only_cell(line, separator="\t")) for place, line in lines]
    return lines


def _require_in_step(lines: list[tuple[str, str]]) -> None:
    """After a title or a lost line, every pair would be made of halves of two others."""
    words = (set(line.lower().split()) for _, line in lines)
    shared = [2 * len(a & b) / (len(a) + len(b)) for a, b in itertools.pairwise(words)]
    for first in range(0, len(shared) - 3, 2):
        within, between = shared[first : first + 4 : 2], shared[first + 1 : first + 4 : 2]
        if min(between) >= 0.5 and 2 * max(within) <= min(between):
            raise UserError(
                f"{lines[first][0]}: from here, a line resembles the next pair's sentence and not "
                "its partner. Remove any title or note, or add the sentence that is missing."
            )


def read_sling(source: RowSource, order: str) -> Iterator[MinimalPair]:
    """SLING has the good sentence first. A header such as `bad@@@good` says otherwise."""
    for place, line in _filled_lines(source):
        sentences = [part.strip() for part in line.split(SLING_SEPARATOR)]
        if len(sentences) != 2 or not all(sentences):
            raise UserError(
                f"{place}: expected two sentences with {SLING_SEPARATOR} between them, as in "
                "SLING. Mend the line, or remove it."
            )
        if is_header(names := [column_name(part) for part in sentences]):
            order = BAD_FIRST if names[0] in (*_BAD, _MULTIBLIMP[1]) else GOOD_FIRST
        else:
            yield _ordered(sentences[0], sentences[1], order, place)


def is_clams(lines: Sequence[str]) -> bool:
    """Both judgements must occur, since a sentence too may begin with "True,"."""
    matches = (_CLAMS_LINE.fullmatch(line) for line in lines)
    return {match[1].lower() for match in matches if match} == {"true", "false"}


def read_clams(source: RowSource) -> Iterator[MinimalPair]:
    return _pair_up(_clams_sentence(place, line) for place, line in _filled_lines(source))


def _clams_sentence(place: str, line: str) -> _JudgedSentence:
    match = _CLAMS_LINE.fullmatch(line)
    if match and (sentence := _only_cell(match[3], separator=match[2])):
        return _JudgedSentence(sentence, is_good=match[1].lower() == "true", place=place)
    raise UserError(
        f"{place}: expected True or False, a tab and one sentence, as in CLAMS. Mend the line, "
        "or remove it."
    )


def _only_cell(text: str, separator: str) -> str:
    """Empty if there are several cells. Quotes are text, unless they enclose the whole cell."""
    text = text.strip(f" {separator}")
    if _ENCLOSED.fullmatch(text):
        return text[1:-1].replace('""', '"').strip()
    return "" if separator in text else text


def is_climp_header(present: Collection[str]) -> bool:
    """CLiMP's columns are numbered, after an index without a name."""
    names = [name for name in present if name not in ("", "unnamed:_0")]
    return tuple(names) == _CLIMP_COLUMNS


def read_climp(source: RowSource) -> Iterator[MinimalPair]:
    """Each row has a phenomenon, a paradigm, a sentence, and 1 if that is good or else 0."""
    sentences = []
    for row in source.rows(is_climp_header, "CLiMP's columns 0, 1, 2 and 3"):
        phenomenon, paradigm, text, mark = map(row.text, _CLIMP_COLUMNS)
        if not re.fullmatch(r"[01]([.,]0+)?", mark):
            raise UserError(f"{row.place}: CLiMP's last column holds 1 or 0, not {mark!r}.")
        sentences.append(_JudgedSentence(text, mark[0] == "1", row.place, paradigm, phenomenon))
    source.use(*_CLIMP_COLUMNS)
    pairs = list(_pair_up(sentences))
    if len({pair.paradigm for pair in pairs}) > 1:
        return iter(pairs)
    # Each published file is a paradigm, whether or not another file has the same name for it.
    return (pair._replace(paradigm="") for pair in pairs)


def read_climp_ba(source: RowSource, order: str) -> Iterator[MinimalPair]:
    lines = [(place, line.split(",")[-1]) for place, line in _filled_lines(source)]
    return _two_by_two(source.name, lines, order)


def _pair_up(rows: Iterable[_JudgedSentence]) -> Iterator[MinimalPair]:
    """Pairs each bad sentence with the good one above it, as CLAMS's authors do."""
    good, has_partner = None, True
    for row in rows:
        if row.is_good and not has_partner:
            break
        if row.is_good:
            good, has_partner = row, False
        elif good is None:
            raise UserError(
                f"{row.place}: a bad sentence comes before any good one. Put each good "
                "sentence above its bad partners."
            )
        else:
            has_partner = True
            yield MinimalPair(
                good.sentence, row.sentence, good.paradigm, good.phenomenon, good.place
            )
    if good is not None and not has_partner:
        raise UserError(
            f"{good.place}: no bad sentence follows this good one. Add it, or remove the line."
        )
