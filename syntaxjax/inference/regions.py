"""The surprisal of parts of a text, such as its words, in nats."""

import collections
import functools
import itertools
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
from syntaxjax.inference.scoring import scoring_of, token_scores, tokens_before
from syntaxjax.inference.text import frame, room_for_text
from syntaxjax.models.architecture import Architecture, Params
from syntaxjax.models.networks import bind
from syntaxjax.models.transformer import Rows
from syntaxjax.objectives.base import Framed
from syntaxjax.runs.loading import Model

log = logging.getLogger(__name__)

Key = TypeVar("Key")

_TEXTS_AT_ONCE, _INPUTS_AT_ONCE = 1024, 16_384
#: With the hidden token itself, these are the three masks that BabyLM's pipeline appends.
_FURTHER_MASKS = 2
#: A causal window that moves by an eighth of its length reads a long text only eight times.
_STRIDES_IN_A_WINDOW = 8


class Regions(NamedTuple):
    """Spans that cover the end of a text, but for its spaces. What precedes them is context."""

    text: str
    spans: Sequence[Span]

    @classmethod
    def of_last_word(cls, context: str, word: str) -> "Regions":
        text = f"{context.strip()} {word}".lstrip()
        return cls(text, [(len(text) - len(word), len(text))])

    @classmethod
    def of_continuation(cls, prefix: str, continuation: str) -> "Regions":
        return cls(prefix + continuation, [(len(prefix), len(prefix) + len(continuation))])


class _Input(NamedTuple):
    text: int  # its text's number in the chunk
    sequence: Framed
    shift: int  # from a position in the sequence to the number of that token in the whole text


class RegionScorer:
    """A token belongs to the region that it shares most characters with.

    No input is longer than those that the model was trained on: a window of that length slides
    over a longer text.

    Args:
        model: What scores.
        scoring: One of its objective's; by default one that reads left to right, if it has any.
        incremental: A token is predicted from a full window of what precedes it. What follows is
            hidden also from a masked model, behind a few masks.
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
        objective = model.objective
        self._model, self._scoring = model, scoring_of(model, scoring, left_to_right=True)
        self._incremental, self._trailing_space = incremental, trailing_space
        self._is_causal = objective.scores_left_to_right(self._scoring)
        self._masks: list[int] = []
        # T5's one mask stands for any length.
        if incremental and not (self._is_causal or objective.writes_text):
            self._masks = [model.tokenizer.special("mask")] * _FURTHER_MASKS
        self._room = max(1, room_for_text(model) - len(self._masks))
        self._counts = collections.Counter[str]()
        if trailing_space:
            self._starts_word = self._word_starts()

    def _word_starts(self) -> np.ndarray:
        """[V] true for the tokens that show that the word before them has ended."""
        model, tokenizer = self._model, self._model.tokenizer
        scores_first = len(model.objective.scored_positions(frame(model, [0], [0]), self._scoring))
        if not (self._is_causal and scores_first and tokenizer.word_start_ids):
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
        for chunk in chunks(texts, _TEXTS_AT_ONCE):
            encodings = tokenizer.encode([regions.text for _, regions in chunk])
            firsts = [
                tokens_before(regions.text, regions.spans[0][0], encoding)
                for (_, regions), encoding in zip(chunk, encodings, strict=True)
            ]
            inputs = (
                part
                for number, (_, regions) in enumerate(chunk)
                for part in self._inputs(number, regions.text, encodings[number], firsts[number])
            )
            ids = [encoding.ids for encoding in encodings]
            surprisals = [np.full(len(tokens), np.nan) for tokens in ids]
            for parts in chunks(inputs, _INPUTS_AT_ONCE):
                self._score(parts, ids, surprisals)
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
        ids, words = encoding.ids, words_for_scoring(Sentence(text), encoding)
        self._counts["contexts_shortened"] += len(ids) > self._room
        if len(ids) > self._room:
            self._model.require_all_positions(
                "a text is so long that it is read in a sliding window"
            )
        low = first
        for (begin, end), tokens in itertools.groupby(self._windows(len(ids), first)):
            high = low + len(list(tokens))
            unscored_after = end - high + len(self._masks)
            word_ids = [-1] * (low - begin) + words[low:high] + [-1] * unscored_after
            sequence = frame(self._model, ids[begin:end] + self._masks, word_ids)
            yield _Input(number, sequence, low - int(sequence.text_positions[0]))
            low = high

    def _windows(self, length: int, first: int) -> Iterator[tuple[int, int]]:
        """For each token from number `first` on, the bounds of the tokens that it is read among."""
        model, room = self._model, self._room
        # Such a sentence also has a score, and its surprisals must add up to that.
        is_sentence = not first and length <= room_for_text(model, model.architecture.max_positions)
        stride = 1 if self._incremental or is_sentence else max(1, room // _STRIDES_IN_A_WINDOW)
        for token in range(first, length):
            if self._is_causal:
                begin = max(0, (token - room) // stride + 1) * stride
                yield begin, min(begin + room, length)
            elif self._incremental:
                yield max(0, token + 1 - room), token + 1
            else:
                yield 0, length  # `token_scores` centres a window on each token

    def _score(
        self, inputs: list[_Input], ids: list[list[int]], surprisals: list[np.ndarray]
    ) -> None:
        """Fills in `surprisals`. They and `ids` have an entry for each token of each text."""
        model = self._model
        scores = token_scores(model, [part.sequence for part in inputs], self._scoring)
        for (text, sequence, shift), values in zip(inputs, scores, strict=True):
            positions = model.objective.scored_positions(sequence, self._scoring)
            surprisals[text][positions + shift] = -values
        if not self._trailing_space:
            return
        rows = ((part, {"tokens": part.sequence.tokens, "causal": True}) for part in inputs)
        for (text, sequence, shift), ends in map_rows(_word_ends, model, rows, self._starts_word):
            at = sequence.text_positions
            scored_and_next = ids[text][at[0] + shift : at[-1] + shift + 2]
            starts = np.append(self._starts_word[scored_and_next], True)  # or the text ends
            end_of_previous_word = np.where(starts[: len(at)], ends[at - 1], 0)
            end_of_this_word = np.where(starts[1 : len(at) + 1], ends[at], 0)
            surprisals[text][at + shift] += end_of_previous_word - end_of_this_word

    def summary(self) -> dict[str, str | int]:
        """For a result, once everything is scored."""
        if longer := self._counts["contexts_shortened"]:
            log.info(
                f"{longer:,} texts are longer than the {self._model.trained_length} tokens that "
                "the model was trained on, and were read through a sliding window of that length."
            )
        return {"scoring": self._scoring, "trailing_space": self._trailing_space, **self._counts}


@functools.partial(jax.jit, static_argnums=0)
def _word_ends(
    architecture: Architecture, params: Params, rows: Rows, starts_word_V: jax.Array
) -> jax.Array:
    """[B, T] the log-probability that the token after each position starts a new word."""
    network = bind(architecture, params)
    log_probabilities = jax.nn.log_softmax(network.logits(network.body(rows).final))
    return jax.nn.logsumexp(jnp.where(starts_word_V, log_probabilities, -jnp.inf), axis=-1)
