"""What datasets, runs and exports share: output folders, locks and versioned JSON."""

import contextlib
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from syntaxjax.errors import UserError

PathLike = str | os.PathLike[str]
_LOCK = ".lock"


def local_path(path: PathLike) -> Path:
    """An absolute path. A URL is refused: `Path` would turn it into a local folder `gs:`."""
    if "://" in str(path):
        raise UserError(f"{path} is a remote path. Mount the bucket, or use a local folder.")
    return Path(path).expanduser().absolute()


def require_empty(folder: Path) -> None:
    if folder.is_file() or any(entry.name != _LOCK for entry in folder.glob("*")):
        raise UserError(f"{folder} is not empty, and is left as it is. Name a new folder.")


@contextlib.contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Creates `folder` and keeps other writers out. The lock ends with the process."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / _LOCK, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"Another process is writing to {folder}. Wait, or stop it.") from None
    try:
        yield
    finally:
        lock.release()


def write_text(path: Path, text: str) -> None:
    """Replaces the file in one step, so that an interruption leaves the old or the new one."""
    partial = path.with_name(path.name + ".partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def plain(content: Any) -> Any:
    """Python's own types in place of NumPy's, and None for what is not finite, as JSON needs."""
    if isinstance(content, Mapping):
        return {key: plain(value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return [plain(value) for value in content]
    if hasattr(content, "tolist"):
        return plain(content.tolist())
    return None if isinstance(content, float) and not math.isfinite(content) else content


def write_json(path: Path, content: Any) -> None:
    write_text(path, json.dumps(plain(content), indent=2) + "\n")


def append_record(path: Path, record: Mapping[str, Any]) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(plain(record)) + "\n")


def write_records(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    write_text(path, "".join(json.dumps(plain(record)) + "\n" for record in records))


def read_records(path: Path) -> list[dict[str, Any]]:
    """What `append_record` wrote, less a last line that an interruption left unfinished."""
    lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.is_file() else []
    try:
        return [json.loads(line) for line in lines if line.strip()]
    except json.JSONDecodeError as error:
        raise UserError(f"{path} has a damaged line: {error.doc[:60]!r}. Remove it.") from None


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None


def read_versioned(path: Path, newest_version: int) -> dict[str, Any]:
    content = read_json(path)
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise UserError(f"{path} has no format_version, so syntaxjax did not write it.")
    if version > newest_version:
        raise UserError(
            f"{path} has format version {version}, and this syntaxjax reads up to "
            f"{newest_version}. Upgrade syntaxjax."
        )
    return content
