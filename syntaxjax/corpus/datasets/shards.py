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

import numpy as np

from syntaxjax.corpus.datasets.columns import COLUMNS, Chunk
from syntaxjax.corpus.datasets.manifest import SHARD, Description, PartName, ShardRecord
from syntaxjax.errors import UserError
from syntaxjax.storage.folders import claim
from syntaxjax.storage.migrations.datasets import FORMAT_VERSION, RULES_VERSION, read_record
from syntaxjax.storage.records import write_bytes, write_json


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
        self._record = ShardRecord(
            format_version=FORMAT_VERSION,
            recipe=recipe,
            shard=[index, count],
            rules_version=RULES_VERSION,
        )
        conflict = "holds another shard. Name a new folder."
        claim(folder, SHARD, self._record, same=["recipe", "shard"], conflict=conflict)
        (folder / "chunks").mkdir(exist_ok=True)
        self.chunks = len(list(folder.glob("chunks/*.npz")))

    def append(self, part: PartName, chunk: Chunk) -> None:
        content = io.BytesIO()
        facts = np.array(json.dumps([part, chunk.counts]))
        np.savez_compressed(content, facts=facts, **chunk.columns)  # type: ignore[arg-type]
        number = self._index + self.chunks * self._count
        write_bytes(_chunk_file(self._folder, number), content.getvalue())
        self.chunks += 1

    def finish(self, description: Description) -> ShardRecord:
        self._record.update({"chunks": self.chunks, "description": description})
        write_json(self._folder / SHARD, self._record)
        return self._record


class Shards:
    """All shards of one dataset, each finished."""

    def __init__(self, folders: Sequence[Path]) -> None:
        shards: dict[int, tuple[Path, ShardRecord]] = {}
        for folder in folders:
            if not (folder / SHARD).is_file():
                raise UserError(f"{folder} is not a shard. `syntaxjax prepare --shard` makes them.")
            record: ShardRecord = read_record(folder / SHARD)
            if "description" not in record:
                raise UserError(f"{folder} is unfinished. Repeat its `syntaxjax prepare` command.")
            index, count = record["shard"]
            if index in shards:
                raise UserError(f"{shards[index][0]} and {folder} are both shard {index}.")
            shards[index] = folder, record
        if not shards:
            raise UserError("Name the shards to merge.")
        self.first, first = shards[min(shards)]
        for folder, record in shards.values():
            if _origin(record) != _origin(first):
                raise UserError(
                    f"{self.first} and {folder} differ in their input, options, number of shards "
                    "or tokenizer. Prepare them with one command, and one version of each package."
                )
        if missing := [str(index) for index in range(count) if index not in shards]:
            raise UserError(f"Of {count} shards, these are missing: {', '.join(missing)}.")
        self._folders = [shards[index][0] for index in range(count)]
        self.recipe, self.description = first["recipe"], first["description"]
        self.total = sum(record["chunks"] for _, record in shards.values())

    def chunks(self, start: int) -> Iterator[tuple[PartName, Chunk]]:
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


def _origin(record: ShardRecord) -> tuple[str, int, str]:
    return record["recipe"], record["shard"][1], record["description"]["tokenizer_fingerprint"]
