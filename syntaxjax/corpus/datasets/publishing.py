"""Making a folder a finished dataset, on a disk or in a bucket."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from syntaxjax.corpus.datasets.dataset import FORMAT_VERSION, MANIFEST, PROGRESS, RULES_VERSION
from syntaxjax.corpus.datasets.writer import OTHER_RECIPE, DatasetWriter
from syntaxjax.corpus.sentence import tree_scheme
from syntaxjax.corpus.tokenizers.tokenizer import load_tokenizer
from syntaxjax.errors import UserError
from syntaxjax.storage.buckets import cache_folder, copy_folder, is_remote, remove_folder
from syntaxjax.storage.folders import claim
from syntaxjax.storage.locks import exclusive
from syntaxjax.storage.records import read_versioned

log = logging.getLogger(__name__)

#: Writes the tokenizer and the missing chunks in a local folder, and describes their sources.
Fill = Callable[[DatasetWriter, Path], dict[str, Any]]


def write_dataset(folder: Path, recipe: str, fill: Fill) -> dict[str, Any]:
    """The manifest of the dataset that `recipe` identifies, which is made unless it is there."""
    if (folder / MANIFEST).is_file():
        manifest = read_versioned(folder / MANIFEST, FORMAT_VERSION)
        if manifest["recipe"] != recipe:
            raise UserError(f"{folder} already holds another dataset. Name a new folder.")
        log.info("%s is already prepared.", folder)
        return manifest
    with exclusive(folder):
        if is_remote(folder):
            return _upload(folder, recipe, fill)
        writer = DatasetWriter(folder, recipe)
        description = _with_schemes(fill(writer, folder), writer.source_relations)
        manifest = writer.finish(load_tokenizer(folder).size, description)
    _report(manifest)
    return manifest


def _upload(folder: Path, recipe: str, fill: Fill) -> dict[str, Any]:
    """Columns are appended to, so they are made on this machine's disk, where they also resume."""
    record = {"format_version": FORMAT_VERSION, "rules_version": RULES_VERSION, "recipe": recipe}
    claim(folder, PROGRESS, record, same=["recipe"], conflict=OTHER_RECIPE)
    local = cache_folder("preparing") / recipe[:24]
    manifest = write_dataset(local, recipe, fill)
    copy_folder(local, folder, last=MANIFEST)
    (folder / PROGRESS).unlink()
    remove_folder(local)
    return manifest


def _with_schemes(description: dict[str, Any], seen: dict[int, list[str]]) -> dict[str, Any]:
    """Adds each source's kind of tree, which is known once all its relations are `seen`."""
    pipeline, sources = description["parser"], []
    for index, source in enumerate(description["sources"]):
        relations = seen.get(index)
        if relations and pipeline and source["raw_passages"]:
            relations = pipeline["relations"]  # a short text may use none that tell
        sources.append(source | {"tree_scheme": tree_scheme(relations) if relations else None})
    return description | {
        "tree_schemes": sorted({source["tree_scheme"] for source in sources} - {None}),
        "parser": pipeline and {key: pipeline[key] for key in pipeline if key != "relations"},
        "sources": sources,
    }


def _report(manifest: dict[str, Any]) -> None:
    train = manifest["train"]
    if len(manifest["tree_schemes"]) > 1:
        log.warning(
            "The trees mix the schemes %s, which choose different heads: ClearNLP hangs a noun "
            "on its preposition, UD the reverse. The attention penalty and UAS will see both.",
            " and ".join(manifest["tree_schemes"]),
        )
    if not manifest["parser"] and any(source["raw_passages"] for source in manifest["sources"]):
        log.info("Raw text was left unparsed. The syntactic losses need --parser en_core_web_sm.")
    if train["arcs_without_pieces"]:
        log.info(
            "%d of %d arcs are left out of the attention penalty: one of their words is not "
            "written, or shares its only piece with a neighbour.",
            train["arcs_without_pieces"],
            train["arcs"] + train["arcs_without_pieces"],
        )
    if train["unknown_tokens"]:
        log.warning("%d tokens are the tokenizer's unknown token.", train["unknown_tokens"])
