"""Where a user's path leads: to a local disk, or into a bucket."""

import os
from pathlib import Path

from syntaxjax.errors import UserError
from syntaxjax.storage.buckets import bucket_path, is_remote

PathLike = str | os.PathLike[str]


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
