"""A base prompt, whose run is patched, and a source prompt, which gives the activations."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

_TEMPLATE_ITEMS = 100  # unless a limit says otherwise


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


@dataclasses.dataclass(frozen=True)
class PatchingTask:
    name: str
    items: list[Item]
    regions: Sequence[str] = ()  # a template's; rows have none

    @property
    def is_generated(self) -> bool:
        return bool(self.regions)

    def first(self, limit: int | None) -> Self:
        default = _TEMPLATE_ITEMS if self.is_generated else None
        return dataclasses.replace(self, items=self.items[: limit or default])

    @functools.cached_property
    def columns(self) -> list[str]:
        """The names of a heat map's: the regions, the first row's words, or numbers."""
        if self.regions:
            return list(self.regions)
        lengths, first = {len(item.base.ends) for item in self.items}, self.items[0]
        if len(lengths) > 1:
            return [*map(str, range(1, max(lengths))), "last"]
        pairs = zip(first.base.text.split(), first.source.text.split(), strict=True)
        return ["/".join(dict.fromkeys(pair)) for pair in pairs]

    def column_of(self, item: Item) -> list[int]:
        """By word. An item's last word is in the last column, however many words it has."""
        return [*range(len(item.base.ends) - 1), len(self.columns) - 1]
