"""Loading a config by name or from a file, and overriding its keys."""

import ast
import importlib.resources
import inspect
import math
import runpy
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict

from syntaxjax.errors import UserError, suggestion
from syntaxjax.runs.defaults import default_config

_SHIPPED = {"config": "syntaxjax.configs", "study": "syntaxjax.configs.studies"}
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_EXPECTED = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    tuple: "a list such as (100,200)",
}


def load_config(name: str, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """A shipped config such as `mlm:tiny`, or `FILE.py[:VARIANT]`, with dotted keys overridden.

    A config file is Python, and is executed. It defines `get_config`, which may take the variant.
    """
    loaded = execute_config_file(name, "config", ConfigDict, "a ConfigDict, as load_config does")
    return override(override(default_config(), flat_config(loaded)), overrides or {})


def execute_config_file(name: str, kind: str, expected: type, described: str) -> Any:
    """What `get_KIND(VARIANT)` returns, in a shipped file or the user's."""
    file, _, variant = name.rpartition(":")
    if not file or variant.lower().endswith(".py"):
        file, variant = name, ""
    path = _find(file, kind)
    if not isinstance(found := _execute(path, f"get_{kind}", variant), expected):
        raise UserError(f"get_{kind} in {path} must return {described}.")
    return found


def _find(file: str, kind: str) -> Path:
    if file.lower().endswith(".py"):
        if not Path(file).expanduser().is_file():
            raise UserError(f"{file}: no such {kind} file.")
        return Path(file).expanduser()
    folder = Path(str(importlib.resources.files(_SHIPPED[kind])))
    shipped = {path.stem: path for path in sorted(folder.glob("[a-z]*.py"))}
    if file not in shipped:
        raise UserError(
            f"There is no {kind} {file!r}. Name a .py file, or one of: {', '.join(shipped)}."
            + suggestion(file, shipped)
        )
    return shipped[file]


def _execute(path: Path, name: str, variant: str) -> Any:
    try:
        function = runpy.run_path(str(path)).get(name)
        if function is None:
            raise UserError(f"{path} must define {name}().")
        if variant and not inspect.signature(function).parameters:
            raise UserError(f"{name} in {path} takes no variant. Drop :{variant}.")
        return function(variant) if variant else function()
    except UserError:
        raise
    except Exception as error:  # the user's own code can raise anything
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)
        ]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise UserError(
            f"{place}: {type(error).__name__}: {' '.join(str(error).split())}"
        ) from None


def flat_config(config: ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    """{'train.steps': 5000, ...}"""
    return flatten_dict(config.to_dict() if isinstance(config, ConfigDict) else config, sep=".")


def override(config: ConfigDict, overrides: Mapping[str, Any]) -> ConfigDict:
    """Sets dotted keys in place. A string is read as it would be on the command line."""
    defaults = default_config()
    known = flat_config(defaults)
    for key, value in overrides.items():
        if key not in known:
            same_end = [name for name in known if name.endswith("." + key.rpartition(".")[2])]
            hint = suggestion(key, known) or (f" Did you mean {same_end[0]}?" if same_end else "")
            raise UserError(f"There is no config key {key}.{hint}")
        section, _, field = key.rpartition(".")
        kind = (defaults[section] if section else defaults).get_type(field)
        if known[key] is None and str(value).lower() == "none":
            value = None
        else:
            try:
                value = _convert(value, kind)
            except (ValueError, TypeError, KeyError, SyntaxError, OverflowError):
                raise UserError(f"{key} must be {_EXPECTED[kind]}, not {value!r}.") from None
        (config[section] if section else config)[field] = value
    return config


def _convert(value: Any, kind: type) -> Any:
    if kind is bool:
        return _BOOLEANS[str(value).lower()]
    if kind is tuple:
        items = ast.literal_eval(value or "()") if isinstance(value, str) else value
        return tuple(items) if isinstance(items, list | tuple) else (items,)
    if kind is str:
        return "" if value is None else str(value)
    number = float(value)
    if not math.isfinite(number) or kind(number) != number:
        raise ValueError
    return kind(number)
