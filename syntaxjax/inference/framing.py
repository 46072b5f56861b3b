"""Text with the special tokens that a model expects around it."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from syntaxjax.objectives.base import Framed
from syntaxjax.runs.loading import Model


def frame(model: Model, ids: Iterable[int], word_ids: Iterable[Any]) -> Framed:
    start = [model.tokenizer.special("start")] if model.objective.starts_text else []
    end = [model.tokenizer.special("end")] if model.objective.ends_text else []
    words = [*[-1] * len(start), *word_ids, *[-1] * len(end)]
    return Framed(np.array([*start, *ids, *end], np.int32), np.array(words, np.int32))


def room_for_text(model: Model, length: int | None = None) -> int:
    """The text tokens in an input of `length`, by default the longest that the model trained on."""
    return (length or model.trained_length) - len(frame(model, [], []).tokens)
