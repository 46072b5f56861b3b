"""Many constituency trees of one length at once: their statistics, and what two have in common.

Shape letters: N trees, G gaps between the words of each.
"""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from syntaxjax.corpus.datasets.dataset import Part


@dataclasses.dataclass(frozen=True)
class Bracketings:
    """A span splits at its gaps of the least depth. As in TreeReg, the leftmost splits first."""

    depths: np.ndarray  # [N, G] the `shared_brackets` of every word but the first

    def __len__(self) -> int:
        return len(self.depths)

    def __getitem__(self, rows: np.ndarray) -> "Bracketings":
        return Bracketings(self.depths[rows])

    @property
    def gaps(self) -> int:
        return self.depths.shape[1]

    @classmethod
    def split_by(cls, order_NG: np.ndarray) -> "Bracketings":
        """The trees in which each span splits where any numbers are least."""
        (count, gaps), (first, last) = order_NG.shape, _spans(order_NG)
        rows = np.broadcast_to(np.arange(count)[:, None], order_NG.shape)
        shape = count, gaps + 1, gaps + 1
        row, first, last = np.unravel_index(
            np.unique(np.ravel_multi_index((rows, first, last), shape)), shape
        )
        changes = np.zeros((count, gaps + 1), np.int64)
        np.add.at(changes, (row, first), 1)
        np.add.at(changes, (row, last), -1)
        return cls(changes.cumsum(axis=1)[:, :-1])

    @functools.cached_property
    def _binary_spans(self) -> tuple[np.ndarray, np.ndarray]:
        return _spans(self.depths.astype(np.int64) * self.gaps + np.arange(self.gaps))

    @functools.cached_property
    def brackets(self) -> np.ndarray:
        """[N, G] numbers that are equal for equal brackets; -1 for the whole sentence's."""
        first, last = self._binary_spans
        return np.where(last - first < self.gaps, first * (self.gaps + 1) + last, -1)

    @functools.cached_property
    def statistics(self) -> np.ndarray:
        """[N, 3] the shares of splits that take off a first word and a last one; log mean depth."""
        (first, last), at = self._binary_spans, np.arange(self.gaps)
        columns = [first == at, last == at + 1, last - first]
        takes_first, takes_last, depth = (column.mean(axis=1) for column in columns)
        return np.stack([takes_first, takes_last, np.log(depth)], axis=1)

    def shifted(self, random: np.random.Generator) -> "Bracketings":
        """Each tree moved along its words, so that what leaves at one end enters at the other."""
        moved = (np.arange(self.gaps) + random.integers(self.gaps, size=(len(self), 1))) % self.gaps
        return self.split_by(np.take_along_axis(self.depths, moved, axis=1))

    def invented(self, count: int, random: np.random.Generator) -> "Bracketings":
        """Binary trees of any shape, some of which lean to the left and some to the right."""
        slopes = random.uniform(-0.5, 0.5, (count, 1))
        return self.split_by(random.random((count, self.gaps)) + slopes * np.arange(self.gaps))


def _spans(order_NG: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[N, G] the first and the last word, from 0, of the constituent that splits at each gap."""
    from_right = _nearest_lower(order_NG[:, ::-1])[:, ::-1]
    return _nearest_lower(order_NG) + 1, order_NG.shape[1] - 1 - from_right


def _nearest_lower(order_NG: np.ndarray) -> np.ndarray:
    """[N, G] the nearest gap to the left that has a lower number; or -1."""
    left = np.broadcast_to(np.arange(order_NG.shape[1]) - 1, order_NG.shape)
    while (skips := (left >= 0) & (np.take_along_axis(order_NG, left, axis=1) >= order_NG)).any():
        left = np.where(skips, np.take_along_axis(left, left, axis=1), left)
    return left


def gaps_by_length(part: Part, sentences: np.ndarray, most: int) -> Iterator[np.ndarray]:
    """[N, G] the indices of the words after gaps, about `most` at a time.

    Only sentences that have brackets count, and a choice of them: three words or more.
    """
    sentences = sentences[part.columns["sentence_words"][sentences] > 2]
    sentences = sentences[part.columns["word_shared_brackets"][part.word_bounds[sentences]] == 0]
    sizes = part.columns["sentence_words"][sentences]
    for size in np.unique(sizes).tolist():
        group = sentences[sizes == size]
        for block in np.array_split(group, min(len(group), 1 + len(group) * size // most)):
            yield part.word_bounds[block][:, None] + np.arange(1, size)
