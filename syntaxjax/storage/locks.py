"""Keeping a second writer out of a folder."""

import contextlib
import logging
import os
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock

from syntaxjax.errors import UserError
from syntaxjax.storage.paths import is_remote, require_writable

log = logging.getLogger(__name__)

LOCK = ".lock"
_RENEWAL_SECONDS = 5.0
_MISSED_RENEWALS = 4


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
