"""Files of a Hugging Face repository, or of a folder laid out like one."""

import functools
from pathlib import Path

from syntaxjax.errors import UserError


def find_file(name: str, filename: str) -> Path | None:
    """The local path of `filename`, downloaded if need be; None if the model has no such file."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder / filename if (folder / filename).is_file() else None
    if folder.is_file():
        raise UserError(f"{name} is a file. Name the folder that holds the model.")

    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    repository, _, revision = name.partition("@")
    try:
        return Path(hf_hub_download(repository, filename, revision=revision or None))
    except errors.LocalEntryNotFoundError:
        cached = functools.partial(try_to_load_from_cache, repository, revision=revision or None)
        if cached(
            filename
        ):  # not as a file, or it would have been found, but as known to be absent
            return None
        if isinstance(cached("config.json"), str):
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
