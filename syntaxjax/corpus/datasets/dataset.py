"""Reading a prepared dataset."""

import collections
import contextlib
import copy
import functools
import hashlib
import io
import json
import logging
import tokenize
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, cast

import filelock
import numpy as np

from syntaxjax.corpus.datasets.columns import (
    COLUMNS,
    LABELS,
    MAX_SENTENCE_TOKENS,
    SIZES,
    UNTAGGED,
    count_columns,
)
from syntaxjax.corpus.datasets.manifest import (
    MANIFEST,
    PARTS,
    PROGRESS,
    SHARD,
    Manifest,
    PartCounts,
    PartName,
    checked_record,
    damaged,
    no_counts,
)
from syntaxjax.corpus.readers.treebank import split_fused_tokens
from syntaxjax.corpus.scripts import without_speaker
from syntaxjax.corpus.sentence import (
    NO_BRACKETS,
    NO_HEAD,
    POS_COLUMNS,
    ROOT,
    Sentence,
    Word,
    as_words,
    universal_tag,
)
from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer, stored_tokenizer
from syntaxjax.errors import UserError
from syntaxjax.storage.migrations.datasets import blank_columns, has_first_rules, is_first_version
from syntaxjax.storage.paths import PathLike, cache_folder, copy_folder, is_remote, location
from syntaxjax.storage.records import digest_of

log = logging.getLogger(__name__)

_ENTRIES_AT_ONCE = 1 << 24
#: By column, the count that would change if it were all zeros.
_WITNESSES = {
    "sentence_tokens": "tokens",
    "token_parent": "arcs",
    "token_piece": "words_without_pieces",
    "token_pos": "tagged_tokens",
    "word_head": "arcs_without_pieces",
    "word_fine_tag": "words_with_fine_tags",
    "word_features": "words_with_features",
    "word_shared_brackets": "sentences_with_brackets",
}


def is_dataset(path: PathLike) -> bool:
    folder = location(path)
    return any((folder / name).is_file() for name in (MANIFEST, PROGRESS)) or _is_test_part(folder)


def _is_test_part(path: Path) -> bool:
    return path.name == "test" and (path.parent / "train" / "token_id.bin").is_file()


class Part:
    """The training, the held-out or the test sentences, as memory-mapped columns."""

    def __init__(self, folder: Path, part: PartName, manifest: Manifest) -> None:
        self._folder, self.name, self._manifest = folder, part, manifest
        self.counts, self.fingerprint = manifest[part], f"{manifest['fingerprint']} {part}"
        blank = blank_columns(manifest, 0)
        self._stored = [name for name in COLUMNS if self.counts["sentences"] and name not in blank]
        for name in self._stored:
            file = self._file(name)
            size = file.stat().st_size if file.is_file() else -1
            expected = manifest["file_bytes"].get(f"{part}/{file.name}")
            if size != expected or size % np.dtype(COLUMNS[name]).itemsize:
                raise damaged(file, "is missing or cut short")

    def __reduce__(self) -> tuple[type["Part"], tuple[Path, PartName, Manifest]]:
        """Another process maps the files itself, and is not sent their contents."""
        return Part, (self._folder, self.name, self._manifest)

    def _file(self, column: str) -> Path:
        return self._folder / self.name / f"{column}.bin"

    @functools.cached_property
    def columns(self) -> dict[str, np.ndarray]:
        """They are checked against the manifest, which reads them through once."""
        columns = {name: np.empty(0, dtype) for name, dtype in COLUMNS.items()}
        for name in self._stored:
            if (file := self._file(name)).stat().st_size:
                columns[name] = np.asarray(np.memmap(file, COLUMNS[name], mode="r"))
        columns |= blank_columns(self._manifest, len(columns["word_head"]))
        self._require_sound(_checks(columns, self.counts, self._manifest))
        return columns

    def _require_sound(self, checks: Iterable[tuple[str, bool]]) -> None:
        for name, is_sound in checks:
            if not is_sound:
                raise damaged(self._file(name), f"does not agree with {MANIFEST}")

    def blocks(self, size: int) -> Iterator[tuple[int, "Part"]]:
        """Runs of `size` sentences, each with the index of its first.

        They are read and not mapped, so that a pass over a part of any size takes the same memory.
        """
        totals = collections.Counter(words_without_pieces=self.counts["words"])
        with contextlib.ExitStack() as stack:
            files = {
                name: stack.enter_context(self._file(name).open("rb")) for name in self._stored
            }

            def read(name: str, count: int) -> np.ndarray:
                column = np.fromfile(files[name], COLUMNS[name], max(0, count))
                self._require_sound([(name, len(column) == count)])
                return column

            for first in range(0, self.counts["sentences"], size):
                count = min(size, self.counts["sentences"] - first)
                columns = {name: read(name, count) for name in files if name.startswith("sentence")}
                for name in files.keys() - columns.keys():
                    sizes = SIZES[name.partition("_")[0]]
                    is_possible = columns[sizes].min() >= 0 and columns[sizes].sum() < 2**31
                    self._require_sound([(sizes, is_possible)])
                    columns[name] = read(name, int(columns[sizes].sum()))
                columns |= blank_columns(self._manifest, len(columns["word_head"]))
                counts = count_columns(columns, words=0, unknown_id=-1)
                self._require_sound(_checks(columns, cast(PartCounts, counts), self._manifest))
                totals.update(counts)
                block = Part(self._folder, self.name, self._manifest)
                block.columns = columns
                yield first, block
        stated = cast(Mapping[str, int], self.counts)
        self._require_sound((name, totals[key] == stated[key]) for name, key in _WITNESSES.items())

    def columns_of(self, chosen: np.ndarray) -> dict[str, np.ndarray]:
        """Those of some sentences. `chosen` is [sentences] True or False."""
        masks = {kind: chosen.repeat(self.columns[sizes]) for kind, sizes in SIZES.items()}
        return {
            name: column[masks.get(name.partition("_")[0], chosen)]
            for name, column in self.columns.items()
        }

    def place(self, index: int) -> str:
        """What a sentence's fresh shuffle follows from, so that its copies get other ones."""
        return f"{self.name} {index}"

    def hashes(self) -> dict[str, str]:
        """Of its `text` and of its `treebank`, with the tokenizer. No other part changes them.

        A reordered part has those of its sentences as they were written.
        """
        manifest, columns = self._manifest, self.columns
        for derivation in manifest.get("derivations", ()):
            if as_written := derivation.get("hashes_as_written", {}).get(self.name):
                return as_written

        def by_name(column: str) -> np.ndarray:
            """A dataset numbers its labels in the order in which all its text has them."""
            names = manifest[LABELS[column]]
            return np.array([zlib.crc32(name.encode()) for name in names], "<u4")[columns[column]]

        of_text = ("strings", "word_start", "word_end", "token_id", "sentence_starts_document")
        text = [columns[name] for name in of_text]
        trees = [columns["word_head"], by_name("word_tag"), by_name("word_relation")]
        return {"text": _hash_of(text, manifest), "treebank": _hash_of(text + trees, manifest)}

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

    def strings(self, index: int) -> tuple[str, list[str], list[str]]:
        """A sentence's text, and its words' forms and lemmas."""
        strings = slice(*self._byte_bounds[index : index + 2])
        try:
            text, forms, lemmas = json.loads(self.columns["strings"][strings].tobytes())
        except (ValueError, TypeError, RecursionError):
            raise damaged(self._file("strings")) from None
        return text, forms, lemmas

    def __getitem__(self, index: int) -> Sentence:
        """The sentence as it is stored, which is what the token columns were made from."""
        words = slice(*self.word_bounds[index : index + 2])
        text, forms, lemmas = self.strings(index)
        fields: dict[str, list[Any]] = {"form": forms, "lemma": lemmas}
        for field in set(Word._fields) - set(fields):
            fields[field] = self.columns[f"word_{field}"][words].tolist()
            if labels := LABELS.get(f"word_{field}"):
                fields[field] = list(map(self._manifest[labels].__getitem__, fields[field]))
        return Sentence(
            text,
            tuple(as_words(zip(*map(fields.__getitem__, Word._fields), strict=False))),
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


def _hash_of(arrays: Iterable[np.ndarray], manifest: Manifest) -> str:
    digests = [hashlib.sha256(array.data).hexdigest() for array in arrays]
    return digest_of([manifest["tokenizer_fingerprint"], digests])


def _checks(
    columns: Mapping[str, np.ndarray], counts: PartCounts, manifest: Manifest
) -> Iterator[tuple[str, bool]]:
    """Columns, and whether they pass. A broken copy often has the right size, and is all zeros."""
    limits = {
        "token_id": (0, manifest["vocab_size"] - 1),
        "token_piece": (0, MAX_SENTENCE_TOKENS),
        "token_pos": (UNTAGGED, len(POS_COLUMNS) - 1),
        "word_start": (0, len(columns["strings"])),
        "word_end": (0, len(columns["strings"])),
        "word_head": (NO_HEAD, columns["sentence_words"].max(initial=0)),
        "word_shared_brackets": (NO_BRACKETS, columns["sentence_words"].max(initial=0)),
        **{column: (0, len(manifest[labels]) - 1) for column, labels in LABELS.items()},
        "sentence_source": (0, len(manifest["sources"]) - 1),
        "sentence_starts_document": (0, 1),
    }
    yield "sentence_tokens", columns["sentence_tokens"].sum() == len(columns["token_id"])
    yield "sentence_words", columns["sentence_words"].sum() == len(columns["word_head"])
    yield "sentence_bytes", columns["sentence_bytes"].sum() == len(columns["strings"])
    for name, (least, most) in limits.items():
        yield name, least <= columns[name].min(initial=0) and columns[name].max(initial=0) <= most

    def count(name: str, test: Callable[[np.ndarray], np.ndarray]) -> int:
        blocks = np.array_split(columns[name], 1 + len(columns[name]) // _ENTRIES_AT_ONCE)
        return sum(int(np.count_nonzero(test(block))) for block in blocks)

    arcs = counts["arcs"] + counts["arcs_without_pieces"]
    yield "word_head", count("word_head", lambda heads: heads > ROOT) == arcs
    yield "token_parent", np.count_nonzero(columns["token_parent"]) == counts["arcs"]
    yield "token_pos", count("token_pos", lambda pos: pos != UNTAGGED) == counts["tagged_tokens"]
    yield "word_tag", not counts["tagged_tokens"] or bool(columns["word_tag"].any())
    yield "word_fine_tag", count("word_fine_tag", np.sign) == counts["words_with_fine_tags"]
    yield "word_features", count("word_features", np.sign) == counts["words_with_features"]
    first_words = count("word_shared_brackets", lambda shared: shared == 0)
    yield "word_shared_brackets", first_words == counts["sentences_with_brackets"]
    # Each word that has a piece has one first piece.
    later_pieces = counts["tokens"] - counts["words"] + counts["words_without_pieces"]
    yield "token_piece", np.count_nonzero(columns["token_piece"]) == later_pieces
    yield "token_id", counts["sentences"] < 2 or bool(columns["token_id"].any())
    has_relations = counts["arcs"] and "other" not in manifest["tree_schemes"]
    yield "word_relation", not has_relations or bool(columns["word_relation"].any())
    yield "word_end", not counts["arcs"] or bool(columns["word_end"].any())
    yield "word_start", not counts["arcs"] or bool(columns["word_start"].any())


def read_counts(file: Path) -> np.ndarray:
    """A `token_counts.npy` or a `pos_counts.npy`, of a dataset or a run."""
    try:
        counts = np.lib.format.read_array(io.BytesIO(file.read_bytes()))
    except FileNotFoundError:
        raise damaged(file, "is missing") from None
    except (ValueError, SyntaxError, tokenize.TokenError):  # its header is parsed as Python
        raise damaged(file, "is empty, cut short or damaged") from None
    if counts.dtype.kind != "i" or not counts.ndim or not counts.size or counts.min() < 0:
        raise damaged(file)
    return counts


class Dataset:
    """A folder that `prepare` or `derive` wrote.

    The path `FOLDER/test` opens it with its test part as the held-out text, in the place of `dev`.
    """

    def __init__(self, path: PathLike) -> None:
        self.path = location(path)
        holds_out_test = _is_test_part(self.path)
        self.folder = folder = self.path.parent if holds_out_test else self.path
        if not (folder / MANIFEST).is_file():
            if (folder / PROGRESS).is_file():
                raise UserError(f"{path} is unfinished. Repeat its `prepare` or `derive` command.")
            if (folder / SHARD).is_file():
                raise UserError(f"{path} is one shard. Join them all with `syntaxjax merge`.")
            raise UserError(
                f"{path} is not a prepared dataset. Make one with: "
                "syntaxjax prepare --input TEXT --out DATASET"
            )
        self.manifest: Manifest = checked_record(folder / MANIFEST, Manifest)
        self._local = _cached(folder) if is_remote(folder) else folder
        self.train, self.dev, self.test = (Part(self._local, name, self.manifest) for name in PARTS)
        self._before_test = self.train, self.dev
        if holds_out_test:
            if not self.test.counts["sentences"]:
                raise UserError(f"{folder} has no test part. Prepare its text again, with --test.")
            self.manifest = _with_test_as_dev(self.manifest)
            self.dev, self.test = self.test, Part(self._local, "test", self.manifest)

    def check(self) -> None:
        """Opens every file, so that a damaged one is refused."""
        _ = self.tokenizer, self.token_counts, self.pos_counts
        _ = self.train.columns, self.dev.columns, self.test.columns

    def training_labels(self, column: Literal["word_tag", "word_relation"]) -> tuple[str, ...]:
        """Without the first, which stands for none, and those that only the test part has."""
        last = max(part.columns[column].max(initial=0) for part in self._before_test)
        return tuple(self.manifest[LABELS[column]][1 : last + 1])

    def require_morphology(self, labels: Literal["features", "fine_tags"], reader: str) -> None:
        """`reader` is the subject of the message, such as "The pattern passive"."""
        if len(self.manifest[labels]) > 1:
            return
        name = "morphological features" if labels == "features" else "fine tags"
        fix = "Prepare it from CoNLL-U that has them, or with `--parser en_core_web_sm`."
        if is_first_version(self.manifest):
            fix = "An earlier release made it, and kept none. Prepare it again, in a new folder."
        raise UserError(f"{reader} needs {name}, and {self.path} has none. {fix}")

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return stored_tokenizer(self._local, self.manifest["tokenizer_fingerprint"])

    def copy_tokenizer(self, folder: Path) -> None:
        _ = self.tokenizer  # one that was replaced is refused
        copy_folder(self._local / "tokenizer", folder / "tokenizer")

    def hashes(self) -> dict[str, str]:
        """By kind of data: of its held-out `text` and `treebank`, and of its token `counts`."""
        return self.dev.hashes() | {"counts": _hash_of([self.token_counts], self.manifest)}

    @property
    def token_counts(self) -> np.ndarray:
        """[V] occurrences in the training part."""
        return self._counts("token_counts.npy", (), self.train.counts["tokens"])

    @property
    def pos_counts(self) -> np.ndarray:
        """[V, 12] occurrences in the training part under each of `POS_COLUMNS`."""
        tagged = self.train.counts["tagged_tokens"]
        return self._counts("pos_counts.npy", (len(POS_COLUMNS),), tagged)

    def _counts(self, name: str, columns: tuple[int, ...], total: int) -> np.ndarray:
        counts = read_counts(self._local / name)
        if counts.shape != (self.manifest["vocab_size"], *columns) or counts.sum() != total:
            raise damaged(self._local / name, f"does not agree with {MANIFEST}")
        return counts


def _with_test_as_dev(manifest: Manifest) -> Manifest:
    """It has a fingerprint of its own, so that no result on one part is taken for the other's."""
    changed, renamed = copy.deepcopy(manifest), {"dev": "unused", "test": "dev"}
    for source in changed["sources"]:
        source["part"] = cast(PartName, renamed.get(source["part"], source["part"]))
    changed["dev"], changed["test"] = manifest["test"], no_counts()
    changed["fingerprint"] = hashlib.sha256(f"{manifest['fingerprint']} test".encode()).hexdigest()
    return changed


def _cached(remote: Path) -> Path:
    """A copy on this machine's disk, since only a local file can be memory-mapped."""
    manifest = (remote / MANIFEST).read_bytes()
    local = cache_folder("datasets") / hashlib.sha256(manifest).hexdigest()[:24]
    local.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(local.with_suffix(".lock")):
        if not local.is_dir():
            log.info("Copying %s to %s.", remote, local)
            copy_folder(remote, local.with_suffix(".partial"))
            local.with_suffix(".partial").rename(local)
    return local
