"""A table of words with their reading times, in the columns of BabyLM's `reading_data.csv`."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from syntaxjax.errors import UserError
from syntaxjax.eval_data import summaries, tables
from syntaxjax.eval_data.rows import RowData, RowSource

EYE_TRACKING = ("rtfirstfix", "rtfirstpass", "rtgopast", "rtrightbound")
SELF_PACED = "self_paced_reading_time"
PREDICTORS = ("subtlex_log10", "length", "context_length")
_OF_PREVIOUS = ("prev_item", "prev_word", "prev_length")

#: What precedes a word, and the word.
InContext = tuple[str, str]


class ReadingTimes(NamedTuple):
    words: list[InContext]
    previous: list[InContext | None]
    numbers: dict[str, np.ndarray]  # by column; NaN where a cell is missing
    times: list[str]  # the columns of reading times
    read: dict[str, Any]


def read_reading_times(
    data: RowData, times: Sequence[str], limit: int | None, encoding: str
) -> ReadingTimes:
    """`times` names the columns of reading times; by default those of the usual ones that exist."""
    source, times = RowSource(data, encoding, "the reading times"), tables.column_names(times)
    needed = ["item", "word", *PREDICTORS, *times]
    every = source.records(
        lambda present: set(needed) <= set(present), f"the columns {', '.join(needed)}"
    )
    records = list(itertools.islice(every, limit))
    if not records:
        raise UserError(f"{source.name} has no rows.")
    usual = (*EYE_TRACKING, SELF_PACED)
    if not (times := times or [name for name in usual if name in source.columns]):
        raise UserError(f"{source.name} has none of {', '.join(usual)}. Name its own with --times.")
    numeric, previous = [*PREDICTORS, *times], list[InContext | None]()
    if SELF_PACED in times:
        if absent := [name for name in _OF_PREVIOUS if name not in source.columns]:
            raise UserError(f"{source.name} needs {absent[0]}, for the spillover of {SELF_PACED}.")
        source.use(*_OF_PREVIOUS)
        numeric.append("prev_length")
        for record in records:
            has_previous = tables.name_cell(record, "prev_item")
            previous.append(_in_context(record, "prev_item", "prev_word") if has_previous else None)
    source.use("item", "word", *numeric)
    words = [_in_context(record, "item", "word") for record in records]
    numbers = {name: np.array([tables.number_cell(r, name) for r in records]) for name in numeric}
    first = dict(zip(("context", "word"), words[0], strict=True))
    read = summaries.summarise([source], {"words": len(words)}, first)
    return ReadingTimes(words, previous, numbers, times, read)


def _in_context(record: tables.Record, context: str, word: str) -> InContext:
    """A sentence's first word has no context, which R writes as NA."""
    is_first = not tables.name_cell(record, context)
    return "" if is_first else tables.text_cell(record, context), tables.text_cell(record, word)
