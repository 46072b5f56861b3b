"""Reading a run's record of format version 1, which did not list its components."""

from typing import Any

from syntaxjax.config.loading import flat_config
from syntaxjax.losses.function import EXTRA_LOSS
from syntaxjax.runs.components import Components

#: In place of a hash: version 1 recorded only the name of an `extra_loss`.
UNKNOWN_SOURCE = "unknown"


def from_version_1(record: dict[str, Any]) -> dict[str, Any]:
    stages = [_with_components(stage) for stage in record["earlier_stages"]]
    return _with_components(record) | {"earlier_stages": stages}


def _with_components(stage: dict[str, Any]) -> dict[str, Any]:
    components = Components.of(flat_config(stage["config"])).records()
    if name := stage["extra_loss"]:
        components.append(
            {"sort": "loss", "name": EXTRA_LOSS, "reference": name, "source": UNKNOWN_SOURCE}
            | {"roles": {}, "description": f"A further loss of the user's own, {name}."}
        )
    return stage | {"components": components}
