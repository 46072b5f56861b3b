"""The `syntaxjax` command."""

import argparse
import contextlib
import io
import json
import logging
import os
import sys
from collections.abc import Callable, Sequence

import syntaxjax
from syntaxjax.cli import (
    check,
    compare,
    compile,
    demo,
    evaluate,
    export,
    finetune,
    generate,
    merge,
    parser,
    prepare,
    study,
    track,
    train,
    transform,
)
from syntaxjax.cli.allocator import keep_freed_memory
from syntaxjax.cli.flags import COMPONENTS, Parser
from syntaxjax.cli.tables import render
from syntaxjax.config.user_code import explained
from syntaxjax.errors import UserError


def build_parser(components: Sequence[str] = ()) -> argparse.ArgumentParser:
    top = Parser(prog="syntaxjax", description=(syntaxjax.__doc__ or "").partition("\n")[0])
    top.add_argument("--version", action="version", version=syntaxjax.__version__)
    commands = top.add_subparsers(metavar="COMMAND", required=True)
    for module in (
        demo,
        parser,
        prepare,
        merge,
        train,
        study,
        check,
        compile,
    ):
        module.add_to(commands)
    evaluate.add_to(commands, components)
    for module in (compare, track, finetune, generate, export, transform):
        module.add_to(commands)
    return top


def _probe_files(arguments: Sequence[str]) -> list[str]:
    """`eval` must load a user's probes before it can know their flags."""
    early = Parser(add_help=False)
    early.add_argument("--components", **COMPONENTS)
    found = vars(early.parse_known_args(arguments)[0]).get("components", [])
    return found if arguments[:1] == ["eval"] else []


class _Labelled(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        labels = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}
        return labels.get(record.levelno, "") + super().format(record)


def _unless_repeated() -> Callable[[logging.LogRecord], bool]:
    """A probe says the same of its data at each step, and a study the same of each seed."""
    seen = set()

    def is_wanted(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        is_repeat = message in seen
        seen.add(message)
        is_progress = record.name.startswith(("syntaxjax.training", "syntaxjax.finetuning"))
        return not is_repeat or (is_progress and record.levelno < logging.WARNING)

    return is_wanted


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    log, handler = logging.getLogger("syntaxjax"), logging.StreamHandler()
    log.setLevel(logging.INFO)
    handler.addFilter(_unless_repeated())
    handler.setFormatter(_Labelled())
    log.addHandler(handler)
    log.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):  # a result quotes the user's text, in any script
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        rest, overrides = train.split_overrides(arguments)
        options = vars(build_parser(_probe_files(rest)).parse_args(rest or ["--help"]))
        if rest[0] not in ("prepare", "merge", "parser"):  # which run no model, in flat memory
            keep_freed_memory()
        run, as_json = options.pop("run"), options.pop("json", False)
        as_text = options.pop("render", render)
        # Standard output is for the result alone, whatever a library prints.
        with contextlib.redirect_stdout(sys.stderr), explained():
            result = run(**options, **({"overrides": overrides} if overrides else {}))
        print(json.dumps(result, allow_nan=False) if as_json else as_text(result), flush=True)
        return 1 if result.get("failed") else 0
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        log.removeHandler(handler)
        log.propagate = True
