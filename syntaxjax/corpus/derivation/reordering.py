"""Other orders of a sentence's words, as in the impossible languages of Kallini et al. (2024).

What moves is the text between two spaces. A minimal pair has no parse, and only a rule that reads
the text alone splits it just as the corpus was split. It also leaves each word's pieces as they
were: a clitic or a full stop that moved by itself would be tokenized otherwise.
"""

import bisect
import functools
import hashlib
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from syntaxjax.corpus.datasets.manifest import DerivationRecord
from syntaxjax.corpus.scripts import Span, marker_length, spaced_words
from syntaxjax.corpus.sentence import NO_BRACKETS, ROOT, Sentence
from syntaxjax.errors import UserError, suggestion

_KINDS = ("reverse", "shuffle", "fixed_shuffle")
_WINDOW = re.compile(r"window:([2-9]|[1-9][0-9]{1,3})")
_SPACE = re.compile(r"\s")


class Reordering(NamedTuple):
    kind: str  # one of `_KINDS`, or window:N
    seed: int = 0

    @classmethod
    def named(cls, kind: object, seed: int) -> Self:
        if not isinstance(kind, str) or not (kind in _KINDS or _WINDOW.fullmatch(kind)):
            raise UserError(
                f"reorder is {kind!r}, but must be {', '.join(_KINDS)}, or window:N with N from 2 "
                f"to 9999.{suggestion(str(kind), [*_KINDS, 'window:3'])}"
            )
        return cls(kind, 0 if kind == "reverse" else seed)

    @classmethod
    def of(cls, derivations: Sequence[DerivationRecord]) -> Self | None:
        """That of a dataset which was derived so. Nothing is derived from a reordered one."""
        last = derivations[-1] if derivations else None
        return cls.named(last["reorder"], last["seed"]) if last and "reorder" in last else None

    def __str__(self) -> str:
        return f"{self.kind} with seed {self.seed}" if self.seed else self.kind

    def in_words(self) -> str:
        if self.kind == "reverse":
            return "reversed"
        how = {"shuffle": "afresh", "fixed_shuffle": "by one fixed permutation for each length"}
        within = f"by one fixed permutation within each window of {self.kind.partition(':')[2]}"
        return f"shuffled {how.get(self.kind, within)} (seed {self.seed})"

    def order(self, length: int, key: str) -> list[int]:
        """For each new position, the old one. Only a fresh shuffle depends on `key`."""
        if self.kind == "reverse":
            return list(reversed(range(length)))
        if self.kind == "shuffle":
            return _permutation(length, f"{self.seed} {key}")
        window = int(self.kind.partition(":")[2] or length or 1)
        return [
            start + position
            for start in range(0, length, window)
            for position in _fixed_permutation(min(window, length - start), self.seed)
        ]

    def of_pair(self, good: str, bad: str) -> tuple[str, str]:
        """Both get one fresh shuffle, or its luck would swamp the difference between them."""
        key = "\n".join(sorted([good, bad]))
        return self.apply(Sentence(good), key).text, self.apply(Sentence(bad), key).text

    def apply(self, sentence: Sentence, key: str) -> Sentence:
        """Tags and arcs follow their words. The spaces, and a speaker's label, stay where they are.

        Brackets are dropped, since a constituent's words are no longer neighbours.
        """
        text, spans = sentence.text, _moving_spans(sentence)
        parts, new_starts, size, previous_end = list[str](), [0] * len(spans), 0, 0
        for (slot_start, slot_end), old in zip(spans, self.order(len(spans), key), strict=True):
            gap, moved = text[previous_end:slot_start], text[slice(*spans[old])]
            parts += gap, moved
            new_starts[old] = size + len(gap)
            size, previous_end = new_starts[old] + len(moved), slot_end

        starts, placed = [start for start, _ in spans], []
        for number, word in enumerate(sentence.words, 1):
            span = bisect.bisect_right(starts, word.start) - 1
            new_start = new_starts[span] if span >= 0 else -1
            shift = new_start - starts[span] if span >= 0 else 0
            placed.append((new_start, number, shift, word))
        placed.sort()
        new_numbers = {number: new for new, (_, number, _, _) in enumerate(placed, 1)}
        words = tuple(
            word._replace(
                start=word.start + shift,
                end=word.end + shift,
                head=new_numbers[word.head] if word.head > ROOT else word.head,
                shared_brackets=NO_BRACKETS,
            )
            for _, _, shift, word in placed
        )
        return Sentence("".join(parts) + text[previous_end:], words, sentence.starts_document)


def _moving_spans(sentence: Sentence) -> list[Span]:
    text = sentence.text
    indent = len(text) - len(text.lstrip())
    label_end = indent + marker_length(text[indent:])
    for word in sentence.words:  # an annotated word with a space inside, as in "10 000", is not cut
        if _SPACE.search(text, word.start, word.end):
            text = text[: word.start] + "x" * (word.end - word.start) + text[word.end :]
    return [span for span in spaced_words(text) if span[0] >= label_end]


def _permutation(length: int, key: str) -> list[int]:
    """From a hash, and not from a library's generator: a stored model needs the same for good.

    With one key, a longer permutation keeps a shorter one's positions in the same order.
    """
    digest = hashlib.shake_128(key.encode(errors="replace")).digest(8 * length)
    return np.frombuffer(digest, "<u8").argsort(kind="stable").tolist()


@functools.lru_cache(maxsize=1024)
def _fixed_permutation(length: int, seed: int) -> list[int]:
    """Never the order as written, which one seed in six would give to windows of three."""
    drawn = (_permutation(length, f"{seed} {length} {draw}") for draw in itertools.count())
    return next(order for order in drawn if length < 2 or order != sorted(order))
