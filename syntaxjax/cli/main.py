"""The `syntaxjax` command."""

import argparse
import contextlib
import json
import logging
import os
import sys
from collections.abc import Callable, Sequence

import syntaxjax
from syntaxjax.cli import (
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
from syntaxjax.cli.flags import Parser
from syntaxjax.cli.tables import render
from syntaxjax.errors import UserError


def build_parser() -> argparse.ArgumentParser:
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
        compile,
        evaluate,
        track,
        finetune,
        generate,
        export,
        transform,
    ):
        module.add_to(commands)
    return top


def _unless_repeated() -> Callable[[logging.LogRecord], bool]:
    """A probe that runs at many steps says the same of its data each time."""
    seen = set()

    def is_wanted(record: logging.LogRecord) -> bool:
        is_repeat = record.getMessage() in seen
        seen.add(record.getMessage())
        return not (is_repeat and record.name.startswith("syntaxjax.probes"))

    return is_wanted


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else list(arguments)
    log, handler = logging.getLogger("syntaxjax"), logging.StreamHandler()
    log.setLevel(logging.INFO)
    handler.addFilter(_unless_repeated())
    log.addHandler(handler)
    log.propagate = False
    try:
        rest, overrides = train.split_overrides(arguments)
        options = vars(build_parser().parse_args(rest or ["--help"]))
        if rest[0] not in ("prepare", "merge", "parser"):  # which run no model, in flat memory
            keep_freed_memory()
        run, as_json = options.pop("run"), options.pop("json", False)
        as_text = options.pop("render", render)
        # Standard output is for the result alone, whatever a library prints.
        with contextlib.redirect_stdout(sys.stderr):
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
