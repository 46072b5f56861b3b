"""Running a user's own Python, and saying where it went wrong."""

import contextlib
import contextvars
import hashlib
import importlib.util
import linecache
import os
import sys
import traceback
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from syntaxjax.errors import UserError

_PACKAGE = Path(__file__).parents[1]
_MODULE_PREFIX = "syntaxjax_file_"

_executed: dict[Path, tuple[str, types.ModuleType]] = {}
#: Within `code_as_loaded`, each component's hash as it was when it was first asked for.
pinned_hashes = contextvars.ContextVar[dict[Any, str] | None]("pinned_hashes", default=None)


def execute_file(file: Path) -> types.ModuleType:
    """Runs a file as a module. It runs again only if its text has changed since."""
    path = file.expanduser().resolve()
    if path in _executed and pinned_hashes.get() is not None:
        return _executed[path][1]
    with explained():
        source = importlib.util.decode_source(path.read_bytes())
    if path in _executed and _executed[path][0] == source:
        return _executed[path][1]
    module = types.ModuleType(_MODULE_PREFIX + hashlib.sha256(bytes(path)).hexdigest()[:12])
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    # The text that ran, whatever happens to the file later: it is what identifies a component.
    linecache.cache[str(path)] = len(source), None, source.splitlines(True), str(path)
    _executed[path] = source, module  # already now, as the file may name itself while it runs
    if str(path.parent) not in sys.path:  # as a script does, it may import the files beside it
        sys.path.append(str(path.parent))
    try:
        with explained():
            exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except BaseException:
        del _executed[path]
        raise
    return module


def is_executed_file(module: str) -> bool:
    return module.startswith(_MODULE_PREFIX)


@contextlib.contextmanager
def code_as_loaded() -> Iterator[None]:
    """In here, editing a file has no effect. A long study trains all its runs with one code."""
    outer = pinned_hashes.get()
    token = pinned_hashes.set({} if outer is None else outer)
    try:
        yield
    finally:
        pinned_hashes.reset(token)


def is_library(filename: str) -> bool:
    """Whether a source file is ours, Python's own, or an installed package's."""
    path = Path(filename)
    is_ours = path.is_relative_to(_PACKAGE)
    is_installed = bool({"site-packages", "dist-packages"} & set(path.parts))
    is_pythons = path.is_relative_to(Path(os.__file__).parent) or filename.startswith("<frozen")
    return is_ours or is_installed or is_pythons


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turns an error under a user's code into a `UserError` that names its file and line."""
    try:
        yield
    except (UserError, OSError):  # these name their cause already
        raise
    except SyntaxError as error:
        raise UserError(
            f"{error.filename}, line {error.lineno}: SyntaxError: {error.msg}"
        ) from None
    except Exception as error:  # a user's code can raise anything
        frames = traceback.extract_tb(error.__traceback__)
        of_user = [frame for frame in frames if not is_library(frame.filename)]
        if not of_user:
            raise
        cause = " ".join(str(error).strip().split("\n\n")[0].split())
        place = f"{of_user[-1].filename}, line {of_user[-1].lineno}"
        raise UserError(f"{place}: {type(error).__name__}: {cause}") from error
