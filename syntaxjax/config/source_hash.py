"""A hash of all that a user's function or class computes with.

It follows the code to the functions, classes and values that it uses, through closures and
globals, and stops at libraries. Comments, docstrings and the rest of the file do not count, so
adding an arm to a design does not disown the runs of a loss in the same file.
"""

import ast
import contextlib
import dis
import functools
import hashlib
import importlib.util
import inspect
import io
import linecache
import logging
import re
import sys
import textwrap
import types
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from syntaxjax.config.component import DEFINED, Component, Field
from syntaxjax.config.user_code import is_executed_file, is_library, pinned_hashes

_IGNORED_ATTRIBUTES = {
    *("__module__", "__qualname__", "__doc__", "__dict__", "__weakref__", "__annotations__"),
    *("__firstlineno__", "__static_attributes__", "__dataclass_fields__", "_abc_impl"),
    *("__annotate_func__", "__annotations_cache__", "__slotnames__"),
}


_of_files_classes: dict[Any, str] = {}


def source_hash(value: object) -> str:
    """A class keeps its hash while its code cannot change, even if that code fills a cache.

    That is for good if it is from an executed file, and otherwise within `code_as_loaded`.
    """
    known = None
    if isinstance(value, type):
        if value in (pinned := pinned_hashes.get() or {}):  # a worker has no source to read
            return pinned[value]
        known = _of_files_classes if is_executed_file(value.__module__) else pinned_hashes.get()
    known = {} if known is None else known
    key = value if isinstance(value, type) else None
    if key not in known:
        known[key] = hashlib.sha256(_Describer().describe(value).encode()).hexdigest()[:16]
    return known[key]


class _Describer:
    def __init__(self) -> None:
        self._open: list[object] = []

    def describe(self, value: Any) -> str:
        if isinstance(value, bool | int | float | complex | str | bytes | Path | range | None):
            return repr(value)
        if any(value is outer for outer in self._open):
            return "itself"
        self._open.append(value)
        try:
            return self._of_object(value)
        finally:
            self._open.pop()

    def _of_object(self, value: Any) -> str:
        if isinstance(value, Field):
            return self.describe(value.type)  # its value is in the config
        if isinstance(value, types.ModuleType):
            return value.__name__
        if isinstance(value, type):
            return self._of_class(value)
        if isinstance(value, types.FunctionType) and not _is_librarys(value):
            return self._of_function(value)
        if isinstance(value, Mapping):
            return str([(self.describe(key), self.describe(item)) for key, item in value.items()])
        if isinstance(value, list | tuple):
            return str([self.describe(item) for item in value])
        if isinstance(value, set | frozenset):
            return str(sorted(self.describe(item) for item in value))
        if hasattr(value, "to_json"):  # a DataFrame, a Series or a config
            return str(value.to_json())
        if hasattr(value, "dtype") and hasattr(value, "shape"):
            return _of_array(value)
        if isinstance(value, functools.partial):
            return self.describe([value.func, value.args, value.keywords])
        if isinstance(value, types.MethodType):
            return self.describe([value.__func__, value.__self__])
        if isinstance(value, property):
            return self.describe(value.fget)
        return self._of_instance(value)

    def _of_instance(self, value: Any) -> str:
        if isinstance(value, types.FunctionType):  # a library's, which may hold a user's values
            return f"{value.__code__.co_name} {self.describe(_closure(value))}"
        if hasattr(value, "__wrapped__"):  # jit, a custom derivative, a cache and their like
            rules = [getattr(value, name, None) for name in ("fwd", "bwd", "jvp", "jvps")]
            return self.describe([type(value), value.__wrapped__, rules])
        if hasattr(value, "__qualname__"):
            return str(value.__qualname__)
        slots = [name for base in type(value).__mro__ for name in vars(base).get("__slots__", ())]
        attributes = {name: getattr(value, name, None) for name in slots if name[:2] != "__"}
        attributes |= getattr(value, "__dict__", {})
        if isinstance(value, logging.Logger | io.IOBase) or not attributes:
            return self.describe(type(value)) + re.sub(r"<.*>", "", repr(value))
        return self.describe([type(value), attributes])

    def _of_class(self, value: type) -> str:
        module = sys.modules.get(value.__module__)
        is_built_in = value.__module__ in sys.stdlib_module_names
        is_users = issubclass(value, Component) and not value.__module__.startswith("syntaxjax.")
        if not is_users and (is_built_in or is_library(getattr(module, "__file__", None) or "")):
            return value.__qualname__
        body = {name: item for name, item in vars(value).items() if name not in _IGNORED_ATTRIBUTES}
        return self.describe([value.__bases__, dict(sorted(body.items()))])

    def _of_function(self, function: types.FunctionType) -> str:
        code, scope = function.__code__, function.__globals__
        names = sorted({name for inner in _nested(code) for name in inner.co_names})
        used = {name: scope[name] for name in _loaded(code, "LOAD_GLOBAL") if name in scope}
        used |= {name: _imported(name, scope) for name in _loaded(code, "IMPORT_NAME")}
        used = {name: _parts_named(value, names) for name, value in used.items()}
        defaults = [function.__defaults__, function.__kwdefaults__]
        return _of_code(function.__code__) + self.describe([defaults, _closure(function), used])


def _is_librarys(function: types.FunctionType) -> bool:
    """A component in an installed package of a user's own is still read as theirs."""
    owners = {cls.__module__.partition(".")[0] for cls in DEFINED} - {"syntaxjax"}
    package = function.__globals__.get("__name__", "").partition(".")[0]
    return is_library(function.__code__.co_filename) and package not in owners


def _is_users_module(module: types.ModuleType) -> bool:
    file = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
    return file is not None and not is_library(file)


def _closure(function: types.FunctionType) -> list[Any]:
    contents = []
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # a variable that is not yet set
            contents.append(cell.cell_contents)
    return contents


def _of_array(array: Any) -> str:
    import jax  # here, so that --help does not wait for it

    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    return f"{array.dtype} {array.shape} {hashlib.sha256(np.asarray(array).tobytes()).hexdigest()}"


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _loaded(code: types.CodeType, operation: str) -> list[str]:
    """The names that the code loads with this bytecode operation."""
    instructions = (op for inner in _nested(code) for op in dis.get_instructions(inner))
    return sorted({op.argval for op in instructions if op.opname == operation})


def _imported(name: str, scope: Mapping[str, Any]) -> types.ModuleType | None:
    """A user's own module that a function imports as it runs."""
    relative = f"{scope['__package__']}.{name}".strip(".") if scope.get("__package__") else name
    for candidate in (name, relative):
        with contextlib.suppress(ImportError, ValueError):
            spec = importlib.util.find_spec(candidate.partition(".")[0])
            if spec and not is_library(spec.origin or "") and spec.origin != "built-in":
                return importlib.import_module(candidate)
    return None


def _parts_named(value: Any, names: Sequence[str], within: tuple[Any, ...] = ()) -> Any:
    """Of a user's own module, the attributes that some code names. Anything else as it is."""
    if not isinstance(value, types.ModuleType) or value in within or not _is_users_module(value):
        return value
    parts = vars(value)
    return {
        name: _parts_named(parts[name], names, (*within, value)) for name in names if name in parts
    }


@functools.cache
def _of_code(code: types.CodeType) -> str:
    """Its source, which is the same on every Python, or its bytecode if the source is not known.

    A file that was edited after it was imported no longer has the source of what runs.
    """
    text = "".join(linecache.getlines(code.co_filename))
    with contextlib.suppress(SyntaxError, OSError):
        compiled = compile(text, code.co_filename, "exec", dont_inherit=True)
        if code.co_name != "<lambda>" and code in _nested(compiled):
            definition: Any = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
            if ast.get_docstring(definition):
                del definition.body[0]
            return ast.unparse(definition)
    constants = [
        _of_code(value) if isinstance(value, types.CodeType) else _Describer().describe(value)
        for value in code.co_consts
    ]
    return str([code.co_code.hex(), code.co_names, constants])
