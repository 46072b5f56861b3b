"""Masked language modelling."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from syntaxjax.components.fields import field
from syntaxjax.components.objective import Framed, Row, masked_question
from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer
from syntaxjax.errors import UserError
from syntaxjax.objectives.packed.objective import Objective

_EXAMPLE_RATE = 0.15


class Mlm(Objective):
    """Of the chosen tokens, some become the mask token, some a random one, and the rest stay."""

    name = "mlm"
    stock_head = "masked"
    scorings = ("original", "within_word_l2r")

    rate: float = field(
        0.15, "The share of tokens to predict.", above=0, at_most=1, key="masking.rate"
    )
    mask_share: float = field(
        0.9, "Of those, the share that is masked.", at_least=0, at_most=1, key="masking.mask_share"
    )
    random_share: float = field(
        0.1,
        "Of those, the share that is replaced by a random token. The rest are shown.",
        at_least=0,
        at_most=1,
        key="masking.random_share",
    )

    def check(self, config: Any) -> None:
        if self.mask_share + self.random_share > 1 + 1e-9:
            raise UserError(
                "masking.mask_share and masking.random_share must not add up to more than 1."
            )

    def describe(self) -> str:
        return f"Masked language modelling, with {self.rate:.0%} of tokens chosen."

    def labelled(
        self, rows: dict[str, np.ndarray], tokenizer: Tokenizer, random: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """A row of n text tokens gets rate * n labels, rounded up or down at random.

        Each token is then chosen with probability `rate` exactly, and M = ceil(rate * T) slots
        never overflow.
        """
        tokens, is_text = rows["tokens"], rows["is_text"]
        slots = math.ceil(self.rate * tokens.shape[1])
        wanted = np.floor(self.rate * is_text.sum(axis=1) + random.random(len(tokens)))
        draws = np.where(is_text, random.random(tokens.shape), 2)
        scored = np.argsort(draws, axis=1, kind="stable")[:, :slots].astype(np.int32)
        used = np.arange(slots) < wanted[:, None]

        original = np.take_along_axis(tokens, scored, axis=1)
        fate = np.where(used, random.random(scored.shape), np.inf)
        shown = np.select(
            [fate < self.mask_share, fate < self.mask_share + self.random_share],
            [tokenizer.special("mask"), random.choice(_ordinary_ids(tokenizer), scored.shape)],
            original,
        )
        corrupted = tokens.copy()
        np.put_along_axis(corrupted, scored, shown, axis=1)
        return {"tokens": corrupted, "scored": scored, "labels": np.where(used, original, -1)}

    def question(self, tokenizer: Tokenizer, sequence: Framed, position: int) -> Row:
        return masked_question(tokenizer, sequence, position)

    def questions(self, tokenizer: Tokenizer, sequence: Framed, scoring: str) -> Iterator[Row]:
        for position in sequence.text_positions.tolist():
            row = masked_question(tokenizer, sequence, position)
            if scoring == "within_word_l2r":
                row["tokens"][sequence.rest_of_word(position)] = tokenizer.special("mask")
            yield row

    def example(self, tokenizer: Tokenizer, sequence: Framed, random: np.random.Generator) -> Row:
        """15% of the tokens are masked, and at least one, so that all models get the same."""
        positions = sequence.text_positions
        masked = random.permutation(positions)[: max(1, round(_EXAMPLE_RATE * len(positions)))]
        tokens, labels = sequence.tokens.copy(), np.full_like(sequence.tokens, -1)
        tokens[masked], labels[masked] = tokenizer.special("mask"), sequence.tokens[masked]
        return {"tokens": tokens, "labels": labels}


@functools.lru_cache(maxsize=2)
def _ordinary_ids(tokenizer: Tokenizer) -> np.ndarray:
    return np.setdiff1d(np.arange(tokenizer.size), tokenizer.special_ids)
