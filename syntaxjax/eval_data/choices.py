"""BabyLM's tasks that are not pairs: entity tracking, and the wug tests."""

import collections
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from syntaxjax.corpus.readers import files
from syntaxjax.errors import UserError
from syntaxjax.eval_data.rows import RowSource


class Choice(NamedTuple):
    """Texts to choose between. In entity tracking the first is right."""

    texts: list[str]
    place: str
    group: tuple[str, ...]  # what a limit counts within
    prefix: int = 0  # characters that all start with, and that are not scored
    human_share: float = np.nan  # of people who chose the first


def read_entity_tracking(folder: Path, encoding: str) -> Iterator[Choice]:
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
            yield Choice(texts, row.place, (files.stem(path), row.text("numops")), len(prefix))


def read_wugs(folder: Path, encoding: str) -> Iterator[Choice]:
    for path in files.find_files(folder, [".jsonl"], recursive=False):
        for row in RowSource(path, encoding).rows_with("sentences", "ratio"):
            texts, share = row.text("sentences").split("\t"), row.number("ratio")
            if len(texts) < 2 or np.isnan(share):
                raise UserError(
                    f"{row.place}: needs two sentences with a tab between them, and a ratio."
                )
            yield Choice(texts, row.place, group=(), human_share=share)


def first_of_each_group(choices: Iterator[Choice], limit: int | None) -> Iterator[Choice]:
    seen = collections.Counter[tuple[str, ...]]()
    for choice in choices:
        seen[choice.group] += 1
        if limit is None or seen[choice.group] <= limit:
            yield choice
