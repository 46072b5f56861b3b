"""Finding held-out text in the training text, in memory that grows with the held-out text.

Only letters and digits are compared, in lower case, so spacing and punctuation hide no copy.
"""

import collections
import dataclasses
import re
import string
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from syntaxjax.corpus.scripts import UNSPACED_CHARACTER

#: Shorter sentences recur by chance, and so do runs of passages that have fewer words in all.
LEAST_SENTENCE_WORDS = 8
RUN_PASSAGES, LEAST_RUN_WORDS = 5, 20
#: Of the training passages, the most that held-out text which nobody chose may take away.
_MOST_TRAINING_SHARE = 0.1

_OTHER_FULL_STOPS = re.compile("[\u3002\u061f\u0964]")  # Chinese, Arabic and Devanagari
_OTHER_PUNCTUATION = re.compile(r"[^\w\x00-\x7f]")
_TO_FULL_STOPS = bytes.maketrans(b"!?", b"..")
_PUNCTUATION = string.punctuation.encode().translate(None, b".!?")

#: Texts, each after its position among all passages.
Numbered = Iterable[tuple[int, str]]


class Positions:
    """A set of the numbers below `total`, at one bit each."""

    def __init__(self, total: int) -> None:
        self._bits, self._count = bytearray(total // 8 + 1), 0

    def __len__(self) -> int:
        return self._count

    def __contains__(self, position: int) -> bool:
        return bool(self._bits[position // 8] >> position % 8 & 1)

    def update(self, positions: Iterable[int]) -> None:
        for position in positions:
            self._count += position not in self
            self._bits[position // 8] |= 1 << position % 8


@dataclasses.dataclass(frozen=True)
class Overlap:
    """The passages of each part that share text with the other."""

    held_out: Positions
    training: Positions

    def to_leave_out(self, is_chosen: bool, training_passages: int) -> Positions:
        """The training passages, unless that is much of the text and no user chose what is held."""
        is_little = len(self.training) <= _MOST_TRAINING_SHARE * training_passages
        return self.training if is_chosen or is_little else self.held_out


def find_overlap(held_out: Numbered, training: Numbered, total: int) -> Overlap:
    """Reads each once. All positions are below `total`."""
    known: dict[int, list[int]] = collections.defaultdict(list)
    for unit in _units(held_out):
        if sum(map(_count_words, unit.texts)) >= unit.least_words:
            known[unit.key] += unit.positions
    overlap = Overlap(Positions(total), Positions(total))
    for unit in _units(training) if known else ():
        if unit.key in known:
            overlap.training.update(unit.positions)
            overlap.held_out.update(known[unit.key])
            known[unit.key].clear()  # they need marking only once
    return overlap


class _Unit(NamedTuple):
    """A passage, a sentence in it, or a run of passages."""

    key: int
    positions: tuple[int, ...]
    texts: tuple[bytes, ...]
    least_words: int


def _units(passages: Numbered) -> Iterator[_Unit]:
    run: collections.deque[tuple[int, int, bytes]] = collections.deque(maxlen=RUN_PASSAGES)
    for position, text in passages:
        plain = _plain(text).strip(b". ")
        run.append((_key(plain), position, plain))
        yield _Unit(run[-1][0], (position,), (plain,), LEAST_SENTENCE_WORDS)
        if b"." in plain:
            for sentence in plain.split(b"."):
                yield _Unit(_key(sentence), (position,), (sentence,), LEAST_SENTENCE_WORDS)
        if len(run) == RUN_PASSAGES:
            keys, positions, texts = zip(*run, strict=True)
            yield _Unit(hash(keys), positions, texts, LEAST_RUN_WORDS)


def _plain(text: str) -> bytes:
    """Lower-case words, spaces, and a full stop for each mark that can end a sentence."""
    if not text.isascii():
        text = _OTHER_FULL_STOPS.sub(".", unicodedata.normalize("NFKC", text).casefold())
        text = _OTHER_PUNCTUATION.sub("", text)
    return text.encode().lower().translate(_TO_FULL_STOPS, _PUNCTUATION)


def _key(plain: bytes) -> int:
    return hash(plain.translate(None, b" ."))


def _count_words(plain: bytes) -> int:
    """In a script without spaces, two characters count as a word."""
    text, characters = UNSPACED_CHARACTER.subn(" ", plain.decode().replace(".", " "))
    return len(text.split()) + characters // 2
