"""CSV and TSV files as records, the way that spreadsheets and GLUE save them."""

import csv
import functools
import io
import itertools
import math
import numbers
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from syntaxjax.corpus.readers import files, frames
from syntaxjax.errors import UserError

JSON_EXTENSIONS = (".jsonl", ".ndjson", ".json")
TABLE_EXTENSIONS = (".csv", ".tsv", *JSON_EXTENSIONS, frames.PARQUET_EXTENSION)
SEPARATORS = ("\t", ",", ";", "|")
_LINES_ABOVE_HEADER = 20
_LONGEST_HEADER = 100_000
# How R, pandas, databases and spreadsheets write a missing value. "None" is often a real class.
_MISSING = re.compile(r"|na|nan|<na>|#?n/a|#na|null|\\n|#(value!|ref!|name\?|div/0!|num!|null!)")

#: Where a record is, for messages, and its cells by `column_name`.
Record = tuple[str, dict[str, Any]]


@functools.lru_cache(maxsize=1024)
def column_name(spelling: str) -> str:
    """`sentence_good` for ` Sentence Good`."""
    return re.sub(r"[\s_-]+", "_", spelling.strip().lower())


def column_names(columns: Sequence[str]) -> list[str]:
    """The names in `--columns`, which may still be one string with commas."""
    spellings = columns.split(",") if isinstance(columns, str) and columns else columns
    names = [column_name(str(spelling)) for spelling in spellings]
    if len(set(names)) < len(names):
        raise UserError(f"--columns {','.join(names)} names a column twice.")
    return names


def group_key(name: str) -> str:
    """The same for names that differ in case, spaces, hyphens, Unicode form or a full stop."""
    return column_name(unicodedata.normalize("NFKC", name)).rstrip(".")


def usual_spellings(counts: Mapping[str, int]) -> dict[str, str]:
    """Maps the names that have one `group_key` to the commonest of them.

    >>> usual_spellings({"Wh island": 1, "wh-island": 9})
    {'Wh island': 'wh-island', 'wh-island': 'wh-island'}
    """
    rarest_first = sorted(counts, key=lambda name: (counts[name], name))
    commonest = {group_key(name): name for name in rarest_first}
    return {name: commonest[group_key(name)] for name in counts}


def first_present(names: Sequence[str], columns: Collection[str]) -> str | None:
    return next((name for name in names if name in columns), None)


def read_table(
    path: Path, is_header: Callable[[Collection[str]], bool], needs: str, encoding: str = "utf-8"
) -> Iterator[Record]:
    """The rows below the first line that `is_header` accepts. `needs` describes that line."""
    lines = [line for _, line in files.read_lines(path, encoding)]
    for above, separator in itertools.product(range(_LINES_ABOVE_HEADER), SEPARATORS):
        line = lines[above] if above < len(lines) else ""
        header = header_of(line, separator)
        if is_header(header):
            if repeated := sorted({name for name in header if name and header.count(name) > 1}):
                raise UserError(f"{path}, line {above + 1}: two columns are named {repeated[0]}.")
            quoted = line.lstrip().startswith('"')
            yield from _records(path, lines[above + 1 :], above + 1, header, separator, quoted)
            return
    start = next((line for line in lines if line.strip()), "")[:80]
    raise UserError(f"{path} has no header line with {needs}. It starts with {start!r}.")


def top_lines(path: Path, encoding: str) -> list[str]:
    """The lines among which a header may be."""
    top = itertools.islice(files.read_lines(path, encoding), _LINES_ABOVE_HEADER)
    return [line for _, line in top]


def has_header(lines: Sequence[str], is_header: Callable[[Collection[str]], bool]) -> bool:
    return any(is_header(header_of(line, each)) for line in lines for each in SEPARATORS)


def header_of(line: str, separator: str) -> list[str]:
    cells = csv.reader(
        [line[:_LONGEST_HEADER]], delimiter=separator, skipinitialspace=separator != "\t"
    )
    return list(map(column_name, next(cells, [])))


def read_headless_tsv(path: Path, header: Sequence[str], encoding: str) -> Iterator[Record]:
    lines = [line for _, line in files.read_lines(path, encoding)]
    return _records(path, lines, 0, header, "\t", quoted=False)


def _records(
    path: Path,
    lines: list[str],
    lines_before: int,
    header: Sequence[str],
    separator: str,
    quoted: bool,
) -> Iterator[Record]:
    literal = separator == "\t" and not (quoted or _has_csv_quoting(lines, len(header)))
    reader = csv.reader(
        io.StringIO("\n".join(lines)),
        delimiter=separator,
        quoting=csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL,
        skipinitialspace=separator != "\t",
        strict=True,
    )
    first_line = lines_before + 1
    try:
        for cells in reader:
            place, first_line = f"{path}, line {first_line}", lines_before + reader.line_num + 1
            if any(cell.strip() for cell in cells[len(header) :]):
                raise UserError(
                    f"{place}: {len(cells)} cells under {len(header)} columns. Put text that "
                    f"contains {separator!r} in double quotes."
                )
            if (
                cells
                and column_name(cells[0].lstrip("\ufeff")) == header[0]
                and [*map(column_name, cells[1:])] == [*header[1:]]
            ):
                raise UserError(f"{place} repeats the header. Remove it.")
            if any(cell.strip() for cell in cells):
                yield place, dict(zip(header, itertools.chain(cells, itertools.repeat(""))))  # noqa: B905
    except csv.Error as error:
        raise UserError(
            f"{path}, line {first_line}: {error}. Put a cell that contains quotes in double "
            "quotes, and double those inside it."
        ) from None


def _has_csv_quoting(lines: list[str], columns: int) -> bool:
    """Whether a TSV's quotes all enclose cells, as a spreadsheet's do. GLUE's are plain text."""
    one_row_a_line = all(line.count("\t") == columns - 1 for line in lines if line.strip())
    inside = r'[^"\t\n]' if one_row_a_line else r'[^"]'
    cell = rf'(?:"(?:{inside}|"")*+"|[^"\t\n]*+)'
    return re.fullmatch(rf"{cell}(?:[\t\n]{cell})*+", "\n".join(lines)) is not None


def is_empty(value: object) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and not math.isfinite(value))


def text_cell(record: Record, column: str) -> str:
    """A sentence. One that reads "NA" or "007" stays as it is."""
    place, cells = record
    value = cells.get(column)
    if is_empty(value):
        raise UserError(f"{place}: no text in {column}. Fill it in, or remove the row.")
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise UserError(
            f"{place}: {column} holds {value!r:.60}, which is not text. Write it as one string."
        )
    return str(value).strip()


def name_cell(record: Record, column: str) -> str:
    """The name of a class or a group, or nothing if it is missing in any usual spelling."""
    value = record[1].get(column)
    if is_empty(value):
        return ""
    name = str(value) if isinstance(value, bool | np.bool_) else text_cell(record, column)
    return "" if _MISSING.fullmatch(name.lower()) else name


def number_cell(record: Record, column: str) -> float:
    """NaN if it is missing in any usual spelling."""
    text = name_cell(record, column)
    try:
        return float(text or "nan")
    except ValueError:
        raise UserError(
            f"{record[0]}: {column} is {text!r:.40}, which is not a number. Write it as in 1234.5."
        ) from None
