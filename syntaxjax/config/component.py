"""What families, objectives, losses and probes have in common."""

import re
from typing import Any, ClassVar

from syntaxjax.config.fields import Section
from syntaxjax.errors import UserError

#: Every component class that this process has defined, the newest last.
DEFINED: list[type["Component"]] = []


class Component(Section):
    """A class with a `name` of its own is a component that a config can use."""

    component_type: ClassVar[str]  # family, objective, loss or probe

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            return
        if not isinstance(cls.name, str) or not re.fullmatch(r"[a-z][a-z0-9_]*", cls.name):
            raise UserError(
                f"The name of {cls.__name__} is {cls.name!r}. Use lower-case letters, digits and "
                'underscores, as in name = "my_idea".'
            )
        DEFINED.append(cls)

    @classmethod
    def check_definition(cls) -> None:
        """Raises `UserError` if a user's class lacks something, or declares it wrongly."""

    def check(self, config: Any) -> None:
        """Raises `UserError` if its keys contradict each other, or the rest of the config."""

    def describe(self) -> str:
        """A sentence for the model card."""
        values = ", ".join(f"{name} {getattr(self, name)}" for name in self.fields())
        return f"{self.name}: {values}." if values else f"{self.name}."
