"""What the commands' parsers share. A flag that is not given keeps the library's default."""

import argparse
from collections.abc import Callable
from typing import Any, NoReturn

import syntaxjax
from syntaxjax.corpus.readers.files import FileName
from syntaxjax.errors import UserError

Commands = argparse._SubParsersAction

PATHS: dict[str, Any] = {"action": "extend", "nargs": "+", "metavar": "PATH", "type": FileName}
MODELS: dict[str, Any] = {"action": "extend", "nargs": "+", "metavar": "MODEL"}
COUNT: dict[str, Any] = {"type": int, "metavar": "N"}
SWITCH: dict[str, Any] = {"action": "store_true"}
MODEL_HELP = "a run, RUN/checkpoints/STEP, or a Hugging Face name or folder"
COMPONENTS: dict[str, Any] = {
    "action": "append",
    "metavar": "FILE",
    "help": "a Python file, or an import path, with components of your own; it is executed",
}
PROBE_FILES: dict[str, Any] = {
    "action": "append",
    "metavar": "PROBE=PATH",
    "help": "run a probe that reads its own files: syntaxgym, reading_times or babylm",
}
ENCODING_HELP = "of the input files (default: utf-8)"


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)

    def error(self, message: str) -> NoReturn:
        if message.startswith("argument PROBE: invalid choice"):
            message += ". For one of your own, add --components FILE"
        raise UserError(f"{message}. See `{self.prog} --help`.")


def add_command(
    commands: Commands, name: str, summary: str, run: Callable[..., Any] | str
) -> argparse.ArgumentParser:
    """`run` is a function, or the name of a public one, that takes the flags as keywords."""

    def call(**options: Any) -> Any:
        return (getattr(syntaxjax, run) if isinstance(run, str) else run)(**options)

    parser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(run=call)
    parser.add_argument("--json", help="print one JSON object in place of tables", **SWITCH)
    return parser


def listed(kind: Callable[[str], Any], metavar: str) -> dict[str, Any]:
    def comma_separated(text: str) -> list[Any]:
        return [kind(item) for item in text.split(",")]

    return {"type": comma_separated, "metavar": f"{metavar},{metavar},..."}


def add_pair_options(parser: argparse.ArgumentParser) -> None:
    orders = "good_first or bad_first, for pairs that do not say which sentence is which"
    parser.add_argument("--order", help=orders)
    columns = "the pairs' good and bad column, and any paradigm's, if their names are unusual"
    parser.add_argument("--columns", help=columns, **listed(str, "NAME"))
