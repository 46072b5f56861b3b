"""Flags from a function's arguments, with their help from its docstring's `Args:` section."""

import argparse
import ast
import re
from typing import Any

from syntaxjax.cli.flags import COUNT, MODEL_HELP, PATHS, SWITCH, listed

_OF_A_STUDY = {
    "data": "Files or a dataset. Text and trees default to the run's held-out sentences.",
    "limit": "How many items to use; by default all.",
    "counts": "A corpus to count tokens in; by default the run's training text.",
}
_MANY_PATHS = ("Paths", "TextData", "PairData")


def documented_arguments(docstring: str) -> dict[str, str]:
    if docstring.startswith("Args:"):  # with no summary above it, its entries lose their indent
        docstring = docstring.replace("\n", "\n    ")
    section = re.search(r"^Args:\n((?:    .*\n?)*)", docstring, re.MULTILINE)
    entries = re.findall(
        r"^    (\w+): (.*(?:\n {8}.*)*)", section[1] if section else "", re.MULTILINE
    )
    return {name: " ".join(text.split()) for name, text in entries}


def add_arguments_of(function: ast.FunctionDef, parser: argparse.ArgumentParser) -> None:
    """The first argument is the model."""
    helps, arguments = documented_arguments(ast.get_docstring(function) or ""), function.args
    without_default: list[Any] = [None] * (len(arguments.args) - len(arguments.defaults))
    pairs = zip(
        [*arguments.args, *arguments.kwonlyargs],
        [*without_default, *arguments.defaults, *arguments.kw_defaults],
        strict=True,
    )
    (model, _), *rest = [pair for pair in pairs if pair[0].arg != "self"]
    parser.add_argument("--model", required=True, help=helps.get(model.arg, MODEL_HELP))
    for argument, default in rest:
        name, shown = argument.arg, "" if default is None else ast.unparse(default)
        annotation = ast.unparse(argument.annotation) if argument.annotation else ""
        text = helps.get(name) or _OF_A_STUDY.get(name, "")
        if shown not in ("", "None", "False", "()") and "default" not in text:
            text = f"{text} Default: {shown.strip(chr(39))}.".strip()
        may_be_none = "None" in annotation or (not annotation and name in _OF_A_STUDY)
        parser.add_argument(
            f"--{name}",
            help=text.replace("%", "%%"),
            required=default is None and not may_be_none,
            **_kind(name, annotation or _implied(name, default), shown),
        )


def _implied(name: str, default: ast.expr | None) -> str:
    """The type of an argument that has no annotation."""
    if name in _OF_A_STUDY:
        return "int" if name == "limit" else "Paths"
    value = ast.literal_eval(default) if isinstance(default, ast.Constant | ast.UnaryOp) else ""
    return type(value).__name__


def _kind(name: str, annotation: str, default: str) -> dict[str, Any]:
    words = re.findall(r"\w+", annotation)
    item = int if "int" in words else float if "float" in words else str
    if any(word in _MANY_PATHS for word in words) or (name == "data" and "Any" in words):
        return PATHS
    if "bool" in words:
        has_negative = default == "True" or name == "control"
        return {"action": argparse.BooleanOptionalAction} if has_negative else SWITCH
    if {"Sequence", "list", "tuple"} & set(words):
        return listed(item, {int: "N", float: "X", str: "NAME"}[item])
    return {int: COUNT, float: {"type": float, "metavar": "X"}, str: {}}[item]
