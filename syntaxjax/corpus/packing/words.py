"""The words' tags, relations and roots, aligned with packed rows."""

import functools
from collections.abc import Mapping

import numpy as np

from syntaxjax.corpus.datasets.dataset import Part
from syntaxjax.corpus.packing.rows import ranges
from syntaxjax.corpus.sentence import ROOT
from syntaxjax.corpus.tokenizers.alignment import words_of_pieces
from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer

_REALIGNED_SENTENCES = 1 << 16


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
