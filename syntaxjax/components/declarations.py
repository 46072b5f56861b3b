"""The shipped components, read from their source without importing it.

So adding one needs no list to be edited, and `--help` does not wait for JAX. For this, a shipped
component's `name`, `commands` and `field(...)` calls must be written with plain literals.
"""

import ast
import dataclasses
import functools
import importlib
import inspect
import re
from pathlib import Path
from typing import Any

from syntaxjax.components import fields
from syntaxjax.components.component import Component
from syntaxjax.components.family import Family
from syntaxjax.components.fields import Field
from syntaxjax.components.loss import Loss, WeightedLoss

_PACKAGE = Path(__file__).parents[1]
_FOLDERS = {
    "family": ("models/families",),
    "objective": ("objectives", "step"),
    "loss": ("losses",),
    "probe": ("probes",),
}
_BASES: dict[str, type[Component]] = {"family": Family, "loss": Loss}
_NAME = re.compile(r'^    name = "', re.MULTILINE)


@dataclasses.dataclass(frozen=True)
class Declaration:
    sort: str
    module: str
    node: ast.ClassDef
    file: ast.Module

    @property
    def name(self) -> str:
        return self.literal("name")

    @property
    def summary(self) -> str:
        return (ast.get_docstring(self.node) or "").partition("\n")[0]

    def load(self) -> Any:
        return getattr(importlib.import_module(self.module), self.node.name)

    def literal(self, attribute: str, default: Any = None) -> Any:
        value = self._assigned(attribute)
        return default if value is None else ast.literal_eval(value)

    @functools.cached_property
    def fields(self) -> list[Field]:
        role = _BASES.get(self.sort, Component).usual_role
        found = {}
        if WeightedLoss.__name__ in map(ast.unparse, self.node.bases):
            inherited = vars(WeightedLoss)
            for name, annotation in inspect.get_annotations(WeightedLoss).items():
                found[name] = inherited[name].declared(self.name, name, annotation, role)
        for statement in self.node.body:
            match statement:
                case ast.AnnAssign(ast.Name(name), annotation, ast.Call(ast.Name("field")) as call):
                    made = eval(ast.unparse(call), vars(fields))  # our own source, never a user's
                    found[name] = made.declared(self.name, name, ast.unparse(annotation), role)
        return list(found.values())

    def function(self, attribute: str) -> ast.FunctionDef:
        """The method of this name, or the function in `attribute = staticmethod(FUNCTION)`."""
        name, scope = attribute, self.node.body
        if isinstance(call := self._assigned(attribute), ast.Call):
            name, scope = ast.unparse(call.args[0]), self.file.body
        return next(n for n in scope if isinstance(n, ast.FunctionDef) and n.name == name)

    def _assigned(self, attribute: str) -> ast.expr | None:
        for statement in self.node.body:
            if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == attribute:
                return statement.value
        return None


@functools.cache
def shipped(sort: str) -> dict[str, Declaration]:
    """By name, in the order of their `rank`."""
    found = []
    for folder in _FOLDERS[sort]:
        for path in sorted((_PACKAGE / folder).rglob("*.py")):
            source = path.read_text("utf-8")
            if not _NAME.search(source):
                continue
            module = ".".join(path.relative_to(_PACKAGE.parent).with_suffix("").parts)
            file = ast.parse(source)
            classes = [node for node in file.body if isinstance(node, ast.ClassDef)]
            found += [Declaration(sort, module, node, file) for node in classes]
    named = [each for each in found if each.name]
    return {each.name: each for each in sorted(named, key=lambda each: each.literal("rank", 100))}
