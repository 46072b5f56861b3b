"""Telling a table that was saved under a text file's name from prose."""

import csv
import itertools
import re
import statistics
from collections.abc import Sequence
from pathlib import Path

from syntaxjax.corpus.readers.files import KEEP_THE_TEXT, read_lines
from syntaxjax.corpus.scripts import is_unspaced
from syntaxjax.errors import UserError

_LINES_READ, _ROWS_COMPARED, _CHARACTERS_READ = 1000, 20, 10_000
_MANY_QUOTED_LINES = 10
_TEXT_COLUMN = re.compile(r"text|sentences?|utterances?|words?|tokens?")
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
    comments = len(list(itertools.takewhile(lambda line: line.startswith("#"), lines[:-2])))
    # Comments or a title may stand above it.
    for start in (comments, comments + 1) if len(lines) > comments + 3 else (comments,):
        rows = lines[start : start + _ROWS_COMPARED]
        is_one_column = start == comments and _is_named_column(rows)
        tests = _has_header, _has_tabs, _has_separators, _is_aligned
        if is_one_column or any(test(rows) for test in tests):
            raise UserError(
                f"{path}, line {numbers[start]}: this is a table, not plain text. {KEEP_THE_TEXT}, "
                "with no header."
            )
    if line := _first_quoted_cell(lines):
        raise UserError(
            f"{path}, line {numbers[lines.index(line)]}: this is a table's cell, not plain text: "
            "a spreadsheet added its quotes. Paste the column into a text editor, and save that."
        )


def _is_named_column(lines: Sequence[str]) -> bool:
    """With a capital, "Text" or "Words" is a title, unless single words follow."""
    name = lines[0].strip(' "')
    if not _TEXT_COLUMN.fullmatch(name.lower()):
        return False
    return name.islower() or name.lower() in ("sentence", "utterance") or _are_tokens(lines)


def _has_header(lines: Sequence[str]) -> bool:
    """Distinct names, over rows that mostly have as many cells."""
    for separator in "\t,;|":
        cells = (next(csv.reader([line], delimiter=separator)) for line in lines)
        header, *rows = ([cell.strip(' "') for cell in row] for row in cells)
        names = [name.lower() for name in header]
        are_names = len(set(names)) == len(names) > 1 and all(map(_COLUMN_NAME.fullmatch, names))
        full = [row for row in rows if len(row) == len(names)]
        if are_names and 2 * len(full) >= len(rows):
            # A line of prose, such as "Yes, sir", can look like names too.
            names_text = any(map(_TEXT_COLUMN.fullmatch, names))
            is_over_numbers = len(full) > 1 and _has_numbers(full)
            if names_text or is_over_numbers or (separator == "\t" and lines[0].islower()):
                return True
    return False


def _has_tabs(lines: Sequence[str]) -> bool:
    """A column of numbers or single tokens, other than the speakers' labels of a transcript."""
    rows = [line.split("\t") for line in lines if "\t" in line.strip()]
    width = statistics.mode(map(len, rows)) if rows else 0
    rows = [row for row in rows if len(row) == width]
    if len(rows) <= max(1, len(lines) / 2) or any(row[0].endswith(":") for row in rows):
        return False
    columns = list(zip(*rows, strict=True))
    if all(label.lstrip("*[(<")[:1].isupper() for label in columns[0]):
        del columns[0]
    return any(_are_tokens(column) or all(map(_NUMBER.fullmatch, column[1:])) for column in columns)


def _are_tokens(cells: Sequence[str]) -> bool:
    return all(len(cell.split()) == 1 and not is_unspaced(cell) for cell in cells)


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
    # A few lines of dialogue can look so by chance.
    return quoted[0] if is_for_commas and len(set(quoted)) >= _MANY_QUOTED_LINES else None
