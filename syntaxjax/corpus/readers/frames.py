"""The rows of a pandas DataFrame or of a Parquet file, as dictionaries of Python's own values."""

import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, Union

from syntaxjax.errors import UserError
from syntaxjax.storage.records import plain

if TYPE_CHECKING:
    import pandas

PARQUET_EXTENSION = ".parquet"
#: Strings in a list or a Series, or a DataFrame with the column `text` or `sentence`.
Sentences: TypeAlias = Union[Iterable[str], "pandas.DataFrame"]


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
        yield dict(zip(names, plain(row), strict=True))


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
