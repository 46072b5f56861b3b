"""False annotation with the statistics of the true one, as a control for any loss.

All of it follows from the seed, and a sentence has the same false annotation in every epoch.
"""

import functools
from collections.abc import Mapping

import numpy as np

from syntaxjax.corpus.datasets.dataset import Part
from syntaxjax.corpus.packing.rows import WordLabels
from syntaxjax.corpus.sentence import NO_HEAD, ROOT
from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer

_OF_TREES = frozenset({"heads", "relations", "depths", "distances"})
#: By the value of `data.false_syntax`, the annotation that it replaces.
REPLACED = {
    "none": frozenset[str](),
    "random": _OF_TREES | {"tags"},
    "random_trees": _OF_TREES,
    "chains": _OF_TREES,
    "permuted_tags": frozenset({"tags"}),
}
_TREE_STREAM, _TAG_STREAM = 101, 102
_TYPES_OF_LIKE_FREQUENCY = 8
_MOST_TOKENS_COUNTED, _TOKENS_AT_ONCE = 2_000_000, 4096


def permuted_by_frequency(counts_VC: np.ndarray, seed: int) -> np.ndarray:
    """Each type gets the shares of the C tags that another type of like frequency has.

    It keeps its own total. The types that occur are ranked, and swap within runs of 8.
    """
    totals = counts_VC.sum(axis=1)
    ranked = np.argsort(-totals, kind="stable")[: np.count_nonzero(totals)]
    runs = np.arange(len(ranked)) // _TYPES_OF_LIKE_FREQUENCY
    donors = ranked[_another_of_each_group(runs, np.random.default_rng([seed, _TAG_STREAM]))]
    permuted = np.zeros(counts_VC.shape, np.float32)
    permuted[ranked] = counts_VC[donors] * (totals[ranked] / totals[donors])[:, None]
    return permuted


def _another_of_each_group(groups: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A permutation within the groups, which moves every item that is not alone in its own."""
    shuffled = random.permutation(len(groups))
    order = shuffled[np.argsort(groups[shuffled], kind="stable")]
    firsts = np.flatnonzero(np.diff(groups[order], prepend=-1))
    following = np.roll(order, -1)
    following[np.roll(firsts, -1) - 1] = order[firsts]  # each group's last takes its first
    others = np.empty_like(order)
    others[order] = following
    return others


class FalseLabels(WordLabels):
    """What `WordLabels` gives, with false trees, false tags or both.

    A random tree is the true tree of another sentence of as many words. So the corpus keeps its
    shapes of trees, its arcs' lengths and directions, and its relations. In a chain, each word's
    parent is the word before it, which a causal model can see.
    """

    def __init__(self, part: Part, tokenizer: Tokenizer, kind: str, seed: int) -> None:
        super().__init__(part, tokenizer)
        self._kind, self._seed = kind, seed

    def of(self, rows: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        found, (at, words) = super().of(rows), self._words_in(rows)
        if "tags" in REPLACED[self._kind]:
            is_tagged = found["tags"][at] >= 0
            tags = np.full(len(words), -1)
            tags[is_tagged] = self._tags(rows["tokens"][at][is_tagged], words[is_tagged])
            found["tags"][at] = tags
        if "heads" in REPLACED[self._kind]:
            heads, found["relations"][at], parents = self._trees(words)
            found["roots"][at] = heads == ROOT
            found["parents"] = np.zeros_like(rows["parents"])
            found["parents"][at] = 1 + _positions(at, rows["segments"], words, parents)
        return found

    @functools.cached_property
    def _donors(self) -> np.ndarray:
        """[sentences] another with as many words, and as many of them without a head."""
        columns = self._part.columns
        headless = np.flatnonzero(columns["word_head"] == NO_HEAD)
        unparsed = np.diff(np.searchsorted(headless, self._part.word_bounds))
        groups = columns["sentence_words"].astype(np.int64) << 32 | unparsed
        return _another_of_each_group(groups, np.random.default_rng([self._seed, _TREE_STREAM]))

    def _trees(self, words: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Each word's head as in CoNLL-U, its relation, and its parent's index or -1."""
        bounds, columns = self._part.word_bounds, self._part.columns
        sentences = np.searchsorted(bounds, words, "right") - 1
        numbers, sizes = words - bounds[sentences], columns["sentence_words"][sentences]
        # A sentence that is the only one of its length gets its own tree, back to front.
        is_alone = self._donors[sentences] == sentences
        sources = bounds[self._donors[sentences]] + np.where(is_alone, sizes - 1 - numbers, numbers)
        heads = columns["word_head"][sources]
        heads = np.where(is_alone & (heads > ROOT), sizes + 1 - heads, heads)
        if self._kind == "chains":
            is_first = columns["word_head"][words - 1] == NO_HEAD
            heads = np.where(is_first, ROOT, numbers)
            heads = np.where(columns["word_head"][words] == NO_HEAD, NO_HEAD, heads)
        parents = np.where(heads > ROOT, bounds[sentences] + heads - 1, -1)
        return heads, columns["word_relation"][sources] - 1, parents

    @functools.cached_property
    def _tag_shares(self) -> np.ndarray:
        """[V, tags] cumulative. A word's type is its first piece."""
        columns = self._part.columns
        total = len(columns["token_id"])
        tokens = np.arange(0, total, 1 + total // _MOST_TOKENS_COUNTED)
        tokens = tokens[columns["token_piece"][tokens] == 0]
        counts = np.zeros((self._tokenizer.size, columns["word_tag"].max() + 1))
        for some in np.array_split(tokens, 1 + len(tokens) // _TOKENS_AT_ONCE):
            words = self._words(some)
            tags = np.where(words >= 0, columns["word_tag"][words], 0)
            np.add.at(counts, (columns["token_id"][some], tags), 1)
        permuted = permuted_by_frequency(counts[:, 1:], self._seed)
        permuted[permuted.sum(axis=1) == 0] = permuted.sum(axis=0)  # types that were not counted
        cumulative = np.cumsum(permuted, axis=1)
        return cumulative / cumulative[:, -1:]

    def _tags(self, first_pieces: np.ndarray, words: np.ndarray) -> np.ndarray:
        """Drawn from the type's shares. The draw is fixed by the word's place in the corpus."""
        if not len(words):
            return words
        draws = (words + self._seed) * (5**0.5 - 1) / 2 % 1  # spread evenly from 0 to 1
        return (draws[:, None] >= self._tag_shares[first_pieces]).sum(axis=1)


def _positions(
    at_BT: np.ndarray, segments_BT: np.ndarray, words: np.ndarray, wanted: np.ndarray
) -> np.ndarray:
    """For each of the `words` at `at`, where its segment has the `wanted` word; or -1."""
    if not len(words):
        return words
    rows, columns = np.nonzero(at_BT)
    segments = (rows * at_BT.shape[1] + segments_BT[at_BT]) << 40
    keys = segments + words  # ascending, since a segment's words are in order
    found = np.minimum(np.searchsorted(keys, segments + wanted), len(keys) - 1)
    return np.where((wanted >= 0) & (keys[found] == segments + wanted), columns[found], -1)
