"""A base prompt, whose run is patched, and a source prompt, which gives the activations."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self


class Prompt(NamedTuple):
    text: str
    ends: tuple[int, ...]  # the character after each word, or after each region of a template
    next_word: str  # with the space before it, if it has one
    type: str  # what decides the next word, such as `plural`

    @classmethod
    def of(cls, regions: Sequence[str], next_word: str, type: str) -> Self:
        """The regions hold the spaces between them.

        >>> Prompt.of(["The", " taxi drivers", ""], " are", "plural")[:2]
        ('The taxi drivers', (3, 16, 16))
        """
        prefixes = [" ".join(prefix.split()) for prefix in itertools.accumulate(regions)]
        return cls(prefixes[-1], tuple(map(len, prefixes)), next_word, type)


class Item(NamedTuple):
    place: str  # for messages
    base: Prompt
    source: Prompt

    @property
    def texts(self) -> frozenset[str]:
        """Equal for an item's copies, and for the item the other way round."""
        return frozenset((self.base.text, self.source.text))

    def swapped(self) -> Self:
        return self._replace(base=self.source, source=self.base)


class PatchingTask(NamedTuple):
    name: str
    regions: list[str]  # a template's names for them; for rows, the words of the longest base
    items: list[Item]
    is_generated: bool
