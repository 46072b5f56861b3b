"""False annotation with the statistics of the true one, as a control for any loss.

All of it follows from the seed, and a sentence has the same false annotation in every epoch.
"""

import collections
import functools
import itertools
import weakref
from collections.abc import Mapping

import numpy as np

from syntaxjax.corpus.datasets.dataset import Part
from syntaxjax.corpus.packing import trees
from syntaxjax.corpus.packing.constituents import Bracketings, gaps_by_length
from syntaxjax.corpus.packing.rows import WordLabels
from syntaxjax.corpus.packing.wrong_trees import another_of_each_group, wrong_brackets, wrong_trees
from syntaxjax.corpus.sentence import NO_HEAD, ROOT
from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer

_OF_TREES = frozenset({"heads", "relations", "depths", "distances", "shared_brackets"})
#: By the value of `data.false_syntax`, the annotation that it replaces.
REPLACED = {
    "none": frozenset[str](),
    "wrong": _OF_TREES | {"tags"},
    "wrong_trees": _OF_TREES,
    "wrong_tags": frozenset({"tags"}),
    "random": _OF_TREES | {"tags"},
    "random_trees": _OF_TREES,
    "permuted_tags": frozenset({"tags"}),
    "chains": _OF_TREES,
}
#: The kinds that are checked to leave at most a third of the truth.
_CHECKED = ("wrong", "wrong_trees", "wrong_tags")
#: Under a third, because a type is judged by its commonest tag, and smoothing reads them all.
_MOST_UNCHANGED_TAGS = 0.3

# A stored run draws its annotation again when it resumes, so other numbers need another kind.
_TREE_STREAM, _TAG_STREAM, _BRACKET_STREAM = 101, 102, 103
_TYPES_OF_LIKE_FREQUENCY, _PERMUTATIONS_TRIED = 8, 16
_MOST_TOKENS_COUNTED, _TOKENS_AT_ONCE = 2_000_000, 4096
_WORDS_AT_ONCE = 32_768

_SENTENCES_COMPARED, _LONGEST_COMPARED = 2000, 512


def false_pos_counts(counts_VC: np.ndarray, kind: str, seed: int) -> np.ndarray:
    """The counts of V types under C tags, as this kind of false syntax has them."""
    if "tags" not in REPLACED[kind]:
        return counts_VC
    return (_wrong_counts if kind in _CHECKED else permuted_by_frequency)(counts_VC, seed)


def permuted_by_frequency(counts_VC: np.ndarray, seed: int) -> np.ndarray:
    """Each type gets the shares of the C tags that another type of like frequency has.

    It keeps its own total. The types that occur are ranked, and swap within runs of 8.
    """
    ranked = _by_frequency(counts_VC)
    runs = np.arange(len(ranked)) // _TYPES_OF_LIKE_FREQUENCY
    donors = another_of_each_group(runs, np.random.default_rng([seed, _TAG_STREAM]))
    permuted = np.zeros(counts_VC.shape, np.float32)
    permuted[ranked] = _with_shares_of(counts_VC[ranked], donors)
    return permuted


def _wrong_counts(counts_VC: np.ndarray, seed: int) -> np.ndarray:
    """As `permuted_by_frequency`, with runs that double until little enough is unchanged.

    Of the permutations that pass, it takes the one that best keeps each tag's total.
    """
    random, ranked = np.random.default_rng([seed, _TAG_STREAM]), _by_frequency(counts_VC)
    true, wrong = counts_VC[ranked], np.zeros(counts_VC.shape, np.float32)
    if not len(ranked):
        return wrong
    main_tags, best = true.argmax(axis=1), (np.inf, np.inf)
    doublings = range((len(ranked) // _TYPES_OF_LIKE_FREQUENCY).bit_length() + 1)
    # With few tags, chance leaves too much. Then the types that kept their tags swap again.
    for redraws, doubling in itertools.product((0, 4), doublings):
        runs = np.arange(len(ranked)) // (_TYPES_OF_LIKE_FREQUENCY << doubling)
        for _ in range(_PERMUTATIONS_TRIED):
            donors = another_of_each_group(runs, random)
            for _ in range(redraws):
                again = np.flatnonzero(main_tags[donors] == main_tags)
                donors[again] = donors[again[another_of_each_group(runs[again], random)]]
            false = _with_shares_of(true, donors)
            shares = _unchanged_tags(true, false).values()
            excess = sum(max(0, share - _MOST_UNCHANGED_TAGS) for share in shares)
            score = excess, abs(false.sum(axis=0) - true.sum(axis=0)).sum()
            if score < best:
                best, wrong[ranked] = score, false
        if best[0] == 0:
            break
    return wrong


def _by_frequency(counts_VC: np.ndarray) -> np.ndarray:
    """The types that occur, the commonest first."""
    totals = counts_VC.sum(axis=1)
    return np.argsort(-totals, kind="stable")[: np.count_nonzero(totals)]


def _with_shares_of(counts_VC: np.ndarray, donors: np.ndarray) -> np.ndarray:
    totals = counts_VC.sum(axis=1)
    return counts_VC[donors] * (totals / totals[donors])[:, None]


def _unchanged_tags(true_VC: np.ndarray, false_VC: np.ndarray) -> dict[str, float]:
    """Over tokens: how often the tag is true, and how often a type with its false tag has its true.

    The second is what smoothing reads. It stays 1 if two tags only swap their names.
    """
    totals, tags = true_VC.sum(axis=1), true_VC.shape[1]
    true, false, totals = true_VC[totals > 0], false_VC[totals > 0], totals[totals > 0]
    false_tags = false.argmax(axis=1)
    pairs = false_tags * tags + true.argmax(axis=1)
    alike, others = np.bincount(pairs)[pairs] - 1, np.bincount(false_tags)[false_tags] - 1
    return {
        "tags": float(np.sum(true * false / totals[:, None]) / totals.sum()),
        "similar_tokens": float(np.average(alike / np.maximum(others, 1), weights=totals)),
    }


#: By the part's fingerprint and the seed, so that the controls of a study share one draw.
_DRAWN: weakref.WeakValueDictionary[tuple[str, int], np.ndarray] = weakref.WeakValueDictionary()


def _wrong_columns(part: Part, seed: int) -> np.ndarray:
    """[2, words] in place of the columns `word_head` and `word_relation`."""
    if (columns := _DRAWN.get((part.fingerprint, seed))) is not None:
        return columns
    columns = np.stack([part.columns["word_head"], part.columns["word_relation"]])
    (heads, relations), random = columns, np.random.default_rng([seed, _TREE_STREAM])
    for words in trees.words_by_length(part, random.permutation(len(part)), _WORDS_AT_ONCE):
        numbers = trees.numbers_in_sentences(part, words)
        wrong = wrong_trees(trees.trees_over(numbers, heads[words], relations[words]), random)
        named = np.take_along_axis(numbers, wrong.heads - 1, axis=1)
        heads[words], relations[words] = np.where(wrong.heads == ROOT, ROOT, named), wrong.relations
    _DRAWN[part.fingerprint, seed] = columns
    return columns


class FalseLabels(WordLabels):
    """What `WordLabels` gives, with false trees, false tags or both.

    A random tree is the true tree of another sentence of as many words, and a wrong tree is one
    that `wrong_trees` chose. In a chain, each word's parent is the word before it, which a causal
    model can see. Brackets are replaced in the same ways, and a chain's branch to the right.
    """

    def __init__(self, part: Part, tokenizer: Tokenizer, kind: str, seed: int) -> None:
        super().__init__(part, tokenizer)
        self._kind, self._seed = kind, seed

    def _labels(
        self, rows: Mapping[str, np.ndarray], at: np.ndarray, words: np.ndarray
    ) -> dict[str, np.ndarray]:
        labels = super()._labels(rows, at, words)
        if "tags" in REPLACED[self._kind]:
            tags = labels["tags"]
            is_tagged = tags >= 0
            tags[is_tagged] = self._tags(rows["tokens"].take(at[is_tagged]), words[is_tagged])
        if "heads" in REPLACED[self._kind]:
            starts = self._part.word_bounds[self._sentences(words)]
            heads, relations = self._trees(words)
            parents = np.where(heads > ROOT, starts + heads - 1, -1)
            labels["relations"], labels["roots"] = relations - 1, heads == ROOT
            labels["parents"] = 1 + _positions(at, rows["segments"], words, parents)
        return labels

    def unchanged_shares(self, pos_counts: np.ndarray) -> dict[str, float]:
        """By kind of annotation that is replaced, the share of it that is true all the same."""
        replaced, shares = REPLACED[self._kind], dict[str, float]()
        if "heads" in replaced:
            shares |= self._unchanged_trees()
        if "tags" in replaced and self._tag_counts.any():
            # The tag head reads words' tags, and smoothing those of all pieces.
            for name, true in (("tags", self._tag_counts), ("similar_tokens", pos_counts)):
                false = false_pos_counts(true, self._kind, self._seed)
                shares[name] = _unchanged_tags(true, false)[name]
        return shares

    def _unchanged_trees(self) -> dict[str, float]:
        """In evenly spaced sentences."""
        part, columns = self._part, self._part.columns
        sizes = columns["sentence_words"]
        sample = np.flatnonzero((sizes > 0) & (sizes <= _LONGEST_COMPARED))
        annotated = max(part.counts["sentences_with_trees"], part.counts["sentences_with_brackets"])
        sample = sample[:: 1 + annotated // _SENTENCES_COMPARED]
        same, total = collections.Counter[str](), collections.Counter[str]()
        for words in trees.words_by_length(part, sample, _TOKENS_AT_ONCE):
            numbers = trees.numbers_in_sentences(part, words)
            true, false = (
                trees.trees_over(numbers, *annotation)
                for annotation in (
                    (columns["word_head"][words], columns["word_relation"][words]),
                    self._trees(words),
                )
            )
            # TreeReg derives brackets from the arcs only where a sentence has none of its own.
            has_own = columns["word_shared_brackets"][words[:, :1]] >= 0
            derived = np.where(has_own, -1, true.parts["brackets"])
            for name, parts in (true.parts | {"brackets": derived}).items():
                same[name] += trees.shared_by_row(parts, false.parts[name]).sum()
                total[name] += int(np.sum(parts >= 0))
            same["distances"] += np.sum(true.distances() == false.distances()) - words.size
            total["distances"] += words.size * (true.length - 1)
        for gaps in gaps_by_length(part, sample, _TOKENS_AT_ONCE):
            own = Bracketings(columns["word_shared_brackets"][gaps]).brackets
            false_own = Bracketings(self._bracket_column[gaps]).brackets
            same["brackets"] += trees.shared_by_row(own, false_own).sum()
            total["brackets"] += int(np.sum(own >= 0))
        return {name: float(same[name] / total[name]) for name in +total}

    @functools.cached_property
    def _bracket_column(self) -> np.ndarray:
        column = super()._bracket_column
        if "shared_brackets" not in REPLACED[self._kind]:
            return column
        column, random = column.copy(), np.random.default_rng([self._seed, _BRACKET_STREAM])
        for gaps in gaps_by_length(self._part, random.permutation(len(self._part)), _WORDS_AT_ONCE):
            true = Bracketings(column[gaps])
            if self._kind in _CHECKED:
                column[gaps] = wrong_brackets(true, random).depths
            elif self._kind == "chains":
                column[gaps] = 1 + np.arange(true.gaps)
            elif len(true) > 1:
                column[gaps] = np.roll(true.depths, 1, axis=0)
            else:  # the only sentence of its length gets its own tree, back to front
                column[gaps] = true.depths[:, ::-1]
        return column

    @functools.cached_property
    def _wrong_columns(self) -> np.ndarray:
        return _wrong_columns(self._part, self._seed)

    @functools.cached_property
    def _donors(self) -> np.ndarray:
        """[sentences] another with as many words, and as many of them without a head."""
        columns = self._part.columns
        headless = np.flatnonzero(columns["word_head"] == NO_HEAD)
        unparsed = np.diff(np.searchsorted(headless, self._part.word_bounds))
        groups = columns["sentence_words"].astype(np.int64) << 32 | unparsed
        return another_of_each_group(groups, np.random.default_rng([self._seed, _TREE_STREAM]))

    def _sentences(self, words: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._part.word_bounds, words, "right") - 1

    def _trees(self, words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The words' entries in place of those of `word_head` and `word_relation`."""
        if self._kind in _CHECKED:
            heads, relations = self._wrong_columns
            return heads[words], relations[words]
        bounds, columns = self._part.word_bounds, self._part.columns
        sentences = self._sentences(words)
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
        return heads, columns["word_relation"][sources]

    @functools.cached_property
    def _tag_counts(self) -> np.ndarray:
        """[V, tags] the true ones. A word's type is its first piece."""
        columns = self._part.columns
        total = len(columns["token_id"])
        tokens = np.arange(0, total, 1 + total // _MOST_TOKENS_COUNTED)
        tokens = tokens[columns["token_piece"][tokens] == 0]
        counts = np.zeros((self._tokenizer.size, columns["word_tag"].max(initial=0) + 1))
        for some in np.array_split(tokens, 1 + len(tokens) // _TOKENS_AT_ONCE):
            words = self._words(some)
            tags = columns["word_tag"][words[words >= 0]]
            np.add.at(counts, (columns["token_id"][some[words >= 0]], tags), 1)
        return counts[:, 1:]

    @functools.cached_property
    def _tag_shares(self) -> np.ndarray:
        """[V, tags] the false ones, cumulative."""
        permuted = false_pos_counts(self._tag_counts, self._kind, self._seed)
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
    at: np.ndarray, segments_BT: np.ndarray, words: np.ndarray, wanted: np.ndarray
) -> np.ndarray:
    """For each word at the flat indices `at`, where its segment has the `wanted` word; or -1."""
    if not len(words):
        return words
    columns = at % segments_BT.shape[1]
    segments = (at - columns + segments_BT.take(at)) << 40
    keys = segments + words  # ascending, since a segment's words are in order
    found = np.minimum(np.searchsorted(keys, segments + wanted), len(keys) - 1)
    return np.where((wanted >= 0) & (keys[found] == segments + wanted), columns[found], -1)
