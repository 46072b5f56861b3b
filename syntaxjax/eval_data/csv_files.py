"""Splitting CSV and TSV files into cells, the way that spreadsheets and GLUE save them."""

import csv
import io
import re
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from syntaxjax.errors import UserError

SEPARATORS = ("\t", ",", ";", "|")
_LONGEST_HEADER = 100_000


class Header(NamedTuple):
    names: Sequence[str]
    line: int = 0  # from 1, or 0 if the file has no header line
    separator: str = "\t"
    quoted: bool = False


def possible_headers(lines: Sequence[str]) -> Iterator[Header]:
    """Each line under each separator. Each is split alone, since a title may have a lone quote."""
    for number, line in enumerate(lines, 1):
        for separator in SEPARATORS:
            (names,) = csv.reader(
                [line[:_LONGEST_HEADER]], delimiter=separator, skipinitialspace=separator != "\t"
            )
            yield Header(names, number, separator, quoted=line.lstrip().startswith('"'))


def is_below_a_table(header: Header, lines: Sequence[str]) -> bool:
    """Whether the lines above are a table with another header, so that this is a row of it.

    A title has fewer cells than the header, or commas that are followed by spaces, as in prose.
    """
    filled, separator = sum(bool(name.strip()) for name in header.names), header.separator
    is_spaced = f"{separator} " in lines[header.line - 1]
    rows = []
    for above in possible_headers(lines[: header.line - 1]):
        line = lines[above.line - 1]
        is_prose = not is_spaced and line.count(separator) == line.count(f"{separator} ")
        is_as_wide = sum(bool(name.strip()) for name in above.names) >= filled
        if above.separator == separator and is_as_wide and not is_prose:
            rows.append(above.line)
    # Notes such as "Author,Ann" have two cells too, but an empty line usually follows them.
    return bool(rows) if filled > 2 else rows[-2:] == [header.line - 2, header.line - 1]


def read_cells(name: str, lines: list[str], header: Header) -> Iterator[tuple[str, list[str]]]:
    """Each row below the header: its place in the file `name`, and a cell for each column."""
    separator, width, body = header.separator, len(header.names), lines[header.line :]
    quoted = separator != "\t" or header.quoted or _quotes_enclose_cells(body, width)
    # Empty lines stand in for the title and the header, so that pandas's rows count from line 1.
    text = "\n" * header.line + "\n".join(body) + "\n"
    line = 1
    for cells in _parse(name, text, separator, quoted, width):
        place = f"{name}, line {line}"
        line += 1 + "".join(cells).count("\n")
        if filled := [n for n, cell in enumerate(cells[width:], width + 1) if cell.strip()]:
            raise UserError(
                f"{place}: {filled[-1]} cells under {width} columns. Put text that contains "
                f"{separator!r} in double quotes."
            )
        yield place, cells[:width]


def _parse(name: str, text: str, separator: str, quoted: bool, width: int) -> list[list[str]]:
    """All rows as text, padded with empty cells to at least `width`."""
    import pandas

    stream = io.StringIO(text)
    try:
        with warnings.catch_warnings(action="error", category=pandas.errors.ParserWarning):
            frame = pandas.read_csv(
                stream,
                sep=separator,
                names=range(width),
                index_col=False,  # or rows that all have a cell too many would be shifted
                dtype=object,
                keep_default_na=False,
                skip_blank_lines=False,
                skipinitialspace=separator != "\t",
                quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
                engine="python",  # the C engine silently reads `"Go," he said` as `Go, he said`
            )
    except (pandas.errors.ParserWarning, pandas.errors.ParserError) as error:
        if isinstance(error, Warning) or "fields in line" in str(error):
            # A row is too long. With more columns, the caller sees its line and its extra cells.
            return _parse(name, text, separator, quoted, 2 * width)
        end = _end_of_sound_cells(text, separator) if quoted else len(text)
        line = text.count("\n", 0, min(end, stream.tell() - 1)) + 1
        raise UserError(
            f"{name}, line {line}: {error}. Put a cell that contains quotes in double quotes, "
            "and double those inside it."
        ) from None
    return frame.to_numpy(na_value="").tolist()


def _end_of_sound_cells(text: str, separator: str) -> int:
    """Where the first cell with a faulty quote starts. pandas may stop many lines below it."""
    cell = rf'(?: *"(?:[^"]|"")*+"|(?! *")[^{separator}\n]*)'
    return next(re.finditer(rf"(?:{cell}[{separator}\n])*+", text)).end()


def _quotes_enclose_cells(lines: list[str], width: int) -> bool:
    """Whether a TSV's quotes all enclose cells, as a spreadsheet's do. GLUE's are plain text."""
    one_row_a_line = all(line.count("\t") == width - 1 for line in lines if line.strip())
    inside = r'[^"\t\n]' if one_row_a_line else r'[^"]'
    cell = rf'(?:"(?:{inside}|"")*+"|[^"\t\n]*+)'
    return re.fullmatch(rf"{cell}(?:[\t\n]{cell})*+", "\n".join(lines)) is not None
