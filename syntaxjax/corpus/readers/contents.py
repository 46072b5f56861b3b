"""Hashing what a source holds, wherever it lies."""

import hashlib
import itertools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from syntaxjax.corpus.readers import files, frames, tfds
from syntaxjax.corpus.readers.passages import TextSource
from syntaxjax.errors import UserError
from syntaxjax.storage.records import plain


def hash_of_sources(sources: Iterable[TextSource], encoding: str) -> str:
    digest = hashlib.sha256()
    for source in sources:
        digest.update(b"next source\n")
        for item in _items(source, encoding):
            digest.update(json.dumps(plain(item), default=str).encode() + b"\n")
    return digest.hexdigest()


def _items(source: TextSource, encoding: str) -> Iterable[Any]:
    if isinstance(source, frames.InMemory):
        return source.items
    if tfds.is_tfds(source):
        return (dict(sorted(record.items())) for record in tfds.read_records(source))
    path = Path(source)
    if files.extension(path) == frames.PARQUET_EXTENSION:
        return frames.parquet_rows(path)
    # The extension decides how the lines are understood.
    lines = (line for _, line in files.read_lines(path, encoding))
    return itertools.chain([{"extension": files.extension(path)}], lines)


def hash_of_files(path: Path) -> str:
    """Of a file's bytes, or of the names and bytes of all that are in a folder."""
    if not path.exists():
        raise UserError(f"{path}: no such file or folder.")
    digest = hashlib.sha256()
    for file in sorted(path.rglob("[!.]*")) if path.is_dir() else [path]:
        if file.is_file():
            with file.open("rb") as content:
                digest.update(f"{file.relative_to(path).as_posix()}\n".encode())
                digest.update(hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()
