"""The surprisal of parts of a text, such as its words, in nats."""

import collections
import functools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from tokenizers import Encoding

from syntaxjax.corpus.scripts import Span
from syntaxjax.corpus.sentence import Sentence
from syntaxjax.corpus.tokenizers.alignment import words_for_scoring, words_of_pieces
from syntaxjax.errors import UserError
from syntaxjax.inference.batches import chunks, map_rows
from syntaxjax.inference.scoring import (
    scoring_of,
    token_scores,
    tokens_before,
    warn_of_untrained_positions,
)
from syntaxjax.inference.text import frame, room_for_text
from syntaxjax.models.architecture import Architecture, Params
from syntaxjax.models.networks import bind
from syntaxjax.models.transformer import Rows
from syntaxjax.objectives.base import Framed
from syntaxjax.runs.loading import Model

log = logging.getLogger(__name__)

Key = TypeVar("Key")

_SCORED_AT_ONCE = 1024
#: With the hidden token itself, these are the three masks that BabyLM's pipeline appends.
_FURTHER_MASKS = 2


class Regions(NamedTuple):
    """Spans that cover the end of a text, but for its spaces. What precedes them is context."""

    text: str
    spans: Sequence[Span]

    @classmethod
    def of_last_word(cls, context: str, word: str) -> "Regions":
        text = f"{context.strip()} {word}".lstrip()
        return cls(text, [(len(text) - len(word), len(text))])


class _Input(NamedTuple):
    text: int  # its text's number in the chunk
    sequence: Framed
    shift: int  # from a position in the sequence to the number of that token in the whole text


class RegionScorer:
    """A token belongs to the region that it shares most characters with.

    Args:
        model: What scores.
        scoring: One of its objective's; by default the first.
        incremental: Hides what follows a token also from a masked model, behind a few masks.
        trailing_space: Moves the probability that a word ends from the next word to the word
            itself (Oh and Schuler, 2024; Pimentel and Meister, 2024).
    """

    def __init__(
        self,
        model: Model,
        scoring: str | None,
        incremental: bool = False,
        trailing_space: bool = False,
    ) -> None:
        self._model, self._scoring = model, scoring_of(model, scoring)
        self._trailing_space = trailing_space
        is_causal = model.objective.scores_left_to_right(self._scoring)
        self._token_by_token = incremental and not is_causal
        self._masks: list[int] = []
        if self._token_by_token and not model.objective.writes_text:  # T5's one mask is any length
            self._masks = [model.tokenizer.special("mask")] * _FURTHER_MASKS
        self._counts = collections.Counter[str]()
        if trailing_space:
            self._starts_word = self._word_starts(is_causal)

    def _word_starts(self, is_causal: bool) -> np.ndarray:
        """[V] true for the tokens that show that the word before them has ended."""
        model, tokenizer = self._model, self._model.tokenizer
        scores_first = len(model.objective.scored_positions(frame(model, [0], [0]), self._scoring))
        if not (is_causal and scores_first and tokenizer.word_start_ids):
            raise UserError(
                "--trailing_space needs --scoring causal, and a tokenizer whose pieces start with "
                f"their space. {model.name} lacks one of those, so drop the flag."
            )
        starts = np.zeros(model.architecture.vocab_size, bool)
        starts[[*tokenizer.word_start_ids, tokenizer.special("end")]] = True
        return starts

    def __call__(
        self, texts: Iterable[tuple[Key, Regions]]
    ) -> Iterator[tuple[Key, list[np.ndarray]]]:
        """In input order, the surprisals of each region's tokens; NaN where none is scored."""
        tokenizer = self._model.tokenizer
        for chunk in chunks(texts, _SCORED_AT_ONCE):
            encodings = tokenizer.encode([regions.text for _, regions in chunk])
            firsts = [
                tokens_before(regions.text, regions.spans[0][0], encoding)
                for (_, regions), encoding in zip(chunk, encodings, strict=True)
            ]
            inputs: list[_Input] = []
            for number, (_, regions) in enumerate(chunk):
                inputs += self._inputs(number, regions.text, encodings[number], firsts[number])
            surprisals = self._surprisals(inputs, [encoding.ids for encoding in encodings])
            for number, (key, regions) in enumerate(chunk):
                encoding, first = encodings[number], firsts[number]
                owners = np.array(words_of_pieces(encoding.offsets[first:], regions.spans))
                values = surprisals[number][first:]
                by_region = [values[owners == region] for region in range(len(regions.spans))]
                self._counts["regions_without_tokens"] += sum(not len(x) for x in by_region)
                self._counts["unknown_tokens"] += encoding.ids[first:].count(tokenizer.unknown_id)
                yield key, by_region

    def _inputs(self, number: int, text: str, encoding: Encoding, first: int) -> Iterator[_Input]:
        """Together they score the tokens from number `first` on."""
        model, ids, counts = self._model, encoding.ids, self._counts
        words = words_for_scoring(Sentence(text), encoding)
        trained = max(1, room_for_text(model) - len(self._masks))
        size = len(ids) - first
        if size > room_for_text(model, model.architecture.max_positions) - len(self._masks):
            counts["sentences_split"] += 1
            size = trained
        counts["sentences_past_trained_length"] += size > trained
        counts["contexts_shortened"] += first > max(0, trained - size)
        for start in range(first, len(ids), max(1, size)):
            end = min(start + size, len(ids))
            begin = max(0, min(start, end - trained))
            scored = [(n, n + 1) for n in range(start, end)]
            for low, high in scored if self._token_by_token else [(start, end)]:
                word_ids = [-1] * (low - begin) + words[low:high] + [-1] * len(self._masks)
                sequence = frame(model, ids[begin:high] + self._masks, word_ids)
                yield _Input(number, sequence, low - int(sequence.text_positions[0]))

    def _surprisals(self, inputs: list[_Input], ids: list[list[int]]) -> list[np.ndarray]:
        """Of all the tokens of each text, whose `ids` are given."""
        model, surprisals = self._model, [np.full(len(tokens), np.nan) for tokens in ids]
        scores = token_scores(model, [part.sequence for part in inputs], self._scoring)
        for (text, sequence, shift), values in zip(inputs, scores, strict=True):
            positions = model.objective.scored_positions(sequence, self._scoring)
            surprisals[text][positions + shift] = -values
        if not self._trailing_space:
            return surprisals
        rows = ((part, {"tokens": part.sequence.tokens, "causal": True}) for part in inputs)
        for (text, sequence, shift), ends in map_rows(_word_ends, model, rows, self._starts_word):
            starts, at = np.append(self._starts_word[ids[text]], True), sequence.text_positions
            end_of_previous_word = np.where(starts[at + shift], ends[at - 1], 0)
            end_of_this_word = np.where(starts[at + shift + 1], ends[at], 0)
            surprisals[text][at + shift] += end_of_previous_word - end_of_this_word
        return surprisals

    def summary(self) -> dict[str, str | int]:
        """For a result, once everything is scored. It warns of what was not scored as asked."""
        counts = self._counts
        warn_of_untrained_positions(self._model, counts["sentences_past_trained_length"])
        split, shortened = counts["sentences_split"], counts["contexts_shortened"]
        if split or shortened:
            log.warning(
                f"To fit the model, {split} sentences were scored in parts, and {shortened} lost "
                "the start of their context."
            )
        return {"scoring": self._scoring, "trailing_space": self._trailing_space, **counts}


@functools.partial(jax.jit, static_argnums=0)
def _word_ends(
    architecture: Architecture, params: Params, rows: Rows, starts_word_V: jax.Array
) -> jax.Array:
    """[B, T] the log-probability that the token after each position starts a new word."""
    network = bind(architecture, params)
    log_probabilities = jax.nn.log_softmax(network.logits(network.body(rows).final))
    return jax.nn.logsumexp(jnp.where(starts_word_V, log_probabilities, -jnp.inf), axis=-1)
