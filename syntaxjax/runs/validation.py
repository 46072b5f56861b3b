"""Checks of a config that need no data and no compilation."""

import collections
import importlib.util
import logging
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from syntaxjax.config.catalogue import Catalogue
from syntaxjax.config.defaults import declared_fields
from syntaxjax.config.fields import Field
from syntaxjax.config.keys import SECTIONS
from syntaxjax.config.loading import flat_config
from syntaxjax.errors import UserError
from syntaxjax.losses.base import Loss
from syntaxjax.runs.components import Components

log = logging.getLogger(__name__)


def validate(config: ConfigDict) -> None:
    values = flat_config(config)
    fields = declared_fields(Catalogue(config.components))
    for key, each in fields.items():
        each.check(values[key])
    _check_together(config)
    for loss in Catalogue(config.components).all(Loss):  # first, as they decide which are used
        loss.from_config(values).check(config)
    components = Components.of(values)
    family, objective = components.family, components.objective
    if family.has_decoder != objective.writes_text:
        raise UserError(f"The family {family.name} cannot be trained with {objective.name}.")
    if family.pre_norm not in (None, config.model.pre_norm) and not config.model.pretrained:
        raise UserError(
            f"The family {family.name} has one place for its norms. Set model.pre_norm to "
            f"{str(family.pre_norm).lower()}."
        )
    family.check(config)
    objective.check(config)
    if config.wandb.project and not importlib.util.find_spec("wandb"):
        raise UserError("wandb.project needs Weights & Biases. Install it: pip install wandb")
    _warn_of_idle_keys(values, fields, components)
    if not (config.train.words or config.train.epochs):
        check_against_length(config)


def _is_step(value: Any) -> bool:
    return isinstance(value, int) and value >= 0


def _check_together(config: ConfigDict) -> None:
    model, window = config.model, config.train.profile
    if not config.data.path:
        raise UserError(
            "Name a dataset with --config.data.path=DATASET; `syntaxjax prepare` makes one."
        )
    if model.width % model.heads and not model.pretrained:
        raise UserError(f"model.heads ({model.heads}) must divide model.width ({model.width}).")
    if config.data.short_epochs and config.data.short_length >= config.data.sequence_length:
        raise UserError(
            f"data.short_length ({config.data.short_length}) must be below data.sequence_length "
            f"({config.data.sequence_length}). Lower it, or set data.short_epochs to 0."
        )
    if not all(map(_is_step, config.checkpoint.keep_state)):
        raise UserError("checkpoint.keep_state must be steps, such as (100,200).")
    if not all(_is_step(words) and words for words in config.checkpoint.words):
        raise UserError(
            "checkpoint.words must be whole numbers of words, such as (1000000,2000000)."
        )
    if window and not (len(window) == 2 and all(map(_is_step, window)) and window[0] < window[1]):
        raise UserError("train.profile must be a step and a later one, such as (100,110).")


def check_against_length(config: ConfigDict) -> None:
    """What can be checked once `train.steps` is known."""
    optimizer, steps = config.optimizer, config.train.steps
    if optimizer.decay != "constant" and (optimizer.decay_steps or steps) < steps:
        raise UserError(
            "optimizer.decay_steps is below train.steps, so the last steps would learn nothing."
        )
    values = flat_config(config)
    for key, each in declared_fields(Catalogue(config.components)).items():
        if each.is_step and (last := max(_steps_in(values[key]), default=0)) > steps:
            log.warning("%s names step %d, but the run ends at step %d.", key, last, steps)


def _steps_in(value: Any) -> list[int]:
    """A key holds a step, several steps, or (step, value) pairs."""
    if not isinstance(value, tuple | list):
        return [] if value is None else [value]
    return [each[0] if isinstance(each, tuple | list) else each for each in value]


def _warn_of_idle_keys(
    values: Mapping[str, Any], fields: Mapping[str, Field], components: Components
) -> None:
    reasons: dict[str, str] = {}
    for component in components.unused:
        state = "is off" if isinstance(component, Loss) else "is not used"
        keys = [each.key for each in component.fields().values()]
        reasons |= dict.fromkeys(keys, f"the {component.component_type} {component.name} {state}")
    if components.objective.writes_text:
        of_rows = ("data.context", "data.short_epochs")
        reasons |= dict.fromkeys(of_rows, f"the objective is {components.objective.name}")
    for component in components.used:
        for each in component.fields().values():
            reasons.pop(each.key, None)
    for section in (*(each.from_config(values) for each in SECTIONS), *components.used):
        own = section.fields()
        reasons |= {own[name].key: reason for name, reason in section.idle_keys().items()}

    changed = collections.defaultdict(list)
    for key, reason in reasons.items():
        if key in fields and values[key] != fields[key].default:
            changed[reason].append(key)
    for reason, keys in changed.items():
        log.warning("%s has no effect, because %s.", ", ".join(keys), reason)
