"""Claiming and locking an output folder, so that no command writes over other files."""

import contextlib
import logging
import os
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from syntaxjax.errors import UserError
from syntaxjax.storage.paths import is_remote, remove_folder, require_writable
from syntaxjax.storage.records import PARTIAL, plain, read_versioned, write_json

log = logging.getLogger(__name__)
LOCK = ".lock"
_RENEWAL_SECONDS = 5.0
_MISSED_RENEWALS = 4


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


class Busy(UserError):
    """Another process holds the folder."""


@contextlib.contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Creates `folder` and keeps other writers out. The lock ends with the process."""
    busy = Busy(f"Another process is writing to {folder}. Wait, or stop it.")
    with contextlib.ExitStack() as held:
        if is_remote(folder):
            held.enter_context(_lease(folder / LOCK, busy))
        else:
            folder.mkdir(parents=True, exist_ok=True)
            try:
                held.enter_context(filelock.FileLock(folder / LOCK, blocking=False))
            except filelock.Timeout:
                raise busy from None
        yield


@contextlib.contextmanager
def _lease(file: Path, busy: UserError) -> Iterator[None]:
    """A bucket has no locks. The holder keeps rewriting an object; one that stays still is free."""

    def content() -> str:
        try:
            return file.read_text()
        except FileNotFoundError:
            return ""

    def require_still(seen: str, seconds: int) -> None:
        for _ in range(seconds):
            time.sleep(1)
            if content() not in (seen, ""):
                raise busy

    require_writable(file.parent)
    if seen := content():
        log.info("%s is locked. Waiting to see whether its writer is alive.", file.parent)
        require_still(seen, round(_MISSED_RENEWALS * _RENEWAL_SECONDS))
    owner, released = uuid.uuid4().hex, threading.Event()
    file.write_text(owner)
    require_still(owner, 2)  # of two that start together, the later write wins

    def renew() -> None:
        while not released.wait(_RENEWAL_SECONDS):
            try:
                if not (content() or owner).startswith(owner):
                    log.error("Another process has taken over %s, so this one ends.", file.parent)
                    os._exit(1)  # an orderly end would save over the other's work
                file.write_text(f"{owner} {time.monotonic()}")
            except Exception as error:  # a passing fault must not end the renewals
                log.warning("%s could not be renewed: %s", file, error)

    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        yield
    finally:
        released.set()
        renewer.join()
        file.unlink(missing_ok=True)
