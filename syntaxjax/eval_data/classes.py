"""The classes of a user's labels: which spellings are one class, and which labels are none."""

import collections
import difflib
import itertools
import re
from collections.abc import Mapping, Sequence

from syntaxjax.errors import UserError, abridged
from syntaxjax.eval_data.stray_rows import is_number
from syntaxjax.eval_data.tables import group_key, usual_spellings

_MOST_CLASSES = 1000
_TRUTH_VALUES = {"true", "false", "yes", "no"}
_TOTAL = re.compile(r"(grand_|sub_?)?totals?:?")
_SUMMARY = re.compile(rf"{_TOTAL.pattern}|(sum|mean|average|avg|median|count|overall|accuracy):?")
_RARE_SHARE = 0.05
_MOST_UNLABELLED_SHARE = 0.1
#: A label of one row stands out if the other classes have this many.
_FEWEST_BESIDE, _FEWEST_IF_SORTED = 5, 20
_SHORTEST_MISSPELLING = 5  # shorter names that differ by a letter are tags, as NNP and NNPS are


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
    stray = _stray_label([label for _, label in labels]) if len(classes) <= _MOST_CLASSES else ""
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
    if len(marks) != 1 or len(counts) < 3 or not re.fullmatch(r"[-?_.\u2013\u2014]+", marks[0]):
        return ""
    return marks[0] if counts[marks[0]] < _MOST_UNLABELLED_SHARE * counts.total() else ""


def _stray_label(labels: Sequence[str]) -> str:
    """A label that would become a class by mistake, or nothing. Being rare is not enough."""
    counts = collections.Counter(labels)
    if len(counts) < 3:
        return ""
    return _summary(counts) or _of_another_kind(counts) or _misspelt(counts) or _footer(labels)


def _summary(counts: collections.Counter[str]) -> str:
    """Among words, "average" may be a class, and so may "total" beside "partial"."""
    summaries = [name for name in counts if _SUMMARY.fullmatch(group_key(name))]
    others = [name for name in counts if name not in summaries]
    if not summaries or len(others) < 2:
        return ""
    if all(is_number(name) or name in _TRUTH_VALUES for name in others):
        return summaries[0]
    if any(name.startswith("partial") for name in others):
        return ""
    most = max(1, min(counts[name] for name in others) // 2)
    totals = (name for name in summaries if _TOTAL.fullmatch(group_key(name)))
    return next((name for name in totals if counts[name] <= most), "")


def _of_another_kind(counts: collections.Counter[str]) -> str:
    """A lone word among numbers or the reverse, a lone fraction, or a column's sum."""
    numbers = [name for name in counts if is_number(name)]
    words = [name for name in counts if not is_number(name)]
    if numbers and words and set(words) <= _TRUTH_VALUES and set(numbers) <= {"0", "1"}:
        return counts.most_common()[-1][0]  # two ways to write one label
    whole = sorted(filter(str.isdecimal, counts), key=float)
    fractions = [name for name in numbers if re.search(r"[.,%]", name)]
    far_above = whole[-1:] if len(whole) > 2 and float(whole[-1]) > 10 * float(whole[-2]) else []
    for kind in (words, numbers, fractions, far_above):
        if len(kind) == 1 and [name for name in counts if counts[name] == 1] == kind:
            return kind[0]
    return ""


def _misspelt(counts: collections.Counter[str]) -> str:
    """A rare word that is a slip of the finger away from a common one."""
    words = [name for name in counts if name.isalpha() and len(name) >= _SHORTEST_MISSPELLING]
    for rare, usual in itertools.permutations(words, 2):
        is_rare = counts[rare] == 1 or counts[rare] <= _RARE_SHARE * counts[usual]
        may_be_slip = rare[0] == usual[0] and abs(len(rare) - len(usual)) <= 1
        is_suspect = is_rare and may_be_slip and counts[usual] >= _FEWEST_BESIDE
        if is_suspect and difflib.SequenceMatcher(None, rare, usual).ratio() > 0.85:
            return rare
    return ""


def _footer(labels: Sequence[str]) -> str:
    """The first of the last rows, if no other row has their labels and all else is common."""
    counts = collections.Counter(labels)
    foot = list(itertools.takewhile(lambda label: counts[label] == 1, reversed(labels)))
    usual = [counts[name] for name in counts if name not in foot]
    is_sorted = len(list(itertools.groupby(labels))) == len(counts)  # a rare class may come last
    fewest = _FEWEST_IF_SORTED if is_sorted else _FEWEST_BESIDE
    return foot[-1] if foot and len(usual) > 1 and min(usual) >= fewest else ""
