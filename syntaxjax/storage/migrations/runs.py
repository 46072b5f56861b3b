"""The records of a run, run.json, and of a fine-tuning's task, finetune.json.

A run's version 2 added the list of components, and 3 renamed a component's `sort` to `type` and
added `hardware`.
"""

from collections.abc import Callable, Mapping
from typing import Any

from flax.traverse_util import flatten_dict

RUN_VERSION, FINETUNING_VERSION = 3, 1
#: In place of the hash of code that is known by its name alone.
UNKNOWN_SOURCE = "unknown"

#: (type, name, the config by dotted key) -> the record of that shipped component.
Describe = Callable[[str, str, Mapping[str, Any]], Any]

_OBJECTIVES_IN_VERSION_1 = {"bert": "mlm", "roberta": "mlm", "gpt2": "causal", "t5": "step"}


def upgrade_run(record: Any, describe: Describe) -> Any:
    """A record of any version, as today's."""
    for stage in (record, *record["earlier_stages"]):
        if record["format_version"] == 1:
            stage["components"] = _components(stage, describe)
        elif record["format_version"] == 2:
            for component in stage["components"]:
                component["type"] = component.pop("sort")
    not_always_recorded: Any = {"loss_shapes": {}, "origins": {}, "word_checkpoints": {}}
    not_always_recorded["hardware"] = [last_hardware(record, from_step=0)]
    return not_always_recorded | record


def last_hardware(record: Any, from_step: int) -> Any:
    """An entry for `hardware`. The rest of a record tells only of its last steps."""
    architecture = record["architecture"]
    how = {"dtype": architecture["dtype"], "attention": architecture.get("attention", "plain")}
    return {"from_step": from_step, "device": record["device"], **how}


def _components(stage: Any, describe: Describe) -> Any:
    values = flatten_dict(stage["config"], sep=".")
    family = values["model.family"]
    used = [("family", family), ("objective", _OBJECTIVES_IN_VERSION_1[family])]
    later_weights = [weight for _, weight in values["attention_penalty.changes"]]
    if values["attention_penalty.weight"] or any(later_weights):
        used.append(("loss", "attention_penalty"))
    if values["smoothing.kind"] != "none":
        used.append(("loss", "smoothing"))
    components = [describe(component_type, name, values) for component_type, name in used]
    if function := stage["extra_loss"]:
        extra_loss = {
            "type": "loss",
            "name": "extra_loss",
            "reference": function,
            "source": UNKNOWN_SOURCE,
            "roles": {},
            "description": f"A further loss of the user's own, {function}.",
        }
        components.append(extra_loss)
    return components


def upgrade_finetuning(
    stored: Mapping[str, object], asked: Mapping[str, object]
) -> Mapping[str, object]:
    """The first records lack some of the inputs, which are taken to be those asked for now.

    Those that name no precision were computed in float32.
    """
    return {**asked, "dtype": "float32", **stored}
