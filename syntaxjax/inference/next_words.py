"""The inputs from which a model predicts an item's two next words, token by token."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from syntaxjax.errors import UserError
from syntaxjax.eval_data.patching.items import Item, Prompt
from syntaxjax.inference.questions import asked_positions
from syntaxjax.inference.scoring import scoring_of
from syntaxjax.inference.text import frame
from syntaxjax.runs.loading import Model

#: Without these after the hidden token, a masked model would take it for the sentence's last.
_FURTHER_MASKS = 2


class Input(NamedTuple):
    tokens: tuple[int, ...]
    #: The positions that base and source have in common: the last token of each word, and then
    #: all tokens after the last word. A template's empty region has -1.
    aligned: tuple[int, ...]
    at: int  # the position whose output is read


class Question(NamedTuple):
    """An item's log p(source_next) - log p(base_next) is the sum of its questions'.

    Next words of one token make one question. Each further token needs another, whose input has
    the earlier tokens of its word.
    """

    item: int
    base: Input
    source: Input
    base_label: int  # the token of base_next that is predicted here, or -1
    source_label: int

    @property
    def is_in_both(self) -> np.ndarray:
        """By aligned position. A region that is empty in the base or in the source has no state."""
        return np.minimum(self.base.aligned, self.source.aligned) >= 0


def reads_causally(model: Model) -> bool:
    return model.objective.scores_left_to_right(scoring_of(model, None, left_to_right=True))


def next_word_questions(model: Model, items: Sequence[Item]) -> list[Question]:
    return [x for number, item in enumerate(items) for x in _questions(model, number, item)]


def _questions(model: Model, number: int, item: Item) -> Iterator[Question]:
    words = [_next_tokens(model, item, prompt.next_word) for prompt in (item.base, item.source)]
    if words[0] == words[1]:
        raise UserError(
            f"{item.place}: the next words {item.base.next_word.strip()!r} and "
            f"{item.source.next_word.strip()!r} have the same tokens. Name two that differ."
        )
    labels: dict[tuple[int, ...], list[int]] = {}  # by the word's earlier tokens
    for side, tokens in enumerate(words):
        for index, token in enumerate(tokens):
            labels.setdefault(tuple(tokens[:index]), [-1, -1])[side] = token
    for earlier, (base_label, source_label) in labels.items():
        base, source = (_input(model, item.place, x, earlier) for x in (item.base, item.source))
        yield Question(number, base, source, base_label, source_label)


def _next_tokens(model: Model, item: Item, word: str) -> list[int]:
    alone, continued = model.tokenizer.encode([item.base.text, item.base.text + word])
    tokens = continued.ids[len(alone.ids) :]
    if continued.ids[: len(alone.ids)] != alone.ids:
        raise UserError(
            f"{item.place}: the tokenizer joins the next word {word.strip()!r} to the end of the "
            "base. Name another."
        )
    if not tokens or model.tokenizer.unknown_id in tokens:
        raise UserError(
            f"{item.place}: the tokenizer of {model.unedited_name} cannot spell the next word "
            f"{word.strip()!r}. Name another."
        )
    return tokens


def _input(model: Model, place: str, prompt: Prompt, earlier: Sequence[int]) -> Input:
    objective, tokenizer = model.objective, model.tokenizer
    (encoding,) = tokenizer.encode([prompt.text])
    if not encoding.ids:
        raise UserError(f"{place}: the tokenizer finds no tokens in {prompt.text!r}. Remove it.")
    needs_masks = not (reads_causally(model) or objective.writes_text)  # T5's mask is any length
    masks = [tokenizer.special("mask")] * _FURTHER_MASKS if needs_masks else []
    context = [*encoding.ids, *earlier]
    # The objective hides the token that it asks for, so any token can stand in for it.
    sequence = frame(model, [*context, 0, *masks], [*[-1] * len(context), 0, *[-1] * len(masks)])
    scoring = scoring_of(model, None, left_to_right=True)
    row, *others = objective.questions(tokenizer, sequence, scoring)

    tokens, start = tuple(map(int, row["tokens"])), len(objective.frame(tokenizer)[0])
    has_usual_arrays = row.keys() <= {"tokens", "at", "label", "labels", "causal"}
    if others or not has_usual_arrays or list(tokens[start:][: len(context)]) != context:
        raise UserError(
            f"The objective {objective.name} changes a prompt to predict its next word, so its "
            "models cannot be patched word by word. Use `intervene`."
        )
    if len(tokens) > model.trained_length:
        raise UserError(
            f"{place}: predicting the next word takes {len(tokens)} tokens, and the model was "
            f"trained on {model.trained_length}. Use a shorter prompt, or a word of fewer tokens."
        )
    aligned = []
    for before, end in itertools.pairwise([0, *prompt.ends]):
        count = sum(begin < end for begin, _ in encoding.offsets)
        aligned.append(start + count - 1 if end > before and count else -1)
    aligned += range(start + len(encoding.ids), len(tokens))
    at = row["at"] if "at" in row else asked_positions(row)[0]
    return Input(tokens, tuple(aligned), int(at))
