"""Scoring minimal pairs."""

import itertools
import math
import operator
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from tokenizers import Encoding

from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer
from syntaxjax.errors import UserError
from syntaxjax.eval_data.minimal_pairs.formats import MinimalPair
from syntaxjax.eval_data.minimal_pairs.reader import PairFiles
from syntaxjax.inference.batches import chunks, with_progress
from syntaxjax.inference.scoring import (
    count_past_training,
    encode_whole,
    scoring_of,
    sentence_score,
    token_scores,
    warn_of_unspaced_sentences,
)
from syntaxjax.inference.text import DataSummary
from syntaxjax.objectives.base import Framed
from syntaxjax.runs.loading import Model

#: The more pairs are scored together, the more of their sentences start alike.
_SCORED_AT_ONCE = 4096
_ENCODED_AT_ONCE = 512
#: A causal model that is narrower than this scores pairs nearly as fast as they can be read.
_NARROW = 256


class _Pass(NamedTuple):
    model: weakref.ref[Model]
    scoring: str
    chunks: list[list[np.ndarray]]  # the token scores of each chunk's sentences


#: Several probes score one model on the same open pairs, so the last pass over them is kept.
_last_pass = weakref.WeakKeyDictionary[PairFiles, _Pass]()


class ScoredPair(NamedTuple):
    pair: MinimalPair
    sequences: list[Framed]  # good, bad
    tokens: list[np.ndarray]  # their tokens' log-probabilities
    good: float
    bad: float

    @property
    def finite(self) -> bool:
        return math.isfinite(self.good) and math.isfinite(self.bad)

    @property
    def correct(self) -> bool:
        return self.finite and self.good > self.bad

    @property
    def tied(self) -> bool:
        return self.finite and self.good == self.bad


def in_word_order(model: Model, pair: MinimalPair) -> tuple[str, str]:
    """The good and the bad sentence, in the word order of the model's language."""
    if not model.reordering:
        return pair.good, pair.bad
    if any(pair.prefixes):
        raise UserError(
            f"{pair.place}: the model reads reordered words ({model.reordering}), which would mix "
            "a prefix with its continuation. Use pairs of whole sentences."
        )
    return model.reordering.of_pair(pair.good, pair.bad)


class PairScorer:
    """Yields the scored pairs, and then knows what a result must say about them.

    Without `keep`, the scores are not kept for another probe, so memory does not grow.
    """

    def __init__(
        self,
        model: Model,
        pairs: PairFiles,
        scoring: str | None,
        per_token: bool = False,
        per_byte: bool = False,
        keep: bool = True,
    ) -> None:
        self.model, self.scoring, self._pairs = model, scoring_of(model, scoring), pairs
        if per_token and per_byte:
            raise UserError("A score is per token or per byte. Drop --per_token or --per_byte.")
        self._per_token, self._per_byte, self._keep = per_token, per_byte, keep
        self._ties = self._non_finite = self._with_unknown = self._past_training = 0
        reads_once = model.objective.scores_left_to_right(self.scoring)
        is_quick = reads_once and model.architecture.width < _NARROW
        if pairs.count > _SCORED_AT_ONCE and not is_quick:
            for chunk in chunks(pairs, _ENCODED_AT_ONCE):
                self._encode(chunk)  # finds a pair that cannot be scored before time is spent
        warn_of_unspaced_sentences((pair.good for pair in pairs), self.scoring)

    def _encode(self, pairs: list[MinimalPair]) -> tuple[list[Framed], list[str]]:
        """The good and the bad sentence of each pair, and the part of each that is scored."""
        texts = [text for pair in pairs for text in in_word_order(self.model, pair)]
        places = [pair.place for pair in pairs for _ in ("good", "bad")]
        starts = [start for pair in pairs for start in scored_from(pair, self.model.tokenizer)]
        scored = [text[start:] for text, start in zip(texts, starts, strict=True)]
        return encode_whole(self.model, texts, places, starts), scored

    def __iter__(self) -> Iterator[ScoredPair]:
        kept = _last_pass.get(self._pairs)
        if not kept or kept.model() is not self.model or kept.scoring != self.scoring:
            kept = _last_pass[self._pairs] = _Pass(weakref.ref(self.model), self.scoring, [])
        pairs = with_progress(self._pairs, "pairs", self._pairs.count)
        for number, chunk in enumerate(chunks(pairs, _SCORED_AT_ONCE)):
            sequences, texts = [], []
            for framed, parts in map(self._encode, chunks(chunk, _ENCODED_AT_ONCE)):
                sequences += framed
                texts += parts
            self._past_training += count_past_training(self.model, sequences)
            unknown = self.model.tokenizer.unknown_id
            if unknown in np.concatenate([sequence.tokens for sequence in sequences]):  # seldom
                self._with_unknown += sum(unknown in s.tokens[s.text_positions] for s in sequences)
            if number < len(kept.chunks):
                scores = kept.chunks[number]
            else:
                scores = token_scores(self.model, sequences, self.scoring)
                if self._keep:
                    kept.chunks.append(scores)
            for index, pair in enumerate(chunk):
                both = slice(2 * index, 2 * index + 2)
                good, bad = map(self._score, scores[both], texts[both])
                scored = ScoredPair(pair, sequences[both], scores[both], good, bad)
                self._ties += scored.tied
                self._non_finite += not scored.finite
                yield scored

    def _score(self, of_tokens: np.ndarray, text: str) -> float:
        score = sentence_score(of_tokens, self._per_token)
        return score / len(text.encode()) if self._per_byte else score

    def summary(self) -> DataSummary:
        return {
            **({"partial": self._pairs.partial} if self._pairs.partial else {}),
            "pairs": self._pairs.count,
            "ties": self._ties,
            "non_finite": self._non_finite,
            "sentences_with_unknown_tokens": self._with_unknown,
            "sentences_past_trained_length": self._past_training,
            "scoring": self.scoring,
            "per_token": self._per_token,
            "per_byte": self._per_byte,
            "data": self._pairs.name,
            "data_hash": self._pairs.hash,
            "read": self._pairs.read,
        }


def scored_from(pair: MinimalPair, tokenizer: Tokenizer) -> tuple[int, int]:
    """The character from which each sentence is scored: as a rule, the end of its prefix.

    A token such as `),` may span that point, and one side would then pay for a part of its prefix.
    So the point moves on both sides, until it lies between tokens on both: back over text with
    which both prefixes end, or else on over text with which both continuations start. After one
    prefix, a causal model's two scores then differ as those of the whole sentences do.
    """
    if not any(pair.prefixes):
        return pair.prefixes
    (good, bad), (good_start, bad_start) = tokenizer.encode(pair[:2]), pair.prefixes
    back = _shared_length(pair.good[:good_start][::-1], pair.bad[:bad_start][::-1])
    on = _shared_length(pair.good[good_start:-1], pair.bad[bad_start:-1])
    for shift in (*range(0, -back - 1, -1), *range(1, on + 1)):
        if not (_splits_token(good, good_start + shift) or _splits_token(bad, bad_start + shift)):
            return good_start + shift, bad_start + shift
    raise UserError(
        f"{pair.place}: one token spans the end of a prefix and the start of its continuation, so "
        "the two sides cannot be scored on the same text. End the prefixes a word earlier or later."
    )


def _shared_length(first: str, second: str) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))


def _splits_token(encoding: Encoding, character: int) -> bool:
    return any(start < character < end for start, end in encoding.offsets)
