"""Pairs that are one row each: BLiMP, the suites modelled on it, and a user's own tables."""

import functools
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from syntaxjax.corpus.scripts import is_unspaced
from syntaxjax.eval_data import tables
from syntaxjax.eval_data.minimal_pairs.pair import BAD_FIRST, Pair
from syntaxjax.eval_data.rows import RowSource

NEEDS = "the columns sentence_good and sentence_bad (or good and bad; --columns names others)"

_GOOD = ("sentence_good", "good_sentence", "good", "grammatical", "acceptable")
_BAD = ("sentence_bad", "bad_sentence", "bad", "ungrammatical", "unacceptable")
_PARADIGM = ("paradigm", "uid")
_PHENOMENON = ("linguistics_term", "phenomenon")
_MULTIBLIMP = ("sen", "wrong_sen")
# All three are needed: in error correction, the source sentence is the bad one.
_RUBLIMP = ("source_sentence", "target_sentence", "pid")
_MARVIN_LINZEN = ("grammatical", "ungrammatical", "test_case")
#: The good and the bad continuation, and the prefix of each.
_CONTINUATIONS = (
    ("target1", "target2", "context1", "context1"),  # EWoK, as BabyLM's pipeline scores it
    ("property_phrase", "property_phrase", "prefix_acceptable", "prefix_unacceptable"),  # COMPS
    ("continuation_good", "continuation_bad", "prefix_good", "prefix_bad"),
    ("continuation_good", "continuation_bad", "prefix", "prefix"),
    ("continuation", "continuation", "prefix_good", "prefix_bad"),
)
_EWOK_PARADIGM = "domain"


class _Columns(NamedTuple):
    good: str
    bad: str
    paradigm: str = ""
    phenomenon: str = ""
    good_prefix: str = ""
    bad_prefix: str = ""


@functools.lru_cache(maxsize=64)
def _choose(present: tuple[str, ...], named: tuple[str, ...]) -> _Columns | None:
    good, bad, paradigm, phenomenon = (
        tables.first_present(names, present) or ""
        for names in (_GOOD, _BAD, _PARADIGM, _PHENOMENON)
    )
    suites = [_MULTIBLIMP, _RUBLIMP]
    if good and bad:
        suites = [(good, bad)] if paradigm or phenomenon else [_MARVIN_LINZEN, (good, bad)]
    for names in [named] if named else suites:
        if set(names) <= set(present):
            usual = ("", "", paradigm, phenomenon)
            return _Columns(*names, *usual[len(names) :])
    for names in () if named else _CONTINUATIONS:
        if set(names) <= set(present):
            if names == _CONTINUATIONS[0] and _EWOK_PARADIGM in present:
                paradigm = paradigm or _EWOK_PARADIGM
            return _Columns(*names[:2], paradigm, phenomenon, *names[2:])
    return None


def is_header(present: Collection[str], named: Sequence[str] = ()) -> bool:
    return _choose(tuple(present), tuple(named)) is not None


def read_rows(source: RowSource, named: Sequence[str], order: str | None) -> Iterator[Pair]:
    """`named` is `--columns`. `order` matters to tuples only."""
    accepts = functools.partial(is_header, named=named)
    sentences = ("bad", "good") if order == BAD_FIRST else ("good", "bad")
    tuple_columns = [sentences, (*sentences, "paradigm"), (*sentences, "paradigm", "phenomenon")]
    needs = f"the columns {', '.join(named)}" if named else NEEDS
    previous = None
    for record in source.records(accepts, needs, tuple_columns):
        place, cells = record
        columns = _choose(tuple(cells), tuple(named))
        assert columns is not None
        if columns != previous:
            source.use(*columns)
            previous = columns
        good, bad = tables.text_cell(record, columns.good), tables.text_cell(record, columns.bad)
        paradigm, phenomenon = (tables.name_cell(record, n) if n else "" for n in columns[2:4])
        if columns[:3] == _MARVIN_LINZEN:
            # As in simple_agrmt--sing_MS_MV--0: the construction, its number and an index.
            paradigm = paradigm.partition("--")[0]
        if not columns.good_prefix:
            yield Pair(good, bad, paradigm, phenomenon, place)
            continue
        before_good, before_bad = (tables.text_cell(record, name) for name in columns[4:])
        yield Pair(
            *(_joined(before_good, good), _joined(before_bad, bad), paradigm, phenomenon, place),
            prefixes=(len(before_good), len(before_bad)),
        )


def _joined(prefix: str, continuation: str) -> str:
    """With a space, unless the script has none or the continuation starts with punctuation."""
    touches = is_unspaced(prefix + continuation) or continuation[0] in ",.;:!?"
    return prefix + continuation if touches else f"{prefix} {continuation}"
