"""Source-target pairs, from tables and from CoNLL-2000's chunk tags."""

import collections
import itertools
import logging
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

from syntaxjax.corpus.readers import files
from syntaxjax.errors import UserError
from syntaxjax.eval_data.stray_rows import StrayRows
from syntaxjax.eval_data.tables import (
    NamedRows,
    RowSource,
    column_name,
    column_names,
    first_present,
    tidied,
    usual_spellings,
)
from syntaxjax.storage.paths import PathLike

log = logging.getLogger(__name__)

#: A file; or a DataFrame, dictionaries, (source, target) or (source, target, category).
SourceTargetRows: TypeAlias = (
    PathLike | NamedRows | Iterable[tuple[str, str]] | Iterable[tuple[str, str, str]]
)

_SOURCE, _TARGET = ("source", "src", "input"), ("target", "trg", "tgt", "output")
_CHUNK_TAG = re.compile(r"O|([BI])-(\S+)")
_HEADER_WORD = (
    r"id|idx|index|source|src|input|target|trg|tgt|output|text|sentence|question|answer|query|"
    r"label|category|utterance|logical|form|parse|original|translation|reference|summary|"
    r"english|german|french|spanish|chinese|en|de|fr|es|zh|ru|ja"
)
_COLUMN_NAME = re.compile(rf"(({_HEADER_WORD})_?)+\d?")
_ONE_WORD = re.compile(r"[A-Za-z][\w.]*\w|", re.ASCII)
_ID = re.compile(r"[\w.:-]*\d", re.ASCII)


class SourceTarget(NamedTuple):
    source: str
    target: str
    category: str = ""
    place: str = ""  # for messages


def shown(pair: SourceTarget) -> dict[str, str]:
    """A pair as the `first_item` of a summary."""
    cells = {"source": pair.source, "target": pair.target, "category": pair.category}
    return {name: value for name, value in cells.items() if value}


def pairs_of(table: RowSource, columns: Sequence[str] = ()) -> list[SourceTarget]:
    """A table with a header, or a TSV without one: source, target and optionally a category."""
    named = column_names(columns)
    if len(named) not in (0, 2, 3):
        raise UserError("--columns takes the source's, the target's and optionally a category's.")
    if table.path and not table.path.is_file():
        raise UserError(f"{table.path} is not a file. For a task's folder, add --task.")
    required: list[Sequence[str]] = [(name,) for name in named] or [_SOURCE, _TARGET]
    usual = [names[0] for names in required[:2]]
    category_column = named[2] if len(named) == 3 else "category"

    def is_header(present: Collection[str]) -> bool:
        return all(first_present(names, present) for names in required)

    may_lack_header = _is_tab_separated(table) and all(map(str.isdecimal, named))
    if may_lack_header and not table.find_header(_is_numbered_by_pandas if named else is_header):
        table.format, table.assumed_header = "TSV without a header", _assume_header(table, named)

    needs = "the columns " + " and ".join(names[0] for names in required)
    needs += "" if named else " (--columns names others)"
    pairs, strays = [], StrayRows(is_header=_names_source_and_target)
    for row in table.rows(is_header, needs, tuple_columns=[usual, [*usual, category_column]]):
        used = [first_present(names, row.cells) for names in required[:2]]
        source, target = (" ".join(tidied(row.text(column)).split()) for column in used)
        strays.see(row.place, [source, target])
        category = row.name(category_column)
        table.use(*used, category_column if category else "")
        pairs.append(SourceTarget(source, target, category, row.place))
    if not pairs:
        raise UserError(f"{table.name} has no rows.")
    strays.refuse_any()
    spellings = usual_spellings(collections.Counter(pair.category for pair in pairs))
    return [pair._replace(category=spellings[pair.category]) for pair in pairs]


def _is_tab_separated(table: RowSource) -> bool:
    """Under any name, such as McCoy's `question.train`."""
    if table.format == "TSV" or not table.is_plain_text:
        return table.format == "TSV"
    lines = [line for line in table.top_lines() if line.strip()]
    return 2 * sum("\t" in line for line in lines) > len(lines)


def _names_source_and_target(cells: Collection[str]) -> bool:
    return bool(first_present(_SOURCE, cells) and first_present(_TARGET, cells))


def _is_numbered_by_pandas(cells: Collection[str]) -> bool:
    names = [name for name in cells if name]
    return len(names) > 1 and names == [str(number) for number in range(len(names))]


def _assume_header(table: RowSource, numbers: Sequence[str]) -> Sequence[str]:
    """Names for the columns of a TSV that has no header, as COGS's files have none.

    They are source, target and category; or 1, 2, ... if `--columns` gives `numbers`.
    """
    lines = [line for line in table.top_lines() if line.strip()]
    if not lines:
        raise UserError(f"{table.name} has no rows.")
    top = [[cell.strip(' "') for cell in line.split("\t")] for line in lines]
    width = 1 + max(line.count("\t") for line in table.lines())
    if width == 1:
        raise UserError(f"{table.name} has no tabs, and no header with source and target. Add one.")
    if _starts_with_header(top):
        cause = f"{table.name} seems to start with a header: {', '.join(top[0])}."
        if not numbers:
            raise UserError(
                f"{cause} Name the source's and the target's columns with --columns. If the line "
                "is data, give their numbers, such as --columns 1,2."
            )
        log.warning("%s It is read as a row, since --columns has numbers and not names.", cause)
    if numbers:
        header = [str(number + 1) for number in range(width)]
        if absent := [number for number in numbers if number not in header]:
            raise UserError(
                f"{table.name} has no column {absent[0]}. --columns counts 1 to {width}."
            )
        return header
    if all(map(_starts_with_id, top)):
        raise UserError(
            f"{table.name} has no header, and its first column looks like ids. Give the source's "
            "and the target's columns by number, such as --columns 2,3."
        )
    if all(map(_starts_with_category, top)):
        raise UserError(
            f"{table.name} has no header, and its first column looks like categories. Give the "
            "source's, the target's and the category's columns by number, such as --columns 3,2,1."
        )
    if len(list(filter(None, top[0]))) > 3:
        raise UserError(
            f"{table.name}, line 1: {len(top[0])} cells, and no header with source and target. "
            "Choose the columns with --columns, by name or by number, such as --columns 1,2."
        )
    return ("source", "target", "category")[:width]


def _starts_with_id(row: Sequence[str]) -> bool:
    return len(row) > 2 and bool(row[2] and _ID.fullmatch(row[0]))


def _starts_with_category(row: Sequence[str]) -> bool:
    """One word in the first cell, and a sentence in the third."""
    return len(row) > 2 and bool(_ONE_WORD.fullmatch(row[0]) and re.search(r" .*[.?!]$", row[2]))


def _starts_with_header(top: Sequence[Sequence[str]]) -> bool:
    first, *rows = top
    if len(first) < 2 or not rows:
        return False
    if sum(bool(_COLUMN_NAME.fullmatch(column_name(cell))) for cell in first[:3]) > 1:
        return True
    if all(map(_starts_with_id, rows)) and not _ID.fullmatch(first[0]):
        return True
    # Single words above sentences. A primitive of COGS is one word, but the same one twice.
    words = all(_ONE_WORD.fullmatch(cell) for cell in first) and first[0] != first[1]
    sentences = sum(any(" " in cell for cell in row) for row in rows)
    return words and 2 * sentences > len(rows)


def read_chunks(path: Path, encoding: str = "utf-8") -> list[SourceTarget]:
    """Lines of `word ... tag`, as `The ferry left` -> `( NP The ferry ) ( VP left )`."""
    pairs = []
    lines = files.read_lines(path, encoding)
    for blank, block in itertools.groupby(lines, key=lambda item: not item[1].strip()):
        if not blank:
            numbered = list(block)
            source = " ".join(line.split()[0] for _, line in numbered)
            target = " ".join(_bracketed(path, numbered))
            pairs.append(SourceTarget(source, target, place=f"{path}, line {numbered[0][0]}"))
    if not pairs:
        raise UserError(f"{path} has no sentences.")
    return pairs


def _bracketed(path: Path, lines: Iterable[tuple[int, str]]) -> Iterator[str]:
    """As in conlleval, an I- tag that continues no chunk of its type begins one."""
    inside = None
    for number, line in lines:
        word, *rest = line.split()
        if not rest or not (tag := _CHUNK_TAG.fullmatch(rest[-1].upper())):
            raise UserError(
                f"{path}, line {number}: expected a word first and B-TYPE, I-TYPE or O last."
            )
        if (tag[1], tag[2]) != ("I", inside):
            if inside:
                yield ")"
            if tag[2]:
                yield from ("(", tag[2])
        inside = tag[2]
        yield word
    if inside:
        yield ")"


def read_arities(path: PathLike | NamedRows, encoding: str = "utf-8") -> dict[str, int]:
    """A table with the columns symbol and arity."""
    arities: dict[str, int] = {}
    for row in RowSource(path, encoding, "the arities").rows_with("symbol", "arity"):
        symbol, arity = row.text("symbol"), row.text("arity")
        if not re.fullmatch(r"[0-9]{1,3}", arity):
            raise UserError(f"{row.place}: the arity {arity!r} is not a whole number.")
        if arities.setdefault(symbol, int(arity)) != int(arity):
            raise UserError(f"{row.place}: {symbol} already has another arity.")
    return arities
