"""Telling a table that was saved under a text file's name from prose."""

import csv
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from syntaxjax.corpus.readers.files import KEEP_THE_TEXT, read_lines
from syntaxjax.corpus.scripts import is_unspaced
from syntaxjax.errors import UserError

_LINES_READ, _ROWS_COMPARED, _CHARACTERS_READ = 1000, 20, 10_000
_TEXT_COLUMN = re.compile(r"text|sentences?|utterances?|words?", re.IGNORECASE)
_COLUMN_NAME = re.compile(r"[\w.#-]*")
_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}\b)")
_QUOTED_CELL = re.compile(r'"([^"]|"")*"')


def refuse_table(path: Path, encoding: str) -> None:
    """Its header, numbers and quotes would be read as words. Its first lines tell."""
    written = (
        (n, line[:_CHARACTERS_READ]) for n, line in read_lines(path, encoding) if line.strip()
    )
    first = dict(itertools.islice(written, _LINES_READ))
    numbers, lines = list(first), list(first.values())
    if len(lines) < 2:
        return
    for start in (0, 1) if len(lines) > 3 else (0,):  # a title may stand above it
        rows = lines[start : start + _ROWS_COMPARED]
        has_header = start == 0 and _is_header(rows[0])
        if has_header or _has_tabs(rows) or _has_separators(rows) or _is_aligned(rows):
            raise UserError(
                f"{path}, line {numbers[start]}: this is a table, not plain text. {KEEP_THE_TEXT}, "
                "with no header."
            )
    if line := _first_quoted_cell(lines):
        raise UserError(
            f"{path}, line {numbers[lines.index(line)]}: this is a table's cell, not plain text: "
            "a spreadsheet added its quotes. Paste the column into a text editor, and save that."
        )


def _is_header(line: str) -> bool:
    names = [name.strip(' "') for name in re.split(r"[\t,;|]", line)]
    return all(map(_COLUMN_NAME.fullmatch, names)) and any(map(_TEXT_COLUMN.fullmatch, names))


def _has_tabs(lines: Sequence[str]) -> bool:
    """Transcripts put a tab after the speaker's label, and books before a paragraph."""
    rows = [line.split("\t") for line in lines]
    has_two_cells = any("\t" in line.strip() for line in lines)
    return _is_rectangle(rows) and has_two_cells and not any(row[0].endswith(":") for row in rows)


def _has_separators(lines: Sequence[str]) -> bool:
    """In prose, a space follows a comma, unless the script has no spaces."""
    for separator in ",;|":
        rows = list(csv.reader((_THOUSANDS.sub("", line) for line in lines), delimiter=separator))
        cells = [cell for row in rows for cell in row[1:]]
        if _is_rectangle(rows) and any(cells) and not any(cell.startswith(" ") for cell in cells):
            return _has_numbers(rows[1:]) or not any(map(is_unspaced, lines))
    return False


def _is_aligned(lines: Sequence[str]) -> bool:
    """Columns between spaces, under a header. R's has no name for the column of rows' numbers."""
    header, *rows = csv.reader(map(str.strip, lines), delimiter=" ", skipinitialspace=True)
    if len(rows) < 2 or not _is_rectangle(rows) or len(rows[0]) - len(header) not in (0, 1):
        return False
    are_names = all(re.fullmatch(r"[^\W\d]([\w.]*\w)?", name) for name in header)
    return len(header) > 1 and are_names and _has_numbers(rows)


def _is_rectangle(rows: Sequence[Sequence[str]]) -> bool:
    return len(rows) > 1 and len(set(map(len, rows))) == 1 and len(rows[0]) > 1


def _has_numbers(rows: Sequence[Sequence[str]]) -> bool:
    return any(all(map(_NUMBER.fullmatch, column)) for column in zip(*rows, strict=True))


def _first_quoted_cell(lines: Sequence[str]) -> str | None:
    """One column is saved with quotes around each cell that has a quote, or often a comma."""
    quoted = [line for line in lines if '"' in line]
    if not all(map(_QUOTED_CELL.fullmatch, quoted)):
        return None
    if doubled := [line for line in quoted if '""' in line[1:-1]]:
        return doubled[0]
    is_for_commas = quoted == [line for line in lines if "," in line] and len(quoted) < len(lines)
    return quoted[0] if len(quoted) > 1 and is_for_commas else None
