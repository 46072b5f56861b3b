"""Running a user's own Python, and saying where it went wrong."""

import ast
import contextlib
import contextvars
import hashlib
import importlib.util
import itertools
import linecache
import os
import re
import sys
import traceback
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from syntaxjax.errors import UserError

_PACKAGE = Path(__file__).parents[1]
_MODULE_PREFIX = "syntaxjax_file_"
_DOCUMENTED = ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef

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


def code_of_files(files: Iterable[str], follow_strings: bool) -> list[str]:
    """Of these files and all of the user's that they import, without comments and docstrings.

    With `follow_strings`, any string counts as a module's name, as it may for `import_module`.
    """
    code: dict[str, str] = {}
    waiting = set(files)
    while waiting:
        file = waiting.pop()
        linecache.checkcache(file)  # it keeps the text of an executed file, or of a notebook's cell
        try:
            tree = ast.parse(text := "".join(linecache.getlines(file)))
        except SyntaxError:
            code[file] = text
            continue
        for node in ast.walk(tree):
            if isinstance(node, _DOCUMENTED) and ast.get_docstring(node) is not None:
                del node.body[0]
            waiting |= _imported_files(node, Path(file), follow_strings) - code.keys() - {file}
        code[file] = ast.unparse(tree)
    return sorted(filter(None, code.values()))


def _imported_files(node: ast.AST, file: Path, follow_strings: bool) -> set[str]:
    """The user's files that a statement may import. None is executed to find them."""
    names, folders = [], [file.parent, *map(Path, sys.path)]
    if isinstance(node, ast.Import):
        names = [alias.name for alias in node.names]
    elif isinstance(node, ast.ImportFrom):
        names = [f"{node.module or ''}.{alias.name}" for alias in node.names]
        folders = list(file.parents[node.level - 1 : node.level]) if node.level else folders
    elif follow_strings and isinstance(node, ast.Constant) and isinstance(node.value, str):
        names = [node.value] if re.fullmatch(r"[\w.]{1,100}", node.value) else []
    paths = []
    for name, folder in itertools.product(names, folders):
        for part in filter(None, name.split(".")):
            folder /= part
            paths += [folder / "__init__.py", folder.with_name(f"{part}.py")]
    return {str(path) for path in paths if not is_library(str(path)) and path.is_file()}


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
