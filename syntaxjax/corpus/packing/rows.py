"""Sentences packed into rows of one length, with their words' arcs, tags and relations.

A segment is what a model sees at once: a sentence, or consecutive sentences of a document.
"""

import bisect
import functools
from collections.abc import Mapping
from typing import TypedDict

import numpy as np

from syntaxjax.corpus.datasets.dataset import Part
from syntaxjax.corpus.sentence import ROOT
from syntaxjax.corpus.tokenizers.alignment import words_of_pieces
from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer

NO_ROW = -1
_REALIGNED_SENTENCES = 1 << 16


class PackingSummary(TypedDict):
    rows: int
    padding: float  # its share of the positions
    sentences_split: int
    arcs_lost: int  # across those splits
    longest_segment: int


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

    @functools.cached_property
    def summary(self) -> PackingSummary:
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
        starts_sentence = self._is_bound(self._starts)
        ends_sentence = np.append(starts_sentence[1:], True)
        split = np.flatnonzero(~(starts_sentence & ends_sentence))
        lost = 0
        for block in np.array_split(split, 1 + len(split) // 512):
            _, source, _, kept = self._arcs(block)
            lost += np.count_nonzero(self._part.columns["token_parent"][source]) - kept.sum()
        return int(lost)

    def _is_bound(self, tokens: np.ndarray) -> np.ndarray:
        """Whether a sentence starts at each, or the part ends there."""
        bounds = self._part.token_bounds
        return bounds[np.searchsorted(bounds, tokens)] == tokens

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
        total = len(rows) * self.length
        out = {name: np.full(total, fills.get(name, 0), np.int32) for name in names}
        owner, at = ranges(origin, origin + sizes)
        out["positions"][at] = at - origin[owner]
        out["segments"][at] = number[owner] + 1
        out["tokens"][at] = end
        out["tokens"][origin] = start

        owner, source, whole, kept = self._arcs(segments)
        at = origin[owner] + 1 + source - starts[owner]
        column = at % self.length
        out["tokens"][at] = out["next_tokens"][at - 1] = columns["token_id"][source]
        following = columns["token_id"][ends % len(columns["token_id"])]
        out["next_tokens"][origin + ends - starts] = np.where(self._is_bound(ends), end, following)
        out["is_text"][at] = 1
        out["sources"] = np.full(total, -1, np.int64)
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
    sizes = np.diff(bounds)
    too_long = np.flatnonzero(sizes > capacity)
    cuts = _cuts(part.columns["token_piece"], bounds[too_long], bounds[too_long + 1], capacity)
    edges = bounds[np.append(True, sizes > 0)]
    edges = np.insert(edges, np.searchsorted(edges, cuts), cuts)
    if context == "document":
        documents = bounds[:-1][part.columns["sentence_starts_document"] > 0]
        edges = _join(edges, np.append(documents, bounds[-1]), capacity)
    return edges[:-1], edges[1:], len(too_long)


def _cuts(piece: np.ndarray, starts: np.ndarray, ends: np.ndarray, capacity: int) -> np.ndarray:
    """Where to cut long sentences, in order: between words, unless one word fills the row."""
    cuts = [np.empty(0, np.int64)]
    while len(starts):  # each pass takes one more segment off every sentence that is still too long
        between_words = starts + capacity - piece[starts + capacity]
        starts = np.where(between_words > starts, between_words, starts + capacity)
        cuts.append(starts)
        is_too_long = ends - starts > capacity
        starts, ends = starts[is_too_long], ends[is_too_long]
    return np.sort(np.concatenate(cuts))


def _join(edges: np.ndarray, documents: np.ndarray, capacity: int) -> np.ndarray:
    """The edges left when neighbours within a document are joined while they fit."""
    document_ends = documents[np.searchsorted(documents, edges[:-1], "right")]
    limits = np.minimum(edges[:-1] + capacity, document_ends)
    furthest = np.searchsorted(edges, limits, "right") - 1  # that a segment from each edge reaches
    kept = [0]
    while kept[-1] < len(furthest):
        kept.append(furthest.item(kept[-1]))
    return edges[kept]


def _pack(sizes: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Segments in the order of their rows, and each row's bounds in that order.

    A row takes the longest segment that fits until none does. That depends on the histogram of
    sizes alone, so each such layout is filled many times over in one step.
    """
    shuffled = np.random.default_rng(0).permutation(len(sizes))
    narrow = sizes.astype(np.min_scalar_type(length))  # NumPy sorts these in linear time
    by_size = shuffled[np.argsort(narrow[shuffled], kind="stable")]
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


class WordLabels:
    """A dataset stores these by word, and its tokens only say where in a word they are."""

    def __init__(self, part: Part, tokenizer: Tokenizer) -> None:
        self._part, self._tokenizer = part, tokenizer
        self._realigned = functools.lru_cache(_REALIGNED_SENTENCES)(self._realign)

    def of(self, rows: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """[B, T] `tags` and `relations`, from 0, and `roots`, at each word's first piece."""
        (at, words), columns = self._words_in(rows), self._part.columns
        fills = {"tags": -1, "relations": -1, "roots": 0}
        labels = {name: np.full(at.shape, fill, np.int32) for name, fill in fills.items()}
        # The first entry of a dataset's tags and of its relations stands for none.
        labels["tags"][at] = columns["word_tag"][words] - 1
        labels["relations"][at] = columns["word_relation"][words] - 1
        labels["roots"][at] = columns["word_head"][words] == ROOT
        return labels

    def _words_in(self, rows: Mapping[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """[B, T] true where an annotated word starts, and those words' indices in the part."""
        at = rows["word_ids"] == np.arange(rows["word_ids"].shape[1])
        words = self._words(rows["sources"][at])
        at[at] = words >= 0
        return at, words[words >= 0]

    def _words(self, first_pieces: np.ndarray) -> np.ndarray:
        """The index in the part of the word that each token starts; -1 in unannotated text."""
        columns, bounds = self._part.columns, self._part.token_bounds
        sentence_of = np.searchsorted(bounds, first_pieces, "right") - 1
        sentences, which = np.unique(sentence_of, return_inverse=True)
        sizes = bounds[sentences + 1] - bounds[sentences]
        starts = np.cumsum(sizes) - sizes
        _, tokens = ranges(bounds[sentences], bounds[sentences + 1])
        begun = np.append(0, np.cumsum(columns["token_piece"][tokens] == 0))
        offsets = first_pieces - bounds[sentence_of]
        numbers = begun[starts[which] + offsets] - begun[starts[which]]

        # Counting first pieces fails where a word has no piece of its own.
        words = columns["sentence_words"][sentences]
        for index in np.flatnonzero((words > 0) & (begun[starts + sizes] - begun[starts] != words)):
            own = which == index
            numbers[own] = self._realigned(int(sentences[index]))[offsets[own]]
        return np.where(words[which] > 0, self._part.word_bounds[sentence_of] + numbers, -1)

    def _realign(self, index: int) -> np.ndarray:
        sentence = self._part[index]
        (encoding,) = self._tokenizer.encode([sentence.text])
        return np.array(words_of_pieces(encoding.offsets, sentence.spans), np.int16)
