"""Tables, wherever they are: in a file, in TFDS or in memory.

A reader takes each `Row` from a `RowSource`, and then calls `summarise` to say what it read.
"""

import functools
import itertools
import logging
import math
import numbers
import os
import re
import reprlib
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import (
    TYPE_CHECKING,
    Any,
    NamedTuple,
    NotRequired,
    TypeAlias,
    TypedDict,
    TypeGuard,
    Union,
)

import numpy as np

from syntaxjax.corpus.readers import files, frames, tfds
from syntaxjax.errors import UserError, abridged
from syntaxjax.eval_data import csv_files
from syntaxjax.storage.paths import PathLike, local_path
from syntaxjax.storage.records import plain

if TYPE_CHECKING:
    import pandas

log = logging.getLogger(__name__)

#: What a cell can hold. Those of a CSV or TSV file are all text.
Cell: TypeAlias = "str | float | bool | list[Cell] | dict[str, Cell] | None"

_TEXT_FORMATS = {".csv": "CSV", ".tsv": "TSV"}
TABLE_EXTENSIONS = (*_TEXT_FORMATS, *frames.JSON_EXTENSIONS, frames.PARQUET_EXTENSION)
# How R, pandas, databases and spreadsheets write a missing value. "None" is often a real class.
_SPREADSHEET_ERROR = re.compile(r"#(n/?a|value!|ref!|name\?|div/0!|num!|null!|error!)", re.I)
_MISSING = re.compile(rf"|na|nan|<na>|n/a|null|\\n|{_SPREADSHEET_ERROR.pattern}", re.IGNORECASE)
_SPREADSHEETS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers")
# Soft hyphens, word joiners, byte-order marks and zero-width spaces. Thai, Lao, Burmese and Khmer
# put the last between their words.
_INVISIBLE = re.compile(
    r"[\u00ad\u2060\ufeff]|(?<![\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff])\u200b"
)
_SPACES = re.compile(r"[ \u00a0\u2000-\u200a\u202f]+")

#: A user's rows that name their columns. The columns that we do not read may hold anything.
NamedRows: TypeAlias = Union["pandas.DataFrame", Iterable[Mapping[str, Any]]]
#: One path, or rows in memory.
RowData: TypeAlias = PathLike | NamedRows | Iterable[Sequence[Cell]]
#: Says whether a reader can work with these columns.
HeaderTest: TypeAlias = Callable[[Collection[str]], bool]

_LINES_SEARCHED_FOR_A_HEADER = 20
_LONGEST_SHOWN = 100


class Row(NamedTuple):
    place: str  # for messages, such as "pairs.csv, line 3"
    cells: dict[str, Cell]  # by `column_name`

    def text(self, column: str) -> str:
        """A sentence. One that reads "NA" or "007" stays as it is."""
        value = self.cells.get(column)
        if isinstance(value, str) and (text := value.strip()):
            return text
        if is_empty(value):
            raise UserError(f"{self.place}: no text in {column}. Fill it in, or remove the row.")
        if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
            raise UserError(
                f"{self.place}: {column} holds {reprlib.repr(value)}, which is not text. Write it "
                "as one string."
            )
        return str(value).strip()

    def name(self, column: str) -> str:
        """The name of a class or a group, or nothing if it is missing in any usual spelling."""
        value = self.cells.get(column)
        if is_empty(value):
            return ""
        name = str(value) if isinstance(value, bool | np.bool_) else self.text(column)
        return _unless_missing(name)

    def number(self, column: str) -> float:
        """NaN if it is missing in any usual spelling."""
        text = self.name(column)
        try:
            return float(text or "nan")
        except ValueError:
            raise UserError(
                f"{self.place}: {column} is {text!r:.40}, which is not a number. Write it as in "
                "1234.5."
            ) from None


def is_empty(value: Cell) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and not math.isfinite(value))


def is_missing(text: str) -> bool:
    """Whether it is one of the usual spellings of a missing value, such as `NA`."""
    return bool(_MISSING.fullmatch(text))


@functools.lru_cache(maxsize=1024)
def _unless_missing(name: str) -> str:
    return "" if is_missing(tidied(name)) else tidied(name)


def is_spreadsheet_error(text: str) -> bool:
    return bool(_SPREADSHEET_ERROR.fullmatch(text))


def tidied(text: str) -> str:
    """With single, ordinary spaces, composed accents and no invisible characters.

    Text that looks the same then has the same tokens.

    >>> tidied("a\\N{NO-BREAK SPACE}b  c\\N{ZERO WIDTH SPACE}")
    'a b c'
    """
    if text.isascii() and "  " not in text:
        return text
    text = _SPACES.sub(" ", _INVISIBLE.sub("", text)).strip()
    return min(text, unicodedata.normalize("NFC", text), key=len)  # only if it composes something


@functools.lru_cache(maxsize=1024)
def column_name(spelling: str) -> str:
    """`sentence_good` for ` Sentence Good`."""
    return re.sub(r"[\s_-]+", "_", tidied(spelling).strip().lower())


def column_names(columns: Sequence[str]) -> list[str]:
    """The names in `--columns`, which may still be one string with commas."""
    spellings = columns.split(",") if isinstance(columns, str) and columns else columns
    names = [column_name(str(spelling)) for spelling in spellings]
    if len(set(names)) < len(names):
        raise UserError(f"--columns {','.join(names)} names a column twice.")
    return names


def first_present(names: Sequence[str], columns: Collection[str]) -> str:
    """The first of `names` that is among the `columns`, or nothing."""
    return next((name for name in names if name in columns), "")


def group_key(name: str) -> str:
    """The same for names that differ in case, spaces, hyphens, Unicode form or a full stop.

    And for `1` and `1.0`.
    """
    key = column_name(unicodedata.normalize("NFKC", name)).rstrip(".")
    return re.sub(r"^(\d+)\.0$", r"\1", key)


def usual_spellings(
    counts: Mapping[str, int], key: Callable[[str], str] = group_key
) -> dict[str, str]:
    """Maps the names that have one `key` to the commonest of them.

    >>> usual_spellings({"Wh island": 1, "wh-island": 9})
    {'Wh island': 'wh-island', 'wh-island': 'wh-island'}
    """
    rarest_first = sorted(counts, key=lambda name: (counts[name], name))
    commonest = {key(name): name for name in rarest_first}
    return {name: commonest[key(name)] for name in counts}


def is_path(data: object) -> TypeGuard[PathLike]:
    return isinstance(data, str | os.PathLike)


def is_given(data: object) -> bool:
    """Stands in for `if data`, which a DataFrame refuses. An empty list is given: it is a fault."""
    return bool(data) if isinstance(data, str) else data is not None


class RowSource:
    """One table. It remembers its format and columns, so that a reader can say what it read.

    `name` is what messages call rows in memory. JSON Lines and Parquet files are streamed.
    """

    def __init__(self, data: RowData, encoding: str = "utf-8", name: str = "the data") -> None:
        self.encoding, self.name, self.path = encoding, name, None
        # Dictionaries serve as sets that keep their order.
        self.columns: dict[str, None] = {}
        self.columns_used: dict[str, None] = {}
        #: A reader sets this for a TSV that has no header line.
        self.assumed_header: Sequence[str] = ()
        self._in_memory: list[Any] = []
        if isinstance(data, str) and tfds.is_tfds(data):
            self.name, self.format = data, "TFDS"
        elif is_path(data):
            self.path = local_path(data)
            self.name = str(self.path)
            if files.extension(self.path) in _SPREADSHEETS:
                raise UserError(f"{self.name} is a spreadsheet. Save its sheet as CSV, in UTF-8.")
            text_format = _TEXT_FORMATS.get(files.extension(self.path), "text table")
            self.format = frames.record_format(self.name) or text_format
        elif frames.is_data_frame(data):
            self.format, self._in_memory = "DataFrame", _frame_rows(data, name)
        elif isinstance(data, Iterable) and not isinstance(data, Mapping | bytes):
            self.format, self._in_memory = "list", list(data)
        else:
            raise UserError(
                f"Expected a path, a DataFrame or a list of rows for {name}, but got a "
                f"{type(data).__name__}. For a dictionary of columns, use pandas.DataFrame."
            )
        #: Whether it is a file of lines, in which a header has to be found.
        self.is_plain_text = bool(self.path) and self.format not in ("JSON Lines", "Parquet")
        #: Whether it has rows whose cells are known by their positions only.
        self.has_tuples = not all(
            isinstance(row, Mapping) or hasattr(row, "_asdict") for row in self._in_memory
        )

    def use(self, *columns: str) -> None:
        self.columns_used |= {name: None for name in columns if name}

    def lines(self) -> Iterator[str]:
        """The lines of a plain text file."""
        assert self.path is not None
        return (line for _, line in files.read_lines(self.path, self.encoding))

    def top_lines(self) -> list[str]:
        return list(itertools.islice(self.lines(), _LINES_SEARCHED_FOR_A_HEADER))

    def find_header(self, is_header: HeaderTest) -> csv_files.Header | None:
        """The first line that `is_header` accepts. A title may stand above it, but no table."""
        top = self.top_lines()
        for header in csv_files.possible_headers(top):
            names = [column_name(name) for name in header.names]
            if is_header(names) and not csv_files.is_below_a_table(header, top):
                return header._replace(names=names)
        return None

    def rows_with(self, *columns: str) -> Iterator[Row]:
        """The rows of a table that must have all these columns."""
        return self.rows(set(columns).issubset, f"the columns {', '.join(columns)}")

    def rows(
        self,
        is_header: HeaderTest,
        needs: str,
        tuple_columns: Sequence[Sequence[str]] = (),
        reshape: Callable[[dict[str, Cell]], Iterable[dict[str, Cell]]] = lambda cells: [cells],
    ) -> Iterator[Row]:
        """The rows that are not empty. `is_header` accepts their columns, and `needs` says which.

        `tuple_columns` names the cells of tuples, for each length that they may have. `reshape`
        turns a row into those that the reader sees.
        """

        def is_header_once_reshaped(names: Collection[str]) -> bool:
            return all(map(is_header, reshape(dict.fromkeys(names, ""))))

        if self.is_plain_text:
            written_rows = self._rows_below_header(is_header_once_reshaped, needs)
        else:
            written_rows = self._rows_with_keys(tuple_columns)
        accepted = None
        for place, written in written_rows:
            if all(map(is_empty, written.values())):
                continue
            for cells in reshape(written):
                if tuple(cells) != accepted:
                    if not is_header(cells):
                        raise UserError(f"{place}: needs {needs}; has {', '.join(cells)}.")
                    accepted = tuple(cells)
                    self.columns |= dict.fromkeys(cells)
                yield Row(place, cells)

    def _rows_below_header(self, is_header: HeaderTest, needs: str) -> Iterator[Row]:
        lines, assumed = list(self.lines()), self.assumed_header
        header = csv_files.Header(assumed) if assumed else self.find_header(is_header)
        if header is None:
            assert self.path is not None
            files.refuse_markup(self.path, self.encoding, expected="a table")
            filled = ((number, line) for number, line in enumerate(lines, 1) if line.strip())
            number, start = next(filled, (1, ""))
            raise UserError(
                f"{self.name} has no header line with {needs}: line {number} lacks one or more, "
                f"and starts with {start[:80]!r}. Rename its columns, or add a header."
            )
        names = list(header.names)
        _require_distinct([name for name in names if name], f"{self.name}, line {header.line}")
        for place, cells in csv_files.read_cells(self.name, lines, header):
            # Files that were joined with cat keep their headers, whose order may differ.
            is_name = column_name(cells[0]) in names
            if is_name and sorted(map(column_name, cells)) == sorted(names):
                raise UserError(f"{place} repeats the header. Remove it.")
            yield Row(place, dict(zip(names, cells, strict=True)))

    def _rows_with_keys(self, tuple_columns: Sequence[Sequence[str]]) -> Iterator[Row]:
        records: Iterable[tuple[str, Any]]
        if self.path or self.format == "TFDS":
            records = frames.read_rows(self.name, self.encoding)
        else:
            records = ((f"{self.name}, row {n}", row) for n, row in enumerate(self._in_memory, 1))
        if self.format == "TFDS":
            # TFDS shuffles. In BLiMP's own order, a limit takes the pairs that it takes from files.
            records = sorted(records, key=lambda record: record[1].get("pair_id", 0))
        keys, names = None, []
        for place, record in records:
            cells = _as_dictionary(record, place, tuple_columns) if self._in_memory else record
            if tuple(cells) != keys:
                keys, names = tuple(cells), [column_name(str(key)) for key in cells]
                _require_distinct(names, place)
            yield Row(place, dict(zip(names, cells.values(), strict=True)))


def _require_distinct(names: list[str], place: str) -> None:
    if len(set(names)) < len(names):
        repeated = max(names, key=names.count)
        raise UserError(f"{place}: two columns are named {repeated}. Rename one.")


def _frame_rows(frame: "pandas.DataFrame", name: str) -> list[dict[str, Cell]]:
    """A named index is a column too, as it is once the DataFrame is saved."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    try:
        return list(frames.data_frame_rows(frame.reset_index(levels) if levels else frame))
    except RecursionError:
        raise UserError(f"A cell of {name} is nested too deeply. Drop its column.") from None


def _as_dictionary(row: Any, place: str, tuple_columns: Sequence[Sequence[str]]) -> dict[str, Cell]:
    try:
        row = plain(row._asdict() if hasattr(row, "_asdict") else row)  # a named tuple has columns
    except RecursionError:
        raise UserError(f"{place}: a cell is nested too deeply. Flatten or remove it.") from None
    if isinstance(row, dict):
        return row
    for names in tuple_columns:
        if isinstance(row, list) and len(row) == len(names):
            return dict(zip(names, row, strict=True))
    forms = "".join(f" or ({', '.join(names)})" for names in tuple_columns)
    raise UserError(f"{place}: expected a dictionary{forms}, but got {reprlib.repr(row)}.")


class ReadSummary(TypedDict):
    """What a result keeps under `read`. It has JSON's own types, and no path."""

    format: str
    columns_used: list[str]
    columns_unused: list[str]
    counts: dict[str, int]
    first_item: dict[str, str | float]
    order: NotRequired[str | None]  # of minimal pairs
    classes: NotRequired[list[str]]  # of labelled rows


def summarise(
    sources: Sequence[RowSource], counts: Mapping[str, int], first_item: Mapping[str, str | float]
) -> ReadSummary:
    """Logs what was read, and returns it."""
    formats = ", ".join(dict.fromkeys(source.format for source in sources))
    used = list(dict.fromkeys(name for source in sources for name in source.columns_used))
    unused = [name for s in sources for name in s.columns if name and name not in s.columns_used]
    unused = list(dict.fromkeys(unused))

    names = [source.path.name if source.path else source.name for source in sources]
    amounts = ", ".join(f"{name.replace('_', ' ')} {count:,}" for name, count in counts.items())
    columns = f" Columns used: {', '.join(used)}; unused: {', '.join(unused) or 'none'}."
    log.info("Read %s (%s): %s.%s", abridged(names, 3), formats, amounts, columns if used else "")
    shown = (f"{name} {_shortened(value)!r}" for name, value in first_item.items())
    log.info("The first item: %s.", ", ".join(shown))
    return ReadSummary(
        format=formats,
        columns_used=used,
        columns_unused=unused,
        counts=dict(counts),
        first_item=dict(first_item),
    )


def _shortened(value: str | float) -> str | float:
    is_long = isinstance(value, str) and len(value) > _LONGEST_SHOWN
    return f"{value:.{_LONGEST_SHOWN}}..." if is_long else value
