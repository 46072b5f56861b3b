"""The one way to claim an output folder, so that no command writes over other files."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from syntaxjax.errors import UserError
from syntaxjax.storage.locks import LOCK
from syntaxjax.storage.paths import is_remote, remove_folder, require_writable
from syntaxjax.storage.records import PARTIAL, plain, read_versioned, write_json


def claim(
    folder: Path,
    mark: str = "",
    record: Mapping[str, Any] | None = None,
    *,
    same: Sequence[str] = (),
    conflict: str = "",
) -> dict[str, Any]:
    """Refuses a folder unless it is new, is empty, or holds earlier work of the same job.

    Args:
        folder: Where the job will write.
        mark: The file by which a folder of this kind is known. Without `record`, it may be a
            pattern. Without a mark, only a new or empty folder will do.
        record: What to write to `mark` in a new folder. It has the newest `format_version`.
        same: The keys of `record` in which the stored record must agree with it.
        conflict: What to say if it does not. By default the message names the key.

    Returns:
        The stored record, or `record` itself if the folder was new.
    """
    wanted = plain(record or {})
    if is_remote(folder):
        require_writable(folder)
    if _is_empty(folder):
        if wanted:
            folder.mkdir(parents=True, exist_ok=True)
            write_json(folder / mark, wanted)
        return wanted
    if not mark or folder.is_file() or not any(folder.glob(mark)):
        raise UserError(f"{folder} is not empty, and is left as it is. Name a new folder.")
    if not wanted:
        return {}
    stored = read_versioned(folder / mark, wanted["format_version"])
    if changed := [key for key in same if stored.get(key) != wanted[key]]:
        cause = conflict or f"was made with another {changed[0]}. Name a new folder."
        raise UserError(f"{folder} {cause}")
    return stored


@contextlib.contextmanager
def whole_or_nothing(folder: Path) -> Iterator[Path]:
    """A path at which to make a folder. It becomes `folder` once everything is written."""
    claim(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(PARTIAL, f".{folder.name}.", folder.parent) as scratch:
        unfinished = Path(scratch) / "folder"
        yield unfinished
        remove_folder(folder)  # at most a lock and interrupted writes
        unfinished.replace(folder)


def _is_empty(folder: Path) -> bool:
    """A lock does not count, nor does a file whose writing was interrupted."""
    names = (entry.name for entry in folder.glob("*") if entry != folder)
    return not folder.is_file() and all(name == LOCK or name.endswith(PARTIAL) for name in names)
