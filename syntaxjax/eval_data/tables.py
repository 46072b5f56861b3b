"""The rows of a table, and the names of its columns."""

import functools
import math
import numbers
import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from syntaxjax.corpus.readers import frames
from syntaxjax.errors import UserError

#: What a cell can hold. Those of a CSV or TSV file are all text.
Cell: TypeAlias = "str | float | bool | list[Cell] | dict[str, Cell] | None"

FORMATS = {
    ".csv": "CSV",
    ".tsv": "TSV",
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "JSON Lines"),
    frames.PARQUET_EXTENSION: "Parquet",
}
TABLE_EXTENSIONS = tuple(FORMATS)
# How R, pandas, databases and spreadsheets write a missing value. "None" is often a real class.
_MISSING = re.compile(r"|na|nan|<na>|#?n/a|#na|null|\\n|#(value!|ref!|name\?|div/0!|num!|null!)")


class Row(NamedTuple):
    place: str  # for messages, such as "pairs.csv, line 3"
    cells: dict[str, Cell]  # by `column_name`

    def text(self, column: str) -> str:
        """A sentence. One that reads "NA" or "007" stays as it is."""
        value = self.cells.get(column)
        if is_empty(value):
            raise UserError(f"{self.place}: no text in {column}. Fill it in, or remove the row.")
        if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
            raise UserError(
                f"{self.place}: {column} holds {value!r:.60}, which is not text. Write it as one "
                "string."
            )
        return str(value).strip()

    def name(self, column: str) -> str:
        """The name of a class or a group, or nothing if it is missing in any usual spelling."""
        value = self.cells.get(column)
        if is_empty(value):
            return ""
        name = str(value) if isinstance(value, bool | np.bool_) else self.text(column)
        return "" if _MISSING.fullmatch(name.lower()) else name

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


def first_present(names: Sequence[str], columns: Collection[str]) -> str:
    """The first of `names` that is among the `columns`, or nothing."""
    return next((name for name in names if name in columns), "")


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
