"""The words of the CDI, with contexts to score them in and the ages at which children know them."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from syntaxjax.errors import UserError
from syntaxjax.eval_data import summaries, tables
from syntaxjax.eval_data.rows import RowSource
from syntaxjax.storage.records import read_json

CONTEXTS, NORMS = "cdi_childes.json", "cdi_human.csv"
MONTHS = range(16, 31)


class ChildWord(NamedTuple):
    contexts: list[str]
    known: np.ndarray  # for each of MONTHS, the share of children who know it; NaN if not given


def read_child_words(folder: Path, encoding: str) -> tuple[dict[str, ChildWord], int]:
    """The words that both files have, and how many have contexts and no norms."""
    paths = [next(iter(sorted(folder.rglob(name))), None) for name in (CONTEXTS, NORMS)]
    if not (paths[0] and paths[1]):
        raise UserError(f"{folder} must be a folder that holds {CONTEXTS} and {NORMS}.")
    try:
        contexts = {
            word: [each["context"].strip() for each in entries]
            for word, entries in read_json(paths[0]).items()
        }
    except (KeyError, TypeError, AttributeError):
        raise UserError(f'{paths[0]} must be like {{"WORD": [{{"context": "..."}}]}}.') from None

    source, columns, norms = (
        RowSource(paths[1], encoding),
        list(map(str, MONTHS)),
        dict[str, np.ndarray](),
    )
    for record in source.records(
        lambda present: "word" in present and bool({*columns} & {*present}),
        "the columns word, and 16 to 30 for the months",
    ):
        shares = np.array([tables.number_cell(record, month) for month in columns])
        if (shares > 1).any():
            raise UserError(f"{record[0]}: a share of children is above 1. Write 0.5, and not 50.")
        norms.setdefault(tables.text_cell(record, "word"), shares)  # a word's first sense
    words = {w: ChildWord(own, norms[w]) for w, own in contexts.items() if own and w in norms}
    if not words:
        raise UserError(f"{paths[0]} and {paths[1]} have no word in common.")
    source.use("word", *(month for month in columns if month in source.columns))
    first = next(iter(words))
    summaries.summarise(
        [source], {"words": len(words)}, {"context": words[first].contexts[0], "word": first}
    )
    return words, len(contexts) - len(words)
