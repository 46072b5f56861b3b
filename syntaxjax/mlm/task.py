"""Masked language modelling."""

import dataclasses

import numpy as np

from syntaxjax.mlm.masking import Masking
from syntaxjax.mlm.model import MaskedLM
from syntaxjax.training.language_task import LanguageTask


@dataclasses.dataclass
class MaskedTask(LanguageTask):
    network = MaskedLM
    specials = 2

    masking: Masking = Masking()  # noqa: RUF009

    def __post_init__(self) -> None:
        super().__post_init__()
        tokenizer = self.dataset.tokenizer
        self._mask_id = tokenizer.special("mask")
        self._ordinary_ids = np.setdiff1d(np.arange(tokenizer.size), tokenizer.special_ids)

    def add_labels(self, rows: dict[str, np.ndarray], rng: np.random.Generator) -> None:
        rows |= self.masking.apply(
            rows["tokens"], rows["is_text"], self._mask_id, self._ordinary_ids, rng
        )
