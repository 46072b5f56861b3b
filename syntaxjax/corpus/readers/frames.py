"""Records in files, in TFDS and in memory, and how data in memory is told from files' names."""

import dataclasses
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, Union

from syntaxjax.corpus.readers import files, tfds
from syntaxjax.corpus.scripts import guessed_words
from syntaxjax.errors import UserError
from syntaxjax.storage.records import plain

if TYPE_CHECKING:
    import pandas

PARQUET_EXTENSION = ".parquet"
JSON_EXTENSIONS = (".jsonl", ".ndjson", ".json")
#: Strings in a list or a Series, or a DataFrame with the column `text` or `sentence`.
Sentences: TypeAlias = Union[Iterable[str], "pandas.DataFrame"]
_SENTENCE_END = re.compile("[.!?\u2026\u3002\uff01\uff1f\u061f\u0964][\"'\u201d\u300d)]*$")
_FILE_NAME_END = re.compile(
    r"\S\.(txt|text|train|dev|valid|test|jsonl?|ndjson|conll\w*|cupt|parquet|csv|tsv|gz)$", re.I
)
HOW_TO_PASS_SENTENCES = "If these are sentences, pass them as a pandas Series."


def is_data_frame(data: object) -> bool:
    # A program that has a DataFrame has imported pandas, so we need not.
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(data, pandas.DataFrame)


def data_frame_rows(frame: Any) -> Iterator[dict[str, Any]]:
    """A missing value is None."""
    cells = frame.astype(object).where(frame.notna(), None)
    names = [str(name) for name in frame.columns]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UserError(f"The DataFrame has two columns named {repeated[0]}. Rename one.")
    for row in cells.itertuples(index=False, name=None):
        yield dict(zip(names, _plain(row), strict=True))


def _plain(items: Sequence[Any]) -> list[Any]:
    try:
        return plain(items)
    except RecursionError:
        raise UserError("The data in memory is nested too deeply to be read. Flatten it.") from None


def record_format(source: str) -> str | None:
    """`TFDS`, `JSON Lines` or `Parquet`; None for a file that does not hold records."""
    if tfds.is_tfds(source):
        return "TFDS"
    formats = dict.fromkeys(JSON_EXTENSIONS, "JSON Lines") | {PARQUET_EXTENSION: "Parquet"}
    return formats.get(files.extension(Path(source)))


def read_rows(source: str, encoding: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each record of a source that has a `record_format`, after its place for messages."""
    numbered: Iterable[tuple[int, dict[str, Any]]]
    if tfds.is_tfds(source):
        unit, numbered = "example", enumerate(tfds.read_examples(source), 1)
    elif record_format(source) == "Parquet":
        unit, numbered = "row", enumerate(parquet_rows(Path(source)), 1)
    else:
        unit, numbered = "line", files.read_json_lines(Path(source), encoding)
    return ((f"{source}, {unit} {number}", record) for number, record in numbered)


def parquet_rows(path: Path) -> Iterator[dict[str, Any]]:
    """Reads a block of rows at a time, so that memory does not grow with the file."""
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            for block in file.iter_batches(batch_size=1024):
                yield from block.to_pylist()
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} cannot be read as Parquet: {error}") from None


def sentence_list(sentences: Any) -> list[str]:
    """From a list or a Series of strings, or a DataFrame's column `text` or `sentence`."""
    if isinstance(sentences, str):
        raise UserError("This takes a list of strings. Put the one sentence in brackets.")
    if is_data_frame(sentences):
        named = [name for name in sentences.columns if str(name).lower() in ("text", "sentence")]
        if len(named) != 1:
            raise UserError("Pass the DataFrame's column of sentences, as in frame['text'].")
        sentences = sentences[named[0]]
    listed = list(sentences)
    for number, sentence in enumerate(listed, 1):
        if isinstance(sentence, os.PathLike):
            raise UserError(f"{sentence} is a file's name. Read it with read_sentences().")
        if not isinstance(sentence, str):
            raise UserError(f"Sentence {number} is {sentence!r:.60}, not text. Mend or remove it.")
    return listed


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
    if is_data_frame(data):
        return InMemory("DataFrame", list(data_frame_rows(data)))
    if hasattr(data, "to_numpy"):
        return InMemory("Series", data.to_numpy(object, na_value=None).tolist())
    if hasattr(data, "tolist"):
        return InMemory("array", data.tolist())
    if not isinstance(data, Sequence):
        raise UserError(
            f"Text cannot be read from a {type(data).__name__}. Pass paths, a list of sentences "
            "or of dictionaries, a Series or a DataFrame."
        )
    return None if _names_files(data) else InMemory("list", _plain(data))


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
