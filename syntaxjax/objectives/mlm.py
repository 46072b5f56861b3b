"""Masked language modelling."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from syntaxjax.config.component import field
from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer
from syntaxjax.errors import UserError
from syntaxjax.objectives import masking
from syntaxjax.objectives.base import Framed, Objective, Row, masked_question

_EXAMPLE_RATE = 0.15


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

    def idle_keys(self) -> dict[str, str]:
        return {} if self.unit == "span" else {"longest_span": "masking.unit is not span"}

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
        return f"{rate} of tokens chosen{units.get(self.unit, '')}"

    def rate_at(self, progress: float) -> float:
        start = self.rate if self.start_rate is None else self.start_rate
        return self.rate + (start - self.rate) * (1 - progress)

    def labelled(
        self, rows: dict[str, np.ndarray], tokenizer: Tokenizer, random: np.random.Generator
    ) -> dict[str, np.ndarray]:
        tokens, is_text = rows["tokens"], rows["is_text"]
        rate, highest = self.rate_at(float(rows["progress"])), max(self.rate, self.rate_at(0))
        if self.unit == "token":
            slots = masking.slots_for(highest, tokens.shape[1])
            choice = masking.choose_tokens(is_text, rate, slots, random)
        else:
            if self.unit == "word":
                starts, spare = masking.word_starts(rows), masking.SPARE_SLOTS
            else:
                starts = masking.span_starts(tokens.shape, self.longest_span, random)
                spare = self.longest_span
            slots = masking.slots_for(highest, tokens.shape[1], spare)
            choice = masking.choose_units(is_text, starts, rate, slots, random)
        return masking.hidden(tokens, choice, self.mask_share, self.random_share, tokenizer, random)

    def question(self, tokenizer: Tokenizer, sequence: Framed, position: int) -> Row:
        return masked_question(tokenizer, sequence, position)

    def questions(self, tokenizer: Tokenizer, sequence: Framed, scoring: str) -> Iterator[Row]:
        for position in sequence.text_positions.tolist():
            row = self.question(tokenizer, sequence, position)
            if scoring.endswith("within_word_l2r"):
                row["tokens"][sequence.rest_of_word(position)] = tokenizer.special("mask")
            yield row

    def example(self, tokenizer: Tokenizer, sequence: Framed, random: np.random.Generator) -> Row:
        """15% of the tokens are masked, and at least one, so that all models get the same."""
        positions = sequence.text_positions
        masked = random.permutation(positions)[: max(1, round(_EXAMPLE_RATE * len(positions)))]
        tokens, labels = sequence.tokens.copy(), np.full_like(sequence.tokens, -1)
        tokens[masked], labels[masked] = tokenizer.special("mask"), sequence.tokens[masked]
        return {"tokens": tokens, "labels": labels}
