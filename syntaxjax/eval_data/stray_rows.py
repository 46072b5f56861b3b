"""Rows that are no data: totals, notes and headers, which people leave in their tables."""

import re
from collections.abc import Sequence

from syntaxjax.errors import UserError
from syntaxjax.eval_data.tables import HeaderTest, column_name, is_spreadsheet_error

_NUMBER = re.compile(r"[-+]?(\d[\d.,]*|[.,]\d+)(e[-+]?\d+)? ?%?", re.IGNORECASE)
_SUMMARY_WORD = r"(grand |sub-? ?)?totals?|sum|mean|average|avg|median|count|overall|accuracy|n"
_COUNTED = r"rows|items|pairs|examples|sentences|labels|scores?|ratings?|values?|count"
_SUMMARY = re.compile(
    rf"({_SUMMARY_WORD})( (number )?(of )?({_COUNTED}))?[ :=(]*[\d.,%]*\)?|\d+ ({_COUNTED})",
    re.IGNORECASE,
)
_NOTE = re.compile(r"(notes?|n\.?b\.?|sources?|comments?|totals?) ?:|# |=[A-Z]+\(", re.IGNORECASE)
_ONE_WORD = re.compile(r"[!-~]*")
_LONGEST_NAME = 24


def is_number(text: str) -> bool:
    return bool(_NUMBER.fullmatch(text))


def _is_summary(text: str) -> bool:
    """Such as `Total`, `mean:` or `N = 40`."""
    return bool(_SUMMARY.fullmatch(text))


class StrayRows:
    """It is shown each row of a table in turn, and then refuses the first that is no data.

    "Total" and "12" can be data too. So such a row is stray only at the foot of the table, or
    where no other row starts with a single word.
    """

    def __init__(self, is_header: HeaderTest) -> None:
        self._is_header = is_header
        self._rows = self._single_words = self._notes = self._totals = 0
        self._first_summary = ""
        self._fault = self._summary_at_foot = self._note_at_foot = self._numbers_at_foot = ""

    def see(self, place: str, cells: Sequence[str]) -> None:
        """`cells` are the row's texts, and then any label."""
        first = cells[0]
        self._rows += 1
        is_total = is_numeric = False
        if len(first) <= _LONGEST_NAME:
            if not first or is_number(first) or _is_summary(first):
                is_numeric = all(is_number(cell) for cell in cells if cell)
                is_count = all(is_number(cell) or _is_summary(cell) for cell in cells if cell)
                is_total = is_count and not is_numeric
            self._single_words += bool(_ONE_WORD.fullmatch(first)) and not is_total
            if first[-1:] not in ".?!" and self._is_header([column_name(cell) for cell in cells]):
                self._fault = self._fault or f"{place} repeats the header, or is one. Remove it."
        for cell in cells:
            if cell.startswith("#") and is_spreadsheet_error(cell) and not self._fault:
                self._fault = f"{place}: a spreadsheet has put {cell} for the text. Write it again."
        # A sentence that starts with "Note:" has a partner that starts so too.
        is_note = bool(_NOTE.match(first)) and not _NOTE.match(cells[1])
        self._notes += is_note
        self._totals += is_total
        if not (is_total or is_numeric or is_note):
            self._summary_at_foot = self._note_at_foot = self._numbers_at_foot = ""
            return
        row = f"{place}: {' | '.join(cells)!r:.60}"
        if is_total:
            self._first_summary = self._first_summary or row
            self._summary_at_foot = self._summary_at_foot or row
        elif is_note:
            self._note_at_foot = self._note_at_foot or row
        else:
            self._numbers_at_foot = self._numbers_at_foot or row

    def refuse_any(self) -> None:
        if self._fault:
            raise UserError(self._fault)
        if 2 * max(self._totals, self._notes) > self._rows:  # they are the task, as in "sum 1,2"
            return
        fix = "Remove the row. If it is data, move it to the top."
        if self._first_summary and not self._single_words:
            raise UserError(f"{self._first_summary} looks like a total, not data. Remove the row.")
        if self._summary_at_foot:
            raise UserError(f"{self._summary_at_foot} looks like a total, not data. {fix}")
        if self._note_at_foot:
            raise UserError(f"{self._note_at_foot} looks like a note, not data. {fix}")
        if self._numbers_at_foot and 2 * self._single_words < self._rows:
            raise UserError(f"{self._numbers_at_foot} looks like a total, not data. {fix}")
