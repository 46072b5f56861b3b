"""Datasets and shards of format version 1, and those that have no `rules_version`.

Version 1 has no test part, and keeps no fine tags, features or brackets.

The first release also kept a treebank's tags and fused tokens as they were written, and had other
rules for markers, for unspaced and decomposed text, and for some tokenizers' files.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from syntaxjax.errors import UserError
from syntaxjax.storage.records import read_versioned

#: Of manifest.json, progress.json and shard.json.
FORMAT_VERSION = 2
#: Of how input becomes words and tokens.
RULES_VERSION = 2
_FIRST_RULES = 1
#: The columns that version 1 lacks, each with the entry of a word that has no such annotation.
_NEWER_COLUMNS = {"word_fine_tag": 0, "word_features": 0, "word_shared_brackets": -1}
_NEWER_COUNTS = {"sentences_with_brackets": 0, "words_with_fine_tags": 0, "words_with_features": 0}


def read_record(path: Path) -> Any:
    """A dataset's manifest or progress, or a shard's record, with all of today's fields."""
    record = read_versioned(path, FORMAT_VERSION)
    record.setdefault("rules_version", _FIRST_RULES)
    description = record.get("description", record)
    if "sources" in description:
        description.setdefault("rules_version", _FIRST_RULES)
        description.setdefault("read", {})
        for source in description["sources"]:
            source.setdefault("unspaced", False)
    if is_first_version(record) and "train" in record:
        for part in ("train", "dev"):
            record[part] = record.get(part, {}) | _NEWER_COUNTS
        record |= {"test": dict.fromkeys(record["train"], 0), "fine_tags": [""], "features": [""]}
    return record


def is_first_version(record: Mapping[str, object]) -> bool:
    return record["format_version"] == 1


def blank_columns(record: Mapping[str, object], words: int) -> dict[str, np.ndarray]:
    """What stands in for the columns that a dataset of this version has no files for."""
    blanks = _NEWER_COLUMNS if is_first_version(record) else {}
    return {name: np.broadcast_to(np.int16(blank), words) for name, blank in blanks.items()}


def upgrade_chunk(
    record: Mapping[str, object], arrays: dict[str, np.ndarray], facts: list[Any]
) -> None:
    """Of the shard that has this record. `facts` are the chunk's part, counts and labels.

    A shard of version 1 that was finished later has the newer columns in only some of its chunks,
    so all of them lose those.
    """
    if len(facts) == 2:  # its columns hold the labels themselves
        facts.append({})
        for name in ("word_tag", "word_relation"):
            labels, arrays[name] = np.unique(arrays[name], return_inverse=True)
            facts[2][name] = labels.tolist()
    if is_first_version(record):
        arrays |= blank_columns(record, len(arrays["word_head"]))
        facts[1] |= _NEWER_COUNTS
        facts[2] |= {"word_fine_tag": [""], "word_features": [""]}


def has_first_rules(record: Mapping[str, object]) -> bool:
    return record["rules_version"] == _FIRST_RULES


def refuse_unfinished(path: Path) -> None:
    """Chunks that were made by two sets of rules must not meet in one dataset."""
    if not path.is_file():
        return
    record = read_record(path)
    if has_first_rules(record) and "description" not in record:
        raise UserError(
            f"{path.parent} was begun by an earlier release, which read text by other rules, and "
            "cannot be resumed. Delete it, or name a new folder."
        )
