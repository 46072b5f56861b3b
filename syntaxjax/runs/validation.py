"""Checks of a config, all of which come before anything is compiled or written."""

import collections
import importlib.util
import logging
from collections.abc import Collection, Sequence
from typing import Any

from ml_collections import ConfigDict

from syntaxjax.config.keys import SECTIONS, Config, declared_fields
from syntaxjax.config.loading import completed, flat_config
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.corpus.packing.false_syntax import REPLACED
from syntaxjax.errors import UserError
from syntaxjax.losses.base import Loss
from syntaxjax.models.families.base import Family
from syntaxjax.objectives.base import BaseObjective
from syntaxjax.objectives.mixture import MAIN, Mixture, parse_shares, parse_stages
from syntaxjax.runs.record import Components

log = logging.getLogger(__name__)


def validate(editable: ConfigDict) -> Config:
    """Checks what needs no data, and freezes the config."""
    editable = completed(editable)
    config = Config.of(flat_config(editable))
    for key, field in declared_fields(config.catalogue).items():
        field.check(config.values[key])
    _check_together(config)
    for loss in config.catalogue.all(Loss):  # first, as their keys decide which of them are used
        loss.from_config(config.values).check(editable)
    components = Components.of(config.values)
    family, objective = components.family, components.objective
    if family.has_decoder != objective.writes_text:
        raise UserError(f"The family {family.name} cannot be trained with {objective.name}.")
    if family.pre_norm not in (None, config.model.pre_norm) and not config.model.pretrained:
        raise UserError(
            f"The family {family.name} has one place for its norms. Set model.pre_norm to "
            f"{str(family.pre_norm).lower()}."
        )
    stages, shares = parse_stages(config.data.stages), parse_shares(config.data.mixture)
    if (stages or shares) and not objective.mixes_datasets:
        raise UserError(
            f"The objective {objective.name} reads one dataset. Drop data.stages and data.mixture, "
            "and prepare the texts together, or go on from a first run with model.pretrained."
        )
    family.check(editable)
    objective.check(editable)
    if config.wandb.project and not importlib.util.find_spec("wandb"):
        raise UserError("wandb.project needs Weights & Biases. Install it: pip install wandb")
    _warn_of_idle_keys(config, components)
    if not (config.train.words or config.train.epochs):
        check_against_length(config)
    return config


def _is_step(value: Any) -> bool:
    return isinstance(value, int) and value >= 0


def _check_together(config: Config) -> None:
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


def check_against_length(config: Config) -> None:
    """What can be checked once `train.steps` is known."""
    optimizer, steps = config.optimizer, config.train.steps
    if optimizer.decay != "constant" and (optimizer.decay_steps or steps) < steps:
        raise UserError(
            "optimizer.decay_steps is below train.steps, so the last steps would learn nothing."
        )
    if (stages := parse_stages(config.data.stages)) and stages[-1][1] > steps:
        raise UserError(
            f"data.stages goes on until step {stages[-1][1]}, but the run ends at step {steps}. "
            "Shorten the stages, or train for longer."
        )
    for key, field in declared_fields(config.catalogue).items():
        if field.is_step and (last := max(_steps_in(config.values[key]), default=0)) > steps:
            log.warning("%s names step %d, but the run ends at step %d.", key, last, steps)


def _steps_in(value: Any) -> list[int]:
    """A key holds a step, several steps, or (step, value) pairs."""
    if not isinstance(value, tuple | list):
        return [] if value is None else [value]
    return [item[0] if isinstance(item, tuple | list) else item for item in value]


def _warn_of_idle_keys(config: Config, components: Components) -> None:
    """Of keys that were changed from their defaults, and have no effect."""
    reasons: dict[str, str] = {}
    for base in (Family, BaseObjective, Loss):
        for component in config.catalogue.all(base):
            # Several families or objectives may share a key, so the reason names none of them.
            reason = f"this run's {component.component_type} does not have it"
            if base is Loss:
                reason = f"the loss {component.name} is off"
            reasons |= dict.fromkeys(component.roles(), reason)
    if components.objective.writes_text:
        of_rows = ("data.context", "data.short_epochs")
        reasons |= dict.fromkeys(of_rows, f"the objective is {components.objective.name}")
    used = {key for component in components.used for key in component.roles()}
    reasons = {key: reason for key, reason in reasons.items() if key not in used}
    for section in (*(keys.from_config(config.values) for keys in SECTIONS), *components.used):
        reasons |= {section.fields()[name].key: why for name, why in section.idle_keys().items()}

    fields, keys_by_reason = declared_fields(config.catalogue), collections.defaultdict(list)
    for key, reason in reasons.items():
        if config.values[key] != fields[key].default:
            keys_by_reason[reason].append(key)
    for reason, keys in keys_by_reason.items():
        log.warning("%s has no effect, because %s.", ", ".join(keys), reason)


def require_false_syntax_is_read(kind: str, losses: Sequence[Loss]) -> None:
    """Or a control would be its arm over again, and would seem to show that syntax does nothing."""
    needs = {name for loss in losses for name in loss.needs()}
    if kind != "none" and not needs & REPLACED[kind]:
        read = " and ".join(sorted(needs)) or "no annotation"
        raise UserError(
            f"data.false_syntax={kind} would change nothing: this run's losses read {read}. "
            + ("Set it to wrong." if needs else "Turn on a loss that reads tags or trees.")
        )


def require_annotation(loss: Loss, objective: BaseObjective, dataset: Dataset) -> None:
    needs, counts = set(loss.needs()), dataset.train.counts
    if needs and not objective.has_annotation:
        raise UserError(
            f"The loss {loss.name} needs the words' annotation, which masked and causal models "
            f"have, and the objective {objective.name} does not."
        )
    for annotation, (share, unit) in _coverage(needs, dataset).items():
        if not share and annotation == "trees" and counts["sentences_with_brackets"]:
            raise UserError(
                f"The loss {loss.name} needs dependency arcs, and {dataset.path} has constituency "
                "brackets alone. Prepare it from CoNLL-U, or use treereg, which reads brackets."
            )
        if not share:
            how = "with `prepare --parser en_core_web_sm`, or from CoNLL-U"
            raise UserError(
                f"The loss {loss.name} needs {annotation}, and {dataset.path} has none. Make it "
                f"{'from Penn brackets' if annotation == 'brackets' else how}."
            )
        if share < 1:
            log.info("%.1f%% of the %s have %s, for %s.", 100 * share, unit, annotation, loss.name)


def _coverage(needs: Collection[str], dataset: Dataset) -> dict[str, tuple[float, str]]:
    """By the annotation's name in a message, the share that has it, and what that is a share of."""
    counts, coverage = dataset.train.counts, {}
    if "tags" in needs:
        coverage["POS tags"] = counts["tagged_tokens"] / max(1, counts["tokens"]), "tokens"
    if set(needs) - {"tags", "shared_brackets"}:
        with_trees = counts["sentences_with_trees"] if counts["arcs"] else 0
        coverage["trees"] = with_trees / counts["sentences"], "sentences"
    if "shared_brackets" in needs:
        coverage["brackets"] = counts["sentences_with_brackets"] / counts["sentences"], "sentences"
    return coverage


def check_mixture(mixture: Mixture, losses: Sequence[Loss], steps: int) -> None:
    """Every dataset must be read, and have what the losses that are on meanwhile read of it."""
    for number, rows in enumerate(mixture.rows_before(steps)):
        dataset = mixture.datasets[number]
        if not rows:
            raise UserError(
                f"None of the run's {steps} steps would read {dataset.path}. Train for longer, or "
                "change data.stages or data.mixture."
            )
        for loss in losses if number != MAIN else ():
            schedule = (loss.schedule(step, steps) for step in mixture.steps_reading(number, steps))
            if any(values is not None for values in schedule):
                _require_annotation_of_other(loss, dataset, mixture.main)


def _require_annotation_of_other(loss: Loss, other: Dataset, main: Dataset) -> None:
    # What a loss needs without reading it in a batch, such as counts of tags, comes from `main`.
    needs = set(loss.needs()) & set(loss.reads().words)
    for annotation, (share, unit) in _coverage(needs, other).items():
        if not share:
            raise UserError(
                f"The loss {loss.name} needs {annotation}, and {other.path} has none. Prepare it "
                f"as {main.path} was, or read it in a stage in which the loss is off, with "
                f"{loss.name}.changes."
            )
        if share < 1:
            log.info(f"{share:.1%} of the {unit} of {other.path} have {annotation}.")
        ours, theirs = (" and ".join(x.manifest["tree_schemes"]) for x in (main, other))
        if annotation == "trees" and ours != theirs:
            log.warning(
                f"The loss {loss.name} will read trees of different schemes: {ours} in "
                f"{main.path}, and {theirs} in {other.path}."
            )
