"""Sentences packed into rows of one length, with their arcs.

A segment is what a model sees at once: a sentence, or consecutive sentences of a document.
"""

import bisect
from collections.abc import Iterator

import numpy as np

from syntaxjax.corpus.datasets.dataset import Part

NO_ROW = -1


class PackedRows:
    """A fixed assignment of a part's segments to rows."""

    def __init__(
        self, part: Part, length: int, context: str, specials: int, longest: int = 0
    ) -> None:
        """Each segment takes `specials` more positions: one before its text, the rest after.

        With those, it has at most `longest` positions; by default a whole row.
        """
        self.length, self._specials, self._part, self._context = length, specials, part, context
        capacity = (longest or length) - specials
        self._starts, self._ends, self.sentences_split = _segments(part, capacity, context)
        self._order, self._row_bounds = _pack(self._ends - self._starts + specials, length)
        sizes = np.concatenate([[0], np.cumsum((self._ends - self._starts)[self._order])])
        #: [rows] text tokens in each row.
        self.text_tokens = np.diff(sizes[self._row_bounds])

    def __len__(self) -> int:
        return len(self._row_bounds) - 1

    def with_longest(self, longest: int) -> "PackedRows":
        return PackedRows(self._part, self.length, self._context, self._specials, longest)

    def summary(self) -> dict[str, float]:
        """What packing costs: padding, sentences split, and arcs lost across the splits."""
        used = self.text_tokens.sum() + self._specials * len(self._order)
        return {
            "rows": len(self),
            "padding": float(1 - used / max(1, len(self) * self.length)),
            "sentences_split": self.sentences_split,
            "arcs_lost": self._count_lost_arcs(),
            "longest_segment": int(np.max(self._ends - self._starts, initial=0)) + self._specials,
        }

    def _count_lost_arcs(self) -> int:
        if not self._part.counts["arcs"]:
            return 0
        whole = np.isin(self._starts, self._part.token_bounds)
        split = np.flatnonzero(~(whole & np.isin(self._ends, self._part.token_bounds)))
        lost = 0
        for block in np.array_split(split, 1 + len(split) // 4096):
            _, source, _, kept = self._arcs(block)
            lost += np.count_nonzero(self._part.columns["token_parent"][source]) - kept.sum()
        return int(lost)

    def _arcs(self, segments: np.ndarray) -> tuple[np.ndarray, ...]:
        """Per token: its index in `segments` and in the part, and whether its word is whole and
        its arc survives."""
        piece, parent = (self._part.columns[name] for name in ("token_piece", "token_parent"))
        starts, ends = self._starts[segments], self._ends[segments]
        owner, source = ranges(starts, ends)
        # Only a word longer than a row is cut. Then the token after the cut is not a first piece.
        whole_end = (ends - piece[ends % len(piece)])[owner]
        word_start = source - piece[source]
        whole = (word_start >= starts[owner]) & (word_start < whole_end)
        target = source + parent[source]
        kept = whole & (target != source) & (target >= starts[owner]) & (target < whole_end)
        return owner, source, whole, kept

    def build(self, rows: np.ndarray, start: int, end: int, padding: int) -> dict[str, np.ndarray]:
        """[B, T] arrays for the given rows, where `NO_ROW` is a row of padding.

        Returns:
            tokens: Each segment as `start`, its text, and `end` if there are two specials.
            next_tokens: What follows each of `start` and the text; -1 elsewhere.
            is_text: False for special tokens and padding.
            positions: From 0 in each segment.
            segments: From 1 in each row; 0 for padding.
            word_ids: The position of the word's first piece, which numbers the word; or -1.
            parents: At a word's first piece, 1 + its parent's number; or 0.
            sources: The index of a text token in the part; -1 elsewhere.
        """
        columns = self._part.columns
        present = np.flatnonzero(rows != NO_ROW)
        first_slots = self._row_bounds[rows[present]]
        row, slots = ranges(first_slots, self._row_bounds[rows[present] + 1])
        segments = self._order[slots]
        starts, ends = self._starts[segments], self._ends[segments]
        sizes = ends - starts + self._specials
        number = slots - first_slots[row]
        before = np.cumsum(sizes) - sizes
        # Everything below indexes the flattened [B * T] arrays.
        origin = present[row] * self.length + before - before[np.arange(len(slots)) - number]

        fills = {"tokens": padding, "next_tokens": -1, "word_ids": -1}
        names = (*fills, "is_text", "positions", "segments", "parents")
        out = {
            name: np.full(len(rows) * self.length, fills.get(name, 0), np.int32) for name in names
        }
        owner, at = ranges(origin, origin + sizes)
        out["positions"][at] = at - origin[owner]
        out["segments"][at] = number[owner] + 1
        out["tokens"][at] = end
        out["tokens"][origin] = start

        owner, source, whole, kept = self._arcs(segments)
        at = origin[owner] + 1 + source - starts[owner]
        column = at % self.length
        out["tokens"][at] = out["next_tokens"][at - 1] = columns["token_id"][source]
        bounds = self._part.token_bounds
        ends_sentence = bounds[np.searchsorted(bounds, ends)] == ends
        following = columns["token_id"][ends % len(columns["token_id"])]
        out["next_tokens"][origin + ends - starts] = np.where(ends_sentence, end, following)
        out["is_text"][at] = 1
        out["sources"] = np.full(len(out["tokens"]), -1, np.int64)
        out["sources"][at] = source
        out["word_ids"][at] = np.where(whole, column - columns["token_piece"][source], -1)
        out["parents"][at] = np.where(kept, column + columns["token_parent"][source] + 1, 0)
        return {name: values.reshape(len(rows), self.length) for name, values in out.items()}


def ranges(starts: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All of range(starts[i], ends[i]) in a row: (i, value) for each."""
    sizes = ends - starts
    owner = np.repeat(np.arange(len(sizes)), sizes)
    return owner, np.arange(len(owner)) + (ends - np.cumsum(sizes))[owner]


def _segments(part: Part, capacity: int, context: str) -> tuple[np.ndarray, np.ndarray, int]:
    """Token ranges of at most `capacity` that cover the part, and how many sentences they split."""
    bounds = part.token_bounds
    too_long = np.flatnonzero(np.diff(bounds) > capacity)
    piece = part.columns["token_piece"]
    cuts = [cut for i in too_long for cut in _cuts(piece, bounds[i], bounds[i + 1], capacity)]
    edges = np.union1d(bounds, np.array(cuts, np.int64))
    if context == "document":
        documents = bounds[:-1][part.columns["sentence_starts_document"] > 0]
        edges = np.fromiter(_join(edges, np.append(documents, bounds[-1]), capacity), np.int64)
    return edges[:-1], edges[1:], len(too_long)


def _cuts(piece: np.ndarray, start: int, end: int, capacity: int) -> Iterator[int]:
    """Where to cut a long sentence: between words, unless one word fills the row."""
    while end - start > capacity:
        between_words = start + capacity - int(piece[start + capacity])
        start = between_words if between_words > start else start + capacity
        yield start


def _join(edges: np.ndarray, documents: np.ndarray, capacity: int) -> Iterator[int]:
    """The edges left when neighbours within a document are joined while they fit."""
    yield (start := 0)
    while start < edges[-1]:
        limit = min(start + capacity, documents[np.searchsorted(documents, start, "right")])
        yield (start := edges[np.searchsorted(edges, limit, "right") - 1])


def _pack(sizes: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Segments in the order of their rows, and each row's bounds in that order.

    A row takes the longest segment that fits until none does. That depends on the histogram of
    sizes alone, so each such layout is filled many times over in one step.
    """
    shuffled = np.random.default_rng(0).permutation(len(sizes))
    by_size = shuffled[np.argsort(sizes[shuffled], kind="stable")]
    left = np.bincount(sizes, minlength=length + 1)
    cursor = np.cumsum(left) - left
    available = np.flatnonzero(left).tolist()
    order, per_row = [np.empty(0, np.int64)], [np.zeros(1, np.int64)]
    while available:
        layout: dict[int, int] = {}  # size -> segments of that size in one row
        room, below = length, len(available)
        while below := bisect.bisect_right(available, room, hi=below):
            size = available[below := below - 1]
            layout[size] = min(room // size, left[size])
            room -= size * layout[size]
        rows = min(left[size] // count for size, count in layout.items())
        taken = []
        for size, count in layout.items():
            taken.append(by_size[cursor[size] : cursor[size] + rows * count].reshape(rows, count))
            cursor[size] += rows * count
            left[size] -= rows * count
            if not left[size]:
                available.remove(size)
        order.append(np.hstack(taken).ravel())
        per_row.append(np.full(rows, sum(layout.values())))
    return np.concatenate(order), np.cumsum(np.concatenate(per_row))
