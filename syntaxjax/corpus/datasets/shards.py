"""A share of `prepare`'s work, done on a machine of its own.

Shard I of N holds every Nth chunk of the text, from the Ith. Writing all chunks in their order
gives the very dataset that one machine would have made.
"""

import collections
import io
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from syntaxjax.corpus.datasets.columns import COLUMNS, Chunk
from syntaxjax.corpus.datasets.dataset import RULES_VERSION, SHARD
from syntaxjax.errors import UserError
from syntaxjax.storage.folders import claim
from syntaxjax.storage.records import read_versioned, write_bytes, write_json

FORMAT_VERSION = 1


def parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", text)
    if not match or int(match[1]) >= int(match[2]):
        raise UserError(f"--shard must be I/N with I from 0 to N - 1, such as 0/4, not {text}.")
    return int(match[1]), int(match[2])


def _chunk_file(folder: Path, number: int) -> Path:
    return folder / "chunks" / f"{number}.npz"


class ShardWriter:
    """One file for each chunk, so an interruption costs one."""

    def __init__(self, folder: Path, recipe: str, index: int, count: int) -> None:
        self._folder, self._index, self._count = folder, index, count
        self._record = {"format_version": FORMAT_VERSION, "recipe": recipe, "shard": [index, count]}
        self._record["rules_version"] = RULES_VERSION
        conflict = "holds another shard. Name a new folder."
        claim(folder, SHARD, self._record, same=["recipe", "shard"], conflict=conflict)
        (folder / "chunks").mkdir(exist_ok=True)
        self.chunks = len(list(folder.glob("chunks/*.npz")))

    def append(self, part: str, chunk: Chunk) -> None:
        content = io.BytesIO()
        arrays: dict[str, Any] = chunk.columns | {
            "facts": np.array(json.dumps([part, chunk.counts]))
        }
        np.savez_compressed(content, **arrays)
        number = self._index + self.chunks * self._count
        write_bytes(_chunk_file(self._folder, number), content.getvalue())
        self.chunks += 1

    def finish(self, description: dict[str, Any]) -> dict[str, Any]:
        record = self._record | {"chunks": self.chunks, "description": description}
        write_json(self._folder / SHARD, record)
        return record


class Shards:
    """All shards of one dataset, each finished."""

    def __init__(self, folders: Sequence[Path]) -> None:
        found: dict[int, tuple[Path, dict[str, Any]]] = {}
        for folder in folders:
            if not (folder / SHARD).is_file():
                raise UserError(f"{folder} is not a shard. `syntaxjax prepare --shard` makes them.")
            record = read_versioned(folder / SHARD, FORMAT_VERSION)
            if "description" not in record:
                raise UserError(f"{folder} is unfinished. Repeat its `syntaxjax prepare` command.")
            index, count = record["shard"]
            if index in found:
                raise UserError(f"{found[index][0]} and {folder} are both shard {index}.")
            found[index] = folder, record
        if not found:
            raise UserError("Name the shards to merge.")
        self.first, first = found[min(found)]
        for folder, record in found.values():
            if _origin(record) != _origin(first):
                raise UserError(
                    f"{self.first} and {folder} differ in their input, options, number of shards "
                    "or tokenizer. Prepare them with one command, and one version of each package."
                )
        if missing := [str(index) for index in range(count) if index not in found]:
            raise UserError(f"Of {count} shards, these are missing: {', '.join(missing)}.")
        self._folders = [found[index][0] for index in range(count)]
        self.recipe, self.description = first["recipe"], first["description"]
        self.total = sum(record["chunks"] for _, record in found.values())

    def chunks(self, start: int) -> Iterator[tuple[str, Chunk]]:
        for number in range(start, self.total):
            file = _chunk_file(self._folders[number % len(self._folders)], number)
            try:
                with np.load(io.BytesIO(file.read_bytes())) as stored:
                    part, counts = json.loads(str(stored["facts"]))
                    columns = {name: stored[name] for name in COLUMNS}
            except Exception as error:  # damage surfaces as many types
                raise UserError(
                    f"{file} cannot be read ({error}). Copy or prepare it again."
                ) from None
            yield part, Chunk(columns, collections.Counter(counts))


def _origin(record: dict[str, Any]) -> tuple[str, int, str]:
    return record["recipe"], record["shard"][1], record["description"]["tokenizer_fingerprint"]
