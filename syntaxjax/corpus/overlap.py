"""Finding held-out text in the training text, in memory that grows with the held-out text.

Only letters and digits are compared, in lower case, so spacing and punctuation hide no copy.
"""

import re
import string
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from syntaxjax.corpus.scripts import UNSPACED_CHARACTER

#: Raise it if `find_copies` would find other passages. Runs with several datasets leave those out.
RULES_VERSION = 1
#: Shorter sentences recur by chance, and so do runs of passages that have fewer words in all.
LEAST_SENTENCE_WORDS = 8
LEAST_RUN_WORDS = 20
#: In passages. The longer run has enough words even if each line has only one.
_RUN_LENGTHS = 5, 25

_OTHER_FULL_STOPS = re.compile("[\u3002\u061f\u0964]")  # Chinese, Arabic and Devanagari
_OTHER_PUNCTUATION = re.compile(r"[^\w\x00-\x7f]")
_TO_FULL_STOPS = bytes.maketrans(b"!?", b"..")
_PUNCTUATION = string.punctuation.encode().translate(None, b".!?")


def find_leaks(held_out: Iterable[str], training: Iterable[str]) -> set[int]:
    """The indices of the held-out passages that also occur in training. Reads each once."""
    passages = list(map(_plain, held_out))
    keys = {unit.key for unit in _units(passages)}
    shared = keys.intersection(unit.key for unit in _units(map(_plain, training) if keys else ()))
    return _passages_with(shared, passages)


def find_copies(held_out: Iterable[str], training: Iterable[str]) -> set[int]:
    """The indices of the training passages that repeat held-out text. Reads each once."""
    keys = {unit.key for unit in _units(map(_plain, held_out))}
    return _passages_with(keys, map(_plain, training))


def _passages_with(keys: set[int], passages: Iterable[bytes]) -> set[int]:
    indices: set[int] = set()
    for unit in _units(passages if keys else ()):
        if unit.key in keys and sum(map(_count_words, unit.texts)) >= unit.least_words:
            indices.update(range(unit.end - len(unit.texts), unit.end))
    return indices


class _Unit(NamedTuple):
    """A passage, a sentence in it, or a run of passages."""

    key: int
    end: int  # the index after its last passage
    texts: tuple[bytes, ...]
    least_words: int


def _units(passages: Iterable[bytes]) -> Iterator[_Unit]:
    latest_keys: tuple[int, ...] = ()
    latest: tuple[bytes, ...] = ()
    kept = max(_RUN_LENGTHS) - 1
    for end, passage in enumerate(passages, 1):
        latest_keys, latest = (*latest_keys[-kept:], _key(passage)), (*latest[-kept:], passage)
        yield _Unit(latest_keys[-1], end, (passage,), LEAST_SENTENCE_WORDS)
        if b"." in passage:
            for sentence in passage.split(b"."):
                yield _Unit(_key(sentence), end, (sentence,), LEAST_SENTENCE_WORDS)
        for length in _RUN_LENGTHS:
            if length <= end:
                yield _Unit(hash(latest_keys[-length:]), end, latest[-length:], LEAST_RUN_WORDS)


def _plain(text: str) -> bytes:
    """Lower-case words, spaces, and a full stop for each mark between sentences."""
    if not text.isascii():
        text = _OTHER_FULL_STOPS.sub(".", unicodedata.normalize("NFKC", text).casefold())
        text = _OTHER_PUNCTUATION.sub("", text)
    return text.encode().lower().translate(_TO_FULL_STOPS, _PUNCTUATION).strip(b". ")


def _key(plain: bytes) -> int:
    return hash(plain.translate(None, b" ."))


def _count_words(plain: bytes) -> int:
    """In a script without spaces, two characters count as a word."""
    text, characters = UNSPACED_CHARACTER.subn(" ", plain.decode().replace(".", " "))
    return len(text.split()) + characters // 2
