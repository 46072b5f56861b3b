"""Splitting text into words as a treebank does, where no rules of spaCy's do.

Chinese, Japanese and Thai have no spaces, Hebrew and Arabic fuse words, and a Vietnamese word
has spaces inside. An averaged perceptron decides at each gap between two characters whether a
word ends there.
"""

import collections
import dataclasses
import itertools
import random
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from syntaxjax.corpus.scripts import Span, character_spans
from syntaxjax.storage.records import read_versioned, write_json

FILE = "segmenter.json"
FORMAT_VERSION = 1
_EPOCHS = 6
#: Runs of characters around a gap, as offsets from the character after it.
_WINDOWS = ((-2, -1), (-1, 0), (0, 1), (1, 2), (-2, 0), (-1, 1), (0, 2), (-3, 0), (0, 3), (-2, 2))
_LONGEST_CONTEXT = 12  # characters up to the nearest space


class _Gap(NamedTuple):
    before: int  # where the character before it ends
    after: int  # where the next one starts, past any space
    kinds: str  # of those two characters
    features: list[str]


@dataclasses.dataclass
class Segmenter:
    weights: dict[str, float]
    seen_kinds: set[str]

    def split(self, text: str) -> list[Span]:
        start, words = len(text) - len(text.lstrip()), []
        for gap in _gaps(text):
            if self._ends_word(gap):
                words.append((start, gap.before))
                start = gap.after
        return [*words, (start, len(text.rstrip()))] if text.strip() else []

    def _ends_word(self, gap: _Gap) -> bool:
        if gap.kinds not in self.seen_kinds:
            left, space, right = gap.kinds.split("|")
            return bool(space) or left != right
        return sum(self.weights.get(feature, 0) for feature in gap.features) > 0

    def save(self, folder: Path) -> None:
        content = {"weights": self.weights, "seen_kinds": sorted(self.seen_kinds)}
        write_json(folder / FILE, {"format_version": FORMAT_VERSION} | content)


def load_segmenter(folder: Path) -> Segmenter:
    stored = read_versioned(folder / FILE, FORMAT_VERSION)
    return Segmenter(stored["weights"], set(stored["seen_kinds"]))


def train_segmenter(examples: Sequence[tuple[str, Sequence[Span]]], seed: int) -> Segmenter:
    """Each example is a text with the spans of its words."""
    weights: collections.Counter[str] = collections.Counter()
    timed_updates: collections.Counter[str] = collections.Counter()  # which give the average
    seen_kinds, step = set(), 0
    order, generator = list(examples), random.Random(seed)
    for _ in range(_EPOCHS):
        generator.shuffle(order)
        for text, words in order:
            ends = {end for _, end in words}
            for gap in _gaps(text):
                seen_kinds.add(gap.kinds)
                step += 1
                target = 1 if gap.before in ends else -1
                if target * sum(weights[feature] for feature in gap.features) <= 0:
                    for feature in gap.features:
                        weights[feature] += target
                        timed_updates[feature] += target * step
    averaged = {name: round(weights[name] - timed_updates[name] / step, 3) for name in weights}
    return Segmenter(averaged, seen_kinds)


def _kind(character: str) -> str:
    """Its script if it is a letter, and else its Unicode category, such as P for punctuation."""
    if character.isalpha():
        return unicodedata.name(character, "L").split()[0]
    return unicodedata.category(character)[0]


def _gaps(text: str) -> Iterator[_Gap]:
    spans = character_spans(text)
    characters = [text[start:end].lower() for start, end in spans]
    written = [index for index, (start, _) in enumerate(spans) if not text[start].isspace()]
    padded = [" ", " ", " ", *characters, " ", " ", " "]
    for left, right in itertools.pairwise(written):
        before, after = spans[left][1], spans[right][0]
        space = " " if before < after else ""
        kinds = f"{_kind(characters[left][0])}|{space}|{_kind(characters[right][0])}"
        # Without the gap's own space, so that each window holds as many characters.
        around = [*padded[left + 1 : left + 4], *padded[right + 3 : right + 6]]
        features = [f"{a},{b}{space}:" + "".join(around[3 + a : 3 + b]) for a, b in _WINDOWS]
        head = text[max(0, before - _LONGEST_CONTEXT) : before].lower().rpartition(" ")[2]
        tail = text[after : after + _LONGEST_CONTEXT].lower().partition(" ")[0]
        features += [f"head{space}:{head}", f"tail{space}:{tail}", f"both:{head}|{space}{tail}"]
        yield _Gap(before, after, kinds, [kinds, *features])
