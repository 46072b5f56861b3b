"""Every config key with its default, gathered from where it is declared."""

import functools
from collections.abc import Iterable
from typing import Any

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from syntaxjax.config.catalogue import Catalogue
from syntaxjax.config.component import Component
from syntaxjax.config.fields import Field
from syntaxjax.config.keys import SECTIONS, Top, all_fields
from syntaxjax.errors import UserError
from syntaxjax.storage.records import plain

_CORE = [section.name for section in SECTIONS]


def default_config() -> ConfigDict:
    """A tiny masked model with both syntactic losses off. Only a component can add keys to it."""
    config = ConfigDict()
    add_keys(config, all_fields().values())
    return config.lock()


def add_keys(config: ConfigDict, fields: Iterable[Field]) -> None:
    with config.unlocked():
        for each in fields:
            *sections, name = each.key.split(".")
            holder = config
            for section in sections:
                if section not in holder:
                    holder[section] = ConfigDict()
                holder = holder[section]
            if name in holder:
                del holder[name]
            holder[name] = placeholder(each.type) if each.default is None else _typed_default(each)


def _typed_default(field: Field) -> Any:
    return field.type(field.default)


def declared_fields(catalogue: Catalogue) -> dict[str, Field]:
    """By key, with those of the user's components."""
    fields = list(all_fields().values())
    for component in catalogue.own(Component):
        if component.fields() and component.name in (*_CORE, *Top.fields()):
            raise UserError(f"A component cannot be called {component.name}, as our keys are.")
        fields += component.fields().values()
    return {each.key: each for each in fields}


@functools.cache
def default_values() -> dict[str, Any]:
    """Of the shipped keys, as a run's record would hold them."""
    return plain({key: each.default for key, each in all_fields().items()})
