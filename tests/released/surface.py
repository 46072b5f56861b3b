"""What a program can use of the package: functions, flags and config keys, as plain JSON values."""

import argparse
import inspect
import json

from flax.traverse_util import flatten_dict

import syntaxjax
from syntaxjax.cli.main import build_parser


def arguments(name):
    """Each argument's name, kind and default."""
    value = getattr(syntaxjax, name)
    if isinstance(value, type) and issubclass(value, Exception):
        return []
    parameters = inspect.signature(value).parameters.values()
    return [
        [
            each.name,
            each.kind.name,
            "required" if each.default is each.empty else repr(each.default),
        ]
        for each in parameters
    ]


def flags(parser=None, command=""):
    """By command and flag: its argparse action, its number of values, and if it is required."""
    found = {}
    for action in (parser or build_parser())._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, inner in action.choices.items():
                found |= flags(inner, f"{command} {name}".strip())
        for flag in action.option_strings:
            found[f"{command} {flag}".strip()] = [
                type(action).__name__,
                action.nargs,
                action.required,
            ]
    return found


def config_values(config):
    return json.loads(json.dumps(flatten_dict(config.to_dict(), sep=".")))
