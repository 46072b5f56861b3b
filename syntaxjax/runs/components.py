"""The components that a config chooses, with their keys' values."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from syntaxjax.config.catalogue import Catalogue, is_shipped, reference_of
from syntaxjax.config.component import Component
from syntaxjax.config.source_hash import source_hash
from syntaxjax.losses.base import Loss
from syntaxjax.losses.function import ExtraLoss, FunctionLoss
from syntaxjax.models.families.base import Family
from syntaxjax.objectives.base import BaseObjective


@dataclasses.dataclass(frozen=True)
class Components:
    family: Family
    objective: BaseObjective
    losses: list[Loss]  # those that are on at some step
    unused: list[Component]

    @classmethod
    def of(cls, values: Mapping[str, Any], extra_loss: ExtraLoss | None = None) -> Self:
        """`values` are a config's, by dotted key. The files in `components` are executed."""
        catalogue = Catalogue(values.get("components", ()))
        family = catalogue.find(Family, values["model.family"], "model.family")
        named = values.get("objective") or family.objective
        objective = catalogue.find(BaseObjective, named, "objective")
        losses = [each.from_config(values) for each in catalogue.all(Loss)]
        used = [loss for loss in losses if loss.is_used()]
        others = [*catalogue.all(Family), *catalogue.all(BaseObjective)]
        unused = [each.from_config(values) for each in others if each not in (family, objective)]
        return cls(
            family.from_config(values),
            objective.from_config(values),
            [*used, FunctionLoss(extra_loss)] if extra_loss else used,
            [*unused, *(loss for loss in losses if loss not in used)],
        )

    @property
    def used(self) -> list[Component]:
        return [self.family, self.objective, *self.losses]

    def records(self) -> list[dict[str, Any]]:
        """For run.json: enough to compare and report runs without the components' code."""
        return [_record(each) for each in self.used]


def code_hash(component: Component) -> str | None:
    """None for a shipped component, whose results a release keeps."""
    if isinstance(component, FunctionLoss):
        return source_hash(component.function)
    return None if is_shipped(type(component)) else source_hash(type(component))


def _record(component: Component) -> dict[str, Any]:
    fields = component.fields()
    record: dict[str, Any] = {
        "sort": component.component_type,
        "name": component.name,
        "reference": reference_of(type(component)),
        "source": code_hash(component),
        "roles": {each.key: each.role for each in fields.values()},
        "description": component.describe(),
    }
    if isinstance(component, BaseObjective):
        targets = [each.key for name, each in fields.items() if name not in component.training_only]
        record |= {"writes_text": component.writes_text, "target_keys": targets}
    return record
