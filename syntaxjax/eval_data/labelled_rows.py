"""The texts and the label of each row, from whichever columns hold them."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from syntaxjax.errors import UserError
from syntaxjax.eval_data import superglue, tables
from syntaxjax.eval_data.rows import RowSource

#: The names that one column may have.
Aliases = tuple[str, ...]
#: The one or two columns of text.
Texts = tuple[Aliases, ...]


class LabelledRow(NamedTuple):
    place: str
    texts: tuple[str, ...]
    label: str


def read(source: RowSource, options: Sequence[Texts], label: Aliases) -> list[LabelledRow]:
    """Takes the first of the `options` whose columns are all present."""
    if source.path and not source.path.is_file():
        raise UserError(f"{source.name} is not a file. For a GLUE folder, add --task.")

    def is_header(present: Collection[str]) -> bool:
        return bool(_text_columns(options, present) and tables.first_present(label, present))

    # The first layout of each length is enough for a message, and for naming a tuple's cells.
    layouts = {len(texts): [names[0] for names in (*texts, label)] for texts in reversed(options)}
    usual = [layouts[length] for length in sorted(layouts)]
    needs = "the columns " + "; or ".join(", ".join(names) for names in usual)
    if len(options) == 1:
        records = source.records(is_header, needs, usual)
    else:  # the user has named neither a task nor columns
        needs += " (--columns names others)"
        records = source.records(is_header, needs, usual, superglue.flat_rows)
    return from_records(source, records, options, label)


def from_records(
    source: RowSource, records: Iterable[tables.Record], options: Sequence[Texts], label: Aliases
) -> list[LabelledRow]:
    rows = []
    for record in records:
        place, cells = record
        text_columns = _text_columns(options, cells)
        label_column = tables.first_present(label, cells) or label[0]
        source.use(*text_columns, label_column)
        texts = tuple(_text(record, column) for column in text_columns)
        # One side may be empty, as it is in a few of QQP's pairs.
        if not any(texts):
            raise UserError(f"{place}: no text. Add it, or remove the row.")
        rows.append(LabelledRow(place, texts, _label(record, label_column)))
    return rows


def _text_columns(options: Sequence[Texts], present: Collection[str]) -> list[str]:
    for texts in options:
        found = [name for aliases in texts if (name := tables.first_present(aliases, present))]
        if len(found) == len(texts):
            return found
    return []


def _text(record: tables.Record, column: str) -> str:
    """A list of tokens is joined with spaces."""
    value = record[1][column]
    if isinstance(value, list) and all(isinstance(token, str) for token in value):
        return " ".join(value).strip()
    return "" if tables.is_empty(value) else tables.text_cell(record, column)


def _label(record: tables.Record, column: str) -> str:
    """`Yes ` is `yes`, and `1.0` is `1`."""
    place, cells = record
    if tables.is_empty(cells[column]):
        raise UserError(f"{place}: no label. Add it, or remove the row.")
    if isinstance(cells[column], list | dict):
        raise UserError(
            f"{place}: {column} holds {cells[column]!r:.60}, but a row has one label. Name its "
            "column with --columns."
        )
    if not (name := tables.name_cell(record, column)):
        raise UserError(
            f"{place}: the label {cells[column]!r} stands for a missing value. Label the row or "
            "remove it; if this is a class, give it another name."
        )
    return re.sub(r"^(-?\d+)(\.0*|,00?)$", r"\1", unicodedata.normalize("NFKC", name).casefold())
