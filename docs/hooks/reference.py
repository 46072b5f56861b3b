"""A MkDocs hook that writes the reference pages from the package's own declarations."""

import argparse
import inspect
import itertools
import re
from collections.abc import Iterator
from typing import Any

import syntaxjax
from syntaxjax.cli.main import COMMANDS, build_parser
from syntaxjax.config.component import Role
from syntaxjax.config.keys import all_fields

_MAY_CHANGE = {
    Role.FIXED: "Never",
    Role.BRANCH: "In a branch",
    Role.RESUME: "On resuming",
    Role.LOCAL: "Always",
}
_SECTIONS = re.compile(r"^(Args|Attributes|Returns|Raises):\n((?:    .*\n?)*)", re.MULTILINE)


def on_files(files: Any, config: Any) -> None:
    from mkdocs.structure.files import File

    for name, lines in {"keys": keys, "commands": commands, "api": api}.items():
        files.append(File.generated(config, f"reference/{name}.md", content="\n".join(lines())))


def keys() -> Iterator[str]:
    yield "# Config keys\n"
    yield "Set a key with `--config.KEY=VALUE`. The defaults are those of `mlm:tiny`. The last"
    yield "column says when a key [may change](../configs.md#resuming) in a run that has started."
    fields = sorted(all_fields().items(), key=lambda item: ("." in item[0], item[0]))
    for section, in_section in itertools.groupby(fields, lambda item: item[0].rpartition(".")[0]):
        yield f"\n## {section or 'General'}\n"
        yield "| Key | Default | Meaning | May change |\n|---|---|---|---|"
        for key, field in in_section:
            default = "" if field.default in (None, "", ()) else field.default
            meaning = f"{field.help} It must be {field.range}." if field.range else field.help
            yield f"| `{key}` | {default} | {meaning} | {_MAY_CHANGE[Role(field.role or '')]} |"


def commands() -> Iterator[str]:
    yield "# Commands\n\nEach command prints the same with `--help`."
    for parser in _parsers():
        if any(action.dest == "config" for action in parser._actions):
            parser.epilog = "Set any of the config keys with --config.KEY=VALUE."
        yield f"\n## {parser.prog.removeprefix('syntaxjax ')}\n\n```text\n{parser.format_help()}```"


def _parsers() -> Iterator[argparse.ArgumentParser]:
    """One for each command, and in place of `eval`'s one for each probe."""
    for name in COMMANDS:
        parser = _subparsers(build_parser([name]))[name]
        yield from _subparsers(parser).values() or [parser]


def _subparsers(parser: argparse.ArgumentParser) -> dict[str, argparse.ArgumentParser]:
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            return action.choices
    return {}


def api() -> Iterator[str]:
    yield "# Functions and classes\n\n[Using Python](../python.md) groups these by their job."
    for name in sorted(vars(syntaxjax)["__all__"], key=str.lower):
        public = getattr(syntaxjax, name)
        yield f"\n## {name}\n"
        yield from _described(f"syntaxjax.{name}", public)
        for method, function in inspect.getmembers(public, inspect.isfunction):
            is_ours = function.__module__.startswith("syntaxjax")
            if is_ours and function.__doc__ and not method.startswith("_"):
                yield f"\n### {name}.{method}\n"
                yield from _described(method, function)


def _described(name: str, public: Any) -> Iterator[str]:
    if inspect.isfunction(public):
        parameters = inspect.signature(public).parameters.values()
        bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
        yield f"`{name}{inspect.Signature(bare)}`\n"
    yield _SECTIONS.sub(_as_list, inspect.getdoc(public) or "")


def _as_list(section: re.Match[str]) -> str:
    entries = re.sub(r"\n {8}", " ", section[2])
    entries = re.sub(r"^    (\w+): ", r"- `\1`: ", entries, flags=re.MULTILINE)
    return f"**{section[1]}**\n\n" + re.sub(r"^    ", "", entries, flags=re.MULTILINE)
