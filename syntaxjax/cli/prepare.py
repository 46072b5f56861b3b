"""The commands that work on text and trees: `parser`, `prepare`, `merge` and `transform`."""

from collections.abc import Mapping
from typing import Any

import syntaxjax
from syntaxjax.cli.flags import Parser, set_command
from syntaxjax.cli.signatures import flags_of
from syntaxjax.cli.tables import Printable


def train_parser(parser: Parser) -> None:
    """Train a spaCy tagger, lemmatiser and parser on a treebank, for `prepare --parser`."""
    set_command(parser, syntaxjax.train_parser, flags_of(syntaxjax.train_parser).values())


def prepare(parser: Parser) -> None:
    """Tokenize, tag and parse text into a dataset. Repeat the command to resume."""
    flags = flags_of(syntaxjax.prepare)
    flags["inputs"].name = "input"
    set_command(parser, _prepare, flags.values())


def _prepare(out: str, **options: Any) -> Printable:
    record = syntaxjax.prepare(out=out, **options)
    if "shard" in options:
        return {"shard": options["shard"], "folder": out, "chunks": record["chunks"]}
    return _summary(record, out)


def merge(parser: Parser) -> None:
    """Join the shards of `prepare --shard` into one dataset."""
    flags = flags_of(syntaxjax.merge_shards)
    flags["shards"].name = "input"
    set_command(parser, _merge, flags.values())


def _merge(shards: list[str], out: str) -> Printable:
    return _summary(syntaxjax.merge_shards(shards, out), out)


def _summary(manifest: Mapping[str, Any], out: str) -> Printable:
    facts = {key: manifest[key] for key in ("vocab_size", "unigram_entropy", "synthetic")}
    facts["tree_schemes"] = list(manifest["tree_schemes"]) or "none"
    shown = ("sentences", "words", "tokens", "sentences_with_trees")
    parts = {part: {key: manifest[part][key] for key in shown} for part in ("train", "dev")}
    read = {"read": manifest["read"]} if "read" in manifest else {}  # release 0.1 stored none
    return {"dataset": out, **facts, **read, "parts": parts}


def transform(parser: Parser) -> None:
    """Rewrite sentences by rules over their trees, as STEP does: one line for each."""
    flags = flags_of(syntaxjax.transform)
    set_command(parser, _transform, flags.values(), lambda result: "\n".join(result["sentences"]))


def _transform(**options: Any) -> Printable:
    return {"sentences": syntaxjax.transform(**options)}
