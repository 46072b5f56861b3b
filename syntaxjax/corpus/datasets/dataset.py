"""Reading a prepared dataset."""

import functools
import hashlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path

import filelock
import numpy as np

from syntaxjax.corpus.datasets.columns import COLUMNS
from syntaxjax.corpus.datasets.manifest import MANIFEST, PARTS, PROGRESS, SHARD, Manifest, PartName
from syntaxjax.corpus.readers.treebank import split_fused_tokens
from syntaxjax.corpus.scripts import without_speaker
from syntaxjax.corpus.sentence import NO_HEAD, Sentence, Word, universal_tag
from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer, load_tokenizer
from syntaxjax.errors import UserError
from syntaxjax.storage.migrations.datasets import has_first_rules, read_record
from syntaxjax.storage.paths import PathLike, cache_folder, copy_folder, is_remote, location

log = logging.getLogger(__name__)


def is_dataset(path: PathLike) -> bool:
    return any((location(path) / name).is_file() for name in (MANIFEST, PROGRESS))


class Part:
    """The training or the held-out sentences, as memory-mapped columns."""

    def __init__(self, folder: Path, part: PartName, manifest: Manifest) -> None:
        self.counts, self._manifest = manifest[part], manifest
        self.columns: dict[str, np.ndarray] = {}
        for name, dtype in COLUMNS.items():
            file = folder / part / f"{name}.bin"
            size = manifest["file_bytes"][f"{part}/{file.name}"]
            if not file.is_file() or file.stat().st_size != size:
                raise UserError(f"{file} is missing or cut short. Copy or prepare it again.")
            mapped = np.memmap(file, dtype, mode="r") if size else np.empty(0, dtype)
            self.columns[name] = np.asarray(mapped)

    def __len__(self) -> int:
        return len(self.columns["sentence_tokens"])

    def _bounds(self, column: str) -> np.ndarray:
        return np.concatenate([[0], np.cumsum(self.columns[column], dtype=np.int64)])

    @functools.cached_property
    def token_bounds(self) -> np.ndarray:
        """[sentences + 1]: sentence i has the tokens from entry i up to entry i + 1."""
        return self._bounds("sentence_tokens")

    @functools.cached_property
    def word_bounds(self) -> np.ndarray:
        return self._bounds("sentence_words")

    @functools.cached_property
    def _byte_bounds(self) -> np.ndarray:
        return self._bounds("sentence_bytes")

    def has_whole_tree(self) -> np.ndarray:
        """[sentences]: whether every word has a head, but for a speaker's label at the start."""
        bounds, counts = self.word_bounds, self.columns["sentence_words"]
        is_headless = self.columns["word_head"] == NO_HEAD
        headless = np.diff(np.append(0, np.cumsum(is_headless))[bounds])
        whole = (counts > 0) & (headless == 0)
        for index in np.flatnonzero((counts > 1) & (headless == 1)).tolist():
            whole[index] = len(without_speaker(self[index].words)) < counts[index]
        return whole

    def __getitem__(self, index: int) -> Sentence:
        """The sentence as it is stored, which is what the token columns were made from."""
        words = slice(*self.word_bounds[index : index + 2])
        strings = slice(*self._byte_bounds[index : index + 2])
        text, forms, lemmas = json.loads(self.columns["strings"][strings].tobytes())
        starts, ends, tags, heads, relations = (
            self.columns[f"word_{field}"][words].tolist()
            for field in ("start", "end", "tag", "head", "relation")
        )
        tags = [self._manifest["tags"][tag] for tag in tags]
        relations = [self._manifest["relations"][relation] for relation in relations]
        return Sentence(
            text,
            tuple(map(Word, forms, starts, ends, lemmas, tags, heads, relations)),
            bool(self.columns["sentence_starts_document"][index]),
        )

    def corrected(self, index: int) -> Sentence:
        """The sentence with UD's tags and with fused tokens split, even in an old dataset."""
        sentence = self[index]
        if not has_first_rules(self._manifest):
            return sentence
        words = tuple(word._replace(tag=universal_tag(word.tag)) for word in sentence.words)
        return split_fused_tokens(sentence._replace(words=words))

    def __iter__(self) -> Iterator[Sentence]:
        return map(self.__getitem__, range(len(self)))


class Dataset:
    """A folder that `prepare` wrote."""

    def __init__(self, path: PathLike) -> None:
        self.path = location(path)
        if not (self.path / MANIFEST).is_file():
            if (self.path / PROGRESS).is_file():
                raise UserError(f"{path} is unfinished. Repeat its `syntaxjax prepare` command.")
            if (self.path / SHARD).is_file():
                raise UserError(f"{path} is one shard. Join them all with `syntaxjax merge`.")
            raise UserError(
                f"{path} is not a prepared dataset. Make one with: "
                "syntaxjax prepare --input TEXT --out DATASET"
            )
        self.manifest: Manifest = read_record(self.path / MANIFEST)
        self._local = _cached(self.path) if is_remote(self.path) else self.path
        self.train, self.dev = (Part(self._local, part, self.manifest) for part in PARTS)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self._local)

    @property
    def token_counts(self) -> np.ndarray:
        """[V] occurrences in the training part."""
        return np.load(self._local / "token_counts.npy")

    @property
    def pos_counts(self) -> np.ndarray:
        """[V, 12] occurrences in the training part under each of `POS_COLUMNS`."""
        return np.load(self._local / "pos_counts.npy")


def _cached(remote: Path) -> Path:
    """A copy on this machine's disk, since only a local file can be memory-mapped."""
    manifest = (remote / MANIFEST).read_bytes()
    copy = cache_folder("datasets") / hashlib.sha256(manifest).hexdigest()[:24]
    copy.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(copy.with_suffix(".lock")):
        if not copy.is_dir():
            log.info("Copying %s to %s.", remote, copy)
            copy_folder(remote, copy.with_suffix(".partial"))
            copy.with_suffix(".partial").rename(copy)
    return copy
