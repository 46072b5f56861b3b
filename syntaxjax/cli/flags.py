"""What the commands' parsers share. A flag that is not given keeps the library's default."""

import argparse
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, NoReturn, TypedDict

from syntaxjax.cli import tables
from syntaxjax.corpus.readers.files import FileName
from syntaxjax.errors import UserError


class Form(TypedDict, total=False):
    """How a flag's values are written, as arguments of argparse's `add_argument`."""

    action: str | type[argparse.Action]
    nargs: str
    type: Callable[[str], object]
    choices: Sequence[str]
    metavar: str


@dataclasses.dataclass
class Flag:
    argument: str  # the keyword under which the command's function gets the value
    help: str
    form: Form = dataclasses.field(default_factory=Form)
    required: bool = False
    name: str = ""  # after the two dashes, if that is not `argument`


class Command(NamedTuple):
    run: Callable[..., tables.Printable]  # takes the flags as keywords
    render: Callable[..., str]


PATHS = Form(action="extend", nargs="+", metavar="PATH", type=FileName)
MODELS = Form(action="extend", nargs="+", metavar="MODEL")
INTEGER = Form(type=int, metavar="N")
SWITCH = Form(action="store_true")

# In Python these two arguments take classes and a dictionary, which their docstrings describe.
COMPONENTS = Flag(
    "components",
    "A Python file, or an import path, with components of your own. It is executed.",
    Form(action="append", metavar="FILE"),
)
PROBE_FILES = Flag(
    "files",
    "Run a probe that reads its own files: syntaxgym, reading_times or babylm.",
    Form(action="append", metavar="PROBE=PATH"),
)


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str = "syntaxjax", description: str = "", add_help: bool = True):
        super().__init__(
            prog,
            description=description,
            add_help=add_help,
            allow_abbrev=False,  # an abbreviation that works today would break when a flag is added
            argument_default=argparse.SUPPRESS,
        )

    def error(self, message: str) -> NoReturn:
        if message.startswith("argument PROBE: invalid choice"):
            message += ". For one of your own, add --components FILE"
        raise UserError(f"{message}. See `{self.prog} --help`.")


def add_flags(parser: argparse._ActionsContainer, flags: Iterable[Flag]) -> None:
    """`parser` may also be one of a parser's groups."""
    for flag in flags:
        parser.add_argument(
            f"--{flag.name or flag.argument}",
            dest=flag.argument,
            required=flag.required,
            help=flag.help.replace("%", "%%"),
            **flag.form,
        )


def set_command(
    parser: Parser,
    run: Callable[..., tables.Printable],
    flags: Iterable[Flag],
    render: Callable[..., str] = tables.render,
) -> None:
    """Makes the parser's command call `run` with these flags, and print the result."""
    add_flags(parser, [*flags, Flag("json", "Print one JSON object in place of tables.", SWITCH)])
    parser.set_defaults(_command=Command(run, render))
