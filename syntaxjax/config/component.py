"""Declaring config keys, and the base of families, objectives, losses and probes."""

import dataclasses
import enum
import inspect
import re
from collections.abc import Mapping, Sequence
from operator import ge, gt, le, lt
from typing import Any, ClassVar, Self, TypeVar, cast

from syntaxjax.errors import UserError, require_choice

Value = TypeVar("Value")

_TYPES = {kind.__name__: kind for kind in (bool, int, float, str, tuple)}
_IS_WITHIN = {"at_least": ge, "above": gt, "at_most": le, "below": lt}


class Role(enum.StrEnum):
    """Whether a key changes what a run learns, and when it may be changed."""

    FIXED = "fixed"  # changes results, and is the same for the whole of a run
    BRANCH = "branch"  # changes results, and may change where a run branches
    RESUME = "resume"  # changes results, and may change on branching or resuming
    LOCAL = "local"  # says where and how a run is computed or watched, not what it learns


@dataclasses.dataclass(frozen=True)
class Field:
    """`field` describes these."""

    default: Any
    help: str
    role: Role | None = None
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    choices: tuple[str, ...] = ()
    is_step: bool = False
    key: str = ""
    type: Any = None

    def declared(self, section: str, name: str, annotation: object, role: Role) -> "Field":
        """With what the class body adds: the key, the type, and the section's usual role."""
        words = re.findall(r"\w+", str(annotation)) + [type(self.default).__name__]  # noqa: RUF005
        kinds = [_TYPES[word] for word in words if word in _TYPES]
        key = self.key or (f"{section}.{name}" if section else name)
        if not kinds:
            raise UserError(f"Annotate the field {key} as one of: {', '.join(_TYPES)}.")
        return dataclasses.replace(self, key=key, type=kinds[0], role=self.role or role)

    @property
    def range(self) -> str:
        """In words, such as `above 0 and at most 1`; empty if any value will do."""
        if self.choices:
            return f"one of {', '.join(self.choices)}"
        return " and ".join(f"{name.replace('_', ' ')} {x}" for name, x in self._bounds.items())

    @property
    def _bounds(self) -> dict[str, float]:
        return {name: bound for name in _IS_WITHIN if (bound := getattr(self, name)) is not None}

    def check(self, value: Any) -> None:
        if self.choices:
            require_choice(self.key, value, self.choices)
        bounds = self._bounds if isinstance(value, int | float) else {}
        if not all(_IS_WITHIN[name](value, bound) for name, bound in bounds.items()):
            raise UserError(f"{self.key} is {value}, but must be {self.range}.")


def field(
    default: Value,
    help: str,
    *,
    role: Role | None = None,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
    choices: Sequence[str] = (),
    is_step: bool = False,
    key: str = "",
) -> Value:
    """Declares a config key in a component's class, as in `rank: int = field(32, "...")`.

    The key is the component's name, a dot and the attribute's name. The annotation gives its type:
    bool, int, float, str or tuple. In the component's methods, the attribute holds the key's value.

    Args:
        default: Its value where no config sets it. None makes the key optional.
        help: One or two sentences, for `--help`.
        role: By default a loss's keys may change in a branch, and other keys are fixed.
        at_least: The lowest value allowed.
        above: A bound that the value must exceed.
        at_most: The highest value allowed.
        below: A bound that the value must stay under.
        choices: The values allowed, if it is text.
        is_step: Whether it names training steps. One past the end of the run gets a warning.
        key: The whole key, to put it in another section or to share it between components.
    """
    declared = Field(
        default=default,
        help=help,
        role=role,
        at_least=at_least,
        above=above,
        at_most=at_most,
        below=below,
        choices=tuple(choices),
        is_step=is_step,
        key=key,
    )
    return cast(Value, declared)


class Section:
    """Config keys with one prefix. An instance holds their values as attributes."""

    name: ClassVar[str]
    usual_role: ClassVar[Role] = Role.FIXED

    def __init__(self, **values: Any) -> None:
        fields = self.fields()
        for name in values:
            require_choice(f"A field of {self.name}", name, fields)
        vars(self).update({name: field.default for name, field in fields.items()} | values)

    def idle_keys(self) -> dict[str, str]:
        """Those of its fields that have no effect under the other keys' values, each with why."""
        return {}

    @classmethod
    def fields(cls) -> dict[str, Field]:
        """By attribute, with those of base classes first."""
        fields: dict[str, Field] = {}
        annotations: dict[str, Any] = {}
        for base in reversed(cls.__mro__):
            annotations |= inspect.get_annotations(base)
            for name, value in vars(base).items():
                if isinstance(value, Field):
                    annotation = annotations.get(name, "")
                    fields[name] = value.declared(cls.name, name, annotation, cls.usual_role)
                elif name in fields:  # a subclass gives an inherited key another default
                    fields[name] = dataclasses.replace(fields[name], default=value)
        return fields

    @classmethod
    def roles(cls) -> dict[str, Role]:
        """By key."""
        return {field.key: field.role or cls.usual_role for field in cls.fields().values()}

    @classmethod
    def from_config(cls, values: Mapping[str, Any]) -> Self:
        """`values` are by dotted key. One that is absent has its default."""
        fields = cls.fields().items()
        return cls(**{name: values[field.key] for name, field in fields if field.key in values})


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
