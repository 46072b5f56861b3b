"""BabyLM's tasks that are neither pairs nor reading times.

They are entity tracking, GlobalPIQA, and the ages at which children know the words of the CDI.
"""

import collections
import itertools
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from syntaxjax.corpus.readers import files
from syntaxjax.errors import UserError
from syntaxjax.eval_data.tables import RowSource, first_present, summarise
from syntaxjax.storage.records import read_json

CONTEXTS, NORMS = "cdi_childes.json", "cdi_human.csv"
MONTHS = range(16, 31)
#: The column of words in BabyLM's file, and in Wordbank's own exports.
_WORD_COLUMNS = ("word", "definition", "item_definition")
_FEWEST_MONTHS = 4  # a sigmoid has four parameters


class MultipleChoice(NamedTuple):
    prefix: str  # which is read, and not scored
    options: list[str]  # each continues the prefix as it is; the first is right
    place: str
    group: tuple[str, str]  # its file and its subset there, which a limit counts within


def read_entity_tracking(folder: Path, encoding: str) -> Iterator[MultipleChoice]:
    """Without the items in which an option has "nothing", as in the pipeline."""
    for path in files.find_files(folder, [".jsonl"], recursive=False):
        for row in RowSource(path, encoding).rows_with("input_prefix", "options", "numops"):
            prefix, options = row.cells["input_prefix"], row.cells["options"]
            if not (
                isinstance(prefix, str)
                and prefix.strip()
                and isinstance(options, list)
                and len(options) > 1
                and all(isinstance(option, str) for option in options)
            ):
                raise UserError(
                    f"{row.place}: needs a text in input_prefix, and a list of them in options."
                )
            texts = [str(option) for option in options]
            if not any("nothing" in option for option in texts):
                group = files.stem(path), row.text("numops")
                yield MultipleChoice(prefix, texts, row.place, group)


def read_global_piqa(folder: Path, encoding: str) -> Iterator[MultipleChoice]:
    """Its parallel part has four solutions to a prompt, and its other part two."""
    for path in files.find_files(folder, [".jsonl"], recursive=False):
        source = RowSource(path, encoding)
        for row in source.rows_with("prompt", "solution0", "solution1", "label"):
            names = (f"solution{number}" for number in itertools.count())
            options = [f" {row.text(name)}" for name in itertools.takewhile(row.cells.get, names)]
            label = row.number("label")
            if len(options) < 2 or label not in range(len(options)):
                raise UserError(
                    f"{row.place}: needs two solutions or more, and in label the number of the "
                    "right one, from 0."
                )
            options.insert(0, options.pop(int(label)))
            yield MultipleChoice(row.text("prompt"), options, row.place, (files.stem(path), ""))


def first_of_each_group(
    choices: Iterator[MultipleChoice], limit: int | None
) -> Iterator[MultipleChoice]:
    seen = collections.Counter[tuple[str, str]]()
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

    def is_header(present: Collection[str]) -> bool:
        has_months = sum(month in present for month in months) >= _FEWEST_MONTHS
        return has_months and bool(first_present(_WORD_COLUMNS, present))

    norms: dict[str, np.ndarray] = {}
    needs = "the columns word (or definition), and 16 to 30 for the months"
    for row in source.rows(is_header, needs):
        shares = np.array([row.number(month) for month in months])
        if (shares > 1).any():
            raise UserError(f"{row.place}: a share of children is above 1. Write 0.5, and not 50.")
        word = row.text(first_present(_WORD_COLUMNS, row.cells))
        norms.setdefault(word, shares)  # its first sense
    shared = [word for word in contexts if contexts[word] and word in norms]
    if not shared:
        raise UserError(f"{contexts_file} and {norms_file} have no word in common.")
    source.use(first_present(_WORD_COLUMNS, source.columns))
    source.use(*(month for month in months if month in source.columns))
    first_item = {"context": contexts[shared[0]][0], "word": shared[0]}
    summarise([source], {"words": len(shared)}, first_item)
    words = {word: ChildWord(contexts[word], norms[word]) for word in shared}
    return words, len(contexts) - len(words)
