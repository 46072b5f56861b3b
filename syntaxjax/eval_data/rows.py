"""Rows with named columns, wherever they are: in a file, in TFDS or in memory."""

import functools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, TypeGuard, Union

from syntaxjax.corpus.readers import files, frames, tfds
from syntaxjax.errors import UserError
from syntaxjax.eval_data import tables
from syntaxjax.storage.paths import PathLike, local_path
from syntaxjax.storage.records import plain

if TYPE_CHECKING:
    import pandas

Cells = dict[str, Any]
#: Rows that name their columns.
NamedRows: TypeAlias = Union["pandas.DataFrame", Iterable[Mapping[str, Any]]]
#: One path, or rows in memory.
RowData: TypeAlias = PathLike | NamedRows | Iterable[Sequence[Any]]

_FORMATS = {
    **dict.fromkeys(tables.JSON_EXTENSIONS, "JSON Lines"),
    frames.PARQUET_EXTENSION: "Parquet",
    ".csv": "CSV",
    ".tsv": "TSV",
}


def is_path(data: object) -> TypeGuard[PathLike]:
    return isinstance(data, str | os.PathLike)


def is_given(data: object) -> bool:
    """Stands in for `if data`, which a DataFrame refuses. An empty list is given: it is a fault."""
    return bool(data) if isinstance(data, str) else data is not None


class RowSource:
    """One table. It remembers its format and columns, so that a reader can say what it read.

    `name` is what messages call rows in memory.
    """

    def __init__(self, data: RowData, encoding: str = "utf-8", name: str = "the data") -> None:
        self.encoding, self.name, self.path = encoding, name, None
        # Dictionaries serve as sets that keep their order.
        self.columns: dict[str, None] = {}
        self.columns_used: dict[str, None] = {}
        self._rows: list[Any] | None = None
        if isinstance(data, str) and tfds.is_tfds(data):
            self.name, self.format = data, "TFDS"
        elif is_path(data):
            self.path = local_path(data)
            self.name = str(self.path)
            self.format = _FORMATS.get(files.extension(self.path), "text table")
        elif frames.is_data_frame(data):
            self.format, self._rows = "DataFrame", _frame_rows(data)
        elif isinstance(data, Iterable) and not isinstance(data, Mapping | bytes):
            self.format, self._rows = "list", list(data)
        else:
            raise UserError(
                f"Expected a path, a DataFrame or a list of rows for {name}, but got a "
                f"{type(data).__name__}. For a dictionary of columns, use pandas.DataFrame."
            )

    @property
    def is_plain_text(self) -> bool:
        """Whether it is a file of lines, in which a header has to be found."""
        named = (*tables.JSON_EXTENSIONS, frames.PARQUET_EXTENSION)
        return self.path is not None and files.extension(self.path) not in named

    @property
    def has_tuples(self) -> bool:
        """Whether it has rows whose cells are known by their places only."""
        named = (isinstance(row, Mapping) or hasattr(row, "_asdict") for row in self._rows or ())
        return not all(named)

    def use(self, *columns: str | None) -> None:
        self.columns_used |= {name: None for name in columns if name}

    def records(
        self,
        is_header: Callable[[Collection[str]], bool],
        needs: str,
        tuple_columns: Sequence[Sequence[str]] = (),
        reshape: Callable[[Cells], Iterable[Cells]] = lambda cells: [cells],
    ) -> Iterator[tables.Record]:
        """The rows that are not empty. `is_header` accepts their columns, and `needs` says which.

        `tuple_columns` names the cells of tuples, for each length that they may have. `reshape`
        turns a row into those that the reader sees.
        """
        if self.path and self.is_plain_text:

            def accepts(header: Collection[str]) -> bool:
                return all(map(is_header, reshape(dict.fromkeys(header, ""))))

            table = tables.read_table(self.path, accepts, needs, self.encoding)
            yield from self.noted((place, flat) for place, row in table for flat in reshape(row))
            return
        accepted: tuple[str, ...] | None = None
        for place, row in self._placed_rows(tuple_columns):
            if all(map(tables.is_empty, row.values())):
                continue
            names = _column_names(tuple(row))
            if len(set(names)) < len(names):
                repeated = max(names, key=names.count)
                raise UserError(f"{place}: two columns are named {repeated}. Rename one.")
            for cells in reshape(dict(zip(names, row.values(), strict=True))):
                if tuple(cells) != accepted:
                    if not is_header(cells):
                        raise UserError(f"{place}: needs {needs}; has {', '.join(cells)}.")
                    accepted = tuple(cells)
                    self.columns |= dict.fromkeys(cells)
                yield place, cells

    def noted(self, records: Iterable[tables.Record]) -> Iterator[tables.Record]:
        """Passes on records that all have the same columns, and remembers those."""
        for number, record in enumerate(records):
            if number == 0:
                self.columns |= dict.fromkeys(record[1])
            yield record

    def _placed_rows(
        self, tuple_columns: Sequence[Sequence[str]]
    ) -> Iterator[tuple[str, Mapping[str, Any]]]:
        if self._rows is not None:
            for number, row in enumerate(self._rows, 1):
                place = f"{self.name}, row {number}"
                yield place, _named(place, row, tuple_columns)
        elif self.path is None:
            # TFDS shuffles. In BLiMP's own order, a limit takes the pairs that it takes from files.
            numbered = enumerate(tfds.read_records(self.name), 1)
            for number, row in sorted(numbered, key=lambda item: item[1].get("pair_id", 0)):
                yield f"{self.name}, example {number}", row
        elif files.extension(self.path) == frames.PARQUET_EXTENSION:
            for number, row in enumerate(frames.parquet_rows(self.path), 1):
                yield f"{self.name}, row {number}", row
        else:
            for number, row in files.read_json_lines(self.path, self.encoding):
                yield f"{self.name}, line {number}", row


@functools.lru_cache(maxsize=64)
def _column_names(keys: tuple[object, ...]) -> tuple[str, ...]:
    return tuple(tables.column_name(str(key)) for key in keys)


def _frame_rows(frame: Any) -> list[Cells]:
    """A named index is a column too, as it is once the DataFrame is saved."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return list(frames.data_frame_rows(frame.reset_index(levels) if levels else frame))


def _named(place: str, row: Any, tuple_columns: Sequence[Sequence[str]]) -> Mapping[str, Any]:
    # A named tuple's fields are its columns.
    row = plain(row._asdict() if hasattr(row, "_asdict") else row)
    if isinstance(row, Mapping):
        return row
    for names in tuple_columns:
        if isinstance(row, list) and len(row) == len(names):
            return dict(zip(names, row, strict=True))
    forms = "".join(f" or ({', '.join(names)})" for names in tuple_columns)
    raise UserError(f"{place}: expected a dictionary{forms}, but got {row!r:.60}.")
