"""Causal language modelling."""

from collections.abc import Iterator

import numpy as np

from syntaxjax.components.objective import Framed, Row
from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer
from syntaxjax.objectives.packed.objective import Objective


class Causal(Objective):
    """From a start token, predicts each token of a text and then the end token."""

    name = "causal"
    causal = True
    ends_text = False
    predicts_next = True
    stock_head = "causal"
    scorings = ("causal", "causal_no_bos")

    def describe(self) -> str:
        return "Causal language modelling."

    def labelled(
        self, rows: dict[str, np.ndarray], tokenizer: Tokenizer, random: np.random.Generator
    ) -> dict[str, np.ndarray]:
        return {"labels": rows["next_tokens"]}

    def question(self, tokenizer: Tokenizer, sequence: Framed, position: int) -> Row:
        tokens = sequence.tokens
        return {"tokens": tokens[:position], "at": position - 1, "label": tokens[position]}

    def scored_positions(self, sequence: Framed, scoring: str) -> np.ndarray:
        """Without a start token, nothing predicts the first token."""
        return (
            sequence.text_positions[1:] if scoring == "causal_no_bos" else sequence.text_positions
        )

    def questions(self, tokenizer: Tokenizer, sequence: Framed, scoring: str) -> Iterator[Row]:
        tokens = sequence.tokens[1:] if scoring == "causal_no_bos" else sequence.tokens
        if len(tokens) > 1:
            yield {"tokens": tokens[:-1], "labels": tokens[1:]}

    def example(self, tokenizer: Tokenizer, sequence: Framed, random: np.random.Generator) -> Row:
        return {"tokens": sequence.tokens[:-1], "labels": sequence.tokens[1:]}
