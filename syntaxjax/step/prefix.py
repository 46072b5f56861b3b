"""Where a tunable prefix starts."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from syntaxjax.models.architecture import Params
from syntaxjax.step.rules import FILLER

PREFIX_LENGTH = 10


def initial_prefix(params: Params, step_facts: Mapping[str, Any], length: int) -> Params:
    """The `prefix` entry of the parameters, or nothing if it is to be drawn from N(0, 1).

    Each vector is the mean of that slot over padded dev prefixes. A tuned prefix is kept.
    """
    if "prefix" in params and len(params["prefix"]["embedding"]) == length:
        return {"prefix": params["prefix"]}
    if not length or "slot_relations" not in step_facts:
        return {}
    vectors = 0
    for part, filler in (("relations", 0), ("operations", FILLER)):
        counts, table = np.array(step_facts[f"slot_{part}"]), params["rules"][part]["embedding"]
        past_the_slots = np.eye(len(table))[[filler] * length]
        shares = np.vstack([counts / counts.sum(axis=1, keepdims=True), past_the_slots])[:length]
        vectors = vectors + shares @ np.asarray(table)
    return {"prefix": {"embedding": np.asarray(vectors, np.float32)}}
