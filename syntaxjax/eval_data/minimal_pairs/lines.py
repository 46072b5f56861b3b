"""Pairs in plain lines: Zorro, SLING, CLAMS and CLiMP."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from syntaxjax.corpus.readers import files
from syntaxjax.errors import UserError
from syntaxjax.eval_data import tables
from syntaxjax.eval_data.minimal_pairs import columns
from syntaxjax.eval_data.minimal_pairs.pair import GOOD_FIRST, Pair
from syntaxjax.eval_data.rows import RowSource

SLING_SEPARATOR = "@@@"
_CLAMS_LINE = re.compile(r'"?(true|false)"? *([\t,;|])(.*)', re.IGNORECASE)
#: The one file of CLiMP that has neither a header nor judgements.
CLIMP_BA = "ba_construction_1000"
_CLIMP_COLUMNS = ("0", "1", "2", "3")
# What may stand between two sentences on one line.
_BETWEEN_SENTENCES = re.compile(r"\||@@|##|[=-]>| / |[.?!\u3002]\"?[,;]")


class _Judged(NamedTuple):
    sentence: str
    is_good: bool
    place: str
    paradigm: str = ""
    phenomenon: str = ""


def _filled_lines(path: Path, encoding: str) -> Iterator[tuple[str, str]]:
    """(place, line), without the lines that are empty or that are a spreadsheet's empty row."""
    for number, line in files.read_lines(path, encoding):
        # Files that were joined with cat keep their byte-order marks.
        text = line.lstrip("\ufeff").strip()
        if text.strip(",;\t"):
            yield f"{path}, line {number}", text


def _ordered(first: str, second: str, order: str, place: str) -> Pair:
    good, bad = (first, second) if order == GOOD_FIRST else (second, first)
    return Pair(good, bad, "", "", place)


def _two_by_two(path: Path, lines: list[tuple[str, str]], order: str) -> Iterator[Pair]:
    if len(lines) % 2:
        raise UserError(
            f"{path} has an odd number of sentences, {len(lines)}. It should hold one sentence "
            "of each pair on one line, and its partner on the next."
        )
    for (place, first), (_, second) in zip(lines[::2], lines[1::2], strict=True):
        yield _ordered(first, second, order, place)


def read_alternating(path: Path, encoding: str, order: str) -> Iterator[Pair]:
    """One sentence on each line and two lines to a pair, as in Zorro."""
    lines = list(_filled_lines(path, encoding))
    suspects = [place for place, line in lines if "\t" in line or SLING_SEPARATOR in line]
    if all(_BETWEEN_SENTENCES.search(line) for _, line in lines):
        suspects = [place for place, _ in lines]
    if suspects:
        raise UserError(
            f"{suspects[0]} looks like a table's row, not one sentence. Give the file a header "
            f"with {columns.NEEDS}."
        )
    return _two_by_two(path, lines, order)


def read_sling(path: Path, encoding: str, order: str) -> Iterator[Pair]:
    for place, line in _filled_lines(path, encoding):
        sentences = [part.strip() for part in line.split(SLING_SEPARATOR)]
        if len(sentences) != 2 or not all(sentences):
            raise UserError(
                f"{place}: expected two sentences with {SLING_SEPARATOR} between them, as in "
                "SLING. Mend the line, or remove it."
            )
        if not columns.is_header([tables.column_name(part) for part in sentences]):
            yield _ordered(sentences[0], sentences[1], order, place)


def is_clams(lines: Sequence[str]) -> bool:
    """Both judgements must occur, since a sentence too may begin with "True,"."""
    matches = (_CLAMS_LINE.fullmatch(line) for line in lines)
    return {match[1].lower() for match in matches if match} == {"true", "false"}


def read_clams(path: Path, encoding: str) -> Iterator[Pair]:
    def judged() -> Iterator[_Judged]:
        for place, line in _filled_lines(path, encoding):
            match = _CLAMS_LINE.fullmatch(line)
            sentence = _only_cell(match[3], match[2]) if match else ""
            if not match or not sentence:
                raise UserError(
                    f"{place}: expected True or False, a tab and one sentence, as in CLAMS. "
                    "Mend the line, or remove it."
                )
            yield _Judged(sentence, match[1].lower() == "true", place)

    return _pair_up(judged())


def _only_cell(text: str, separator: str) -> str:
    """Empty if there are several cells. Quotes are text, unless they enclose the whole cell."""
    text = text.strip(f" {separator}")
    if re.fullmatch(r'"([^"]|"")*"', text):
        return text[1:-1].replace('""', '"').strip()
    return "" if separator in text else text


def is_climp_header(present: Collection[str]) -> bool:
    """CLiMP's columns are numbered, after an index without a name."""
    names = [name for name in present if name not in ("", "unnamed:_0")]
    return tuple(names) == _CLIMP_COLUMNS


def read_climp(source: RowSource) -> Iterator[Pair]:
    """Each row has a phenomenon, a paradigm, a sentence, and 1 if that is good or else 0."""

    def judged() -> Iterator[_Judged]:
        for record in source.records(is_climp_header, "CLiMP's columns 0, 1, 2 and 3"):
            phenomenon, paradigm, sentence, mark = (
                tables.text_cell(record, column) for column in _CLIMP_COLUMNS
            )
            if not re.fullmatch(r"[01]([.,]0+)?", mark):
                raise UserError(f"{record[0]}: CLiMP's last column holds 1 or 0, not {mark!r}.")
            yield _Judged(sentence, mark[0] == "1", record[0], paradigm, phenomenon)

    source.use(*_CLIMP_COLUMNS)
    pairs = list(_pair_up(judged()))
    if len({pair.paradigm for pair in pairs}) > 1:
        return iter(pairs)
    # Each published file is a paradigm, whether or not another file has the same name for it.
    return (pair._replace(paradigm="") for pair in pairs)


def read_climp_ba(path: Path, encoding: str) -> Iterator[Pair]:
    lines = [(place, line.split(",")[-1]) for place, line in _filled_lines(path, encoding)]
    return _two_by_two(path, lines, GOOD_FIRST)


def _pair_up(rows: Iterable[_Judged]) -> Iterator[Pair]:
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
            yield Pair(good.sentence, row.sentence, good.paradigm, good.phenomenon, good.place)
    if good is not None and not has_partner:
        raise UserError(
            f"{good.place}: no bad sentence follows this good one. Add it, or remove the line."
        )
