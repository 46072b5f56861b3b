"""Does a model learn the hierarchical rule from text that a linear rule fits as well?

    syntaxjax study --design hierarchy:laptop --out DIR
    syntaxjax study --design hierarchy:laptop,task=tense --out DIR

The study generates its own data. The laptop's settings were chosen on seeds from 100 up, and its
losses' on questions alone. The paper's scale has the sizes of Murty et al. (2023), and its losses'
settings are not tuned.
"""

import functools
from pathlib import Path
from typing import Any

from syntaxjax.configs.studies import at_scale

from syntaxjax import UserError, testbed
from syntaxjax.errors import require_choice
from syntaxjax.eval_data.testbeds import CENTRE_EMBEDDED, LINES, require_testbed

_LAPTOP = {
    "model.width": 48,
    "model.heads": 4,
    "model.feedforward": 96,
    "data.batch_size": 16,
    "data.sequence_length": 32,
    "optimizer.cooldown_fraction": 0.2,
    "train.steps": 1000,
    "train.updates_per_call": 10,
    "checkpoint.every": 0,
    "eval.every": 250,
    "eval.tokens": 2000,
    "probes.every": 100,
    "probes.limit": 96,
}
_PAPER = {
    "model.layers": 6,
    "model.width": 512,
    "model.heads": 8,
    "model.feedforward": 2048,
    "model.dropout": 0.1,
    "data.batch_size": 8,
    "data.sequence_length": 32,
    "optimizer.learning_rate": 1e-4,
    "optimizer.warmup_fraction": 1 / 30,
    "train.steps": 300_000,
    "checkpoint.every": 30_000,
    "eval.every": 3000,
    "probes.every": 3000,
    "probes.limit": 500,
}
_ARMS = {
    "baseline": {},
    "treereg": {"treereg.weight": 0.15, "treereg.layer": 3},
    "tree_planting": {
        "tree_planting.weight": 2.0,
        "tree_planting.block": 1,
        "tree_planting.heads": 4,
    },
}
_DATA: dict[str, dict[str, Any]] = {
    "laptop": {"task": "questions", "centre_embedded": CENTRE_EMBEDDED, "lines": LINES},
    "paper": {"task": "questions", "centre_embedded": 1 / 3, "lines": 100_000},
}
#: At the laptop's scale. A model of tense keeps the linear rule for longer.
_TENSE_STEPS, _TENSE_CENTRE_EMBEDDED = 1500, 0.33


def _make(folder: Path, **settings: Any) -> dict[str, Any]:
    made = testbed(folder, **settings)
    return {"overrides": {"data.path": made["dataset"]}, "files": {"hierarchy": made["lines"]}}


def _data_options(defaults: dict[str, Any], options: list[str]) -> dict[str, Any]:
    """Each `KEY=VALUE`, with the type of its default."""
    settings = {}
    for option in options:
        key, _, value = (part.strip() for part in option.partition("="))
        require_choice("An option of hierarchy", key, defaults)
        try:
            settings[key] = type(defaults[key])(value)
        except ValueError:
            raise UserError(f"{key} is {value!r}. Write it as in {key}={defaults[key]}.") from None
    return settings


def get_study(variant: str = "laptop") -> dict[str, Any]:
    """A scale, and after commas any of `task=`, `centre_embedded=` and `lines=`."""
    scale, *options = variant.split(",")
    question = "Do trees teach a model the hierarchical rule?"
    design = at_scale(
        scale,
        question,
        laptop={"config": "laptop", "overrides": dict(_LAPTOP), "limit": 500},
        paper={"config": "causal:tiny", "overrides": dict(_PAPER), "limit": 0},
    )
    named = _data_options(_DATA[scale], options)
    if scale == "laptop" and named.get("task") == "tense":
        design["overrides"]["train.steps"] = _TENSE_STEPS
        named.setdefault("centre_embedded", _TENSE_CENTRE_EMBEDDED)
    data = _DATA[scale] | named
    require_testbed(**data)
    if options:
        design["question"] = f"{question} ({', '.join(options).replace('_', '-')})"
    return design | {
        "data": functools.partial(_make, **data),
        "arms": dict(_ARMS),
        "controls": ["treereg", "tree_planting"],
        "labels": {"baseline": "Baseline", "treereg": "TreeReg", "tree_planting": "Tree planting"},
        "seeds": list(range(12)),
        "primary": {"name": "hierarchy", "difference": 30},
        "measures": [{"name": "hierarchy", "threshold": 80, "label": "Seeds that generalise (%)"}],
    }
