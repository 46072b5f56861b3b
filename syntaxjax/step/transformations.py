"""Rewriting a sentence by applying an operation to each arc of its tree."""

import logging
from collections.abc import Mapping, Sequence

from syntaxjax.corpus.readers import files
from syntaxjax.corpus.readers.passages import PassageReader, find_treebanks
from syntaxjax.corpus.sentence import NO_HEAD, ROOT, Word
from syntaxjax.errors import UserError, abridged, require_choice, suggestion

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


def apply_rules(words: Sequence[Word], rules: Mapping[str, str]) -> list[str]:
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


def transform(
    data: files.Paths, rules: str | Mapping[str, str], *, encoding: str = "utf-8"
) -> list[str]:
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


def read_rules(rules: str | Mapping[str, str]) -> dict[str, str]:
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
