"""Loading a config by name or from a file, and overriding its keys."""

import ast
import functools
import importlib.resources
import inspect
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from flax.traverse_util import flatten_dict
from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from syntaxjax.config.catalogue import Catalogue, as_references
from syntaxjax.config.component import Field
from syntaxjax.config.keys import KeyValues, all_fields, declared_fields
from syntaxjax.config.user_code import execute_file, explained
from syntaxjax.errors import UserError, suggestion

_SHIPPED = {"config": "syntaxjax.configs", "study": "syntaxjax.configs.studies"}
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_EXPECTED = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    tuple: "a list such as (100,200)",
}


def load_config(name: str, overrides: KeyValues | None = None) -> ConfigDict:
    """A shipped config such as `mlm:tiny`, or `FILE.py[:VARIANT]`, with dotted keys overridden.

    A config file is Python, and is executed. It defines `get_config`, which may take the variant,
    and returns a config or a dictionary of dotted keys.

    Args:
        name: The config's name or file, and any variant after a colon.
        overrides: Values by key, such as `{"train.steps": 100}`. The key `components` takes files,
            import paths and classes, whose own keys can then be set too.
    """
    described = "a ConfigDict, as load_config does, or a dictionary of keys"
    loaded = execute_config_file(name, "config", ConfigDict | dict, described)
    return override(completed(loaded), overrides or {})


def completed(config: ConfigDict | KeyValues) -> ConfigDict:
    """A copy that has every key, with each value of its key's type. Only a component adds keys."""
    defaults = ConfigDict()
    _add_keys(defaults, all_fields().values())
    return override(defaults.lock(), flat_config(config))


def _add_keys(config: ConfigDict, fields: Iterable[Field]) -> None:
    with config.unlocked():
        for field in fields:
            *sections, name = field.key.split(".")
            holder = config
            for section in sections:
                if section not in holder:
                    holder[section] = ConfigDict()
                holder = holder[section]
            if name in holder:
                del holder[name]
            is_optional = field.default is None
            holder[name] = placeholder(field.type) if is_optional else field.type(field.default)


def execute_config_file(name: str, kind: str, expected: Any, described: str) -> Any:
    """What `get_KIND(VARIANT)` returns, in a shipped file or the user's."""
    file, _, variant = name.rpartition(":")
    if not file or variant.lower().endswith(".py"):
        file, variant = name, ""
    path = _find(file, kind)
    function = getattr(execute_file(path), f"get_{kind}", None)
    if function is None:
        raise UserError(f"{path} must define get_{kind}().")
    if variant and not inspect.signature(function).parameters:
        raise UserError(f"get_{kind} in {path} takes no variant. Drop :{variant}.")
    with explained():
        returned = function(variant) if variant else function()
    if not isinstance(returned, expected):
        raise UserError(f"get_{kind} in {path} must return {described}.")
    return returned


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


def flat_config(config: ConfigDict | KeyValues) -> KeyValues:
    """{'train.steps': 5000, ...}"""
    return flatten_dict(config.to_dict() if isinstance(config, ConfigDict) else config, sep=".")


def override(config: ConfigDict, overrides: KeyValues) -> ConfigDict:
    """Sets dotted keys in place. A string is read as it would be on the command line."""
    known = _add_components(config, overrides.get("components", ()))
    for key, value in overrides.items():
        if key not in known:
            same_end = [name for name in known if name.endswith("." + key.rpartition(".")[2])]
            hint = suggestion(key, known) or (f" Did you mean {same_end[0]}?" if same_end else "")
            if "." in key and key.partition(".")[0] not in config:
                hint += " If it is a key of your own, name its file with the key `components`."
            raise UserError(f"There is no config key {key}.{hint}")
        if key != "components":
            *sections, name = key.split(".")
            holder = functools.reduce(ConfigDict.__getitem__, sections, config)
            holder[name] = _value_of(known[key], value)
    return config


def _add_components(config: ConfigDict, named: Any) -> dict[str, Field]:
    """Adds them, and their keys, to those that the config has. Returns all its fields."""
    if isinstance(named, str):
        named = [name.strip("()[]'\" ") for name in named.split(",")]
    earlier = as_references(config.components)
    config.components = tuple(dict.fromkeys([*earlier, *as_references(named)]))
    fields = declared_fields(Catalogue(config.components))
    before, present = declared_fields(Catalogue(earlier)), flat_config(config)
    new = [field for key, field in fields.items() if key not in present or field != before.get(key)]
    _add_keys(config, new)
    return fields


def _value_of(field: Field, value: Any) -> Any:
    if field.default is None and str(value).lower() == "none":
        return None
    try:
        return _convert(value, field.type)
    except (ValueError, TypeError, KeyError, SyntaxError, OverflowError):
        raise UserError(f"{field.key} must be {_EXPECTED[field.type]}, not {value!r}.") from None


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
