"""Finding the files of pairs, and choosing the reader for each."""

import collections
import contextlib
import functools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from syntaxjax.corpus.readers import files
from syntaxjax.errors import UserError
from syntaxjax.eval_data.minimal_pairs import formats
from syntaxjax.eval_data.minimal_pairs.formats import BAD_FIRST, GOOD_FIRST, MinimalPair
from syntaxjax.eval_data.minimal_pairs.suites import ZORRO
from syntaxjax.eval_data.tables import TABLE_EXTENSIONS, RowData, RowSource, group_key
from syntaxjax.storage.paths import local_path

log = logging.getLogger(__name__)

EXTENSIONS = (*TABLE_EXTENSIONS, ".txt")


class PairSource:
    """One file, one TFDS config, or the rows in memory."""

    def __init__(
        self, data: RowData, encoding: str, order: str | None, named_columns: Sequence[str]
    ) -> None:
        self.rows = RowSource(data, encoding, name="pairs")
        #: What stands in for a paradigm and a phenomenon that the rows do not name.
        self.paradigm = files.stem(self.rows.path) if self.rows.path else self.rows.name
        self.phenomenon = ""
        #: None where the data itself says which sentence is the good one.
        self.order = (order or GOOD_FIRST) if self.rows.has_tuples else None
        self.order_is_assumed = False
        self._read: Callable[[RowSource], Iterator[MinimalPair]]
        self._read = functools.partial(formats.read_table, named=named_columns, order=order)
        is_table = named_columns or not self.rows.is_plain_text
        if not (is_table or self.rows.find_header(formats.is_header)):
            self._choose_line_format(order)

    def pairs(self) -> Iterator[MinimalPair]:
        return self._read(self.rows)

    def _choose_line_format(self, order: str | None) -> None:
        top = [line.strip(" ") for line in self.rows.top_lines()]
        if self.rows.find_header(formats.is_climp_header):
            self.rows.format, self._read = "CLiMP", formats.read_climp
        elif self.paradigm == formats.CLIMP_BA:
            self.rows.format, self._read = "CLiMP", formats.read_climp_ba
        elif any(formats.SLING_SEPARATOR in line for line in top):
            self.rows.format, self.order = "SLING", order or GOOD_FIRST
            self._read = functools.partial(formats.read_sling, order=self.order)
        elif formats.is_clams(top):
            self.rows.format, self._read = "CLAMS", formats.read_clams
        elif files.extension(Path(self.rows.name)) == ".txt":
            is_zorro = self.paradigm in ZORRO
            self.rows.format = "Zorro" if is_zorro else "alternating lines"
            self.order, self.order_is_assumed = order or BAD_FIRST, not (order or is_zorro)
            self.phenomenon = self.paradigm.rpartition("-")[0]
            self._read = functools.partial(formats.read_alternating, order=self.order)


def file_sources(
    names: Sequence[str], encoding: str, order: str | None, named_columns: Sequence[str]
) -> list[PairSource]:
    """A folder gives its own files or, if it has none, those of its sub-folders."""
    sources: dict[Path, PairSource] = {}
    for name in names:
        top = local_path(name)
        nested = top.is_dir() and not any(map(_may_hold_pairs, top.iterdir()))
        for path in files.find_files(name, EXTENSIONS, recursive=nested):
            source = PairSource(path, encoding, order, named_columns)
            if nested and not source.phenomenon:
                source.phenomenon = path.relative_to(top).parts[0]
            sources.setdefault(path.resolve(), source)
    for folder in filter(Path.is_dir, map(local_path, names)):
        unread = (path for path in sorted(folder.glob("*/*")) if path.resolve() not in sources)
        if missed := next((p for p in unread if _holds_pairs(p, encoding, named_columns)), None):
            log.warning(
                "%s is not read, since %s has pairs of its own. To read it, add it to --data.",
                missed.parent,
                folder,
            )
    _tell_namesakes_apart({source.rows.path or path: source for path, source in sources.items()})
    return list(sources.values())


def _may_hold_pairs(path: Path) -> bool:
    hidden = path.name.startswith(".") or path.parent.name == ".ipynb_checkpoints"
    paperwork = files.stem(path).lower() in ("readme", "license", "licence", "copying", "changelog")
    return path.is_file() and files.extension(path) in EXTENSIONS and not (hidden or paperwork)


def _holds_pairs(path: Path, encoding: str, named_columns: Sequence[str]) -> bool:
    with contextlib.suppress(UserError):
        return _may_hold_pairs(path) and any(
            PairSource(path, encoding, None, named_columns).pairs()
        )
    return False


def _tell_namesakes_apart(sources: dict[Path, PairSource]) -> None:
    """`de/simple.txt` and `fr/simple.txt` are two paradigms, `de/simple` and `fr/simple`."""
    by_stem = collections.defaultdict(list)
    for path in sources:
        by_stem[group_key(files.stem(path))].append(path)
    for paths in by_stem.values():
        shared = os.path.commonpath([path.parent for path in paths])
        for path in paths:
            sources[path].paradigm = (path.parent.relative_to(shared) / files.stem(path)).as_posix()
