"""A table of words with their reading times, in the columns of BabyLM's `reading_data.csv`."""

import collections
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from syntaxjax.errors import UserError
from syntaxjax.eval_data.tables import (
    ReadSummary,
    Row,
    RowData,
    RowSource,
    column_names,
    is_empty,
    is_spreadsheet_error,
    summarise,
    tidied,
)

EYE_TRACKING = ("rtfirstfix", "rtfirstpass", "rtgopast", "rtrightbound")
SELF_PACED = "self_paced_reading_time"
PREDICTORS = ("subtlex_log10", "length", "context_length")
_OF_PREVIOUS = ("prev_item", "prev_word", "prev_length")

#: How R, pandas, databases and spreadsheets spell a missing text. "Nan" and "Null" are words.
_PROGRAMS_MISSING = {"NA", "NaN", "nan", "<NA>", "N/A", "n/a", "#N/A", "NULL", "null", r"\N"}
_SUMMARY_LABEL = re.compile(r"((grand |sub-?)?totals?|sum|mean|average|avg|median):?", re.I)
#: A number whose comma cannot be that of thousands, as it may be in 1,234.
_DECIMAL_COMMA = re.compile(r"[-+]?(?![1-9]\d{0,2},\d{3}$)\d+,\d+([eE][-+]?\d+)?")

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
    rows = list(source.rows_with("item", "word", *PREDICTORS, *times))
    if not rows:
        raise UserError(f"{source.name} has no rows.")
    usual = (*EYE_TRACKING, SELF_PACED)
    if not (times := times or [name for name in usual if name in source.columns]):
        raise UserError(f"{source.name} has none of {', '.join(usual)}. Name its own with --times.")
    numeric = [*PREDICTORS, *times]
    if SELF_PACED in times:
        if absent := [name for name in _OF_PREVIOUS if name not in source.columns]:
            raise UserError(f"{source.name} needs {absent[0]}, for the spillover of {SELF_PACED}.")
        source.use(*_OF_PREVIOUS)
        numeric.append("prev_length")
    source.use("item", "word", *numeric)

    # The whole table shows how its cells are meant, so a limit comes last.
    numbers = _numbers(rows, numeric)
    _refuse_summary_rows(rows, numbers, times)
    contexts = _contexts(rows, numbers["context_length"])
    words = [(context, _text(row, "word")) for context, row in zip(contexts, rows, strict=True)]
    _require_running_text(rows, words)
    previous = list(map(_previous, rows, contexts))[:limit] if SELF_PACED in times else []
    words, numbers = words[:limit], {name: column[:limit] for name, column in numbers.items()}
    read = summarise([source], {"words": len(words)}, {"context": words[0][0], "word": words[0][1]})
    return ReadingTimes(words, previous, numbers, times, read)


def _cell(row: Row, column: str) -> str:
    """As it is written, but for invisible characters and odd spaces."""
    value = row.cells[column]
    return "" if is_empty(value) else " ".join(tidied(str(value)).split())


def _text(row: Row, column: str) -> str:
    text = " ".join(tidied(row.text(column)).split())
    if is_spreadsheet_error(text):
        raise UserError(
            f"{row.place}: {column} is {text}, because a spreadsheet took the text for a formula. "
            "Format the column as text, and write the cell again."
        )
    return text


def _numbers(rows: Sequence[Row], columns: Sequence[str]) -> dict[str, np.ndarray]:
    """If one number shows that the table has decimal commas, all are read so."""
    has_commas = any(_DECIMAL_COMMA.fullmatch(_cell(row, name)) for row in rows for name in columns)

    def number(row: Row, column: str) -> float:
        value = row.cells[column]
        if not (has_commas and isinstance(value, str)):
            return row.number(column)
        if "." in value:
            raise UserError(
                f"{row.place}: {column} is {value!r:.40}, with a point, and other numbers have a "
                "decimal comma. Write all of them as in 1234.5."
            )
        return Row(row.place, {column: value.replace(",", ".")}).number(column)

    return {name: np.array([number(row, name) for row in rows]) for name in columns}


def _refuse_summary_rows(
    rows: Sequence[Row], numbers: dict[str, np.ndarray], times: Sequence[str]
) -> None:
    """One is known by a label such as Total, or by times that are the sums of all the others."""
    measured = np.stack([numbers[name] for name in times], axis=1)
    others = np.nansum(measured, axis=0) - measured
    are_sums = np.isclose(measured, others, rtol=1e-3) & (measured > 0) & (len(rows) > 8)
    contexts = {_cell(row, "item") for row in rows}
    for row, is_sum, length in zip(rows, are_sums.all(axis=1), numbers["length"], strict=True):
        word = _cell(row, "word")
        texts = [word, _cell(row, "item")] if row.name("item") else [word]
        # A sentence may begin with "Total".
        is_a_word = length == len(word) or (len(texts) == 1 and word in contexts)
        if is_sum or (all(map(_SUMMARY_LABEL.fullmatch, texts)) and not is_a_word):
            raise UserError(f"{row.place} is a total or a mean of other rows. Remove it.")


def _contexts(rows: Sequence[Row], lengths: np.ndarray) -> list[str]:
    """A first word has no context, which R writes as NA. But a context may be the word "Nan".

    `lengths`, the column context_length, tells the two apart if it counts words. Otherwise the
    spelling does.
    """
    offsets = collections.Counter(
        length - len(_cell(row, "item").split())
        for row, length in zip(rows, lengths, strict=True)
        if row.name("item")
    )
    # The context_length of a first word is 0 or 1, if most rows agree on that.
    of_first_word = next((n for n in (0, 1) if offsets[n] > offsets.total() / 2), np.nan)
    contexts = []
    for row, length in zip(rows, lengths, strict=True):
        text, words_before = _cell(row, "item"), length - of_first_word
        if np.isnan(words_before):
            is_missing = not text or text in _PROGRAMS_MISSING
        else:
            is_missing = not text or (words_before != 1 and not row.name("item"))
        if is_missing and words_before > 0:
            raise UserError(
                f"{row.place}: item is missing, but context_length is {length:g}. Fill it in. To "
                'keep a text such as "None", pandas.read_csv needs keep_default_na=False.'
            )
        contexts.append("" if is_missing else _text(row, "item"))
    return contexts


def _previous(row: Row, context: str) -> InContext | None:
    """As in BabyLM's pipeline, a word that has no context of its own gives no spillover."""
    before, word = _cell(row, "prev_item"), _cell(row, "prev_word")
    if not before or not (row.name("prev_item") or context == f"{before} {word}"):
        return None
    return _text(row, "prev_item"), _text(row, "prev_word")


def _require_running_text(rows: Sequence[Row], words: Sequence[InContext]) -> None:
    """Refuses a column item that means something else, and words that a spreadsheet rewrote."""
    with_context = [(context, word) for context, word in words if context]
    are_numbers = all(re.fullmatch(r"[\d.]+", context) for context, _ in with_context)
    hold_the_word = sum(word in context.split() for context, word in with_context)
    if len(with_context) > 8 and (are_numbers or hold_the_word > 0.9 * len(with_context)):
        content = "numbers" if are_numbers else "the word itself"
        raise UserError(
            f"{rows[0].place}: the column item holds {content}. It must hold the text that "
            "precedes each word, and no more."
        )
    spellings = collections.defaultdict(set)
    for context, _ in with_context:
        before, _, last = context.rpartition(" ")
        spellings[before, last.upper()].add(last)
    for row, (context, word) in zip(rows, words, strict=True):
        elsewhere = spellings.get((context, word))
        if word in ("TRUE", "FALSE") and elsewhere and word not in elsewhere:
            raise UserError(
                f"{row.place}: the word is {word}, but a later context has {min(elsewhere)!r}. A "
                "spreadsheet has changed it. Format the column as text, and write the word again."
            )
