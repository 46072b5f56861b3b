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
from syntaxjax.eval_data import tables
from syntaxjax.eval_data.minimal_pairs import columns, lines
from syntaxjax.eval_data.minimal_pairs.pair import BAD_FIRST, GOOD_FIRST, Pair
from syntaxjax.eval_data.minimal_pairs.suites import ZORRO
from syntaxjax.eval_data.rows import RowData, RowSource
from syntaxjax.storage.paths import local_path

log = logging.getLogger(__name__)

EXTENSIONS = (*tables.TABLE_EXTENSIONS, ".txt")
_IN_MEMORY = "pairs"


class PairSource:
    """One file, one TFDS config, or the rows in memory."""

    def __init__(
        self, data: RowData, encoding: str, order: str | None, named_columns: Sequence[str]
    ) -> None:
        self.rows = RowSource(data, encoding, _IN_MEMORY)
        path = self.rows.path
        #: What stands in for a paradigm and a phenomenon that the rows do not name.
        self.paradigm, self.phenomenon = files.stem(path) if path else self.rows.name, ""
        #: None where the data itself says which sentence is the good one.
        self.order = (order or GOOD_FIRST) if self.rows.has_tuples else None
        self.order_is_assumed = False
        self.pairs: Callable[[], Iterator[Pair]] = functools.partial(
            columns.read_rows, self.rows, named_columns, order
        )
        if path and self.rows.is_plain_text and not named_columns:
            self._choose_line_format(path, encoding, order)

    def _choose_line_format(self, path: Path, encoding: str, order: str | None) -> None:
        top = [line.strip(" ") for line in tables.top_lines(path, encoding)]
        if tables.has_header(top, columns.is_header):
            return
        if tables.has_header(top, lines.is_climp_header):
            self.rows.format = "CLiMP"
            self.pairs = functools.partial(lines.read_climp, self.rows)
        elif self.paradigm == lines.CLIMP_BA:
            self.rows.format = "CLiMP"
            self.pairs = functools.partial(lines.read_climp_ba, path, encoding)
        elif any(lines.SLING_SEPARATOR in line for line in top):
            self.rows.format, self.order = "SLING", order or GOOD_FIRST
            self.pairs = functools.partial(lines.read_sling, path, encoding, self.order)
        elif lines.is_clams(top):
            self.rows.format = "CLAMS"
            self.pairs = functools.partial(lines.read_clams, path, encoding)
        elif files.extension(path) == ".txt":
            is_zorro = self.paradigm in ZORRO
            self.rows.format = "Zorro" if is_zorro else "alternating lines"
            self.order, self.order_is_assumed = order or BAD_FIRST, not (order or is_zorro)
            self.phenomenon = self.paradigm.rpartition("-")[0]
            self.pairs = functools.partial(lines.read_alternating, path, encoding, self.order)


def file_sources(
    names: Sequence[str], encoding: str, order: str | None, named_columns: Sequence[str]
) -> list[PairSource]:
    """A folder gives its own files or, if it has none, those of its sub-folders."""
    found: dict[Path, PairSource] = {}
    for name in names:
        top = local_path(name)
        nested = top.is_dir() and not any(map(_may_hold_pairs, top.iterdir()))
        for path in files.find_files(name, EXTENSIONS, recursive=nested):
            source = PairSource(path, encoding, order, named_columns)
            if nested and not source.phenomenon:
                source.phenomenon = path.relative_to(top).parts[0]
            found.setdefault(path.resolve(), source)
    for folder in filter(Path.is_dir, map(local_path, names)):
        unread = (path for path in sorted(folder.glob("*/*")) if path.resolve() not in found)
        if missed := next((p for p in unread if _holds_pairs(p, encoding, named_columns)), None):
            log.warning(
                "%s is not read, since %s has pairs of its own. To read it, add it to --data.",
                missed.parent,
                folder,
            )
    _tell_namesakes_apart({source.rows.path or path: source for path, source in found.items()})
    return list(found.values())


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
        by_stem[tables.group_key(files.stem(path))].append(path)
    for paths in by_stem.values():
        shared = os.path.commonpath([path.parent for path in paths])
        for path in paths:
            sources[path].paradigm = (path.parent.relative_to(shared) / files.stem(path)).as_posix()
