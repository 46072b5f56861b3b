"""Writing a dataset, to a disk or a bucket, whole or in shards. An interruption costs one chunk.

Shard I of N holds every Nth chunk of the text, from the Ith. Writing all chunks in their order
gives the very dataset that one machine would have made.
"""

import collections
import copy
import hashlib
import io
import json
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import cast

import numpy as np

from syntaxjax.corpus.datasets.columns import COLUMNS, LABELS, UNTAGGED, Chunk
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.corpus.datasets.manifest import (
    MANIFEST,
    PARTS,
    PROGRESS,
    SHARD,
    Contents,
    Description,
    Manifest,
    PartName,
    ShardRecord,
    checked_record,
    damaged,
    no_counts,
)
from syntaxjax.corpus.sentence import POS_COLUMNS, tree_scheme
from syntaxjax.corpus.tokenizers.tokenizer import load_tokenizer
from syntaxjax.errors import UserError
from syntaxjax.storage.folders import claim, exclusive
from syntaxjax.storage.migrations import datasets as stored
from syntaxjax.storage.migrations.datasets import FORMAT_VERSION, RULES_VERSION
from syntaxjax.storage.paths import cache_folder, copy_folder, is_remote, remove_folder
from syntaxjax.storage.records import write_bytes, write_json

log = logging.getLogger(__name__)


_TOKENS_PER_BLOCK = 1 << 19


class DatasetWriter:
    """Appends to the columns. `progress.json` says how much of each file is whole."""

    def __init__(self, folder: Path, recipe: str) -> None:
        """`recipe` identifies the input and the options; only the same one can go on."""
        self._folder = folder
        self._progress = _claim(folder, recipe)
        for name, size in self._progress["file_bytes"].items():
            file = folder / name
            file.parent.mkdir(exist_ok=True)
            file.touch()
            if file.stat().st_size < size:
                raise UserError(f"{file} has lost data. Delete {folder} and prepare it again.")
            os.truncate(file, size)

    @property
    def chunks(self) -> int:
        return self._progress["chunks"]

    def tokens_in(self, part: PartName) -> int:
        return self._progress[part]["tokens"]

    def number_labels_as(self, other: Manifest) -> None:
        """Before the first chunk, so that a label has one number in both datasets."""
        for labels in LABELS.values():
            self._progress[labels] = list(other[labels])

    def append(self, part: PartName, chunk: Chunk) -> None:
        progress = self._progress
        if chunk.counts["sentences_with_trees"]:
            source = str(chunk.columns["sentence_source"][0])
            seen = set(progress["source_relations"].get(source, []))
            seen.update(chunk.labels["word_relation"])
            progress["source_relations"][source] = sorted(seen)
        digest = hashlib.sha256((progress["fingerprint"] + part).encode())
        for name, dtype in COLUMNS.items():
            file_name, column = f"{part}/{name}.bin", chunk.columns[name]
            if file_name not in progress["file_bytes"]:  # a dataset keeps the format it began in
                continue
            if name in LABELS:
                column = _label_ids(chunk.labels[name], progress[LABELS[name]])[column]
            content = column.astype(dtype).tobytes()
            with (self._folder / file_name).open("ab") as file:
                file.write(content)
            progress["file_bytes"][file_name] += len(content)
            if _is_in_fingerprint(name, chunk):
                digest.update(content)
        totals = cast(dict[str, int], progress[part])
        for name in totals:
            totals[name] += chunk.counts[name]
        progress["fingerprint"] = digest.hexdigest()
        progress["chunks"] += 1
        write_json(self._folder / PROGRESS, progress)

    def finish(self, description: Description) -> Manifest:
        """Writes the counts and, last, the manifest that makes the folder a dataset."""
        counts = self._count_tokens(load_tokenizer(self._folder).size)
        token_counts = counts.sum(axis=1)
        np.save(self._folder / "token_counts.npy", token_counts)
        np.save(self._folder / "pos_counts.npy", counts[:, 1:])
        shares = token_counts[token_counts > 0] / token_counts.sum()
        contents = self._progress.copy()
        del contents["chunks"]
        relations = contents.pop("source_relations")
        if "derivations" not in description:  # which has its source's schemes
            description = _with_schemes(description, relations)
        schemes = {source["tree_scheme"] for source in description["sources"]}
        manifest: Manifest = {
            **contents,
            **description,
            "sentences": contents["train"]["sentences"],
            "words": contents["train"]["words"],
            "tokens": contents["train"]["tokens"],
            "vocab_size": len(token_counts),
            "unigram_entropy": float(-np.sum(shares * np.log(shares))),
            "tree_schemes": sorted(filter(None, schemes)),
            "pos_columns": list(POS_COLUMNS),
        }
        write_json(self._folder / MANIFEST, manifest)
        (self._folder / PROGRESS).unlink()
        return manifest

    def _count_tokens(self, vocab_size: int) -> np.ndarray:
        """[V, 1 + 12]: untagged occurrences, then those under each tag."""
        width = len(POS_COLUMNS) + 1
        counts = np.zeros(vocab_size * width, np.int64)
        train = self._folder / "train"
        with (
            (train / "token_id.bin").open("rb") as ids,
            (train / "token_pos.bin").open("rb") as pos,
        ):
            while len(block := np.fromfile(ids, COLUMNS["token_id"], _TOKENS_PER_BLOCK)):
                columns = np.fromfile(pos, COLUMNS["token_pos"], len(block)) - UNTAGGED
                counts += np.bincount(block * width + columns, minlength=counts.size)
        return counts.reshape(vocab_size, width)


def _is_in_fingerprint(column: str, chunk: Chunk) -> bool:
    """Only what training or a probe can read, so that a run knows its text in any format."""
    if column == "word_shared_brackets":
        return chunk.counts["sentences_with_brackets"] > 0
    return column not in ("word_fine_tag", "word_features")


def _label_ids(of_chunk: list[str], labels: list[str]) -> np.ndarray:
    """Indices into `labels`, which grows by those that are new."""
    labels += sorted(set(of_chunk) - set(labels))
    numbers = {label: number for number, label in enumerate(labels)}
    return np.array([numbers[label] for label in of_chunk], np.int64)


def _claim(folder: Path, recipe: str) -> Contents:
    """The progress so far, which is none in a new folder."""
    start = Contents(
        format_version=stored.FORMAT_VERSION,
        rules_version=stored.RULES_VERSION,
        recipe=recipe,
        chunks=0,
        file_bytes={f"{part}/{name}.bin": 0 for part in PARTS for name in COLUMNS},
        fingerprint="",
        source_relations={},
        tags=[""],
        relations=[""],
        fine_tags=[""],
        features=[""],
        train=no_counts(),
        dev=no_counts(),
        test=no_counts(),
    )
    conflict = (
        "holds an unfinished dataset from other input or options. Repeat that command, or name a "
        "new folder."
    )
    claim(folder, PROGRESS, start, same=["recipe"], conflict=conflict)
    progress: Contents = checked_record(folder / PROGRESS, Contents)
    if progress.keys() != start.keys():
        raise damaged(folder / PROGRESS)
    return progress


#: Writes the tokenizer and the missing chunks in a local folder, and describes their sources.
Fill = Callable[[DatasetWriter, Path], Description]


def write_dataset(folder: Path, recipe: str, fill: Fill) -> Manifest:
    """The manifest of the dataset that `recipe` identifies, which is made unless it is there."""
    if (folder / MANIFEST).is_file():
        return _finished(folder, recipe)
    with exclusive(folder):
        if is_remote(folder):
            return _upload(folder, recipe, fill)
        writer = DatasetWriter(folder, recipe)
        manifest = writer.finish(fill(writer, folder))
    _report(manifest)
    return manifest


def _finished(folder: Path, recipe: str) -> Manifest:
    manifest: Manifest = checked_record(folder / MANIFEST, Manifest)
    if manifest["recipe"] == recipe:
        if not is_remote(folder):
            Dataset(folder).check()
        log.info("%s is already prepared.", folder)
        if stored.is_first_version(manifest) and manifest["train"]["tagged_tokens"]:
            log.info(
                "An earlier release made it, and kept no features or fine tags. A new folder "
                "would have them."
            )
        return manifest
    sources = [source for source in manifest["sources"] if source["passages"]]
    held_out = {source["sha256"] for source in sources if source["part"] == "dev"}
    for source in sources:
        if source["part"] == "train" and source["sha256"] in held_out:
            raise UserError(
                f"{folder} holds a dataset whose training text includes its held-out file, "
                f"{source['name']}. Name a new folder."
            )
    if stored.has_first_rules(manifest):
        raise UserError(
            f"{folder} already holds another dataset, or this one as an earlier release read it, "
            "by other rules. Use it as it is, or name a new folder."
        )
    raise UserError(f"{folder} already holds another dataset. Name a new folder.")


def _upload(folder: Path, recipe: str, fill: Fill) -> Manifest:
    """Columns are appended to, so they are made on this machine's disk, where they also resume."""
    _claim(folder, recipe)
    local = cache_folder("preparing") / recipe[:24]
    manifest = write_dataset(local, recipe, fill)
    copy_folder(local, folder, last=MANIFEST)
    (folder / PROGRESS).unlink()
    remove_folder(local)
    return manifest


def _with_schemes(description: Description, seen: dict[str, list[str]]) -> Description:
    """Adds each source's kind of tree, which is known once all its relations are `seen`."""
    description = copy.deepcopy(description)
    parser = description["parser"]
    parser_relations = parser.pop("relations") if parser else []
    for index, source in enumerate(description["sources"]):
        relations = seen.get(str(index))
        if relations and parser and source["raw_passages"]:
            relations = parser_relations  # a short text may use none that tell
        source["tree_scheme"] = tree_scheme(relations) if relations else None
    return description


def _report(manifest: Manifest) -> None:
    train = manifest["train"]
    if len(manifest["tree_schemes"]) > 1:
        log.warning(
            "The trees mix the schemes %s, which choose different heads: ClearNLP hangs a noun "
            "on its preposition, UD the reverse. The attention penalty and UAS will see both.",
            " and ".join(manifest["tree_schemes"]),
        )
    if not manifest["parser"] and any(source["raw_passages"] for source in manifest["sources"]):
        log.info("Raw text was left unparsed. The syntactic losses need --parser en_core_web_sm.")
    if train["arcs_without_pieces"]:
        log.info(
            "%d of %d arcs are left out of the attention penalty: one of their words is not "
            "written, or shares its only piece with a neighbour.",
            train["arcs_without_pieces"],
            train["arcs"] + train["arcs_without_pieces"],
        )
    if train["unknown_tokens"]:
        log.warning("%d tokens are the tokenizer's unknown token.", train["unknown_tokens"])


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
        begun = claim(folder, SHARD, self._record, same=["recipe", "shard"], conflict=conflict)
        self._record["format_version"] = begun["format_version"]
        (folder / "chunks").mkdir(exist_ok=True)
        self.chunks = len(list(folder.glob("chunks/*.npz")))

    def append(self, part: PartName, chunk: Chunk) -> None:
        content = io.BytesIO()
        facts = np.array(json.dumps([part, chunk.counts, chunk.labels]))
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
            record: ShardRecord = checked_record(folder / SHARD, ShardRecord)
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
        self._record = first
        self.recipe, self.description = first["recipe"], first["description"]
        self.total = sum(record["chunks"] for _, record in shards.values())

    def chunks(self, start: int) -> Iterator[tuple[PartName, Chunk]]:
        for number in range(start, self.total):
            file = _chunk_file(self._folders[number % len(self._folders)], number)
            try:
                with np.load(io.BytesIO(file.read_bytes())) as content:
                    arrays, facts = dict(content), json.loads(str(content["facts"]))
                stored.upgrade_chunk(self._record, arrays, facts)
                (part, counts, labels), columns = facts, {name: arrays[name] for name in COLUMNS}
            except Exception as error:  # damage surfaces as many types
                raise UserError(
                    f"{file} cannot be read ({error}). Copy or prepare it again."
                ) from None
            yield part, Chunk(columns, collections.Counter(counts), labels)


def _origin(record: ShardRecord) -> tuple[str, int, str, int]:
    tokenizer = record["description"]["tokenizer_fingerprint"]
    return record["recipe"], record["shard"][1], tokenizer, record["format_version"]
