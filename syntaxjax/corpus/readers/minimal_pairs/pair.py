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
