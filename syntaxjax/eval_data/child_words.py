"""The words of the CDI, with contexts to score them in and the ages at which children know them."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from syntaxjax.errors import UserError
from syntaxjax.eval_data.rows import RowSource
from syntaxjax.eval_data.summaries import summarise
from syntaxjax.storage.records import read_json

CONTEXTS, NORMS = "cdi_childes.json", "cdi_human.csv"
MONTHS = range(16, 31)


class ChildWord(NamedTuple):
    contexts: list[str]
    known: np.ndarray  # for each of MONTHS, the share of children who know it; NaN if not given


def read_child_words(folder: Path, encoding: str) -> tuple[dict[str, ChildWord], int]:
    """The words that both files have, and how many have contexts and no norms."""
    contexts_file = min(folder.rglob(CONTEXTS), default=None)
    norms_file = min(folder.rglob(NORMS), default=None)
    if not (contexts_file and norms_file):
        raise UserError(f"{folder} must be a folder that holds {CONTEXTS} and {NORMS}.")
    try:
        contexts = {
            word: [entry["context"].strip() for entry in entries]
            for word, entries in read_json(contexts_file).items()
        }
    except (KeyError, TypeError, AttributeError):
        form = '{"WORD": [{"context": "..."}]}'
        raise UserError(f"{contexts_file} must be like {form}.") from None

    source, months = RowSource(norms_file, encoding), [str(month) for month in MONTHS]
    norms: dict[str, np.ndarray] = {}
    for row in source.rows(
        is_header=lambda present: "word" in present and any(month in present for month in months),
        needs="the columns word, and 16 to 30 for the months",
    ):
        shares = np.array([row.number(month) for month in months])
        if (shares > 1).any():
            raise UserError(f"{row.place}: a share of children is above 1. Write 0.5, and not 50.")
        norms.setdefault(row.text("word"), shares)  # a word's first sense
    shared = [word for word in contexts if contexts[word] and word in norms]
    if not shared:
        raise UserError(f"{contexts_file} and {norms_file} have no word in common.")
    source.use("word", *(month for month in months if month in source.columns))
    first_item = {"context": contexts[shared[0]][0], "word": shared[0]}
    summarise([source], {"words": len(shared)}, first_item)
    words = {word: ChildWord(contexts[word], norms[word]) for word in shared}
    return words, len(contexts) - len(words)
