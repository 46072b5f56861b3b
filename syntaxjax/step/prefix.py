"""Where a tunable prefix starts."""

from collections.abc import Mapping
from typing import Any, TypedDict

import numpy as np

from syntaxjax.models.architecture import Params
from syntaxjax.step.rules import FILLER

PREFIX_LENGTH = 10


class StepFacts(TypedDict, total=False):
    """How a T5 was trained, in its run's record and in its export."""

    frozen_embeddings: bool
    max_rules: int
    pad_prefix: bool
    max_source: int
    max_target: int
    slot_relations: list[list[int]]  # for each slot of the prefix, how often it had each relation
    slot_operations: list[list[int]]
    finetuned: Any  # the model that it was tuned from, the task, the epoch and the rules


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
