"""GPT-BERT's objective (Charpentier and Samuel, 2024): causal rows and masked rows together."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from syntaxjax.config.component import field
from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer
from syntaxjax.objectives.base import Framed, ModelInput
from syntaxjax.objectives.causal import Causal
from syntaxjax.objectives.mlm import Mlm


class Hybrid(Mlm):
    """In every row, position t predicts token t + 1.

    A causal row predicts every token from those before it. A masked row reads in both directions,
    and predicts its hidden tokens only: masked next-token prediction (MNTP). Only the labels are
    shifted, so words, tags and arcs stay with their own tokens.
    """

    name = "hybrid"
    ends_text = False
    predicts_next = True
    scorings: tuple[str, ...] = ("mntp", "mntp_within_word_l2r", *Causal.scorings)

    causal_share: float = field(
        0.5, "The share of rows that are causal. The rest are masked.", at_least=0, at_most=1
    )

    def __init__(self, **values: Any) -> None:
        """A model is never scored or exported in a direction that it was not trained in."""
        super().__init__(**values)
        if self.causal_share == 1:
            self.causal, self.stock_head, self.scorings = True, "causal", Causal.scorings
        elif self.causal_share == 0:
            self.scorings = tuple(name for name in self.scorings if name not in Causal.scorings)

    @property
    def stock_heads(self) -> tuple[str, ...]:
        return ("masked", "causal") if 0 < self.causal_share < 1 else (self.stock_head,)

    def describe(self) -> str:
        return (
            f"GPT-BERT's hybrid objective. {self.causal_share:.1%} of rows are causal; the rest "
            f"predict masked next tokens, with {self.masking_in_words()}."
        )

    def labelled(
        self, rows: dict[str, np.ndarray], tokenizer: Tokenizer, random: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """A masked row's labels weigh 1 / rate, so each kind of row counts by its share of rows."""
        if self.causal:
            return {"labels": rows["next_tokens"]}
        masked = super().labelled(rows, tokenizer, random)
        # An unused slot may hold position 0, which has nothing to its left.
        left = np.maximum(masked["scored"] - 1, 0)
        if self.causal_share == 0:
            return masked | {"scored": left}
        labels = np.full_like(rows["tokens"], -1)
        row, slot = np.nonzero(masked["labels"] >= 0)
        labels[row, left[row, slot]] = masked["labels"][row, slot]

        # Evenly spread from a random start, so that any part of a batch has about the same share.
        so_far = np.floor(np.arange(len(labels) + 1) * self.causal_share + random.random())
        is_causal = np.diff(so_far) > 0
        weights = np.where(is_causal, 1, 1 / self.rate_at(float(rows["progress"])))
        return {
            "causal": is_causal,
            "tokens": np.where(is_causal[:, None], rows["tokens"], masked["tokens"]),
            "labels": np.where(is_causal[:, None], rows["next_tokens"], labels),
            "row_weights": weights.astype(np.float32),
        }

    def question(self, tokenizer: Tokenizer, sequence: Framed, position: int) -> ModelInput:
        if self.causal:
            return Causal().question(tokenizer, sequence, position)
        return {**super().question(tokenizer, sequence, position), "at": position - 1}

    def scores_left_to_right(self, scoring: str) -> bool:
        return scoring in Causal.scorings

    def scored_positions(self, sequence: Framed, scoring: str) -> np.ndarray:
        return Causal().scored_positions(sequence, scoring)

    def questions(
        self, tokenizer: Tokenizer, sequence: Framed, scoring: str
    ) -> Iterator[ModelInput]:
        if self.scores_left_to_right(scoring):
            rows = Causal().questions(tokenizer, sequence, scoring)
            return ({**row, "causal": True} for row in rows)
        return super().questions(tokenizer, sequence, scoring)

    def example(
        self, tokenizer: Tokenizer, sequence: Framed, random: np.random.Generator
    ) -> ModelInput:
        if random.random() < self.causal_share:
            return {**Causal().example(tokenizer, sequence, random), "causal": True}
        row = super().example(tokenizer, sequence, random)
        return {"tokens": row["tokens"], "labels": np.roll(row["labels"], -1), "causal": False}
