"""The components that a config chooses, with their keys' values."""

import dataclasses
from typing import Self

from syntaxjax.config.catalogue import Catalogue, is_shipped, reference_of
from syntaxjax.config.component import Component
from syntaxjax.config.keys import KeyValues
from syntaxjax.config.source_hash import source_hash
from syntaxjax.losses.base import Loss
from syntaxjax.losses.function import FunctionLoss
from syntaxjax.models.families.base import Family
from syntaxjax.objectives.base import BaseObjective
from syntaxjax.runs.record import ComponentRecord


@dataclasses.dataclass(frozen=True)
class Components:
    family: Family
    objective: BaseObjective
    losses: list[Loss]  # those that are on at some step

    @classmethod
    def of(cls, values: KeyValues) -> Self:
        """The files in the key `components` are executed."""
        catalogue = Catalogue(values["components"])
        family = catalogue.find(Family, values["model.family"], "model.family")
        named = values["objective"] or family.objective
        objective = catalogue.find(BaseObjective, named, "objective")
        losses = [loss.from_config(values) for loss in catalogue.all(Loss)]
        used = [loss for loss in losses if loss.is_used()]
        return cls(family.from_config(values), objective.from_config(values), used)

    @property
    def used(self) -> list[Component]:
        return [self.family, self.objective, *self.losses]

    def records(self) -> list[ComponentRecord]:
        return [component_record(component) for component in self.used]


def code_hash(component: Component) -> str | None:
    """None for a shipped component, whose results a release keeps."""
    if isinstance(component, FunctionLoss):
        return source_hash(component.function)
    return None if is_shipped(type(component)) else source_hash(type(component))


def component_record(component: Component) -> ComponentRecord:
    record = ComponentRecord(
        type=component.component_type,
        name=component.name,
        reference=reference_of(type(component)),
        source=code_hash(component),
        roles=component.roles(),
        description=component.describe(),
    )
    if isinstance(component, BaseObjective):
        fields = component.fields()
        record["writes_text"] = component.writes_text
        record["target_keys"] = [fields[n].key for n in fields if n not in component.training_only]
    return record
