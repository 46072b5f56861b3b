"""The surprisal of parts of a text, such as its words, in nats."""

import collections
import functools
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import tokenizers

from syntaxjax.corpus.scripts import Span
from syntaxjax.corpus.sentence import Sentence
from syntaxjax.corpus.tokenizers.alignment import words_for_scoring, words_of_pieces
from syntaxjax.errors import UserError
from syntaxjax.inference.batches import map_rows
from syntaxjax.inference.framing import frame, room_for_text
from syntaxjax.inference.scoring import (
    scoring_of,
    token_scores,
    tokens_before,
    warn_of_untrained_positions,
)
from syntaxjax.inference.text import chunks
from syntaxjax.models.architecture import Architecture, Params
from syntaxjax.models.layers.transformer import Rows
from syntaxjax.models.networks import bind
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
        for chunk in chunks(texts, _SCORED_AT_ONCE):
            encodings = self._model.tokenizer.encode([regions.text for _, regions in chunk])
            firsts, inputs = [], []
            for number, ((_, regions), encoding) in enumerate(zip(chunk, encodings, strict=True)):
                firsts.append(tokens_before(regions.text, regions.spans[0][0], encoding))
                inputs += [(number, x) for x in self._inputs(regions.text, encoding, firsts[-1])]
            surprisals = self._surprisals(inputs, [np.array(each.ids, int) for each in encodings])
            for (key, regions), encoding, first, values in zip(
                chunk, encodings, firsts, surprisals, strict=True
            ):
                owners = np.array(words_of_pieces(encoding.offsets[first:], regions.spans))
                by_region = [values[first:][owners == n] for n in range(len(regions.spans))]
                self._counts["regions_without_tokens"] += sum(not len(x) for x in by_region)
                self._counts["unknown_tokens"] += encoding.ids[first:].count(
                    self._model.tokenizer.unknown_id
                )
                yield key, by_region

    def _inputs(self, text: str, encoding: tokenizers.Encoding, first: int) -> Iterator[_Input]:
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
                own = [-1] * (low - begin) + words[low:high] + [-1] * len(self._masks)
                sequence = frame(model, ids[begin:high] + self._masks, own)
                yield _Input(sequence, low - int(sequence.text_positions[0]))

    def _surprisals(
        self, inputs: Sequence[tuple[int, _Input]], ids: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        """Of all tokens of each text. `inputs` have the number of their text."""
        model, found = self._model, [np.full(len(each), np.nan) for each in ids]
        scores = token_scores(model, [each.sequence for _, each in inputs], self._scoring)
        for (number, (sequence, shift)), values in zip(inputs, scores, strict=True):
            found[number][
                model.objective.scored_positions(sequence, self._scoring) + shift
            ] = -values
        if not self._trailing_space:
            return found
        rows = (((n, each), {"tokens": each.sequence.tokens, "causal": True}) for n, each in inputs)
        for (number, (sequence, shift)), ends in map_rows(
            _word_ends, model, rows, self._starts_word
        ):
            starts, at = np.append(self._starts_word[ids[number]], True), sequence.text_positions
            taken_from_it = np.where(starts[at + shift], ends[at - 1], 0)
            given_to_it = np.where(starts[at + shift + 1], ends[at], 0)
            found[number][at + shift] += taken_from_it - given_to_it
        return found

    def summary(self) -> dict[str, Any]:
        """For a result, once everything is scored. It warns of what was not scored as asked."""
        counts = self._counts
        warn_of_untrained_positions(self._model, counts["sentences_past_trained_length"])
        if counts["sentences_split"] or counts["contexts_shortened"]:
            log.warning(
                "To fit the model, %d sentences were scored in parts, and %d lost the start of "
                "their context.",
                *(counts["sentences_split"], counts["contexts_shortened"]),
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
