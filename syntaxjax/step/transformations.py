"""STEP's transformations: applying rules to a tree, drawing them, and writing them as a prefix."""

import dataclasses
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypedDict

import numpy as np

from syntaxjax.corpus.readers import files
from syntaxjax.corpus.readers.passages import PassageReader, find_treebanks
from syntaxjax.corpus.sentence import NO_HEAD, ROOT, Word
from syntaxjax.errors import UserError, abridged, require_choice, suggestion
from syntaxjax.models.architecture import Params

log = logging.getLogger(__name__)


#: Templates for a dependent on the left of its head, and on the right if that differs.
#: H is all that is built for the head so far, and D the dependent's output. r is the relation,
#: h and d are the two lemmas, and D* is D unless the dependent is a leaf.
OPERATIONS = {
    "concat": ("D H", "H D"),
    "concat-deprel": ("D r H", "H r D"),
    "rev-deprel": ("H r D", "D r H"),
    "rev": ("H D", "D H"),
    "improved-triple": ("H ( h r d ) D*",),
    "improved-triple-by": ("H ( d r by h ) D*",),
    "bracket-1": ("H ( r D )",),
    "bracket-invert-1": ("D ( r by H )",),
    "bracket-2": ("( H r D )",),
    "bracket-invert-2": ("( D r by H )",),
    "bracket-3": ("H ( D )",),
    "bracket-4": ("H r ( D )",),
    "ignore-dep": ("H",),
    "bracket-full": ("H ( r D )",),  # a head's dependents with this operation share one bracket
}


#: Each operation's symbols, by whether the dependent is on the right.
_TEMPLATES = {name: (sides[0].split(), sides[-1].split()) for name, sides in OPERATIONS.items()}
#: Relation -> operation.
Rules = Mapping[str, str]
OPERATION_NAMES = tuple(OPERATIONS)
FILLER = 1  # relation 0 with operation 1
PREFIX_LENGTH = 10


class MissingLemma(UserError):
    pass


def _bottom_up(words: Sequence[Word]) -> tuple[list[int], list[list[int]]]:
    """Positions with every dependent before its head, and each position's dependents in order."""
    dependents: list[list[int]] = [[] for _ in range(len(words) + 1)]
    for position, word in enumerate(words, 1):
        dependents[word.head].append(position)
    top_down = list(dependents[ROOT])
    for position in top_down:
        top_down += dependents[position]
    return top_down[::-1], dependents


def linearise(words: Sequence[Word]) -> list[str]:
    """The tree as the T5+Dep Parse baseline writes it: `( fed nsubj Mia obj ( cat det a ) )`."""
    positions, dependents = _bottom_up(words)
    outputs: dict[int, list[str]] = {}
    for position in positions:
        inner = [x for d in dependents[position] for x in (words[d - 1].relation, *outputs.pop(d))]
        form = words[position - 1].form
        outputs[position] = ["(", form, *inner, ")"] if inner else [form]
    return [item for root in dependents[ROOT] for item in outputs[root]]


def apply_rules(words: Sequence[Word], rules: Rules) -> list[str]:
    """The output words. A head takes its left dependents and then its right, the nearest first.

    >>> words = [Word("Mia", 0, 3, head=2, relation="nsubj"), Word("sang", 4, 8, head=0)]
    >>> apply_rules(words, {"nsubj": "bracket-1"})
    ['sang', '(', 'nsubj', 'Mia', ')']
    """
    positions, dependents = _bottom_up(words)
    outputs: dict[int, list[str]] = {}
    for position in positions:
        head, own = words[position - 1], dependents[position]
        if not own:
            outputs[position] = [head.form]
            continue
        order = [d for d in reversed(own) if d < position] + [d for d in own if d > position]
        operations = {d: rules.get(words[d - 1].relation, "concat") for d in order}
        bracketed = [d for d in order if operations[d] == "bracket-full"]
        built = [head.form]
        for dependent, operation in operations.items():
            template = _TEMPLATES[operation][dependent > position]
            if operation == "bracket-full":
                opening = "(" if dependent == bracketed[0] else ","
                closing = [")"] if dependent == bracketed[-1] else []
                template = ["H", opening, "r", "D", *closing]
            word, output = words[dependent - 1], outputs.pop(dependent)
            if "h" in template and not (head.lemma and word.lemma):
                raise MissingLemma(f"{operation} needs lemmas for {head.form!r} and {word.form!r}.")
            parts = {"H": built, "D": output, "D*": output if dependents[dependent] else []}
            parts |= {"r": [word.relation], "h": [head.lemma], "d": [word.lemma]}
            built = [item for symbol in template for item in parts.get(symbol, [symbol])]
        outputs[position] = built
    return [item for root in dependents[ROOT] for item in outputs[root]]


def transform(data: files.Paths, rules: str | Rules, *, encoding: str = "utf-8") -> list[str]:
    """Each sentence of CoNLL-U files, rewritten by rules such as `obj=rev,nsubj=bracket-1`.

    A relation matches exactly, so `nsubj` leaves `nsubj:pass` alone. One with no rule gets
    `concat`, which keeps the order of a projective tree.

    Args:
        data: Files, folders or globs of CoNLL-U.
        rules: An operation for each relation, as in `obj=rev,nsubj=bracket-1`. In Python, a
            dictionary will do too.
        encoding: Of the files.
    """
    chosen = read_rules(rules)
    lines, relations = [], set()
    reader = PassageReader(encoding)
    for path in find_treebanks(data):
        for number, sentence in enumerate(reader.read_trees(path), 1):
            try:
                if any(word.head == NO_HEAD for word in sentence.words):
                    raise UserError("a word has no head. Parse it, or remove it.")
                lines.append(" ".join(apply_rules(sentence.words, chosen)))
            except UserError as error:
                raise UserError(f"{path}, sentence {number}: {error}") from None
            relations |= {word.relation for word in sentence.words if word.head != ROOT}
    if not lines:
        raise UserError(f"There are no sentences in {abridged(files.as_list(data))}.")
    reader.report()
    for relation in sorted(chosen.keys() - relations):
        log.warning("No arc has the relation %s.%s", relation, suggestion(relation, relations))
    return lines


def read_rules(rules: str | Rules) -> dict[str, str]:
    chosen = _parse_rules(rules) if isinstance(rules, str) else dict(rules)
    for operation in chosen.values():
        require_choice("An operation", operation, OPERATIONS)
    return chosen


def _parse_rules(text: str) -> dict[str, str]:
    rules = {}
    for rule in filter(str.strip, text.split(",")):
        relation, _, operation = (part.strip() for part in rule.partition("="))
        if not (relation and operation):
            raise UserError(f"The rule {rule!r} is not RELATION=OPERATION, such as obj=rev.")
        if relation in rules:
            raise UserError(f"There are two rules for {relation}. Keep one.")
        rules[relation] = operation.lower()
    return rules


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
