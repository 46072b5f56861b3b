"""Log-probabilities of tokens and sentences, in nats."""

import functools
import logging
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from syntaxjax.errors import UserError, require_choice
from syntaxjax.layers.architecture import Architecture
from syntaxjax.layers.transformer import Params
from syntaxjax.losses.smoothing import cross_entropy
from syntaxjax.probes.batches import Row, Rows, bound, map_rows
from syntaxjax.probes.text import Framed, frame, room_for_text, with_progress
from syntaxjax.runs.models import Model, ModelLike, load_model

log = logging.getLogger(__name__)

MASKED_SCORINGS = ("original", "within_word_l2r")
CAUSAL_SCORINGS = ("causal", "causal_no_bos")


def score_sentences(
    model: ModelLike,
    sentences: Sequence[str],
    *,
    scoring: str | None = None,
    per_token: bool = False,
) -> list[float]:
    """Each sentence's log-probability, or pseudo-log-likelihood under a masked model.

    Args:
        model: A run, a checkpoint, or a Hugging Face name or folder.
        sentences: One that is too long for the model is an error.
        scoring: For masked models, `original` (the default) masks one token at a time, and
            `within_word_l2r` also masks the later pieces of its word. T5's mask is a sentinel,
            after which its decoder predicts the token. For causal models,
            `causal` (the default) scores every token after a start token, and `causal_no_bos`
            has no start token and leaves the first token unscored.
        per_token: The mean over the scored tokens, in place of their sum.
    """
    if isinstance(sentences, str):
        raise UserError("score_sentences takes a list of sentences. Put this one in brackets.")
    model = load_model(model)
    places = [f"Sentence {number}" for number in range(1, len(sentences) + 1)]
    sequences = encode_whole(model, sentences, places)
    warn_of_untrained_positions(model, count_past_training(model, sequences))
    scores = token_scores(model, sequences, scoring_of(model, scoring))
    return [sentence_score(values, per_token) for values in scores]


def scoring_of(model: Model, scoring: str | None) -> str:
    causal = model.architecture.causal
    choices = CAUSAL_SCORINGS if causal else MASKED_SCORINGS
    scoring = scoring or choices[0]
    require_choice(f"The scoring of a {'causal' if causal else 'masked'} model", scoring, choices)
    return scoring


def encode_whole(model: Model, sentences: Sequence[str], places: Sequence[str]) -> list[Framed]:
    """A score of part of a sentence would pass for that of the whole, so nothing is cut."""
    sequences, room = [], room_for_text(model, model.architecture.max_positions)
    for place, encoding in zip(places, model.tokenizer.encode(sentences), strict=True):
        if not len(encoding):
            raise UserError(f"{place}: the tokenizer finds no tokens in it. Remove it.")
        if len(encoding) > room:
            raise UserError(
                f"{place}: {len(encoding)} tokens, and the model takes {room}. Shorten it."
            )
        sequences.append(frame(model, encoding.ids, encoding.word_ids))
    return sequences


def count_past_training(model: Model, sequences: Sequence[Framed]) -> int:
    return sum(len(sequence.tokens) > model.trained_length for sequence in sequences)


def warn_of_untrained_positions(model: Model, sentences: int) -> None:
    if sentences:
        log.warning(
            "%d sentences are longer than the %d tokens that the model was trained on. They reach "
            "untrained positions, so their results are unreliable.",
            *(sentences, model.trained_length),
        )


def sentence_score(token_scores: np.ndarray, per_token: bool) -> float:
    """NaN if nothing was scored, as in a sentence of one token under `causal_no_bos`."""
    if not len(token_scores):
        return np.nan
    return float(token_scores.mean() if per_token else token_scores.sum())


def scored_tokens(sequence: Framed, scoring: str) -> np.ndarray:
    return sequence.tokens[sequence.text_positions[scoring == "causal_no_bos" :]]


def token_scores(model: Model, sequences: Sequence[Framed], scoring: str) -> list[np.ndarray]:
    """For each sequence, the float64 log-probabilities of its `scored_tokens`.

    Equal sequences are scored once, so they tie exactly.
    """
    keys = [sequence.tokens.tobytes() + sequence.word_ids.tobytes() for sequence in sequences]
    distinct = dict(zip(keys, sequences, strict=True))
    scores = dict(zip(distinct, _score_all(model, list(distinct.values()), scoring), strict=True))
    return [scores[key] for key in keys]


def _score_all(model: Model, sequences: Sequence[Framed], scoring: str) -> list[np.ndarray]:
    scores = [np.zeros(len(scored_tokens(sequence, scoring))) for sequence in sequences]
    numbered = enumerate(with_progress(sequences, "sentences"))
    if model.architecture.causal:
        skipped = int(scoring == "causal_no_bos")
        rows = (
            (index, {"tokens": each.tokens[skipped:-1], "labels": each.tokens[skipped + 1 :]})
            for index, each in numbered
            if len(scores[index])
        )
        for index, values in map_rows(_score_everywhere, model, rows):
            scores[index][:] = values[: len(scores[index])]
        return scores
    masked_rows = (
        ((index, number), row)
        for index, sequence in numbered
        for number, row in enumerate(_masked_copies(model, sequence, scoring == "within_word_l2r"))
    )
    for (index, number), value in map_rows(score_at, model, masked_rows):
        scores[index][number] = value
    return scores


def _masked_copies(model: Model, sequence: Framed, rest_of_word: bool) -> Iterator[Row]:
    mask = model.tokenizer.special("mask")
    for at in sequence.text_positions.tolist():
        tokens = sequence.tokens.copy()
        tokens[at] = mask
        if rest_of_word:
            later = at + np.flatnonzero(sequence.word_ids[at:] == sequence.word_ids[at])[1:]
            tokens[later] = mask
            # One of T5's sentinels stands for a whole span.
            tokens = np.delete(tokens, later) if model.architecture.seq2seq else tokens
        yield {"tokens": tokens, "at": at, "label": sequence.tokens[at]}


def question(model: Model, sequence: Framed, position: int) -> Row:
    """The row for `score_at` that asks for the token at `position`."""
    tokens, label = sequence.tokens.copy(), sequence.tokens[position]
    if model.architecture.causal:
        return {"tokens": tokens[:position], "at": position - 1, "label": label}
    tokens[position] = model.tokenizer.special("mask")
    return {"tokens": tokens, "at": position, "label": label}


@functools.partial(jax.jit, static_argnums=0)
def score_at(architecture: Architecture, params: Params, rows: Rows) -> jax.Array:
    """[B] log-probability of each row's `label` at its position `at`."""
    network = bound(architecture, params)
    hidden = network.hidden_at(rows, rows["at"])
    return -cross_entropy(network.logits(hidden), rows["label"])


@functools.partial(jax.jit, static_argnums=0)
def _score_everywhere(architecture: Architecture, params: Params, rows: Rows) -> jax.Array:
    network = bound(architecture, params)
    return -cross_entropy(network.logits(network.body(rows).final), rows["labels"])
