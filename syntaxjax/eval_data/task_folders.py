"""Finding the file of each split in a task's folder."""

import re
from collections.abc import Collection
from pathlib import Path

from syntaxjax.corpus.readers import files, frames
from syntaxjax.errors import UserError

# How the Hugging Face Hub ends the name of a split that is one file.
_ONLY_SHARD = "(-00000-of-00001(-[0-9a-f]+)?)?"


def split_files(folder: Path, extensions: Collection[str], *patterns: str) -> list[Path]:
    """The files whose names match the first of `patterns` that any name matches."""
    tables = [path for path in sorted(folder.iterdir()) if files.extension(path) in extensions]
    for pattern in patterns:
        stem = re.compile(f"({pattern}){_ONLY_SHARD}", re.IGNORECASE)
        if paths := [path for path in tables if stem.fullmatch(files.stem(path))]:
            # Parquet beside text is a converted copy.
            text = [path for path in paths if files.extension(path) != frames.PARQUET_EXTENSION]
            return text or paths
    return []


def split_file(folder: Path, extensions: Collection[str], *patterns: str) -> Path:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a task's folder. With a single file, add --test.")
    paths = split_files(folder, extensions, *patterns)
    if len(paths) > 1:
        raise UserError(f"{folder} has both {paths[0].name} and {paths[1].name}. Name a file.")
    if not paths:
        split = patterns[-1].partition("|")[0]
        raise UserError(f"{folder} has no {split} file ({', '.join(extensions)}).")
    return paths[0]


def held_out_file(folder: Path, extensions: Collection[str]) -> Path:
    """The generalisation set, if there is one, and otherwise the test set."""
    train = split_file(folder, extensions, "train")
    if files.extension(train) != ".json" and not split_files(folder, [".json"], "gen|test"):
        # COGS keeps notes on its generalisation set beside it, in JSON.
        extensions = [name for name in extensions if name != ".json"]
    return split_file(folder, extensions, "gen", r"(.*_)?gen(_.*)?", "test")


def sub_folder(path: Path, wanted: str, known: Collection[str], task: str) -> Path:
    """`wanted` inside `path`, or else `path`, unless that belongs to others of the `known`."""
    inside = {child.name.lower(): child for child in path.glob("*")}
    path = inside.get(wanted, path)
    if path.name.lower() != wanted and {path.name.lower(), *inside} & set(known):
        raise UserError(f"{task} needs the folder {wanted.upper()}, and {path} is not it.")
    return path
