"""STEP's rules: drawing them at random, writing them as a prefix, and where a tuned one starts."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, TypedDict

import numpy as np

from syntaxjax.errors import require_choice
from syntaxjax.models.architecture import Params
from syntaxjax.step.transformations import OPERATIONS

#: Relation -> operation.
Rules = Mapping[str, str]

OPERATION_NAMES = tuple(OPERATIONS)
FILLER = 1  # relation 0 with operation 1


@dataclasses.dataclass(frozen=True)
class RuleSpace:
    """The transformations over some relations. A rule's slot is `relation * 14 + operation`."""

    relations: tuple[str, ...]
    max_rules: int = 20
    padded: bool = True  # to `max_rules`, with a filler that attention sees

    def draw(self, present: Collection[str], generator: np.random.Generator) -> Rules:
        """Some of a sentence's relations and some of any, each with a uniform operation."""
        in_sentence, most = sorted(present), self.max_rules
        first, second = generator.random(2).tolist()
        from_sentence = 1 + int(first * min(len(in_sentence), most))
        from_any = int(second * (min(len(self.relations), most - from_sentence) + 1))
        chosen = [
            in_sentence[i] for i in generator.permutation(len(in_sentence))[:from_sentence].tolist()
        ]
        others = generator.permutation(len(self.relations))[:from_any].tolist()
        chosen += [self.relations[i] for i in others]
        operations = generator.integers(len(OPERATION_NAMES), size=len(chosen)).tolist()
        return dict(zip(chosen, map(OPERATION_NAMES.__getitem__, operations), strict=True))

    def prefix(self, rules: Rules) -> list[int]:
        slots = []
        for relation, operation in rules.items():
            require_choice("A relation", relation, self.relations)
            number = 1 + self.relations.index(relation)
            slots.append(number * len(OPERATION_NAMES) + OPERATION_NAMES.index(operation))
        return sorted(slots) + [FILLER] * (self.max_rules - len(slots)) * self.padded

    def rule_of(self, slot: int) -> tuple[str, str]:
        """A filler's relation is the empty string."""
        relation, operation = divmod(slot, len(OPERATION_NAMES))
        return ("", *self.relations)[relation], OPERATION_NAMES[operation]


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
