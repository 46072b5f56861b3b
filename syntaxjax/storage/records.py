"""Versioned JSON and JSON Lines files, written so that an interruption damages none."""

import hashlib
import json
import math
import os
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from syntaxjax.errors import UserError
from syntaxjax.storage.paths import is_remote

#: Ends the name of a file or folder that is still being written.
PARTIAL = ".partial"


def write_bytes(path: Path, content: bytes) -> None:
    """Replaces the file in one step, so that an interruption leaves the old or the new one."""
    if is_remote(path):
        path.write_bytes(content)
        return
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")  # one for each writer
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)  # it is left if the disk is full


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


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
    if is_remote(path):  # an object cannot be appended to
        write_records(path, [*read_records(path), record])
        return
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(plain(record)) + "\n")


def write_records(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    write_text(path, "".join(json.dumps(plain(record)) + "\n" for record in records))


def read_records(path: Path) -> list[dict[str, Any]]:
    """What `append_record` wrote, less a last line that an interruption left unfinished."""
    lines = path.read_bytes().split(b"\n")[:-1] if path.is_file() else []
    records = []
    for number, line in enumerate(lines, start=1):
        try:
            record = json.loads(line) if line.strip() else {}
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            start = line[:60].decode(errors="replace")
            raise UserError(f"{path} has a damaged line, number {number}: {start!r}. Remove it.")
        records += [record] if record else []
    return records


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes().decode("utf-8-sig"))
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}.") from None
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be read as JSON.") from None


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


def digest_of(content: Any) -> str:
    text = json.dumps(plain(content), sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]
