"""Which rows come when: epoch after epoch, of which the first may hold shorter examples."""

from typing import NamedTuple

import numpy as np

from syntaxjax.corpus.packing.rows import NO_ROW, PackedRows
from syntaxjax.training.order import EpochOrder


class Short(NamedTuple):
    """In the first `epochs`, no example is longer than `length`. The rows keep their shape."""

    epochs: int = 0
    length: int = 0


class Epochs:
    """An endless sequence of rows. Each epoch has every token of the text once."""

    def __init__(self, rows: PackedRows, short: Short, seed: int) -> None:
        self._rows, self._order = rows, EpochOrder(len(rows), seed)
        self._short, self._short_count = short, 0
        self.short_rows = rows.with_longest(short.length) if short.epochs else None
        if self.short_rows:
            self._short_order = EpochOrder(len(self.short_rows), seed)
            self._short_count = short.epochs * len(self.short_rows)

    def build(self, start: int, is_wanted: np.ndarray, *frame: int) -> dict[str, np.ndarray]:
        """`PackedRows.build` of the rows from number `start` on. An unwanted one is left empty."""
        short = min(len(is_wanted), max(0, self._short_count - start))
        parts = []
        if self.short_rows and short:
            chosen = np.where(is_wanted[:short], self._short_order.take(start, short), NO_ROW)
            parts.append(self.short_rows.build(chosen, *frame))
        if long := len(is_wanted) - short:
            chosen = self._order.take(self._among_long(start + short), long)
            parts.append(self._rows.build(np.where(is_wanted[short:], chosen, NO_ROW), *frame))
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def is_short(self, count: int) -> bool:
        """Whether the first `count` rows are all of the short epochs."""
        return 0 < self._short_count >= count

    def tokens_in(self, count: int) -> int:
        """The text tokens in the first `count` rows."""
        if self.short_rows and count < self._short_count:
            rows, order = self.short_rows, self._short_order
        else:
            rows, order, count = self._rows, self._order, self._among_long(count)
        epoch, begun = divmod(count, len(rows))
        tokens = rows.text_tokens
        return int(epoch * tokens.sum() + tokens[order.permutation(epoch)[:begun]].sum())

    def _among_long(self, number: int) -> int:
        """The number that a row would have if no epoch were short."""
        return number - self._short_count + self._short.epochs * len(self._rows)
