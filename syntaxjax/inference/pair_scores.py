"""One pass of a model over minimal pairs."""

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from syntaxjax.errors import UserError
from syntaxjax.eval_data.minimal_pairs.pair import Pair
from syntaxjax.eval_data.minimal_pairs.reader import PairFiles
from syntaxjax.inference.scoring import (
    count_past_training,
    encode_whole,
    sentence_score,
    warn_of_untrained_positions,
)
from syntaxjax.inference.shared_prefix import pair_token_scores
from syntaxjax.inference.text import chunks, warn_of_unspaced_sentences, with_progress
from syntaxjax.objectives.base import Framed
from syntaxjax.runs.loading import Model

_SCORED_AT_ONCE = 2048

#: Several probes score one model on the same open pairs, so the last pass over them is kept:
#: the model, the scoring, and each chunk's scores of tokens.
_last_pass = weakref.WeakKeyDictionary[PairFiles, tuple[Any, str, list[list[np.ndarray]]]]()


class ScoredPair(NamedTuple):
    pair: Pair
    sequences: list[Framed]  # good, bad
    tokens: list[np.ndarray]  # their tokens' log-probabilities
    good: float
    bad: float

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self.good) and np.isfinite(self.bad))

    @property
    def correct(self) -> bool:
        return self.finite and self.good > self.bad

    @property
    def tied(self) -> bool:
        return self.finite and self.good == self.bad


class PairScorer:
    """Yields the scored pairs, and then knows what a result must say about them.

    Without `keep`, the scores are not kept for another probe, so memory does not grow.
    """

    def __init__(
        self,
        model: Model,
        pairs: PairFiles,
        scoring: str,
        per_token: bool = False,
        per_byte: bool = False,
        keep: bool = True,
    ) -> None:
        if per_token and per_byte:
            raise UserError("A score is per token or per byte. Drop --per_token or --per_byte.")
        self._model, self._pairs, self._scoring = model, pairs, scoring
        self._per_token, self._per_byte, self._keep = per_token, per_byte, keep
        unknown = model.tokenizer.unknown_id
        self._ties = self._non_finite = self._with_unknown = self._past_training = 0
        # This pass also finds a sentence that cannot be scored before any time is spent.
        for sequences in map(self._encode, chunks(pairs, _SCORED_AT_ONCE)):
            self._with_unknown += sum(unknown in s.tokens[s.text_positions] for s in sequences)
            self._past_training += count_past_training(model, sequences)
        warn_of_untrained_positions(model, self._past_training)
        warn_of_unspaced_sentences((pair.good for pair in pairs), scoring)

    def _encode(self, pairs: list[Pair]) -> list[Framed]:
        sentences = [sentence for pair in pairs for sentence in (pair.good, pair.bad)]
        places = [pair.place for pair in pairs for _ in range(2)]
        starts = [start for pair in pairs for start in pair.prefixes]
        return encode_whole(self._model, sentences, places, starts)

    def __iter__(self) -> Iterator[ScoredPair]:
        model, scoring, known = _last_pass.get(self._pairs, (lambda: None, "", []))
        if model() is not self._model or scoring != self._scoring:
            known = []
            _last_pass[self._pairs] = weakref.ref(self._model), self._scoring, known
        pairs = with_progress(self._pairs, "pairs", self._pairs.count)
        for number, chunk in enumerate(chunks(pairs, _SCORED_AT_ONCE)):
            sequences = self._encode(chunk)
            if number < len(known):
                of_chunk = known[number]
            else:
                of_chunk = pair_token_scores(self._model, sequences, self._scoring)
                if self._keep:
                    known.append(of_chunk)
            for index, pair in enumerate(chunk):
                both = slice(2 * index, 2 * index + 2)
                scores = of_chunk[both]
                good, bad = map(self._score, scores, (pair.good, pair.bad), pair.prefixes)
                scored = ScoredPair(pair, sequences[both], scores, good, bad)
                self._ties += scored.tied
                self._non_finite += not scored.finite
                yield scored

    def _score(self, of_tokens: np.ndarray, text: str, prefix: int) -> float:
        score = sentence_score(of_tokens, self._per_token)
        return score / len(text[prefix:].encode()) if self._per_byte else score

    def summary(self) -> dict[str, Any]:
        return {
            **({"partial": self._pairs.partial} if self._pairs.partial else {}),
            "pairs": self._pairs.count,
            "ties": self._ties,
            "non_finite": self._non_finite,
            "sentences_with_unknown_tokens": self._with_unknown,
            "sentences_past_trained_length": self._past_training,
            "scoring": self._scoring,
            "per_token": self._per_token,
            "per_byte": self._per_byte,
            "data": self._pairs.name,
            "data_hash": self._pairs.hash,
            "read": self._pairs.read,
        }
