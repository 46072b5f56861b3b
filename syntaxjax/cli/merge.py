"""`syntaxjax merge`."""

from typing import Any

import syntaxjax
from syntaxjax.cli.flags import PATHS, Commands, add_command
from syntaxjax.cli.prepare import summary_of


def add_to(commands: Commands) -> None:
    summary = "Join the shards of `prepare --shard` into one dataset."
    add = add_command(commands, "merge", summary, run).add_argument
    add("--input", dest="shards", required=True, help="every shard's folder", **PATHS)
    add("--out", required=True, metavar="DIR", help="a new folder, or gs://...")


def run(shards: list[str], out: str) -> dict[str, Any]:
    return summary_of(syntaxjax.merge_shards(shards, out), out)
