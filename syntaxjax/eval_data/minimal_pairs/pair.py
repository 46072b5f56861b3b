"""A minimal pair, and the orders in which its sentences may be written."""

from typing import NamedTuple

GOOD_FIRST, BAD_FIRST = "good_first", "bad_first"
ORDERS = (GOOD_FIRST, BAD_FIRST)


class Pair(NamedTuple):
    """A format's reader leaves the paradigm and the phenomenon empty if the file names none."""

    good: str
    bad: str
    paradigm: str
    phenomenon: str
    place: str
    #: The characters of the good and of the bad sentence that are a prefix, and are not scored.
    prefixes: tuple[int, int] = (0, 0)

    def as_row(self) -> dict[str, str]:
        """In the columns from which it would be read again."""
        groups = {"paradigm": self.paradigm, "phenomenon": self.phenomenon}
        if not any(self.prefixes):
            return {"sentence_good": self.good, "sentence_bad": self.bad, **groups}
        row: dict[str, str] = {}
        for side, text, size in zip(("good", "bad"), self[:2], self.prefixes, strict=True):
            row |= {f"prefix_{side}": text[:size], f"continuation_{side}": text[size:].lstrip()}
        return row | groups
