"""Reading minimal pairs: BLiMP, Zorro, and a user's own tables."""

import collections
import hashlib
import itertools
import json
import logging
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from syntaxjax.corpus import files, tables, tfds
from syntaxjax.corpus.dataset import is_dataset
from syntaxjax.errors import UserError, require_positive

log = logging.getLogger(__name__)

_GOOD = ("sentence_good", "good_sentence", "good", "grammatical", "acceptable")
_BAD = ("sentence_bad", "bad_sentence", "bad", "ungrammatical", "unacceptable")
_PARADIGM = ("paradigm", "uid")
_PHENOMENON = ("linguistics_term", "phenomenon")
_NEEDS = "the columns sentence_good and sentence_bad (or good and bad)"
# BLiMP's paper counts its two s-selection paradigms under argument structure.
_BLIMP_PHENOMENA = {"s-selection": "argument_structure"}


class Pair(NamedTuple):
    good: str
    bad: str
    paradigm: str
    phenomenon: str
    place: str


class PairFiles:
    """The pairs in input order, or the first `limit` of each paradigm.

    Those within a limit are kept. Without one, each pass reads the files again.
    """

    def __init__(
        self, paths: files.Paths, limit: int | None = None, encoding: str = "utf-8"
    ) -> None:
        names = files.as_list(paths) if paths else []
        if not names:
            raise UserError("Name the minimal pairs with --data.")
        require_positive(limit=limit)
        if datasets := list(filter(is_dataset, names)):
            raise UserError(f"{datasets[0]} is a prepared dataset, not a set of minimal pairs.")
        local = [name for name in names if not tfds.is_tfds(name)]
        self.name = " ".join(names)
        self.files = files.find_files(local, (*tables.TABLE_EXTENSIONS, ".txt"), recursive=False)
        self._datasets = [
            each for name in names if tfds.is_tfds(name) for each in tfds.each_config(name)
        ]
        self._limit, self._encoding = limit, encoding
        if any(files.extension(path) == ".txt" for path in self.files):
            log.info("Reading .txt files in Zorro's order: the ungrammatical sentence comes first.")

        self._kept = list(self._read()) if limit else None

        # A sum of hashes, so that order and file format do not matter.
        self.count = digest = 0
        for pair in self:
            content = json.dumps([pair.paradigm, pair.good, pair.bad]).encode()
            digest += int.from_bytes(hashlib.sha256(content).digest())
            self.count += 1
        self.hash = f"{digest % 2**256:064x}"
        if not self.count:
            raise UserError(f"There are no pairs in {self.name}.")

    @classmethod
    def of(cls, data: "files.Paths | PairFiles", limit: int | None, encoding: str) -> "PairFiles":
        """What measures many models reads its pairs once, and passes them in place of paths."""
        return data if isinstance(data, PairFiles) else cls(data, limit, encoding)

    def __iter__(self) -> Iterator[Pair]:
        return self._read() if self._kept is None else iter(self._kept)

    def _read(self) -> Iterator[Pair]:
        sources = [_read_file(path, self._encoding) for path in self.files]
        seen = collections.Counter[str]()
        for pair in itertools.chain(*sources, *map(_read_tfds, self._datasets)):
            seen[pair.paradigm] += 1
            if self._limit is None or seen[pair.paradigm] <= self._limit:
                yield pair


def _has_both(columns: Collection[str]) -> bool:
    return all(tables.first_present(names, columns) for names in (_GOOD, _BAD))


def _read_file(path: Path, encoding: str) -> Iterator[Pair]:
    if files.extension(path) == ".txt":
        return _read_zorro(path, encoding)
    records = tables.read_table(path, _has_both, _NEEDS, encoding)
    return (_pair(record, files.stem(path)) for record in records)


def _read_tfds(name: str) -> Iterator[Pair]:
    # TFDS shuffles. In BLiMP's own order, a limit takes the pairs that it takes from the files.
    numbered = enumerate(tfds.read_records(name), 1)
    for number, cells in sorted(numbered, key=lambda item: item[1].get("pair_id", 0)):
        if not _has_both(cells):
            raise UserError(f"{name} needs {_NEEDS}; has {', '.join(cells)}.")
        yield _pair((f"{name}, example {number}", cells), name)


def _pair(record: tables.Record, default_paradigm: str) -> Pair:
    place, cells = record

    def label(names: Sequence[str]) -> str:
        value = cells.get(tables.first_present(names, cells) or names[0])
        return "" if value is None else str(value).strip()

    good, bad = (
        tables.text_cell(record, tables.first_present(names, cells) or names[0])
        for names in (_GOOD, _BAD)
    )
    paradigm = label(_PARADIGM) or label(_PHENOMENON) or default_paradigm
    phenomenon = label(_PHENOMENON) or paradigm
    return Pair(good, bad, paradigm, _BLIMP_PHENOMENA.get(phenomenon, phenomenon), place)


def _read_zorro(path: Path, encoding: str) -> Iterator[Pair]:
    lines = [(n, line.strip()) for n, line in files.read_lines(path, encoding) if line.strip()]
    first = lines[0][1] if lines else ""
    if "\t" in first or any(_has_both(tables.header_of(first, s)) for s in tables.SEPARATORS):
        raise UserError(f"{path} looks like a table. Name it .tsv or .csv, with {_NEEDS}.")
    if len(lines) % 2:
        raise UserError(
            f"{path} has an odd number of sentences, {len(lines)}. A .txt file holds each "
            "ungrammatical sentence on one line, and its grammatical partner on the next."
        )
    paradigm = files.stem(path)
    phenomenon = paradigm.rpartition("-")[0] or paradigm
    for (number, bad), (_, good) in zip(lines[::2], lines[1::2], strict=True):
        yield Pair(good, bad, paradigm, phenomenon, f"{path}, line {number}")
