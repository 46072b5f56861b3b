"""A command's flags: a function's arguments, with help from its docstring's `Args:` section.

A flag that is not given keeps the library's default.
"""

import argparse
import dataclasses
import inspect
import re
import typing
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypedDict

from docstring_parser import ParseError, google

from syntaxjax.cli import tables
from syntaxjax.corpus.readers.files import FileName
from syntaxjax.errors import UserError
from syntaxjax.storage.paths import PathLike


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


PATHS = Form(action="extend", nargs="+", metavar="PATH", type=FileName)
INTEGER = Form(type=int, metavar="N")
SWITCH = Form(action="store_true")

# In Python these two arguments take classes and a dictionary, which their docstrings describe.
COMPONENTS = Flag(
    "components",
    "A Python file, or an import path, with components of your own. It is executed.",
    Form(action="append", metavar="FILE"),
)
_PROBE_FILES = Flag(
    "files",
    "Run a probe that reads its own files, such as syntaxgym or reading_times.",
    Form(action="append", metavar="PROBE=PATH"),
)
#: The help of a probe's usual arguments, if its docstring gives none.
USUAL_HELP = {
    "model": "A run, `RUN/checkpoints/STEP`, or a Hugging Face name or folder.",
    "data": "Files or a dataset. Text and trees default to the run's held-out sentences.",
    "limit": "How many items to use; by default all.",
    "counts": "A corpus to count tokens in; by default the run's training text.",
}
#: The types of the arguments that a study gives a probe, if they have no annotation.
_USUAL_TYPES = {"data": "Paths | None", "limit": "int | None", "counts": "Paths | None"}
_METAVARS = {
    "model": "MODEL",
    "out": "DIR",
    "workdir": "DIR",
    "tasks": "DIR",
    "design": "NAME[:SCALE]",
    "shard": "I/N",
    "scheduler": "ADDRESS",
}


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str = "syntaxjax", **options: Any):
        # An abbreviation that works today would break when a flag is added.
        super().__init__(prog, allow_abbrev=False, argument_default=argparse.SUPPRESS, **options)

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
    parser.set_defaults(_run=run, _render=render)


def command_flags(function: Callable[..., object]) -> dict[str, Flag]:
    """`flags_of` one of our functions, in which these arguments always mean the same."""
    flags = flags_of(function)
    for name in flags.keys() & {"models", "references"}:
        flags[name].form = Form(action="extend", nargs="+", metavar="MODEL")
    shared = {"components": COMPONENTS, "files": _PROBE_FILES}
    return {name: shared.get(name, flag) for name, flag in flags.items()}


def flags_of(function: Callable[..., object]) -> dict[str, Flag]:
    """By argument, in the signature's order, for a command to adjust."""
    documented = documented_arguments(inspect.getdoc(function) or "")
    flags = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        text = documented.get(name) or USUAL_HELP.get(name, "")
        may_be_none = bool(_type_names(parameter) & {"None", "NoneType", "Optional"})
        flags[name] = Flag(
            name,
            help=_with_default(text, parameter.default),
            form=_form(parameter),
            required=parameter.default is parameter.empty and not may_be_none,
        )
    return flags


def documented_arguments(docstring: str) -> dict[str, str]:
    if re.match(r"Args:\n\S", docstring):  # with no summary above it, its entries lose their indent
        docstring = docstring.replace("\n", "\n    ")
    try:
        entries = google.parse("\n" + docstring).params
    except ParseError:  # a user's probe runs, however its docstring is written
        return {}
    return {entry.arg_name: " ".join((entry.description or "").split()) for entry in entries}


def _with_default(text: str, default: object) -> str:
    if isinstance(default, tuple | list):
        default = ",".join(map(str, default))
    is_unset = any(default is unset for unset in (inspect.Parameter.empty, None, False))
    if is_unset or not str(default) or "default" in text:
        return text
    return f"{text} Default: {default}.".strip()


def _type_names(parameter: inspect.Parameter) -> set[str]:
    """Such as {"Sequence", "int", "None"}.

    Names, since an annotation may be a string whose types only a type checker has imported.
    """
    annotation = parameter.annotation
    if annotation is parameter.empty:
        annotation = _USUAL_TYPES.get(parameter.name)
    if annotation is None:
        return {type(parameter.default).__name__} & {"bool", "int", "float"}
    return set(re.findall(r"\w+", inspect.formatannotation(annotation)))


def _form(parameter: inspect.Parameter) -> Form:
    name, types = parameter.name, _type_names(parameter)
    if (
        Sequence[PathLike] in typing.get_args(parameter.annotation)
        or types & {"Paths", "TextData", "PairData"}
        or (name == "data" and "Any" in types and "PathLike" not in types)
    ):
        return PATHS
    if "PathLike" in types:
        return Form(metavar=_METAVARS.get(name, "PATH"))
    if "bool" in types:
        is_off_by_default = parameter.default is False and name != "control"
        return SWITCH if is_off_by_default else Form(action=argparse.BooleanOptionalAction)
    is_list = bool(types & {"Sequence", "list", "tuple"})
    if "int" in types:
        form = INTEGER
    elif "float" in types:
        form = Form(type=float, metavar="X")
    else:
        form = Form(type=str, metavar="NAME" if is_list else _METAVARS.get(name, name.upper()))
    return _listed(form) if is_list else form


def _listed(item: Form) -> Form:
    def comma_separated(text: str) -> list[object]:
        return [item["type"](part) for part in text.split(",")]

    return Form(type=comma_separated, metavar=f"{item['metavar']},{item['metavar']},...")
