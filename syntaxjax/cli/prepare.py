"""`syntaxjax prepare`."""

from typing import Any

import syntaxjax
from syntaxjax.cli.flags import COUNT, ENCODING_HELP, PATHS, SWITCH, Commands, add_command


def add_to(commands: Commands) -> None:
    summary = "Tokenize, tag and parse text into a dataset. Repeat the command to resume."
    add = add_command(commands, "prepare", summary, run).add_argument
    inputs = "files, folders or globs of text, JSON Lines, Parquet or CoNLL-U; or tfds:NAME"
    add("--input", dest="inputs", required=True, help=inputs, **PATHS)
    add("--out", required=True, metavar="DIR", help="a new folder, or gs://...")
    add("--dev", help="held-out text (default: 2%% of the input)", **PATHS)
    add("--vocab_size", help="of the tokenizer to train (default: 8192)", **COUNT)
    add("--lowercase", help="make the trained tokenizer fold case", **SWITCH)
    add("--byte_level", help="train byte-level BPE, and not SentencePiece", **SWITCH)
    add("--tokenizer", metavar="NAME_OR_DIR", help="use this one: Hugging Face, a dataset or a run")
    add(
        "--parser", metavar="NAME_OR_DIR", help="a spaCy pipeline; without one, text stays unparsed"
    )
    add("--workers", help="processes (default: one per core)", **COUNT)
    add("--encoding", help=ENCODING_HELP)
    add("--text_field", metavar="NAME", help="of JSON Lines, Parquet or TFDS (default: text)")
    add("--skip_bad", help="skip and count malformed CoNLL-U sentences", **SWITCH)
    add("--shard", metavar="I/N", help="do share I of N, from 0, for `syntaxjax merge` to join")


def run(**options: Any) -> dict[str, Any]:
    from syntaxjax.corpus.readers.files import FileName

    for key in options.keys() & {"inputs", "dev"}:
        options[key] = [FileName(name) for name in options[key]]
    made = syntaxjax.prepare(**options)
    if "shard" in options:
        return {"shard": options["shard"], "folder": options["out"], "chunks": made["chunks"]}
    return summary_of(made, options["out"])


def summary_of(manifest: dict[str, Any], out: str) -> dict[str, Any]:
    facts = {key: manifest[key] for key in ("vocab_size", "unigram_entropy", "synthetic")}
    facts["tree_schemes"] = list(manifest["tree_schemes"]) or "none"
    shown = ("sentences", "words", "tokens", "sentences_with_trees")
    parts = {part: {key: manifest[part][key] for key in shown} for part in ("train", "dev")}
    read = {"read": manifest["read"]} if "read" in manifest else {}  # release 0.1 stored none
    return {"dataset": out, **facts, **read, "parts": parts}
