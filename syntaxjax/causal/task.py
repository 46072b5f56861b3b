"""Causal language modelling. GPT-2 is the shared transformer with no head but its table."""

import numpy as np

from syntaxjax.layers.transformer import LanguageModel
from syntaxjax.training.language_task import LanguageTask


class CausalTask(LanguageTask):
    """From a start token, predicts each token of a segment and then the end token."""

    network = LanguageModel
    specials = 1

    def add_labels(self, rows: dict[str, np.ndarray], rng: np.random.Generator) -> None:
        rows["labels"] = rows["next_tokens"]
