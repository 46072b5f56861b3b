"""`syntaxjax export`."""

from typing import Any

import syntaxjax
from syntaxjax.cli.flags import SWITCH, Commands, add_command


def add_to(commands: Commands) -> None:
    summary = "Write a model as a folder that Hugging Face transformers loads."
    add = add_command(commands, "export", summary, run).add_argument
    add("--model", required=True, help="a run, or RUN/checkpoints/STEP")
    add("--out", required=True, metavar="DIR", help="a new folder")
    add("--all_checkpoints", help="write each checkpoint, to DIR/step_N", **SWITCH)
    add("--by_words", help="write those of checkpoint.words, to DIR/chck_1M and so on", **SWITCH)


def run(**options: Any) -> dict[str, Any]:
    return {"exported": [{"folder": str(folder)} for folder in syntaxjax.export(**options)]}
