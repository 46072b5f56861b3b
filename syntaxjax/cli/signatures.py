"""Flags from a function's arguments, with their help from its docstring's `Args:` section."""

import argparse
import inspect
import re
import typing
from collections.abc import Callable, Sequence

from docstring_parser import ParseError, google

from syntaxjax.cli.flags import INTEGER, PATHS, SWITCH, Flag, Form
from syntaxjax.storage.paths import PathLike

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
