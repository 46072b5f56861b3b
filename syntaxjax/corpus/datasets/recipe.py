"""What identifies a dataset, and what becomes of one that release 0.1 began.

That release read some input by other rules. Its folders are known by a recipe of the literal
text. Where today's rules change nothing, the two recipes are the same, and the work goes on.
"""

import hashlib
import json
import logging
from pathlib import Path
from typing import Any

from syntaxjax.corpus.datasets.dataset import MANIFEST, PARTS, PROGRESS, RULES_VERSION, SHARD
from syntaxjax.corpus.datasets.split import SplitInput
from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer, load_tokenizer
from syntaxjax.storage.buckets import remove_folder
from syntaxjax.storage.locks import exclusive
from syntaxjax.storage.records import read_json

log = logging.getLogger(__name__)

_OTHER_RULES = (
    "an earlier release, which read this input by other rules (for tags, fused words, speakers, "
    "titles, unspaced or decomposed text, or the tokenizer's files)"
)


def settle_recipe(
    folder: Path,
    text: SplitInput,
    tokenizer: Tokenizer | tuple[Any, ...],
    pipeline: dict[str, Any] | None,
    shard: tuple[int, int] | None,
) -> str:
    """The recipe under which to fill `folder`. Chunks made there under other rules are removed.

    `tokenizer` is the given one, or the settings of the one to train.
    """
    given = tokenizer if isinstance(tokenizer, Tokenizer) else None
    vocabulary = given.fingerprint if given else tokenizer
    sources = [[source.part, source.sha256] for source in text.sources]
    rules = _rules_in_effect(text, pipeline is not None)
    recipe = _digest([vocabulary, pipeline, *sources, *rules])

    marks = [SHARD] if shard else [MANIFEST, PROGRESS]
    mark = next((folder / name for name in marks if (folder / name).is_file()), None)
    record = read_json(mark) if mark else None
    if mark is None or not isinstance(record, dict) or record.get("rules_version") == RULES_VERSION:
        return recipe
    if record.get("recipe") == recipe or (shard and record.get("shard") != list(shard)):
        return recipe
    vocabularies = [vocabulary]
    if given and (folder / "tokenizer" / "tokenizer_config.json").is_file():
        stored = load_tokenizer(str(folder))
        if stored.has_pieces_of(given):
            vocabularies.append(stored.fingerprint)
    if record.get("recipe") not in [
        _digest([each, pipeline, *text.literal_hashes]) for each in vocabularies
    ]:
        return recipe  # of another command, so the folder will be refused
    if mark.name == MANIFEST:
        log.warning("%s was prepared by %s. To correct it, name a new --out.", folder, _OTHER_RULES)
        return record["recipe"]
    log.warning("%s was begun by %s. Starting again.", folder, _OTHER_RULES)
    with exclusive(folder):
        for name in (*PARTS, "chunks", "tokenizer"):
            remove_folder(folder / name)
        for name in ("token_counts.npy", "pos_counts.npy", mark.name):
            (folder / name).unlink(missing_ok=True)
    return recipe


def _rules_in_effect(text: SplitInput, is_parsed: bool) -> list[str]:
    """Those that change this input after it is read, so that its hashes do not show them."""
    rules = ["unspaced"] if any(source.unspaced for source in text.sources) else []
    if is_parsed:
        counts = text.reading.counts
        rules += [
            name for name in ("lines_with_markers", "decomposed_raw_passages") if counts[name]
        ]
    return rules


def _digest(options: list[Any]) -> str:
    return hashlib.sha256(json.dumps(options).encode()).hexdigest()
