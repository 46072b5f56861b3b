"""Many dependency trees of one length at once: their statistics, and what two have in common.

Shape letters: N trees, L words in each.
"""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from syntaxjax.corpus.datasets.dataset import Part
from syntaxjax.corpus.sentence import NO_HEAD, ROOT


@dataclasses.dataclass(frozen=True)
class Trees:
    """Words count from 1, as in CoNLL-U. A tree may have several roots."""

    heads: np.ndarray  # [N, L]
    relations: np.ndarray  # [N, L]

    def __len__(self) -> int:
        return len(self.heads)

    def __getitem__(self, rows: np.ndarray) -> "Trees":
        return Trees(self.heads[rows], self.relations[rows])

    @property
    def length(self) -> int:
        return self.heads.shape[1]

    @property
    def _positions(self) -> np.ndarray:
        return np.broadcast_to(np.arange(1, self.length + 1), self.heads.shape)

    @functools.cached_property
    def _parents(self) -> np.ndarray:
        """[N * L] indices among all the words; -1 for a root."""
        firsts = self.length * np.arange(len(self))[:, None]
        return np.where(self.heads == ROOT, -1, firsts + self.heads - 1).ravel()

    @functools.cached_property
    def _descent(self) -> tuple[np.ndarray, np.ndarray]:
        """All pairs of a word and one of its ancestors or itself, as two arrays of indices."""
        words, ancestors = [np.arange(self.heads.size)], [np.arange(self.heads.size)]
        while len(words[-1]):
            parents = self._parents[ancestors[-1]]
            words.append(words[-1][parents >= 0])
            ancestors.append(parents[parents >= 0])
        return np.concatenate(words), np.concatenate(ancestors)

    @functools.cached_property
    def _sizes(self) -> np.ndarray:
        """[N * L] the number of words in each word's subtree."""
        return np.bincount(self._descent[1])

    @functools.cached_property
    def _edges(self) -> tuple[np.ndarray, np.ndarray]:
        """[N * L] the positions of the first and the last word of each word's subtree."""
        (words, ancestors), positions = self._descent, self._positions.ravel()
        first, last = positions.copy(), positions.copy()
        np.minimum.at(first, ancestors, positions[words])
        np.maximum.at(last, ancestors, positions[words])
        return first, last

    @functools.cached_property
    def statistics(self) -> np.ndarray:
        """[N, 5] shares of heads to the left and next door, mean log length and depth, crossing."""
        offsets = np.where(self.heads == ROOT, 0, self.heads - self._positions)
        first, last = self._edges
        has_gap = (last - first + 1 != self._sizes).reshape(self.heads.shape)
        columns = [
            np.mean(offsets < 0, axis=1),
            np.mean(abs(offsets) == 1, axis=1),
            np.log(abs(offsets).sum(axis=1) + 1),
            np.log(self._sizes.reshape(self.heads.shape).mean(axis=1)),  # the mean depth, from 1
            has_gap.any(axis=1) / 4,
        ]
        return np.stack(columns, axis=1)

    @functools.cached_property
    def parts(self) -> dict[str, np.ndarray]:
        """[N, L] numbers, which are equal where two trees have the same part; -1 for none.

        Attaching a word to its head makes one of TreeReg's brackets. That of the whole sentence is
        in every tree, and is left out.
        """
        positions, heads, base = self._positions, self.heads, self.length + 1
        first, last = (edge.reshape(heads.shape) for edge in self._edges)
        heads_last = self._edges[1][self._parents].reshape(heads.shape)
        is_left = positions < heads
        start, end = np.where(is_left, first, heads), np.where(is_left, heads_last, last)
        has_bracket = (heads != ROOT) & (end - start + 1 < self.length)
        undirected = np.minimum(positions, heads) * base + np.maximum(positions, heads)
        return {
            "arcs": heads * base + positions,
            "undirected_arcs": np.where(heads != ROOT, undirected, -1),
            "brackets": np.where(has_bracket, start * base + end, -1),
            "relations": np.where(self.relations > 0, self.relations * base + positions, -1),
        }

    def distances(self) -> np.ndarray:
        """[N, L, L] the number of arcs between two words."""
        words, ancestors = self._descent
        is_above = np.zeros((*self.heads.shape, self.length), np.float32)
        is_above.reshape(-1, self.length)[words, ancestors % self.length] = 1
        counts = is_above.sum(axis=2)
        return counts[:, :, None] + counts[:, None, :] - 2 * is_above @ is_above.mT

    def reattached(self, random: np.random.Generator) -> "Trees":
        """Trees of any shape, with these relations. The root is first, and heads point left."""
        heads = np.ceil(random.random(self.heads.shape) * np.arange(self.length)).astype(np.int64)
        root_first = np.argsort(self.heads != ROOT, axis=1, kind="stable")
        return Trees(heads, np.take_along_axis(self.relations, root_first, axis=1))

    def reordered(self, random: np.random.Generator) -> "Trees":
        """Projective trees in which some words, with their subtrees, have moved around their heads.

        The words keep their depths, their relations and the distances between them.
        """
        shape, parents, sizes = self.heads.shape, self._parents, self._sizes
        is_moved = random.random(shape) < random.random((len(self), 1))
        # Short subtrees tend to stay near their heads, as they do in languages.
        anew = sizes.reshape(shape) * random.uniform(0.1, 2, shape) * random.choice([-1, 1], shape)
        places = np.where(is_moved, anew, self._positions - self.heads).ravel()

        families = np.where(parents >= 0, parents, -1 - np.arange(len(parents)) // self.length)
        order = np.lexsort((places, families))
        before = np.cumsum(sizes[order]) - sizes[order]
        eldest = np.searchsorted(families[order], families[order])
        within_parent = np.empty_like(sizes)  # where a subtree starts
        within_parent[order] = before - before[eldest]
        within_parent += (parents >= 0) & (places > 0)

        (words, ancestors), is_left = self._descent, (parents >= 0) & (places < 0)
        starts = np.bincount(words, within_parent[ancestors])
        on_left = np.bincount(parents[is_left], sizes[is_left], minlength=len(sizes))
        positions = (starts + on_left).astype(np.int64) + 1
        heads = np.where(parents >= 0, positions[parents], ROOT).reshape(shape)
        order = np.argsort(positions.reshape(shape), axis=1)
        return Trees(*(np.take_along_axis(x, order, axis=1) for x in (heads, self.relations)))


def joined(*groups: Trees) -> Trees:
    return Trees(np.vstack([x.heads for x in groups]), np.vstack([x.relations for x in groups]))


def shared_by_row(parts_NL: np.ndarray, others_NL: np.ndarray) -> np.ndarray:
    """[N] how many of one kind of `Trees.parts` two trees in the same row both have."""
    both = np.sort(np.hstack([parts_NL, others_NL]), axis=1)
    return np.sum((both[:, 1:] == both[:, :-1]) & (both[:, 1:] >= 0), axis=1)


def shared_by_pair(parts_NL: np.ndarray, others_ML: np.ndarray) -> np.ndarray:
    """[N, M] the same for each tree and each of the others."""
    known, numbers = np.unique(others_ML, return_inverse=True)
    has_part = np.zeros((len(known) + 1, len(others_ML)), np.int16)
    has_part[numbers.reshape(others_ML.shape), np.arange(len(others_ML))[:, None]] = others_ML >= 0
    rows = np.minimum(np.searchsorted(known, parts_NL), len(known) - 1)
    rows[known[rows] != parts_NL] = -1
    return has_part[rows.T].sum(axis=0, dtype=np.int16)


def words_by_length(part: Part, sentences: np.ndarray, most: int) -> Iterator[np.ndarray]:
    """[N, L] the indices of the sentences' words that have a head, about `most` at a time."""
    heads, bounds = part.columns["word_head"], part.word_bounds
    sizes = part.columns["sentence_words"][sentences]
    headless = np.diff(np.searchsorted(np.flatnonzero(heads == NO_HEAD), bounds))[sentences]
    kinds = sizes.astype(np.int64) << 32 | headless
    order = np.argsort(kinds, kind="stable")
    for group in np.split(order, np.flatnonzero(np.diff(kinds[order])) + 1):
        if len(group) and sizes[group[0]] > headless[group[0]]:
            blocks = min(len(group), 1 + len(group) * int(sizes[group[0]]) // most)
            for block in np.array_split(sentences[group], blocks):
                words = bounds[block][:, None] + np.arange(sizes[group[0]])
                yield words[heads[words] != NO_HEAD].reshape(len(block), -1)


def numbers_in_sentences(part: Part, words: np.ndarray) -> np.ndarray:
    """From 1, as heads name them."""
    bounds = part.word_bounds
    return words - bounds[np.searchsorted(bounds, words[:, :1], "right") - 1] + 1


def trees_over(numbers_NL: np.ndarray, heads_NL: np.ndarray, relations_NL: np.ndarray) -> Trees:
    """Over only the words that have these numbers. A word whose head is another becomes a root."""
    renumbered = np.full((len(numbers_NL), 1 + max(numbers_NL.max(), heads_NL.max())), ROOT)
    np.put_along_axis(renumbered, numbers_NL, np.arange(1, numbers_NL.shape[1] + 1), axis=1)
    heads = np.take_along_axis(renumbered, np.maximum(heads_NL, ROOT), axis=1)
    return Trees(heads, relations_NL.astype(np.int64))
