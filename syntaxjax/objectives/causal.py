"""Causal language modelling."""

from collections.abc import Iterator

import numpy as np

from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer
from syntaxjax.objectives.base import Framed, ModelInput, Objective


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

    def question(self, tokenizer: Tokenizer, sequence: Framed, position: int) -> ModelInput:
        tokens = sequence.tokens
        return {"tokens": tokens[:position], "at": position - 1, "label": tokens[position]}

    def scored_positions(self, sequence: Framed, scoring: str) -> np.ndarray:
        """Without a start token, nothing predicts the first token."""
        positions = sequence.text_positions
        return positions[positions > 1] if scoring == "causal_no_bos" else positions

    def questions(
        self, tokenizer: Tokenizer, sequence: Framed, scoring: str
    ) -> Iterator[ModelInput]:
        first = 1 if scoring == "causal_no_bos" else 0
        labels = np.where(sequence.word_ids >= 0, sequence.tokens, -1)[first + 1 :]
        if len(labels):
            yield {"tokens": sequence.tokens[first:-1], "labels": labels}

    def example(
        self, tokenizer: Tokenizer, sequence: Framed, random: np.random.Generator
    ) -> ModelInput:
        return {"tokens": sequence.tokens[:-1], "labels": sequence.tokens[1:]}
