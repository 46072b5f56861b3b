"""Text that a program holds, and how it is told from the names of files."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from syntaxjax.corpus.readers import frames, tfds
from syntaxjax.corpus.scripts import guessed_words
from syntaxjax.errors import UserError
from syntaxjax.storage.records import plain

_SENTENCE_END = re.compile("[.!?\u2026\u3002\uff01\uff1f\u061f\u0964][\"'\u201d\u300d)]*$")
_FILE_NAME_END = re.compile(
    r"\S\.(txt|text|train|dev|valid|test|jsonl?|ndjson|conll\w*|cupt|parquet|csv|tsv|gz)$", re.I
)
HOW_TO_PASS_SENTENCES = "If these are sentences, pass them as a pandas Series."


@dataclasses.dataclass(frozen=True)
class InMemory:
    """Sentences, which are read as a text file's lines, or records, read as JSON Lines."""

    kind: str
    items: Sequence[Any]

    def __str__(self) -> str:
        return f"the {self.kind} in memory"

    @property
    def has_records(self) -> bool:
        return self.kind == "DataFrame" or any(isinstance(item, Mapping) for item in self.items[:1])


def in_memory(data: Any) -> InMemory | None:
    """None if `data` names files, folders or datasets."""
    if isinstance(data, str | os.PathLike):
        return None
    if frames.is_data_frame(data):
        return InMemory("DataFrame", list(frames.data_frame_rows(data)))
    if hasattr(data, "to_numpy"):
        return InMemory("Series", data.to_numpy(object, na_value=None).tolist())
    if hasattr(data, "tolist"):
        return InMemory("array", data.tolist())
    if not isinstance(data, Sequence):
        raise UserError(
            f"Text cannot be read from a {type(data).__name__}. Pass paths, a list of sentences "
            "or of dictionaries, a Series or a DataFrame."
        )
    return None if _names_files(data) else InMemory("list", plain(data))


def _names_files(items: Sequence[Any]) -> bool:
    """A list is taken for paths unless something in it reads as a sentence."""
    strings = [item for item in items if not isinstance(item, os.PathLike)]
    if not all(isinstance(item, str) for item in strings):
        return False
    sentence = next((s for s in strings if _reads_as_sentence(s) and not _is_path(s)), None)
    if sentence is None:
        return True
    if path := next(filter(_is_path, items), None):
        raise UserError(
            f"{sentence}: no such file or folder, in a list that also names {path}. "
            + HOW_TO_PASS_SENTENCES
        )
    return False


def _is_path(item: str | os.PathLike[str]) -> bool:
    if isinstance(item, os.PathLike) or tfds.is_tfds(item) or _FILE_NAME_END.search(item):
        return True
    return bool(item.strip("./")) and os.path.exists(item)  # noqa: PTH110, as Path fails if long


def _reads_as_sentence(text: str) -> bool:
    words = len(guessed_words(text))
    if _SENTENCE_END.search(text.rstrip()):
        return words >= 2
    return words >= 3 and "/" not in text
