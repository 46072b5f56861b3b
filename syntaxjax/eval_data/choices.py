"""BabyLM's tasks that are not pairs: entity tracking, and the wug tests."""

import collections
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from syntaxjax.corpus.readers import files
from syntaxjax.errors import UserError
from syntaxjax.eval_data import tables
from syntaxjax.eval_data.rows import RowSource


class Choice(NamedTuple):
    """Texts to choose between. In entity tracking the first is right."""

    texts: list[str]
    place: str
    group: tuple[str, ...]  # what a limit counts within
    prefix: int = 0  # characters that all start with, and that are not scored
    human_share: float = np.nan  # of people who chose the first


def read_entity_tracking(folder: Path, encoding: str) -> Iterator[Choice]:
    for path, (place, cells) in _records(folder, ("input_prefix", "options", "numops"), encoding):
        prefix, options = cells["input_prefix"], cells["options"]
        is_list = isinstance(options, list) and len(options) > 1
        if not (is_list and all(isinstance(each, str) for each in (prefix, *options))):
            raise UserError(
                f"{place}: needs a text in input_prefix, and a list of them in options."
            )
        group = files.stem(path), tables.text_cell((place, cells), "numops")
        yield Choice([prefix + option for option in options], place, group, len(prefix))


def read_wugs(folder: Path, encoding: str) -> Iterator[Choice]:
    for _, record in _records(folder, ("sentences", "ratio"), encoding):
        texts, share = (
            tables.text_cell(record, "sentences").split("\t"),
            tables.number_cell(record, "ratio"),
        )
        if len(texts) < 2 or np.isnan(share):
            raise UserError(
                f"{record[0]}: needs two sentences with a tab between them, and a ratio."
            )
        yield Choice(texts, record[0], (), human_share=share)


def first_of_each_group(choices: Iterator[Choice], limit: int | None) -> Iterator[Choice]:
    seen = collections.Counter[tuple[str, ...]]()
    for choice in choices:
        seen[choice.group] += 1
        if limit is None or seen[choice.group] <= limit:
            yield choice


def _records(
    folder: Path, columns: Sequence[str], encoding: str
) -> Iterator[tuple[Path, tables.Record]]:
    for path in files.find_files(folder, [".jsonl"], recursive=False):
        records = RowSource(path, encoding).records(
            lambda present: set(columns) <= set(present), f"the keys {', '.join(columns)}"
        )
        yield from ((path, record) for record in records)
