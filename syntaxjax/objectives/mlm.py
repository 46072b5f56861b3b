"""Masked language modelling, which hides tokens one by one, by whole words, or in spans.

Shape letters: B rows, T tokens, M slots for chosen tokens.
"""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from syntaxjax.config.component import field
from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer
from syntaxjax.errors import UserError
from syntaxjax.objectives.base import Framed, ModelInput, Objective

_EXAMPLE_RATE = 0.15
#: Room for the last word of a row to run past the wanted number of tokens.
_SPARE_SLOTS = 8


class Mlm(Objective):
    """Of the chosen tokens, some become the mask token, some a random one, and the rest stay."""

    name = "mlm"
    stock_head = "masked"
    scorings: tuple[str, ...] = ("original", "within_word_l2r")
    training_only = ("start_rate",)

    rate: float = field(
        0.15, "The share of tokens to predict.", above=0, at_most=1, key="masking.rate"
    )
    mask_share: float = field(
        0.9,
        "The share of the chosen tokens that is masked.",
        at_least=0,
        at_most=1,
        key="masking.mask_share",
    )
    random_share: float = field(
        0.1,
        "The share of the chosen tokens that a random token replaces. The rest are shown.",
        at_least=0,
        at_most=1,
        key="masking.random_share",
    )
    start_rate: float | None = field(
        None,
        "If set, the rate starts here and moves linearly to masking.rate at the last step.",
        above=0,
        at_most=1,
        key="masking.start_rate",
    )
    unit: str = field(
        "token",
        "What is chosen and hidden together: a `token`, a whole `word`, or a `span`.",
        choices=("token", "word", "span"),
        key="masking.unit",
    )
    longest_span: int = field(
        3, "A span has from 1 to this many tokens.", above=0, key="masking.longest_span"
    )
    split_share: float = field(
        0.0,
        "The chance that a word is cut between two of its pieces, whose parts are chosen apart.",
        at_least=0,
        at_most=1,
        key="masking.split_share",
    )

    def idle_keys(self) -> dict[str, str]:
        units = {"longest_span": "span", "split_share": "word"}
        return {key: f"masking.unit is not {x}" for key, x in units.items() if x != self.unit}

    def check(self, config: Any) -> None:
        if self.mask_share + self.random_share > 1 + 1e-9:
            raise UserError(
                "masking.mask_share and masking.random_share must not add up to more than 1."
            )

    def describe(self) -> str:
        return f"Masked language modelling, with {self.masking_in_words()}."

    def masking_in_words(self) -> str:
        rate = f"{self.rate:.0%}"
        if self.start_rate is not None:
            rate = f"from {self.start_rate:.0%} to {rate}"
        units = {"word": " by whole words", "span": f" in spans of up to {self.longest_span}"}
        if self.split_share:
            units["word"] = f" by words, cut at {self.split_share:.0%} of their pieces' boundaries"
        return f"{rate} of tokens chosen{units.get(self.unit, '')}"

    def rate_at(self, progress: float) -> float:
        start = self.rate if self.start_rate is None else self.start_rate
        return self.rate + (start - self.rate) * (1 - progress)

    def labelled(
        self, rows: dict[str, np.ndarray], tokenizer: Tokenizer, random: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """The `tokens` that the model sees, and [B, M] `labels` with their positions, `scored`."""
        choice, tokens = self._choose(rows, random), rows["tokens"].copy()
        original = np.take_along_axis(tokens, choice.positions, axis=1)
        fates = np.where(choice.is_used, choice.fates, np.inf)
        shown = np.select(
            [fates < self.mask_share, fates < self.mask_share + self.random_share],
            [tokenizer.special("mask"), random.choice(_ordinary_ids(tokenizer), fates.shape)],
            original,
        )
        np.put_along_axis(tokens, choice.positions, shown, axis=1)
        labels = np.where(choice.is_used, original, -1)
        return {"tokens": tokens, "scored": choice.positions, "labels": labels}

    def _choose(self, rows: dict[str, np.ndarray], random: np.random.Generator) -> "Choice":
        is_text, length = rows["is_text"], rows["tokens"].shape[1]
        rate, highest = self.rate_at(float(rows["progress"])), max(self.rate, self.rate_at(0))
        spare = {"token": 0, "word": _SPARE_SLOTS, "span": self.longest_span}[self.unit]
        slots = min(length, math.ceil(highest * length) + spare)
        if self.unit == "token":
            return choose_tokens(is_text, rate, slots, random)
        if self.unit == "word":
            starts = word_starts(rows)
            if self.split_share:
                starts = starts | (random.random(starts.shape) < self.split_share)
        else:
            starts = span_starts(is_text.shape, self.longest_span, random)
        return choose_units(is_text, starts, rate, slots, random)

    def question(self, tokenizer: Tokenizer, sequence: Framed, position: int) -> ModelInput:
        return masked_question(tokenizer, sequence, position)

    def questions(
        self, tokenizer: Tokenizer, sequence: Framed, scoring: str
    ) -> Iterator[ModelInput]:
        for position in sequence.text_positions.tolist():
            row = self.question(tokenizer, sequence, position)
            if scoring.endswith("within_word_l2r"):
                row["tokens"][sequence.rest_of_word(position)] = tokenizer.special("mask")
            yield row

    def example(
        self, tokenizer: Tokenizer, sequence: Framed, random: np.random.Generator
    ) -> ModelInput:
        """15% of the tokens are masked, and at least one, so that all models get the same."""
        positions = sequence.text_positions
        masked = random.permutation(positions)[: max(1, round(_EXAMPLE_RATE * len(positions)))]
        tokens, labels = sequence.tokens.copy(), np.full_like(sequence.tokens, -1)
        tokens[masked], labels[masked] = tokenizer.special("mask"), sequence.tokens[masked]
        return {"tokens": tokens, "labels": labels}


def masked_question(tokenizer: Tokenizer, sequence: Framed, position: int) -> ModelInput:
    tokens = sequence.tokens.copy()
    tokens[position] = tokenizer.special("mask")
    return {"tokens": tokens, "at": position, "label": sequence.tokens[position]}


class Choice(NamedTuple):
    positions: np.ndarray  # [B, M]
    is_used: np.ndarray  # [B, M]
    fates: np.ndarray  # [B, M] uniform in [0, 1), and the same within a word or span


def choose_tokens(
    is_text_BT: np.ndarray, rate: float, slots: int, random: np.random.Generator
) -> Choice:
    """A row of n text tokens gets rate * n of them, rounded up or down at random.

    Each token is then chosen with probability `rate` exactly, and ceil(rate * T) slots are enough.
    """
    wanted = np.floor(rate * is_text_BT.sum(axis=1) + random.random(len(is_text_BT)))
    draws = np.where(is_text_BT, random.random(is_text_BT.shape), 2)
    positions = np.argsort(draws, axis=1, kind="stable")[:, :slots].astype(np.int32)
    return Choice(positions, np.arange(slots) < wanted[:, None], random.random(positions.shape))


def choose_units(
    is_text_BT: np.ndarray,
    starts_BT: np.ndarray,
    rate: float,
    slots: int,
    random: np.random.Generator,
) -> Choice:
    """Whole units in a random order, until a row of n text tokens has rate * n on average.

    A unit runs from one of `starts` to the next, or to the text's end. The unit that would pass
    rate * n is taken with the probability that keeps the mean, if it fits the slots.
    """
    is_text, at = is_text_BT > 0, np.arange(is_text_BT.shape[1])
    starts = starts_BT | ~is_text | ~np.roll(is_text, 1, axis=1)
    first = np.maximum.accumulate(np.where(starts, at, 0), axis=1)
    ends = np.where(np.roll(starts, -1, axis=1), at + 1, len(at))
    sizes = np.minimum.accumulate(ends[:, ::-1], axis=1)[:, ::-1] - first

    def one_draw_a_unit() -> np.ndarray:
        return np.take_along_axis(random.random(is_text.shape), first, axis=1)

    draws = np.where(is_text, one_draw_a_unit(), 2)
    positions = np.argsort(draws, axis=1, kind="stable")[:, :slots].astype(np.int32)

    def in_slots(x_BT: np.ndarray) -> np.ndarray:
        return np.take_along_axis(x_BT, positions, axis=1)

    before, size = np.arange(slots) - in_slots(at - first), in_slots(sizes)
    wanted = rate * is_text.sum(axis=1, keepdims=True)
    is_wanted = before + size * random.random(wanted.shape) < wanted
    is_used = in_slots(is_text) & is_wanted & (before + size <= slots)
    return Choice(positions, is_used, in_slots(one_draw_a_unit()))


def word_starts(rows: Mapping[str, np.ndarray]) -> np.ndarray:
    """[B, T]. The pieces of a word that is longer than a row each count as a word."""
    word_ids = rows["word_ids"]
    return (word_ids == np.arange(word_ids.shape[1])) | (word_ids < 0)


def span_starts(shape: tuple[int, ...], longest: int, random: np.random.Generator) -> np.ndarray:
    """[B, T] cuts each row into spans whose lengths are uniform from 1 to `longest`."""
    rows, length = shape
    cuts = np.cumsum(random.integers(1, longest + 1, shape), axis=1)
    starts = np.zeros((rows, length + 1), bool)
    np.put_along_axis(starts, np.minimum(cuts, length), True, axis=1)
    return starts[:, :length]


@functools.lru_cache(maxsize=2)
def _ordinary_ids(tokenizer: Tokenizer) -> np.ndarray:
    return np.setdiff1d(np.arange(tokenizer.size), tokenizer.special_ids)
