"""Files of a Hugging Face repository, or of a folder laid out like one."""

import contextlib
from pathlib import Path
from typing import Any

from syntaxjax.errors import UserError
from syntaxjax.storage.records import read_json


def name_and_revision(name: str) -> tuple[str, str | None]:
    """`NAME@REVISION` picks a branch, unless it is a folder's name."""
    if (folder := Path(name).expanduser()).is_dir():
        return str(folder), None
    repository, _, revision = name.partition("@")
    return repository, revision or None


def fetch_files(name: str, filenames: list[str]) -> None:
    """Puts those files that the model has in the cache.

    Without a connection this leaves the cache as it is, where asking for each absent file would
    retry for minutes.
    """
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    repository, revision = name_and_revision(name)
    if not Path(repository).is_dir():
        unreachable = (errors.LocalEntryNotFoundError, errors.HfHubHTTPError)
        with contextlib.suppress(*unreachable), disable_progress_bars():
            snapshot_download(repository, revision=revision, allow_patterns=filenames)


def read_optional_json(name: str, filename: str) -> dict[str, Any]:
    """Empty if the model has no such file."""
    file = find_file(name, filename)
    return read_json(file) if file else {}


def find_file(name: str, filename: str) -> Path | None:
    """The local path of `filename`, downloaded if need be; None if the model has no such file."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder / filename if (folder / filename).is_file() else None
    if folder.is_file():
        raise UserError(f"{name} is a file. Name the folder that holds the model.")

    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    repository, revision = name_and_revision(name)
    try:
        return Path(hf_hub_download(repository, filename, revision=revision))
    except errors.LocalEntryNotFoundError:
        if try_to_load_from_cache(repository, filename, revision=revision):
            return None  # the cache knows it to be absent: a file would have been found
        if isinstance(try_to_load_from_cache(repository, "config.json", revision=revision), str):
            raise UserError(
                f"{name} is in the cache, but the cache cannot say whether it has a {filename}. "
                "Open the model once with a connection, or name a folder that holds it."
            ) from None
        raise UserError(
            f"{name} is not a folder here, and huggingface.co did not serve it: there is no "
            "connection, or access is refused. Check the name and the network."
        ) from None
    except errors.EntryNotFoundError:
        return None
    except errors.HFValidationError:
        raise UserError(f"{name}: no such folder.") from None
    except errors.HfHubHTTPError as error:
        raise UserError(
            f"{name} is not a folder here, nor a model that huggingface.co lets us read "
            f"(HTTP {error.response.status_code}). Check the name; for a private model, set "
            "HF_TOKEN."
        ) from None
