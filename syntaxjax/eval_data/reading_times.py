"""A table of words with their reading times, in the columns of BabyLM's `reading_data.csv`."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from syntaxjax.errors import UserError
from syntaxjax.eval_data.tables import ReadSummary, RowData, RowSource, column_names, summarise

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
    read: ReadSummary


def read_reading_times(
    data: RowData, times: Sequence[str], limit: int | None, encoding: str
) -> ReadingTimes:
    """`times` names the columns of reading times; by default those of the usual ones that exist."""
    source, times = RowSource(data, encoding, "the reading times"), column_names(times)
    rows = list(itertools.islice(source.rows_with("item", "word", *PREDICTORS, *times), limit))
    if not rows:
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
        previous = [
            (row.name("prev_item"), row.text("prev_word")) if row.name("prev_item") else None
            for row in rows
        ]
    source.use("item", "word", *numeric)
    # A sentence's first word has no context, which R writes as NA.
    words = [(row.name("item"), row.text("word")) for row in rows]
    numbers = {name: np.array([row.number(name) for row in rows]) for name in numeric}
    read = summarise([source], {"words": len(words)}, {"context": words[0][0], "word": words[0][1]})
    return ReadingTimes(words, previous, numbers, times, read)
