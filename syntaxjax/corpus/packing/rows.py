"""Sentences packed into rows of one length, with their words' arcs, tags and relations.

A segment is what a model sees at once: a sentence, or consecutive sentences of a document.
"""

import bisect
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np

from syntaxjax.corpus.datasets.dataset import Part
from syntaxjax.corpus.sentence import NO_BRACKETS, ROOT
from syntaxjax.corpus.tokenizers.alignment import words_of_pieces
from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer

NO_ROW = -1
#: What a row has where no word starts; otherwise 0.
_BLANKS = {"tags": -1, "relations": -1, "shared_brackets": NO_BRACKETS}
_REALIGNED_SENTENCES = 1 << 16


class PackingSummary(TypedDict):
    rows: int
    padding: float  # its share of the positions
    sentences_split: int
    arcs_lost: int  # across those splits
    longest_segment: int


class Frame(NamedTuple):
    """The special tokens of a row."""

    before: Sequence[int]  # each segment's text
    after: Sequence[int]
    end: int  # what follows a whole sentence
    padding: int


class PackedRows:
    """A fixed assignment of a part's segments to rows."""

    def __init__(
        self,
        part: Part,
        length: int,
        context: str,
        specials: int,
        longest: int = 0,
        left_out: Sequence[int] = (),
    ) -> None:
        """Each segment takes `specials` more positions, around its text.

        With those, it has at most `longest` positions; by default a whole row. No row has a
        segment that holds any of the sentences `left_out`, whose indices are in order.
        """
        self.length, self._specials, self._part, self._context = length, specials, part, context
        capacity = (longest or length) - specials
        self._starts, self._ends, self.sentences_split = _segments(part, capacity, context)
        bounds, self._left_out = part.token_bounds, left_out
        if left_out:
            begun = np.searchsorted(bounds[:-1].take(left_out), self._ends)
            ended = np.searchsorted(bounds[1:].take(left_out), self._starts, "right")
            self._starts, self._ends = self._starts[begun <= ended], self._ends[begun <= ended]
        self._ends_sentence = bounds[np.searchsorted(bounds, self._ends)] == self._ends
        self._order, self._row_bounds = _pack(self._ends - self._starts + specials, length)
        sizes = np.concatenate([[0], np.cumsum((self._ends - self._starts)[self._order])])
        #: [rows] text tokens in each row.
        self.text_tokens = np.diff(sizes[self._row_bounds])

    def __len__(self) -> int:
        return len(self._row_bounds) - 1

    def with_longest(self, longest: int) -> "PackedRows":
        return PackedRows(
            self._part, self.length, self._context, self._specials, longest, self._left_out
        )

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
        split = np.flatnonzero(~(np.append(True, self._ends_sentence[:-1]) & self._ends_sentence))
        lost = 0
        for block in np.array_split(split, 1 + len(split) // 512):
            text = self._text(block)
            lost += np.count_nonzero(text.parents) - text.has_arc.sum()
        return int(lost)

    def _text(self, segments: np.ndarray) -> "_Text":
        piece, parent = (self._part.columns[name] for name in ("token_piece", "token_parent"))
        starts, ends = self._starts[segments], self._ends[segments]
        sizes = ends - starts
        offsets = _counted(sizes)
        sources = offsets + starts.repeat(sizes)
        pieces, parents = piece.take(sources), parent.take(sources)
        # Only a word longer than a row is cut. Then the token after the cut is not a first piece.
        whole_size = (sizes - piece[ends % len(piece)]).repeat(sizes)
        word_start, target = offsets - pieces, offsets + parents
        is_whole = (word_start >= 0) & (word_start < whole_size)
        has_arc = is_whole & (parents != 0) & (target >= 0) & (target < whole_size)
        return _Text(offsets, sources, pieces, parents, is_whole, has_arc)

    def build(self, rows: np.ndarray, frame: Frame) -> dict[str, np.ndarray]:
        """[B, T] arrays for the given rows, where `NO_ROW` is a row of padding.

        Returns:
            tokens: Each segment's text, in its frame.
            next_tokens: What follows each token of the text, and the one before it; -1 elsewhere.
            is_text: False for special tokens and padding.
            positions: From 0 in each segment.
            segments: From 1 in each row; 0 for padding.
            word_ids: The position of the word's first piece, which numbers the word; or -1.
            parents: At a word's first piece, 1 + its parent's number; or 0.
            sources: The index of a text token in the part; -1 elsewhere.
        """
        token_ids, shape = self._part.columns["token_id"], (len(rows), self.length)
        present = np.flatnonzero(rows != NO_ROW)
        first_slots = self._row_bounds[rows[present]]
        per_row = self._row_bounds[rows[present] + 1] - first_slots
        numbers = _counted(per_row)
        segments = self._order[first_slots.repeat(per_row) + numbers]
        ends = self._ends[segments]
        text_sizes = ends - self._starts[segments]
        sizes = text_sizes + self._specials
        earlier = sizes.cumsum() - sizes
        first_columns = earlier - earlier[np.arange(len(segments)) - numbers]
        # `origins` and `at` index the flattened [B * T] arrays.
        origins = present.repeat(per_row) * self.length + first_columns

        def spread(values: Any, at: np.ndarray, fill: int, dtype: type = np.int32) -> np.ndarray:
            array: np.ndarray = np.full(shape, fill, dtype)
            array.reshape(-1)[at] = np.asarray(values, dtype)
            return array

        positions = _counted(sizes)
        at = positions + origins.repeat(sizes)
        out = {
            "positions": spread(positions, at, 0),
            "segments": spread((numbers + 1).repeat(sizes), at, 0),
        }

        text, before = self._text(segments), len(frame.before)
        at = text.offsets + (origins + before).repeat(text_sizes)
        columns = text.offsets + (first_columns + before).repeat(text_sizes)
        ids = token_ids.take(text.sources)
        out["tokens"] = spread(ids, at, frame.padding)
        for offset, token in enumerate(frame.before):
            out["tokens"].put(origins + offset, token)
        for offset, token in enumerate(frame.after, -len(frame.after)):
            out["tokens"].put(origins + sizes + offset, token)
        follows = slice(None) if before else text.offsets > 0
        out["next_tokens"] = spread(ids[follows], at[follows] - 1, -1)
        last = np.where(self._ends_sentence[segments], frame.end, token_ids[ends % len(token_ids)])
        out["next_tokens"].put(origins + before + text_sizes - 1, last)
        out["is_text"] = spread(1, at, 0)
        out["sources"] = spread(text.sources, at, -1, np.int64)
        out["word_ids"] = spread(np.where(text.is_whole, columns - text.pieces, -1), at, -1)
        out["parents"] = spread((columns + text.parents + 1) * text.has_arc, at, 0)
        return out


class _Text(NamedTuple):
    """An entry for each text token of some segments."""

    offsets: np.ndarray  # in its segment's text
    sources: np.ndarray  # its index in the part
    pieces: np.ndarray  # as in the column `token_piece`
    parents: np.ndarray  # as in `token_parent`
    is_whole: np.ndarray  # whether the segment has all of its word
    has_arc: np.ndarray  # whether it has its parent too


def _counted(sizes: np.ndarray) -> np.ndarray:
    """All of range(sizes[i]) in a row."""
    firsts = (sizes.cumsum() - sizes).repeat(sizes)
    return np.arange(len(firsts)) - firsts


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
        self._realigned: dict[int, np.ndarray] = {}

    def of(self, rows: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """[B, T] `tags` and `relations`, from 0, and `roots`, at each word's first piece.

        Also `shared_brackets`, if the part has any.
        """
        shape = rows["word_ids"].shape
        at = np.flatnonzero(rows["word_ids"] == np.arange(shape[1]))
        words = self._words(rows["sources"].take(at))
        at, words = at[words >= 0], words[words >= 0]
        arrays = {}
        for name, values in self._labels(rows, at, words).items():
            arrays[name] = np.full(shape, _BLANKS.get(name, 0), np.int32)
            arrays[name].reshape(-1)[at] = values
        return arrays

    def _labels(
        self, rows: Mapping[str, np.ndarray], at: np.ndarray, words: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Of the part's `words`, which start at the flat indices `at` of the rows."""
        columns = self._part.columns
        # The first entry of a dataset's tags and of its relations stands for none.
        labels = {
            "tags": columns["word_tag"][words] - 1,
            "relations": columns["word_relation"][words] - 1,
            "roots": columns["word_head"][words] == ROOT,
        }
        if self._part.counts["sentences_with_brackets"]:
            labels["shared_brackets"] = self._shared_brackets(rows["segments"], at, words)
        return labels

    @property
    def _bracket_column(self) -> np.ndarray:
        return self._part.columns["word_shared_brackets"]

    def _shared_brackets(
        self, segments_BT: np.ndarray, at: np.ndarray, words: np.ndarray
    ) -> np.ndarray:
        """With the segment's previous word. So each part of a split sentence is a tree."""
        column, shared = self._bracket_column, self._bracket_column[words]
        segments = at - at % segments_BT.shape[1] + segments_BT.take(at)
        shared[(shared > 0) & (np.diff(segments, prepend=-1) != 0)] = 0
        follows_word_without_piece = (shared > 0) & (np.diff(words, prepend=-1) > 1)
        for index in np.flatnonzero(follows_word_without_piece).tolist():
            shared[index] = max(0, column[words[index - 1] + 1 : words[index] + 1].min())
        return shared

    def _words(self, first_pieces: np.ndarray) -> np.ndarray:
        """The index in the part of the word that each token starts; -1 in unannotated text."""
        columns, bounds = self._part.columns, self._part.token_bounds
        sentence_of = np.searchsorted(bounds, first_pieces, "right") - 1
        is_new = np.ones(len(first_pieces), bool)
        is_new[1:] = sentence_of[1:] != sentence_of[:-1]
        sentences, which = sentence_of[is_new], is_new.cumsum() - 1
        firsts, sizes = bounds[sentences], columns["sentence_tokens"][sentences]
        starts = sizes.cumsum() - sizes
        tokens = _counted(sizes) + firsts.repeat(sizes)
        begun = np.zeros(len(tokens) + 1, np.int64)
        np.cumsum(columns["token_piece"].take(tokens) == 0, out=begun[1:])
        offsets = first_pieces - firsts[which]
        numbers = begun[starts[which] + offsets] - begun[starts][which]

        # Counting first pieces fails where a word has no piece of its own.
        words = columns["sentence_words"][sentences]
        for index in np.flatnonzero((words > 0) & (begun[starts + sizes] - begun[starts] != words)):
            own = which == index
            numbers[own] = self._realign(int(sentences[index]))[offsets[own]]
        return np.where(words[which] > 0, self._part.word_bounds[sentences][which] + numbers, -1)

    def _realign(self, index: int) -> np.ndarray:
        """The number of each token's word in a sentence."""
        if (numbers := self._realigned.get(index)) is None:
            sentence = self._part[index]
            (encoding,) = self._tokenizer.encode([sentence.text])
            numbers = np.array(words_of_pieces(encoding.offsets, sentence.spans), np.int16)
            if len(self._realigned) < _REALIGNED_SENTENCES:
                self._realigned[index] = numbers
        return numbers
