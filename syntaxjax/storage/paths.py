"""Paths and folders, on a local disk or in a bucket of Google Cloud Storage."""

import contextlib
import functools
import os
import re
import shutil
import tempfile
import textwrap
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from syntaxjax.errors import UserError

PathLike = str | os.PathLike[str]
_PREFIX = "gs://"
_NAME = r"""[^/\s"'`,]"""
#: Of two names or more. A folder may have capitalised words, as `My Drive` has.
_ABSOLUTE_PATH = re.compile(rf"(?<![\w/.~)\]-])(/{_NAME}*{_NAME}(?<![.:;])( [A-Z]\w*)*)+/{_NAME}*")


def local_path(path: PathLike) -> Path:
    """An absolute path. A URL is refused: `Path` would turn it into a local folder `gs:`."""
    if "://" in str(path):
        raise UserError(
            f"{path} must be local here. A bucket holds only datasets, runs and studies."
        )
    return Path(path).expanduser().absolute()


def location(path: PathLike) -> Path:
    """Of a dataset or a run: an absolute local path, or one in a bucket."""
    if "://" in str(path) and not is_remote(path):
        raise UserError(f"{path} is neither a local folder nor a gs:// path.")
    return bucket_path(str(path)) if is_remote(path) else local_path(path)


def without_folders(text: str) -> str:
    """For what is shared: each absolute path in the text is cut to its last name.

    A seed or a checkpoint keeps the name of its run or arm, as in `plain/seed_0/checkpoints/300`.
    """

    def shortened(path: re.Match[str]) -> str:
        parts, kept = path[0].split("/")[1:], 1
        while kept < len(parts) and re.match(r"(seed_)?\d+\b|checkpoints\b|$", parts[-kept]):
            kept += 1
        return "/".join(parts[-kept:])

    home = f"{Path.home()}/"  # a user's name may have a space
    return _ABSOLUTE_PATH.sub(shortened, text.replace(home, home.replace(" ", "_")))


def is_remote(path: object) -> bool:
    return str(path).startswith(_PREFIX)


def bucket_path(url: str) -> Path:
    """An `etils.epath.Path`, which has the methods of `Path` that we use."""
    import fsspec
    from etils import epath

    # Other hosts and TensorStore write behind this client's back.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    _require_bucket(_PREFIX + url.removeprefix(_PREFIX).partition("/")[0])
    return cast(Path, epath.Path(url))


@functools.cache
def _require_bucket(bucket: str) -> None:
    from etils import epath

    try:
        list(epath.Path(bucket).iterdir())
    except Exception as error:  # each client library has errors of its own
        raise UserError(
            f"{bucket} cannot be listed ({type(error).__name__}: {str(error)[:200]}). Check its "
            "name, and run: gcloud auth application-default login"
        ) from None


def require_writable(folder: Path) -> None:
    """Before the work, and not when its first result is saved."""
    witness = folder / f".{uuid.uuid4().hex}.partial"
    try:
        witness.write_text("")
        witness.unlink()
    except Exception as error:  # each client library has errors of its own
        cause = textwrap.shorten(f"{type(error).__name__}: {error}", 200)
        raise UserError(
            f"{folder} cannot be written ({cause}). Your "
            "account needs the role Storage Object User. A Compute Engine VM also needs the scope "
            "storage-rw or cloud-platform: by default it may only read."
        ) from None


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "syntaxjax" / name


def copy_folder(source: Path, target: Path, last: str = "") -> None:
    """`last` names the file whose presence says that the folder is whole."""
    for entry in sorted(source.iterdir(), key=lambda entry: entry.name == last):
        if entry.name in ("", source.name) and not entry.exists():
            continue  # a bucket lists a folder's placeholder as an entry
        if entry.is_dir():
            copy_folder(entry, target / entry.name, last)
        elif not entry.name.startswith("."):
            target.mkdir(parents=True, exist_ok=True)
            with entry.open("rb") as reader, (target / entry.name).open("wb") as writer:
                writer.write(b"")  # with TensorFlow installed, a file is only made by a write
                shutil.copyfileobj(reader, writer, 1 << 24)


def remove_folder(folder: Path) -> None:
    if folder.exists():
        cast(Any, folder).rmtree() if is_remote(folder) else shutil.rmtree(folder)


@contextlib.contextmanager
def downloaded(folder: Path) -> Iterator[Path]:
    """A local copy, for libraries that read only local files."""
    with tempfile.TemporaryDirectory() as scratch:
        copy_folder(folder, Path(scratch))
        yield Path(scratch)


@contextlib.contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A local folder to write in, whose files end up in `folder`."""
    if not is_remote(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(scratch)
        copy_folder(Path(scratch), folder)
