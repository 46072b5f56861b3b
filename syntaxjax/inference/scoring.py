"""Log-probabilities of tokens and sentences, in nats."""

import array
import functools
import hashlib
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import tokenizers

from syntaxjax.corpus.readers.frames import Sentences, sentence_list
from syntaxjax.corpus.scripts import is_unspaced
from syntaxjax.corpus.sentence import Sentence
from syntaxjax.corpus.tokenizers.alignment import words_for_scoring
from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer
from syntaxjax.errors import UserError, require_choice
from syntaxjax.inference.batches import with_progress
from syntaxjax.inference.questions import answers, asked_positions
from syntaxjax.inference.text import frame, room_for_text
from syntaxjax.objectives.base import Framed, ModelInput
from syntaxjax.objectives.causal import Causal
from syntaxjax.runs.loading import Model, ModelLike, load_model

log = logging.getLogger(__name__)

_WORDS_KEPT = 2**14


def score_sentences(
    model: ModelLike,
    sentences: Sentences,
    *,
    scoring: str | None = None,
    per_token: bool = False,
) -> list[float]:
    """Each sentence's log-probability, or pseudo-log-likelihood under a masked model.

    Args:
        model: A run, a checkpoint, or a Hugging Face name or folder.
        sentences: A list, a Series or a DataFrame. One that is longer than any input in the
            model's training is read through a sliding window. One that it cannot take is an error.
        scoring: For masked models, `original` (the default) masks one token at a time, and
            `within_word_l2r` also masks the later pieces of its word. T5's mask is a sentinel,
            after which its decoder predicts the token. For causal models,
            `causal` (the default) scores every token after a start token, and `causal_no_bos`
            has no start token and leaves the first token unscored. A hybrid has those two, `mntp`
            (the default), which reads each masked token from its left, and `mntp_within_word_l2r`.
        per_token: The mean over the scored tokens, in place of their sum.
    """
    sentences = sentence_list(sentences)
    model = load_model(model)
    sequences, scoring = encode_sentences(model, sentences), scoring_of(model, scoring)
    warn_of_unspaced_sentences(sentences, scoring)
    return [sentence_score(scores, per_token) for scores in token_scores(model, sequences, scoring)]


def scoring_of(model: Model, scoring: str | None, left_to_right: bool = False) -> str:
    """By default the objective's first. `left_to_right` prefers one that sees no later token."""
    objective = model.objective
    preferred = filter(objective.scores_left_to_right, objective.scorings if left_to_right else ())
    scoring = scoring or next(preferred, objective.scorings[0])
    subject = f"The scoring of a model trained by {objective.name}"
    require_choice(subject, scoring, objective.scorings)
    if not len(objective.scored_positions(frame(model, [0], [0]), scoring)):
        model.require_all_positions(f"the scoring {scoring} leaves out the start token")
    return scoring


def encode_sentences(model: Model, sentences: Sequence[str]) -> list[Framed]:
    """`encode_whole` for a user's list."""
    places = [f"Sentence {number}" for number in range(1, len(sentences) + 1)]
    return encode_whole(model, sentences, places)


def encode_whole(
    model: Model, sentences: Sequence[str], places: Sequence[str], starts: Sequence[int] = ()
) -> list[Framed]:
    """A score of part of a sentence would pass for that of the whole, so nothing is cut.

    The characters before a sentence's entry in `starts` are a prefix, which is read and not scored.
    """
    before, after = model.objective.frame(model.tokenizer)
    room = room_for_text(model, model.architecture.max_positions)
    tokens, words, ends = array.array("i"), array.array("i"), [0]
    encoded = _encoded(model.tokenizer, sentences, starts or [0] * len(sentences))
    for place, (ids, scored) in zip(places, encoded, strict=True):
        if not scored:
            raise UserError(f"{place}: the tokenizer finds no tokens in it. Remove it.")
        if len(ids) > room:
            raise UserError(f"{place}: {len(ids)} tokens, and the model takes {room}. Shorten it.")
        tokens.fromlist([*before, *ids, *after])
        words.fromlist([-1] * (len(before) + len(ids) - len(scored)) + scored + [-1] * len(after))
        ends.append(len(tokens))
    # Slices of one array take less time and memory than an array for each sentence.
    all_tokens, all_words = np.asarray(tokens), np.asarray(words)
    return [Framed(all_tokens[a:b], all_words[a:b]) for a, b in itertools.pairwise(ends)]


def _encoded(
    tokenizer: Tokenizer, texts: Sequence[str], starts: Sequence[int]
) -> Iterator[tuple[list[int], list[int]]]:
    """Each text's ids, and the word of each token that comes after its prefix."""
    whole = "".join(texts)
    is_plain = whole.isascii() and whole.isprintable() and not any(starts)
    if is_plain and tokenizer.encodes_words_alone:
        yield from map(_encoder_by_word(tokenizer), texts)
        return
    for text, start, encoding in zip(texts, starts, tokenizer.encode(texts), strict=True):
        prefix = tokens_before(text, start, encoding) if start else 0
        yield encoding.ids, words_for_scoring(Sentence(text), encoding)[prefix:]


@functools.lru_cache(maxsize=1)
def _encoder_by_word(tokenizer: Tokenizer) -> Callable[[str], tuple[list[int], list[int]]]:
    """Gives a text's ids and each one's word. A suite has few words, so each is encoded once."""

    @functools.lru_cache(maxsize=_WORDS_KEPT)
    def encode_word(word: str) -> tuple[list[int], list[int]]:
        (encoding,) = tokenizer.encode([word])
        return encoding.ids, [number or 0 for number in encoding.word_ids]

    def encode(text: str) -> tuple[list[int], list[int]]:
        ids: list[int] = []
        words: list[int] = []
        for own_ids, own_words in map(encode_word, text.split()):
            ids += own_ids
            first = words[-1] + 1 if words else 0
            for word in own_words:  # to the tokenizer, a punctuation mark is a word too
                words.append(first + word)
        return ids, words

    return encode


def tokens_before(text: str, start: int, encoding: tokenizers.Encoding) -> int:
    """How many lie wholly before character `start`. A space belongs to the word after it."""
    end_of_prefix = len(text[:start].rstrip())
    return sum(end <= end_of_prefix for _, end in encoding.offsets) if end_of_prefix else 0


def count_past_training(model: Model, sequences: Sequence[Framed]) -> int:
    return sum(len(sequence.tokens) > model.trained_length for sequence in sequences)


def warn_of_unspaced_sentences(sentences: Iterable[str], scoring: str) -> None:
    """For sentences that are scored without a `Text`, as minimal pairs are."""
    if scoring.endswith("within_word_l2r") and any(map(is_unspaced, sentences)):
        log.warning(
            "Some sentences have no spaces between their words. There within_word_l2r takes each "
            "character for a word, so it scores nearly as `original` does."
        )


def sentence_score(token_scores: np.ndarray, per_token: bool = False) -> float:
    """NaN if nothing was scored, as in a sentence of one token under `causal_no_bos`."""
    if not len(token_scores):
        return np.nan
    total = sum(token_scores.tolist())
    return total / len(token_scores) if per_token else total


def scored_tokens(model: Model, sequence: Framed, scoring: str) -> np.ndarray:
    return sequence.tokens[model.objective.scored_positions(sequence, scoring)]


def token_scores(model: Model, sequences: Sequence[Framed], scoring: str) -> list[np.ndarray]:
    """For each sequence, the float64 log-probabilities of its `scored_tokens`.

    Equal sequences are scored once, so they tie exactly. No position past the trained length is
    used: each token of a longer sequence is scored in a window of its own.
    """
    windows = {
        index: list(_windows(model, sequence, scoring))
        for index, sequence in enumerate(sequences)
        if len(sequence.tokens) > model.trained_length
    }
    if windows:
        model.require_all_positions("a sentence is so long that it is read in a sliding window")
    inputs = [part for index, whole in enumerate(sequences) for part in windows.get(index, [whole])]
    # A subclass may ask other questions.
    is_usual_causal = type(model.objective) is Causal and scoring == "causal"
    scores = iter(
        _next_token_scores(model, inputs) if is_usual_causal else _answers(model, inputs, scoring)
    )
    return [
        np.array([next(scores)[0] for _ in windows[index]]) if index in windows else next(scores)
        for index in range(len(sequences))
    ]


def _windows(model: Model, sequence: Framed, scoring: str) -> Iterator[Framed]:
    """For each scored token, an input of the trained length in which it is the first one scored.

    It ends at the token if that is read left to right, and is otherwise centred on it.
    """
    room, first = room_for_text(model), int(frame(model, [0], [0]).text_positions[0])
    last = len(sequence.tokens) - (model.trained_length - room - first)
    for position in model.objective.scored_positions(sequence, scoring).tolist():
        if model.objective.scores_left_to_right(scoring):
            start, end = max(first, position + 1 - room), position + 1
        else:
            start = max(first, min(position - room // 2, last - room))
            end = start + room
        words = np.full_like(sequence.word_ids, -1)
        words[[position, *sequence.rest_of_word(position)]] = 0  # a scoring may hide those too
        yield frame(model, sequence.tokens[start:end], words[start:end])


def _next_token_scores(model: Model, sequences: Sequence[Framed]) -> list[np.ndarray]:
    """`_answers` for a causal model, in a part of the Python time: it asks for every next token."""
    keys = [sequence.tokens.tobytes() for sequence in sequences]
    distinct = {key: sequence.tokens for key, sequence in zip(keys, sequences, strict=True)}
    questions = (
        (key, {"tokens": tokens[:-1], "labels": tokens[1:]})
        for key, tokens in with_progress(distinct.items(), "sentences")
    )
    scores = dict(answers(model, questions))
    return [scores[key][s.word_ids[1:] >= 0] for key, s in zip(keys, sequences, strict=True)]


def _answers(model: Model, sequences: Sequence[Framed], scoring: str) -> list[np.ndarray]:
    """To the objective's questions about each sequence."""
    objective, keys = model.objective, []
    scores: dict[bytes, np.ndarray] = {}

    def questions() -> Iterator[tuple[tuple[bytes, int], ModelInput]]:
        """Each with its sequence's key, and the number of answers that come before its own."""
        for sequence in with_progress(sequences, "sentences"):
            rows = list(objective.questions(model.tokenizer, sequence, scoring))
            keys.append(key := _digest(rows))
            if key in scores:
                continue
            scores[key], done = np.zeros(len(objective.scored_positions(sequence, scoring))), 0
            for row in rows:
                yield (key, done), row
                done += len(asked_positions(row))
            if done != len(scores[key]):
                raise UserError(
                    f"The objective {objective.name} asks {done} questions of a sentence "
                    f"with {len(scores[key])} scored positions."
                )

    for (key, start), values in answers(model, questions()):
        scores[key][start : start + len(values)] = values
    return [scores[key] for key in keys]


def _digest(rows: Iterable[ModelInput]) -> bytes:
    values = [np.asarray(value).tobytes() for row in rows for value in row.values()]
    return hashlib.blake2b(b"|".join(values), digest_size=16).digest()
