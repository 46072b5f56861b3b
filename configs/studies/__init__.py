"""Shipped studies. Each file has `get_study(scale)`, for the scales `laptop` and `paper`."""

from typing import Any

from syntaxjax import UserError

#: `mlm:tiny` on 4.6M tokens, watched closely. Short rows and more masks bring its onset forward.
LAPTOP: dict[str, Any] = {
    "data.batch_size": 72,
    "data.sequence_length": 32,
    "masking.rate": 0.25,
    "optimizer.warmup_fraction": 0.1,
    "optimizer.beta2": 0.98,
    "train.steps": 2000,
    "eval.every": 50,
    "eval.tokens": 20_000,
    "checkpoint.every": 1000,
    "probes.names": "uas,pairs,anisotropy",
    "probes.every": 100,
    "probes.per_decade": 4,
    "probes.limit": 300,
    "probes.pairs_limit": 5,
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
