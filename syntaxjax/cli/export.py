"""`syntaxjax export`."""

from collections.abc import Sequence
from typing import Any

import syntaxjax
from syntaxjax.cli.flags import COMPONENTS, SWITCH, Commands, add_command


def add_to(commands: Commands) -> None:
    summary = "Write a model as a folder that Hugging Face transformers loads."
    add = add_command(commands, "export", summary, run).add_argument
    add("--model", required=True, help="a run, or RUN/checkpoints/STEP")
    add("--out", required=True, metavar="DIR", help="a new folder")
    add("--all_checkpoints", help="write each checkpoint, to DIR/step_N", **SWITCH)
    add("--by_words", help="write those of checkpoint.words, to DIR/chck_1M and so on", **SWITCH)
    add(
        "--as",
        dest="head",
        choices=("masked", "causal"),
        help="for a hybrid model, the kind of class to write (default: masked)",
    )
    add("--components", **COMPONENTS)


def run(model: str, components: Sequence[str] = (), **options: Any) -> dict[str, Any]:
    folders = syntaxjax.export(syntaxjax.load_model(model, components=components), **options)
    return {"exported": [{"folder": str(folder)} for folder in folders]}
