"""The commands that work on text and trees, such as `prepare`."""

from typing import TYPE_CHECKING, Any, cast

import syntaxjax
from syntaxjax.cli.flags import Form, Parser, flags_of, set_command
from syntaxjax.cli.tables import Json, Printable, render

if TYPE_CHECKING:
    from syntaxjax.corpus.datasets.manifest import Manifest, ShardRecord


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
        chunks = cast("ShardRecord", record)["chunks"]
        return {"shard": options["shard"], "folder": out, "chunks": chunks}
    return _summary(cast("Manifest", record), out)


def merge(parser: Parser) -> None:
    """Join the shards of `prepare --shard` into one dataset."""
    flags = flags_of(syntaxjax.merge_shards)
    flags["shards"].name = "input"
    set_command(parser, _merge, flags.values())


def _merge(shards: list[str], out: str) -> Printable:
    return _summary(syntaxjax.merge_shards(shards, out), out)


def _summary(manifest: "Manifest", out: str) -> Printable:
    counts = ["sentences", "words", "tokens", "sentences_with_trees"]
    parts: dict[str, Any] = {"train": manifest["train"], "dev": manifest["dev"]}
    if manifest["test"]["sentences"]:
        parts["test"] = manifest["test"]
    if any(part["sentences_with_brackets"] for part in parts.values()):
        counts.append("sentences_with_brackets")
    return {
        "dataset": out,
        "vocab_size": manifest["vocab_size"],
        "unigram_entropy": manifest["unigram_entropy"],
        "synthetic": manifest["synthetic"],
        "tree_schemes": manifest["tree_schemes"] or "none",
        "read": cast(Json, manifest["read"]),
        **manifest["repairs"],
        "parts": {name: {key: part[key] for key in counts} for name, part in parts.items()},
    }


def derive(parser: Parser) -> None:
    """Make a dataset from another: filter its sentences, match a size, or reorder its words."""
    flags = flags_of(syntaxjax.derive)
    flags["remove"].form = flags["keep"].form = Form(metavar="FILTER")
    set_command(parser, syntaxjax.derive, flags.values(), _render_derived)


def _render_derived(result: dict[str, Any]) -> str:
    counts = {key: value for key, value in result.items() if key not in ("description", "examples")}
    examples = [{"sentence": text} for text in result["examples"]]
    return render(counts | ({"examples": examples} if examples else {}))


def testbed(parser: Parser) -> None:
    """Generate text that fits both a linear and a hierarchical rule, with trees and tests."""
    flags = flags_of(syntaxjax.testbed)
    flags["inputs"].name = "input"
    set_command(parser, syntaxjax.testbed, flags.values())


def transform(parser: Parser) -> None:
    """Rewrite sentences by rules over their trees, as STEP does: one line for each."""
    flags = flags_of(syntaxjax.transform)
    set_command(parser, _transform, flags.values(), lambda result: "\n".join(result["sentences"]))


def _transform(**options: Any) -> Printable:
    return {"sentences": syntaxjax.transform(**options)}
