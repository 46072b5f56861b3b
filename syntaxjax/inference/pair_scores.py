"""Scoring minimal pairs."""

import itertools
import math
import operator
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from tokenizers import Encoding

from syntaxjax.errors import UserError
from syntaxjax.eval_data.minimal_pairs.formats import MinimalPair
from syntaxjax.eval_data.minimal_pairs.reader import PairFiles
from syntaxjax.inference.batches import chunks, is_costly, map_rows, with_progress
from syntaxjax.inference.scoring import (
    count_past_training,
    frame_whole,
    log_probabilities,
    scoring_of,
    sentence_score,
    token_scores,
    warn_of_unspaced_sentences,
)
from syntaxjax.inference.text import DataSummary
from syntaxjax.models.networks import Network, network_class
from syntaxjax.objectives.base import Framed, ModelInput
from syntaxjax.runs.loading import Model

_SCORED_AT_ONCE = 2048
_SHARED, _FIRST, _SECOND = range(3)  # the branches of a row that holds both sentences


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
        unknown = model.tokenizer.unknown_id
        self._ties = self._non_finite = self._with_unknown = self._past_training = 0
        # This pass also finds a sentence that cannot be scored before any time is spent.
        for sequences, _ in map(self._encode, chunks(pairs, _SCORED_AT_ONCE)):
            self._with_unknown += sum(unknown in s.tokens[s.text_positions] for s in sequences)
            self._past_training += count_past_training(model, sequences)
        warn_of_unspaced_sentences((pair.good for pair in pairs), self.scoring)

    def _encode(self, pairs: list[MinimalPair]) -> tuple[list[Framed], list[str]]:
        """The good and the bad sentence of each pair, and the part of each that is scored."""
        encodings = self.model.tokenizer.encode([text for pair in pairs for text in pair[:2]])
        sentences = []
        for pair, good, bad in zip(pairs, encodings[::2], encodings[1::2], strict=True):
            good_start, bad_start = scored_from(pair, good, bad)
            sentences.append((pair.place, pair.good, good_start, good))
            sentences.append((pair.place, pair.bad, bad_start, bad))
        return frame_whole(self.model, sentences), [text[start:] for _, text, start, _ in sentences]

    def __iter__(self) -> Iterator[ScoredPair]:
        kept = _last_pass.get(self._pairs)
        if not kept or kept.model() is not self.model or kept.scoring != self.scoring:
            kept = _last_pass[self._pairs] = _Pass(weakref.ref(self.model), self.scoring, [])
        pairs = with_progress(self._pairs, "pairs", self._pairs.count)
        for number, chunk in enumerate(chunks(pairs, _SCORED_AT_ONCE)):
            sequences, texts = self._encode(chunk)
            if number < len(kept.chunks):
                scores = kept.chunks[number]
            else:
                scores = _pair_token_scores(self.model, sequences, self.scoring)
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


def scored_from(pair: MinimalPair, good: Encoding, bad: Encoding) -> tuple[int, int]:
    """The character from which each sentence is scored: as a rule, the end of its prefix.

    A token such as `),` may span that point, and one side would then pay for a part of its prefix.
    So the point moves on both sides, until it lies between tokens on both: back over text with
    which both prefixes end, or else on over text with which both continuations start. After one
    prefix, a causal model's two scores then differ as those of the whole sentences do.
    """
    if not any(pair.prefixes):
        return pair.prefixes
    good_start, bad_start = pair.prefixes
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


def _pair_token_scores(model: Model, sequences: Sequence[Framed], scoring: str) -> list[np.ndarray]:
    """What `token_scores` gives, for sequences that come in twos.

    A causal pair is scored in one row, so that the tokens before its difference are read once. The
    row holds those, the rest of the first sentence, and the rest of the second. Each rest keeps its
    own positions, and sees the shared tokens and itself. A score then depends on the pair's other
    sentence in its last digits, and on nothing else in the data.
    """
    is_causal = model.objective.scores_left_to_right(scoring)
    if not (is_causal and is_costly(model) and _takes_branches(model)):
        return token_scores(model, sequences, scoring)
    rows = [_only_row(model, sequence, scoring) for sequence in sequences]
    joined = {
        index: _joined(first, second)
        for index in range(0, len(rows), 2)
        if (first := rows[index]) and (second := rows[index + 1])
    }
    scores = {}
    for index, values in map_rows(log_probabilities, model, joined.items(), close_fit=True):
        branches, labels = joined[index]["branches"], joined[index]["labels"]
        for sentence, other_branch in ((index, _SECOND), (index + 1, _FIRST)):
            asked = np.flatnonzero((branches != other_branch) & (labels >= 0))
            scores[sentence] = values[asked].astype(np.float64)
    if left := [index for index in range(len(rows)) if index not in scores]:
        scores |= zip(left, token_scores(model, [sequences[i] for i in left], scoring), strict=True)
    return [scores[index] for index in range(len(rows))]


def _takes_branches(model: Model) -> bool:
    """Relative biases and local windows go by a token's place in the row, not by its position."""
    architecture = model.architecture
    has_our_body = network_class(architecture).make_body.__code__ is Network.make_body.__code__
    has_windows = any(map(architecture.is_local, range(architecture.layers)))
    return has_our_body and architecture.positions != "relative" and not has_windows


def _only_row(model: Model, sequence: Framed, scoring: str) -> ModelInput | None:
    """If one row of tokens and labels scores the whole sequence."""
    if len(sequence.tokens) > model.trained_length:
        return None
    rows = [*itertools.islice(model.objective.questions(model.tokenizer, sequence, scoring), 2)]
    is_plain = len(rows) == 1 and rows[0].keys() - {"causal"} == {"tokens", "labels"}
    return rows[0] if is_plain and rows[0].get("causal", model.objective.causal) else None


def _joined(first: ModelInput, second: ModelInput) -> ModelInput:
    lengths = len(first["tokens"]), len(second["tokens"])
    shorter = min(lengths)
    differs = [first[name][:shorter] != second[name][:shorter] for name in ("tokens", "labels")]
    shared = int(np.append(np.any(differs, axis=0), True).argmax())
    sizes = shared, lengths[0] - shared, lengths[1] - shared
    return {
        "tokens": np.concatenate([first["tokens"], second["tokens"][shared:]]),
        "labels": np.concatenate([first["labels"], second["labels"][shared:]]),
        "positions": np.concatenate([np.arange(lengths[0]), np.arange(shared, lengths[1])]),
        "branches": np.repeat([_SHARED, _FIRST, _SECOND], sizes),
        "causal": True,
    }
