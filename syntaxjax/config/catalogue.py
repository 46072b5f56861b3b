"""Finding components by name: the shipped ones, and those that a user names."""

import contextvars
import importlib
import os
import re
import sys
import types
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from syntaxjax.config.component import DEFINED, Component
from syntaxjax.config.shipped import SHIPPED, shipped_class
from syntaxjax.config.source_hash import source_hash
from syntaxjax.config.user_code import execute_file, explained, is_executed_file
from syntaxjax.errors import UserError, require_choice
from syntaxjax.storage.paths import PathLike, local_path

Kind = TypeVar("Kind", bound=Component)
#: A `.py` file or an import path, with `:CLASS` for one of its components; or the class itself.
Reference = PathLike | type[Component]
References = Reference | Sequence[Reference]


class SentComponents(NamedTuple):
    """The components that a study has sent to this worker."""

    classes: dict[str, list[type[Component]]]  # by the reference that a config has
    references: dict[type[Component], str]  # what a class is called where it was loaded


sent_components = contextvars.ContextVar[SentComponents | None]("sent_components", default=None)


class Catalogue:
    """A user's component takes the place of a shipped one of its name.

    So a later release can ship any name without breaking a program that uses it already.
    """

    def __init__(self, references: References = ()) -> None:
        self._of_user: dict[tuple[str, str], type[Component]] = {}  # by type and name
        for reference in as_references(references):
            for component in load_reference(reference):
                key = component.component_type, component.name
                earlier = self._of_user.setdefault(key, component)
                if earlier is not component:
                    raise UserError(
                        f"{reference_of(earlier)} and {reference_of(component)} are both called "
                        f"{component.name}. Rename one."
                    )

    def of_user(self, base: type[Kind]) -> list[type[Kind]]:
        return [cls for cls in self._of_user.values() if issubclass(cls, base)]

    def find_of_user(self, base: type[Kind], name: str) -> type[Kind] | None:
        return next((cls for cls in self.of_user(base) if cls.name == name), None)

    def names(self, base: type[Component]) -> list[str]:
        of_user = [cls.name for cls in self.of_user(base)]
        return list(dict.fromkeys([*SHIPPED[base.component_type], *of_user]))

    def all(self, base: type[Kind]) -> list[type[Kind]]:
        return [self.find(base, name) for name in self.names(base)]

    def find(self, base: type[Kind], name: str, setting: str = "") -> type[Kind]:
        """`setting` is what the user called it, for the message if there is no such component."""
        require_choice(setting or f"The {base.component_type}", name, self.names(base))
        return self.find_of_user(base, name) or shipped_class(base.component_type, name)


def as_references(references: References) -> tuple[str, ...]:
    """As text that means the same from any working folder."""
    listed = [references] if isinstance(references, str | os.PathLike | type) else references
    texts = []
    for reference in listed:
        if isinstance(reference, type) and issubclass(reference, Component):
            texts.append(reference_of(reference))
        elif isinstance(reference, str | os.PathLike):
            where, name = _split(os.fspath(reference).strip())
            where = str(local_path(where)) if where.lower().endswith(".py") else where
            texts.append(f"{where}:{name}" if name else where)
        else:
            raise UserError(f"components must be files, import paths or classes, not {reference}.")
    return tuple(dict.fromkeys(filter(None, texts)))


def reference_of(component: type[Component]) -> str:
    if (sent := sent_components.get()) and component in sent.references:
        return sent.references[component]
    module = component.__module__
    where = sys.modules[module].__file__ if is_executed_file(module) else module
    return f"{where}:{component.__qualname__}"


def is_shipped(component: type[Component]) -> bool:
    return component.__module__.startswith("syntaxjax.")


def _split(reference: str) -> tuple[str, str]:
    where, _, name = reference.rpartition(":")
    return (where, name) if where and not name.lower().endswith(".py") else (reference, "")


def load_reference(reference: str) -> list[type[Component]]:
    if (sent := sent_components.get()) and reference in sent.classes:
        return sent.classes[reference]
    where, name = _split(reference)
    if defined := [cls for cls in DEFINED if (cls.__module__, cls.__qualname__) == (where, name)]:
        return [_checked(defined[-1])]  # a notebook's cell may have run more than once
    if where.lower().endswith(".py"):
        if not Path(where).is_file():
            raise UserError(f"{where}: no such file of components.")
        module = execute_file(Path(where))
    else:
        module = _imported(where)
    classes = [cls for cls in vars(module).values() if isinstance(cls, type)]
    components = [cls for cls in classes if cls in DEFINED and not is_shipped(cls)]
    components = [cls for cls in components if not name or cls.__name__ == name]
    if not components:
        raise UserError(
            f"{where} defines no component{f' {name}' if name else ''}. A component is a subclass "
            'of Loss, WeightedLoss, Probe, Family or Objective that sets name = "...".'
        )
    return [_checked(cls) for cls in components]


def _imported(name: str) -> types.ModuleType:
    if not re.fullmatch(r"\w+(\.\w+)*", name):
        raise UserError(f"{name} is neither a .py file nor an import path.")
    try:
        with explained():
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise UserError(f"{name} cannot be imported: {error}. Name its .py file.") from None


def _checked(component: type[Component]) -> type[Component]:
    if is_executed_file(component.__module__):
        source_hash(component)  # now, before its code has run
    component.check_definition()
    return component
