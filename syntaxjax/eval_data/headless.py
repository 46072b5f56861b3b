"""A TSV of sources and targets that has no header, as COGS's files have none."""

import logging
import re
from collections.abc import Iterator, Sequence

from syntaxjax.errors import UserError
from syntaxjax.eval_data import tables
from syntaxjax.eval_data.rows import RowSource

log = logging.getLogger(__name__)

_COLUMNS = ("source", "target", "category")
_HEADER_WORD = (
    r"id|idx|index|source|src|input|target|trg|tgt|output|text|sentence|question|answer|query|"
    r"label|category|utterance|logical|form|parse|original|translation|reference|summary|"
    r"english|german|french|spanish|chinese|en|de|fr|es|zh|ru|ja"
)
_COLUMN_NAME = re.compile(rf"(({_HEADER_WORD})_?)+\d?")
_ONE_WORD = re.compile(r"[A-Za-z][\w.]*\w|", re.ASCII)
_ID = re.compile(r"[\w.:-]*\d", re.ASCII)


def read_records(table: RowSource, numbers: Sequence[str]) -> Iterator[tables.Record]:
    """Source, target and category; or, given the `numbers` of columns, columns named 1, 2, ..."""
    assert table.path is not None
    lines = [line for line in tables.top_lines(table.path, table.encoding) if line.strip()]
    top = [[cell.strip(' "') for cell in line.split("\t")] for line in lines]
    if len(top) > 1 and len(top[0]) > 1 and _is_header(top[0], top[1:]):
        cause = f"{table.name} seems to start with a header: {', '.join(top[0])}."
        if not numbers:
            raise UserError(
                f"{cause} Name the source's and the target's columns with --columns. If the line "
                "is data, give their numbers, such as --columns 1,2."
            )
        log.warning("%s It is read as a row, since --columns has numbers and not names.", cause)
    if not numbers and top and _starts_with_ids(top):
        raise UserError(
            f"{table.name} has no header, and its first column looks like ids. Give the source's "
            "and the target's columns by number, such as --columns 2,3."
        )
    if not numbers and _starts_with_categories(top):
        raise UserError(
            f"{table.name} has no header, and its first column looks like categories. Give the "
            "source's, the target's and the category's columns by number, such as --columns 3,2,1."
        )
    if not numbers and top and len(list(filter(None, top[0]))) > len(_COLUMNS):
        raise UserError(
            f"{table.name}, line 1: {len(top[0])} cells, and no header with source and target. "
            "Choose the columns with --columns, by name or by number, such as --columns 1,2."
        )
    width = max(map(len, top), default=1)
    header: Sequence[str] = _COLUMNS
    if numbers:
        header = [str(number + 1) for number in range(width)]
        if absent := [number for number in numbers if number not in header]:
            raise UserError(
                f"{table.name} has no column {absent[0]}. --columns counts 1 to {width}."
            )
    table.columns |= dict.fromkeys(header[:width])
    return tables.read_headless_tsv(table.path, header, table.encoding)


def _starts_with_ids(rows: Sequence[Sequence[str]]) -> bool:
    return all(len(row) > 2 and row[2] and _ID.fullmatch(row[0]) for row in rows)


def _starts_with_categories(rows: Sequence[Sequence[str]]) -> bool:
    """One word in each first cell, and a sentence in each third."""
    return bool(rows) and all(
        len(row) > 2 and _ONE_WORD.fullmatch(row[0]) and re.search(r" .*[.?!]$", row[2])
        for row in rows
    )


def _is_header(first: Sequence[str], rows: Sequence[Sequence[str]]) -> bool:
    if sum(bool(_COLUMN_NAME.fullmatch(tables.column_name(cell))) for cell in first[:3]) > 1:
        return True
    if _starts_with_ids(rows) and not _ID.fullmatch(first[0]):
        return True
    # Single words above sentences. A primitive of COGS is one word, but the same one twice.
    words = all(_ONE_WORD.fullmatch(cell) for cell in first) and first[0] != first[1]
    sentences = sum(any(" " in cell for cell in row) for row in rows)
    return words and 2 * sentences > len(rows)
