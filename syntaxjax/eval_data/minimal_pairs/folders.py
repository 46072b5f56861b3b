"""Finding the files of minimal pairs that a path names."""

import collections
import os
import re
from collections.abc import Sequence
from pathlib import Path

from syntaxjax.corpus.readers import files
from syntaxjax.errors import UserError
from syntaxjax.eval_data.minimal_pairs.formats import (
    GOOD_FIRST,
    PairSource,
)
from syntaxjax.eval_data.tables import (
    TABLE_EXTENSIONS,
    group_key,
)
from syntaxjax.storage.paths import local_path

_EXTENSIONS = (*TABLE_EXTENSIONS, ".txt")
# A sub-folder whose name says that its pairs are set aside.
_SET_ASIDE = re.compile(
    r"^[._]|(?<![a-z])(old|raw|bak|backup|archived?|draft|unused|te?mp)s?(?![a-z])", re.IGNORECASE
)


def file_sources(
    names: Sequence[str], encoding: str, order: str | None, named_columns: Sequence[str]
) -> list[PairSource]:
    """A folder gives its own files or, if it has none, those of its sub-folders."""
    sources: dict[Path, PairSource] = {}
    for name in names:
        top = local_path(name)
        nested = top.is_dir() and not any(map(_may_hold_pairs, top.iterdir()))
        for path in files.find_files(name, _EXTENSIONS, recursive=nested):
            source = PairSource(path, encoding, order, named_columns)
            if nested and not source.phenomenon:
                source.phenomenon = path.relative_to(top).parts[0]
            sources.setdefault(path.resolve(), source)
    for folder in filter(Path.is_dir, map(local_path, names)):
        below = filter(_may_hold_pairs, sorted(folder.glob("*/*")))
        in_use = (path for path in below if not _SET_ASIDE.search(path.parent.name))
        unread = (path for path in in_use if path.resolve() not in sources)
        if missed := next((p for p in unread if _holds_pairs(p, encoding, named_columns)), None):
            raise UserError(
                f"{folder} has pairs of its own, and more in {missed.parent}. Name both folders to "
                "read both, or name the files that you mean."
            )
    _tell_namesakes_apart({source.rows.path or path: source for path, source in sources.items()})
    return list(sources.values())


def _may_hold_pairs(path: Path) -> bool:
    hidden = path.name.startswith((".", "~$")) or path.parent.name == ".ipynb_checkpoints"
    paperwork = files.stem(path).lower() in ("readme", "license", "licence", "copying", "changelog")
    return path.is_file() and files.extension(path) in _EXTENSIONS and not (hidden or paperwork)


def _holds_pairs(path: Path, encoding: str, named_columns: Sequence[str]) -> bool:
    try:
        return any(PairSource(path, encoding, GOOD_FIRST, named_columns).pairs())
    except UserError:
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
