"""BabyLM's tasks that are neither pairs nor reading times.

They are entity tracking, the wug tests, and the ages at which children know the words of the CDI.
"""

import collections
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from syntaxjax.corpus.readers import files
from syntaxjax.errors import UserError
from syntaxjax.eval_data.tables import RowSource, summarise
from syntaxjax.storage.records import read_json

CONTEXTS, NORMS = "cdi_childes.json", "cdi_human.csv"
MONTHS = range(16, 31)


class MultipleChoice(NamedTuple):
    """Texts to choose between. In entity tracking the first is right."""

    texts: list[str]
    place: str
    group: tuple[str, ...]  # what a limit counts within
    prefix: int = 0  # characters that all start with, and that are not scored
    human_share: float = np.nan  # of people who chose the first


def read_entity_tracking(folder: Path, encoding: str) -> Iterator[MultipleChoice]:
    for path in files.find_files(folder, [".jsonl"], recursive=False):
        for row in RowSource(path, encoding).rows_with("input_prefix", "options", "numops"):
            prefix, options = row.cells["input_prefix"], row.cells["options"]
            if not (
                isinstance(prefix, str)
                and isinstance(options, list)
                and len(options) > 1
                and all(isinstance(option, str) for option in options)
            ):
                raise UserError(
                    f"{row.place}: needs a text in input_prefix, and a list of them in options."
                )
            texts = [f"{prefix}{option}" for option in options]
            group = files.stem(path), row.text("numops")
            yield MultipleChoice(texts, row.place, group, prefix=len(prefix))


def read_wugs(folder: Path, encoding: str) -> Iterator[MultipleChoice]:
    for path in files.find_files(folder, [".jsonl"], recursive=False):
        for row in RowSource(path, encoding).rows_with("sentences", "ratio"):
            texts, share = row.text("sentences").split("\t"), row.number("ratio")
            if len(texts) < 2 or np.isnan(share):
                raise UserError(
                    f"{row.place}: needs two sentences with a tab between them, and a ratio."
                )
            yield MultipleChoice(texts, row.place, group=(), human_share=share)


def first_of_each_group(
    choices: Iterator[MultipleChoice], limit: int | None
) -> Iterator[MultipleChoice]:
    seen = collections.Counter[tuple[str, ...]]()
    for choice in choices:
        seen[choice.group] += 1
        if limit is None or seen[choice.group] <= limit:
            yield choice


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
