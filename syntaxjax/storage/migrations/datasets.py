"""Datasets and shards that have no `rules_version`.

The first release kept a treebank's tags and fused tokens as they were written, and had other
rules for markers, for unspaced and decomposed text, and for some tokenizers' files.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from syntaxjax.errors import UserError
from syntaxjax.storage.records import read_versioned

#: Of manifest.json, progress.json and shard.json.
FORMAT_VERSION = 1
#: Of how input becomes words and tokens.
RULES_VERSION = 2
_FIRST_RULES = 1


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
    return record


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
