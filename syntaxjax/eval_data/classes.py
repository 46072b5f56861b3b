"""The classes of a user's labels: which spellings are one class, and which labels are none."""

import collections
import re
from collections.abc import Mapping

from syntaxjax.errors import UserError, abridged
from syntaxjax.eval_data.stray_rows import is_number
from syntaxjax.eval_data.tables import group_key, usual_spellings

_MOST_CLASSES = 1000
_TRUTH_VALUES = {"true", "false", "yes", "no"}
#: A class of one row, or of two, is stray if all but such classes have at least this many.
_FEWEST_BESIDE = {1: 5, 2: 40}
_RARE_SHARE = 0.05


def one_spelling(counts: Mapping[str, int]) -> dict[str, str]:
    """Maps `01` and `+1` to `1`, and `not entailed.` to `not_entailed`, if those are commoner."""

    def key(label: str) -> str:
        if re.fullmatch(r"[-+]?\d{1,18}", label):
            return str(int(label))
        return group_key(label) if any(map(str.isalpha, label)) else label

    return usual_spellings(counts, key)


def classes_of(source: str, labels: list[tuple[str, str]]) -> tuple[str, ...]:
    """`labels` has each training row's place and label."""
    counts = collections.Counter(label for _, label in labels)
    classes = tuple(sorted(counts))
    fractional = [name for name in classes if re.fullmatch(r"-?\d*[.,]\d+", name)]
    stray = _stray_label(counts)
    if len(classes) > _MOST_CLASSES or (fractional and fractional != [stray]):
        raise UserError(f"The labels of {source} look like scores. Add --regression, if they are.")
    if len(classes) == 1:
        raise UserError(f"Every row of {source} has the label {classes[0]!r}.")

    def place_of(name: str) -> str:
        return next(place for place, label in labels if label == name)

    if mark := _mark_of_no_label(counts):
        raise UserError(
            f"{place_of(mark)}: the label {mark!r} usually means that a row has no label. Remove "
            f"the {counts[mark]:,} rows that have it; if it is a class, give it another name."
        )
    if stray:
        others = [f"{name!r} ({n:,})" for name, n in counts.most_common() if name != stray]
        raise UserError(
            f"{place_of(stray)}: the label {stray!r}, which {counts[stray]:,} of {len(labels):,} "
            f"rows have, does not belong with {abridged(others, 4)}. Mend it, or remove the row if "
            "it is a total or a note. If it is a class, give it more rows and a name like theirs."
        )
    return classes


def _mark_of_no_label(counts: collections.Counter[str]) -> str:
    """SNLI marks a row without a gold label with "-", and Hugging Face's copy of it with -1."""
    if set(counts) == {"-1", "0", "1", "2"} and counts["-1"] < _RARE_SHARE * counts.total():
        return "-1"
    marks = [name for name in counts if not any(map(str.isalnum, name))]
    is_alone = len(marks) == 1 and len(counts) > 2
    return marks[0] if is_alone and re.fullmatch(r"[-?_.\u2013\u2014]+", marks[0]) else ""


def _stray_label(counts: collections.Counter[str]) -> str:
    """A label that would become a class by mistake, or nothing."""
    if len(counts) < 3:
        return ""
    rarest = counts.most_common()[-1][0]
    numbers, words = (
        [name for name in counts if is_number(name) == kind] for kind in (True, False)
    )
    if numbers and words:
        if set(words) <= _TRUTH_VALUES and set(numbers) <= {"0", "1"}:  # two ways to write one
            return rarest
        for few, many in ((words, numbers), (numbers, words)):
            rows = sum(counts[name] for name in few)
            fewest = min(counts[name] for name in many)
            if len(many) > 1 and (rows == 1 < fewest or rows < _RARE_SHARE * fewest):
                return few[0]
    if counts["total"] == 1:
        return "total"
    for rows, fewest in _FEWEST_BESIDE.items():
        usual = [name for name in counts if counts[name] > rows]
        if 1 < len(usual) < len(counts) and min(counts[name] for name in usual) >= fewest:
            return rarest
    # A column's sum is far above its labels.
    if not words and counts[rarest] == 1 and all(map(str.isdecimal, numbers)):
        *_, second, largest = sorted(numbers, key=int)
        if counts[largest] == 1 < counts[second] and int(largest) > 2 * int(second):
            return largest
    return ""
