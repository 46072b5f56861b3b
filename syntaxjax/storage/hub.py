"""Files of a Hugging Face repository, or of a folder laid out like one."""

from pathlib import Path

from syntaxjax.errors import UserError


def find_file(name: str, filename: str) -> Path | None:
    """The local path of `filename`, downloaded if need be; None if the model has no such file."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder / filename if (folder / filename).is_file() else None
    if folder.is_file():
        raise UserError(f"{name} is a file. Name the folder that holds the model.")

    from huggingface_hub import errors, hf_hub_download

    repository, _, revision = name.partition("@")
    try:
        return Path(hf_hub_download(repository, filename, revision=revision or None))
    except errors.LocalEntryNotFoundError:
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
