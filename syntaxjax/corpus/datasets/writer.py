"""Writing a dataset chunk by chunk, so that an interruption costs one chunk."""

import collections
import hashlib
import os
from pathlib import Path
from typing import Any

import numpy as np

from syntaxjax.corpus.datasets.columns import COLUMNS, LABELLED_COLUMNS, UNTAGGED, Chunk
from syntaxjax.corpus.datasets.dataset import (
    FORMAT_VERSION,
    MANIFEST,
    PARTS,
    PROGRESS,
    RULES_VERSION,
    unigram_entropy,
)
from syntaxjax.corpus.sentence import POS_COLUMNS
from syntaxjax.errors import UserError
from syntaxjax.storage.folders import claim
from syntaxjax.storage.records import write_json

OTHER_RECIPE = (
    "holds an unfinished dataset from other input or options. Repeat that command, or name a new "
    "folder."
)
_COUNTS = (
    "sentences",
    "sentences_with_trees",
    "words",
    "whitespace_words",
    "words_without_pieces",
    "tokens",
    "tagged_tokens",
    "unknown_tokens",
    "arcs",
    "arcs_without_pieces",
)
_TOKENS_PER_BLOCK = 1 << 22


class DatasetWriter:
    """Appends to the columns. `progress.json` says how much of each file is whole."""

    def __init__(self, folder: Path, recipe: str) -> None:
        """`recipe` identifies the input and the options; only the same one can go on."""
        self._folder = folder
        start = {
            "format_version": FORMAT_VERSION,
            "rules_version": RULES_VERSION,
            "recipe": recipe,
            "chunks": 0,
            "file_bytes": {f"{part}/{name}.bin": 0 for part in PARTS for name in COLUMNS},
            "fingerprint": "",
            "source_relations": {},
            **{labels: [""] for labels in LABELLED_COLUMNS.values()},
            **{part: dict.fromkeys(_COUNTS, 0) for part in PARTS},
        }
        self._progress = claim(folder, PROGRESS, start, same=["recipe"], conflict=OTHER_RECIPE)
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

    @property
    def source_relations(self) -> dict[int, list[str]]:
        """The relations seen in each source that has trees."""
        return {int(key): value for key, value in self._progress["source_relations"].items()}

    def append(self, part: str, chunk: Chunk) -> None:
        progress = self._progress
        if chunk.counts["sentences_with_trees"]:
            source = str(chunk.columns["sentence_source"][0])
            seen = progress["source_relations"].get(source, [])
            seen = {*seen, *np.unique(chunk.columns["word_relation"]).tolist()}
            progress["source_relations"][source] = sorted(seen)
        digest = hashlib.sha256((progress["fingerprint"] + part).encode())
        for name, dtype in COLUMNS.items():
            column = chunk.columns[name]
            if name in LABELLED_COLUMNS:
                column = _label_ids(column, progress[LABELLED_COLUMNS[name]])
            content = column.astype(dtype).tobytes()
            with (self._folder / part / f"{name}.bin").open("ab") as file:
                file.write(content)
            progress["file_bytes"][f"{part}/{name}.bin"] += len(content)
            digest.update(content)
        totals = collections.Counter(progress[part]) + chunk.counts
        progress[part] = {name: totals[name] for name in _COUNTS}
        progress["fingerprint"] = digest.hexdigest()
        progress["chunks"] += 1
        write_json(self._folder / PROGRESS, progress)

    def finish(self, vocab_size: int, description: dict[str, Any]) -> dict[str, Any]:
        """Writes the counts and, last, the manifest that makes the folder a dataset."""
        counts = self._count_tokens(vocab_size)
        token_counts = counts.sum(axis=1)
        np.save(self._folder / "token_counts.npy", token_counts)
        np.save(self._folder / "pos_counts.npy", counts[:, 1:])
        progress = self._progress
        kept = (*PARTS, *LABELLED_COLUMNS.values(), "recipe", "fingerprint", "file_bytes")
        manifest = {
            "format_version": FORMAT_VERSION,
            **{name: progress["train"][name] for name in ("sentences", "words", "tokens")},
            "vocab_size": vocab_size,
            "unigram_entropy": unigram_entropy(token_counts),
            **description,
            "pos_columns": list(POS_COLUMNS),
            **{name: progress[name] for name in kept},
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


def _label_ids(column: np.ndarray, labels: list[str]) -> np.ndarray:
    """Indices into `labels`, which grows by those that are new."""
    distinct, inverse = np.unique(column, return_inverse=True)
    labels += [label for label in distinct.tolist() if label not in labels]
    return np.array([labels.index(label) for label in distinct.tolist()], np.int64)[inverse]
