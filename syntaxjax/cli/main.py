"""The `syntaxjax` command."""

import atexit
import contextlib
import ctypes
import gc
import importlib.util
import io
import json
import logging
import os
import platform
import sys
from collections.abc import Callable, Sequence

import syntaxjax
from syntaxjax.cli import evaluate, look, prepare, train
from syntaxjax.cli.flags import Parser
from syntaxjax.config.user_code import explained
from syntaxjax.errors import UserError

COMMANDS: dict[str, Callable[..., None]] = {
    "demo": train.demo,
    "parser": prepare.train_parser,
    "prepare": prepare.prepare,
    "merge": prepare.merge,
    "derive": prepare.derive,
    "testbed": prepare.testbed,
    "train": train.train,
    "study": train.study,
    "report": evaluate.report,
    "check": train.check,
    "compile": train.compile_update,
    "eval": evaluate.evaluate,
    "look": look.look,
    "compare": evaluate.compare,
    "track": evaluate.track,
    "finetune": train.finetune,
    "generate": evaluate.generate,
    "export": evaluate.export,
    "transform": prepare.transform,
}
_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # glibc's numbers for `mallopt`
#: At Python's usual 700, it looks through JAX's million objects every few seconds.
_OBJECTS_BETWEEN_COLLECTIONS = 20_000


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    log, handler = logging.getLogger("syntaxjax"), logging.StreamHandler()
    log.setLevel(logging.INFO)
    handler.addFilter(_unless_repeated())
    handler.setFormatter(_Labelled())
    log.addHandler(handler)
    log.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):  # a result quotes the user's text, in any script
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _run(list(arguments) or ["--help"])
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


def _run(arguments: list[str]) -> int:
    if arguments[0] not in ("prepare", "merge", "derive", "parser"):  # no model; flat memory
        keep_freed_memory()
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        atexit.register(gc.freeze)  # or it would look through them all on its way out
    arguments, overrides = train.split_overrides(arguments)
    # Standard output is for the result alone, whatever a library or a user's file prints.
    with contextlib.redirect_stdout(sys.stderr):
        parser = build_parser(arguments)
    options = vars(parser.parse_args(arguments))
    run, render, as_json = options.pop("_run"), options.pop("_render"), options.pop("json", False)
    if overrides:
        options["overrides"] = overrides
    with contextlib.redirect_stdout(sys.stderr), explained():
        result = run(**options)
    print(json.dumps(result, allow_nan=False) if as_json else render(result), flush=True)
    return 1 if result.get("failed") else 0


def build_parser(arguments: Sequence[str]) -> Parser:
    """Lists all commands. Only the one that is named gets its flags, which imports its code."""
    top = Parser(description=(syntaxjax.__doc__ or "").partition("\n")[0])
    top.add_argument("--version", action="version", version=syntaxjax.__version__)
    subparsers = top.add_subparsers(metavar="COMMAND", required=True)
    chosen = next((argument for argument in arguments if not argument.startswith("-")), None)
    for name, fill in COMMANDS.items():
        parser = subparsers.add_parser(name, help=fill.__doc__, description=fill.__doc__)
        if name == chosen == "eval":
            fill(parser, arguments[1:])
        elif name == chosen:
            fill(parser)
    return top


def keep_freed_memory() -> None:
    """Tells glibc to keep freed memory, so that a CPU's updates do not fault their pages in again.

    XLA allocates an update's temporary arrays as one block, which glibc maps anew each time. Only
    the main arena can hold so large a block, so this must run before any thread starts. One arena
    would slow an accelerator's many compiling threads, for no gain.
    """
    has_plugin = any(map(importlib.util.find_spec, ("libtpu", "jax_plugins")))
    on_cpu = os.environ.get("JAX_PLATFORMS") == "cpu" or not has_plugin
    if on_cpu and platform.libc_ver()[0] == "glibc":
        for option, value in ((_ARENA_MAX, 1), (_MMAP_MAX, 0), (_TRIM_THRESHOLD, -1)):
            ctypes.CDLL(None).mallopt(option, value)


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
