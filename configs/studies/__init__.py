"""Shipped studies. Each file has `get_study(scale)`, for the scales `laptop` and `paper`."""

from typing import Any

from syntaxjax import UserError

#: `laptop:masked` cut short, to 6.1M tokens. Its loss drops early, so that is watched closely.
MASKED_LAPTOP: dict[str, Any] = {
    "train.steps": 3000,
    "eval.every": 50,
    "eval.tokens": 10_000,
    "checkpoint.every": 500,
    "probes.every": 500,
    "probes.limit": 300,
}
PAPER: dict[str, Any] = {
    "probes.names": "uas,pairs,anisotropy",
    "probes.every": 2500,
    "probes.per_decade": 4,
    "probes.limit": 1000,
    "probes.pairs_limit": 100,
}


def at_scale(scale: str, question: str, **designs: dict[str, Any]) -> dict[str, Any]:
    if scale not in designs:
        raise UserError(f"A study's scale must be one of: {', '.join(designs)}.")
    return {"question": question} | designs[scale]
