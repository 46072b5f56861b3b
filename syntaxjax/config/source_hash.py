"""A hash of all that a user's function or class computes with.

It follows the code to the functions, classes and values that it uses, through closures and
globals, and stops at libraries. Comments, docstrings and the rest of the file do not count, so
adding an arm to a design does not disown the runs of a loss in the same file.

Some code cannot be followed, such as a look-up in `globals()`, a module that is passed around, or
an object whose state is hidden. The hash then gets a second part, of the user's whole files.
"""

import ast
import collections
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
from syntaxjax.config.user_code import code_of_files, is_executed_file, is_library, pinned_hashes

_IGNORED_ATTRIBUTES = {
    *("__module__", "__qualname__", "__doc__", "__dict__", "__weakref__", "__annotations__"),
    *("__firstlineno__", "__static_attributes__", "__dataclass_fields__", "_abc_impl"),
    *("__annotate_func__", "__annotations_cache__", "__slotnames__"),
}
#: Code that names one of these can reach what it does not name.
_REFLECTION = {
    *("globals", "eval", "exec", "__import__", "import_module", "modules", "run_path", "f_globals"),
    *("__globals__", "__builtins__", "__subclasses__", "__doc__", "__annotations__", "exec_module"),
}
_PLAIN = bool | int | float | complex | str | bytes | Path | range | None
#: Objects without attributes, of which the type and the `repr` say all that matters.
_STATELESS = (
    *(logging.Logger, io.IOBase, np.dtype, slice, types.EllipsisType, types.GenericAlias),
    *(types.UnionType, types.MemberDescriptorType, types.GetSetDescriptorType),
    type(inspect.Traceback.lineno),  # a field of a named tuple
)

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
        describer = _Describer()
        parts = [describer.describe(value), describer.describe_the_rest()]
        known[key] = "+".join(hashlib.sha256(x.encode()).hexdigest()[:16] for x in parts if x)
    return known[key]


def is_same_code(stored: str, current: str) -> bool:
    """A run of release 0.1 has only the first part of its hash, so only that can be compared."""
    return stored in (current, current.partition("+")[0])


class _Describer:
    def __init__(self) -> None:
        self._open: list[object] = []
        self._functions: list[types.FunctionType] = []  # the user's, that were followed
        self._objects: list[object] = []  # those whose attributes were not described
        self._unfollowed: list[object] = []

    def describe_the_rest(self) -> str:
        """What `describe` could not follow, with the user's whole files. Empty if there is none."""
        words = {word for function in self._functions for word in _words(function.__code__)}
        words |= {getattr(value, "__qualname__", "") for value in self._objects} & _REFLECTION
        reflects = bool(words & _REFLECTION)
        attributes = [
            {name: item for name, item in getattr(value, "__dict__", {}).items() if name in words}
            for value in self._objects
        ]
        if not (self._unfollowed or any(attributes) or reflects):
            return ""
        modules = [vars(value) for value in self._unfollowed if isinstance(value, types.ModuleType)]
        scopes = [*modules, *(function.__globals__ for function in self._functions)]
        files = {scope.get("__file__") or "" for scope in scopes}
        files |= {function.__code__.co_filename for function in self._functions}
        rest: list[object] = [code_of_files(files, follow_strings=reflects)]
        # A notebook has no file but the cells of this code, and any other may have made its values.
        if notebook := next(filter(_is_notebook, scopes), None):
            owners = [getattr(value, "__self__", None) for value in self._unfollowed]
            rest += [attributes, [_printed(value) for value in (*self._unfollowed, *owners)]]
            rest += [_definitions(notebook)] if reflects else []
        return _Describer().describe(rest)

    def describe(self, value: Any) -> str:
        if _has_more_than_it_shows(value):
            self._unfollowed.append(value)
        if isinstance(value, _PLAIN):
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
            self._objects.append(value)
            return self.describe([value.func, value.args, value.keywords])
        if isinstance(value, types.MethodType):
            return self.describe([value.__func__, value.__self__])
        if isinstance(value, property):
            return self.describe(value.fget)
        return self._of_instance(value)

    def _of_instance(self, value: Any) -> str:
        if hasattr(value, "__wrapped__") or hasattr(value, "__qualname__"):
            self._objects.append(value)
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
            if not (isinstance(value, _STATELESS) or hasattr(value, "__dict__")):
                self._unfollowed.append(value)
            return self.describe(type(value)) + re.sub(r"<.*>", "", _printed(value))
        return self.describe([type(value), attributes])

    def _of_class(self, value: type) -> str:
        if _is_library_class(value):
            return value.__qualname__
        body = {name: item for name, item in vars(value).items() if name not in _IGNORED_ATTRIBUTES}
        return self.describe([value.__bases__, dict(sorted(body.items()))])

    def _of_function(self, function: types.FunctionType) -> str:
        code, scope = function.__code__, function.__globals__
        names = sorted({name for inner in _nested(code) for name in inner.co_names})
        used = {name: scope[name] for name in _loaded(code, "LOAD_GLOBAL") if name in scope}
        imported = {name: _imported(name, scope) for name in _loaded(code, "IMPORT_NAME")}
        self._functions.append(function)
        self._objects.append(function)
        self._unfollowed += [*filter(None, imported.values()), *_passed_around(code, scope)]
        used |= imported
        used = {name: _parts_named(value, names) for name, value in used.items()}
        defaults = [function.__defaults__, function.__kwdefaults__]
        return _of_code(function.__code__) + self.describe([defaults, _closure(function), used])


def _is_library_class(cls: type) -> bool:
    if issubclass(cls, Component) and not cls.__module__.startswith("syntaxjax."):
        return False
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return cls.__module__ in sys.stdlib_module_names or is_library(file or "")


def _has_more_than_it_shows(value: object) -> bool:
    """Whether describing its content or its name would miss some of what it computes with."""
    if isinstance(value, types.ModuleType):
        return _is_users_module(value)
    if isinstance(value, property):
        return value.fset is not None
    if isinstance(value, collections.defaultdict):
        return True
    if isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):  # such as WORD.match
        return not isinstance(value.__self__, types.ModuleType | type | None)
    if isinstance(value, np.ufunc):
        return value.__name__.endswith("(vectorized)")
    if type(value).__module__.startswith("pandas"):  # its JSON is rounded
        return True
    is_container = isinstance(value, _PLAIN | Mapping | list | tuple | set | frozenset)
    marks = ("to_json", "dtype", "__wrapped__", "__qualname__")
    is_summarised = is_container or any(hasattr(value, name) for name in marks)
    return is_summarised and not _is_library_class(type(value))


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


def _words(code: types.CodeType) -> set[str]:
    """The names and the strings in it, since `getattr` makes a name of a string."""
    every = (word for inner in _nested(code) for word in (*inner.co_names, *inner.co_consts))
    return {word for word in every if isinstance(word, str)}


def _passed_around(code: types.CodeType, scope: Mapping[str, Any]) -> Iterator[object]:
    """A user's modules that are used other than as `module.name`, and what class bodies read."""
    for inner in _nested(code):
        value = None  # the module that has just been loaded
        for op in dis.get_instructions(inner):
            if op.opname == "EXTENDED_ARG":
                continue
            if value and op.opname in ("LOAD_ATTR", "LOAD_METHOD") and op.argval in vars(value):
                value = vars(value)[op.argval]
            else:
                yield from [value] if value else []
                value = scope.get(op.argval) if op.opname == "LOAD_GLOBAL" else None
            if op.opname == "LOAD_NAME" and op.argval in scope and op.argval != "__name__":
                yield scope[op.argval]
            if not (isinstance(value, types.ModuleType) and _is_users_module(value)):
                value = None


def _is_notebook(scope: Mapping[str, Any]) -> bool:
    return scope.get("__name__") == "__main__" and "__file__" not in scope


def _definitions(notebook: Mapping[str, Any]) -> dict[str, object]:
    """Its functions, classes and constants, without the history that IPython keeps beside them."""
    kinds = _PLAIN | tuple | type | types.FunctionType
    return {n: x for n, x in sorted(notebook.items()) if n[0] != "_" and isinstance(x, kinds)}


def _printed(value: object) -> str:
    return re.sub(r" at 0x\w+", "", repr(value))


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
