"""Data that a design makes for itself, in the study's folder."""

import dataclasses
import json
import logging
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import filelock

from syntaxjax.config.source_hash import source_hash
from syntaxjax.config.user_code import explained
from syntaxjax.errors import UserError, require_choice
from syntaxjax.storage import study_folder
from syntaxjax.storage.paths import is_remote, remove_folder
from syntaxjax.storage.records import digest_of, write_text
from syntaxjax.studies.design import DATA_FOLDER, Design

log = logging.getLogger(__name__)

_FOLDER = "{folder}"  # stands for the data's folder in what is stored, so that a study can move


def made_once(study: Path, make: Callable[[Path], Any], recipe: object = None) -> Any:
    """What `make(folder)` returns, as JSON holds it. It is called only if it has never finished.

    The folder is named after the `recipe`, or else the function's code and arguments, so data that
    was made otherwise is never taken for its own. Of several commands on one study, one makes it
    and the others wait.
    """
    if is_remote(study):
        raise UserError("A study that makes its own data needs a local --out.")
    if not (study / study_folder.RECORD).is_file():  # so that the folder is known as a study's
        study_folder.write_study(study, study_folder.Study())
    folder = study / DATA_FOLDER / digest_of(source_hash(recipe or make))[:8]
    record, in_json = folder.with_suffix(".json"), json.dumps(str(folder))[1:-1]
    folder.parent.mkdir(exist_ok=True)
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not (record.is_file() and folder.is_dir()):
            log.info("Making the study's data in %s.", folder)
            record.unlink(missing_ok=True)
            remove_folder(folder)  # what an interrupted call left
            folder.mkdir()
            with explained():
                returned = make(folder)
            write_text(record, json.dumps(returned, default=_path).replace(in_json, _FOLDER))
    return json.loads(record.read_text().replace(_FOLDER, in_json))


def _path(value: object) -> str:
    if not isinstance(value, os.PathLike):
        raise UserError(f"A study's data must return paths and text, not a {type(value).__name__}.")
    return os.fspath(value)


def with_own_data(design: Design, study: Path) -> Design:
    """With the keys that its `data` returns. Those that it sets itself, or the user does, win."""
    if not design.data or "data.path" in design.overrides:
        return design
    made = made_once(study, design.data)
    if not isinstance(made, dict) or not all(
        isinstance(value, Mapping) for key, value in made.items() if key in ("overrides", "files")
    ):
        raise UserError('A study\'s data must return keys, as {"overrides": {"data.path": PATH}}.')
    for key in made:
        require_choice("A key of a study's data", key, ("overrides", "pairs", "files", "search"))
    search = design.search
    if search and "search" in made:
        if list(made["search"]) != ["files"]:
            raise UserError('A study\'s data must give its search as {"files": {PROBE: PATH}}.')
        search = dataclasses.replace(search, files={**made["search"]["files"], **search.files})
    return dataclasses.replace(
        design,
        overrides={**made.get("overrides", {}), **design.overrides},
        pairs=made.get("pairs") if design.pairs is None else design.pairs,
        files={**made.get("files", {}), **design.files},
        search=search,
    )
