"""Shipped studies. Each file has `get_study(scale)`, for the scales `laptop` and `paper`."""

from typing import Any

from syntaxjax.errors import require_choice

#: `mlm:tiny` on about 9M tokens, watched closely enough to see its early onset.
LAPTOP: dict[str, Any] = {
    "data.batch_size": 48,
    "data.sequence_length": 48,
    "train.steps": 4000,
    "eval.every": 50,
    "eval.tokens": 20_000,
    "checkpoint.every": 2000,
    "probes.names": "uas,pairs,anisotropy",
    "probes.every": 200,
    "probes.per_decade": 8,
    "probes.limit": 300,
    "probes.pairs_limit": 10,
}
PAPER: dict[str, Any] = {
    "probes.names": "uas,pairs,anisotropy",
    "probes.every": 2500,
    "probes.per_decade": 4,
    "probes.limit": 1000,
    "probes.pairs_limit": 100,
}


def at_scale(scale: str, question: str, **designs: dict[str, Any]) -> dict[str, Any]:
    require_choice("A study's scale", scale, designs)
    return {"question": question} | designs[scale]
