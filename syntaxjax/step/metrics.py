"""Scores of generated text. Shares run from 0 to 1; BLEU, chrF and TER are on sacreBLEU's 100."""

import collections
import contextlib
import functools
import re
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import sacrebleu
from rapidfuzz.distance import Levenshtein

from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer

Scores = dict[str, float]
#: (predictions, gold) -> scores, of which the first is the headline: a mean over the rows.
Scorer = Callable[[Sequence[str], Sequence[str]], Scores]

_JOINED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_CHUNK = re.compile(r"\(([^()]*)\)")

# Logical forms are put in one spelling, without recursion, so equal trees are equal strings.
MAX_NESTING = 200
_UNORDERED = ("intersection", "or")
_TERM = re.compile(r" ?(\*?) ?([^ (),=*]++) ?(\(?)")
_ROLE = re.compile(r" ?([^ (),=*][^(),=*]*+)=")
_AFTER_TERM = re.compile(r" ?([,)])")
_VARIABLE = re.compile(r"[(,] ?(x ?_ ?)?\d+ ?[,)]|^LAMBDA \w \.")


def scored_text(tokenizer: Tokenizer, ids: Sequence[int]) -> str:
    """As the authors compare it: no special tokens, and no space before punctuation or clitics."""
    special = set(tokenizer.special_ids)
    text = " ".join(tokenizer.decode([i for i in ids if i not in special]).split())
    for spaced in _JOINED:
        text = text.replace(spaced, spaced.strip())
    return text


def exact_match(predictions: Sequence[str], gold: Sequence[str]) -> float:
    return float(np.mean([a == b for a, b in zip(predictions, gold, strict=True)]))


def edit_scores(predictions: Sequence[str], gold: Sequence[str]) -> Scores:
    distances = np.array(list(map(Levenshtein.distance, predictions, gold)))
    return {
        "exact_match": exact_match(predictions, gold),
        "edit_distance": distances.mean(),
        "edit_distance_per_character": np.mean(distances / [max(1, len(each)) for each in gold]),
    }


def text_scores(predictions: Sequence[str], gold: Sequence[str]) -> Scores:
    metrics = {"bleu": sacrebleu.BLEU(), "chrf": sacrebleu.CHRF(), "ter": sacrebleu.TER()}
    scores = {name: each.corpus_score(predictions, [gold]).score for name, each in metrics.items()}
    return {"exact_match": exact_match(predictions, gold), **scores}


def chunk_scores(predictions: Sequence[str], gold: Sequence[str]) -> Scores:
    """Micro-averaged over multisets of innermost brackets. Positions and case are ignored."""

    def chunks(text: str) -> collections.Counter[str]:
        return collections.Counter(filter(None, map(str.strip, _CHUNK.findall(text.lower()))))

    found, wanted = list(map(chunks, predictions)), list(map(chunks, gold))
    shared = sum((a & b).total() for a, b in zip(found, wanted, strict=True))
    guesses, answers = (sum(each.total() for each in side) for side in (found, wanted))
    return {
        "exact_match": exact_match(predictions, gold),
        "precision": shared / max(1, guesses),
        "recall": shared / max(1, answers),
        "f1": 2 * shared / max(1, guesses + answers),
    }


class Malformed(ValueError):
    pass


def has_variables(text: str) -> bool:
    """Whether a form is in the notation of COGS's own files, or of ReCOGS.

    >>> has_variables("goat ( x _ 1 ) AND sneeze . agent ( x _ 2 , x _ 1 )")
    True
    >>> has_variables("sneeze ( agent = goat )")
    False
    """
    return _VARIABLE.search(text) is not None


def _check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise Malformed(f"it nests deeper than {MAX_NESTING}")


def canonical_cogs(text: str, as_set: bool = False) -> str:
    """A variable-free form with its arguments sorted and, `as_set`, repeated ones merged.

    >>> canonical_cogs("eat ( theme = cake ( nmod . on = * table ) , agent = ? )")
    'eat(agent=?,theme=cake(nmod . on=*table))'
    """
    text, at = " ".join(text.split()), 0

    def take(pattern: re.Pattern[str], what: str) -> re.Match[str]:
        nonlocal at
        if not (match := pattern.match(text, at)):
            raise Malformed(f"{what} should come at character {at + 1}")
        at = match.end()
        return match

    unclosed: list[tuple[str, list[str]]] = []
    while True:
        role = take(_ROLE, "a role and =")[1].replace(".", " . ") + "=" if unclosed else ""
        star, name, bracket = take(_TERM, "a name").groups()
        term = " ".join(role.split()).replace(" =", "=") + star + name
        if bracket:
            unclosed.append((term, []))
            _check_nesting(len(unclosed))
            continue
        while unclosed:
            unclosed[-1][1].append(term)
            if take(_AFTER_TERM, "a comma or )")[1] == ",":
                break
            head, arguments = unclosed.pop()
            term = f"{head}({','.join(sorted(set(arguments) if as_set else arguments))})"
        if not unclosed:
            if at < len(text):
                raise Malformed(f"it goes on after its end, at character {at + 1}")
            return term


def canonical_funql(text: str, arities: Mapping[str, int]) -> str:
    """Prefix notation, in which only a variadic symbol has brackets. Unlisted ones are constants.

    >>> canonical_funql("( intersection _to b _from a )", {"_to": 1, "_from": 1})
    'intersection(_from(a) _to(b))'
    """
    tokens = iter(re.findall(r"[()]|[^\s()]+", text))
    unclosed: list[tuple[str, int | None, list[str]]] = []

    def close() -> str:
        symbol, _, children = unclosed.pop()
        return f"{symbol}({' '.join(sorted(children) if symbol in _UNORDERED else children)})"

    for token in tokens:
        if token == "(" or arities.get(token):
            symbol, arity = (next(tokens, ")"), None) if token == "(" else (token, arities[token])
            if symbol in ("(", ")"):
                raise Malformed("a symbol should follow (")
            unclosed.append((symbol, arity, []))
            _check_nesting(len(unclosed))
            continue
        if token == ")" and (not unclosed or unclosed[-1][1] is not None):
            raise Malformed("a ) comes where an argument should")
        term = close() if token == ")" else token
        while unclosed:
            unclosed[-1][2].append(term)
            if len(unclosed[-1][2]) != unclosed[-1][1]:
                break
            term = close()
        if not unclosed:
            if (extra := next(tokens, None)) is not None:
                raise Malformed(f"it goes on after its end, with {extra!r}")
            return term
    raise Malformed("it ends too early")


def _tree_match(
    canonical: Callable[[str], str], predictions: Sequence[str], gold: Sequence[str]
) -> float:
    """A prediction that does not parse is wrong. Gold that does not parse is an error."""
    right = 0
    for prediction, answer in zip(predictions, map(canonical, gold), strict=True):
        with contextlib.suppress(Malformed):
            right += canonical(prediction) == answer
    return right / len(gold)


def cogs_scores(predictions: Sequence[str], gold: Sequence[str]) -> Scores:
    """Brackets that a prediction leaves open are closed first."""
    closed = [text + " )" * (text.count("(") - text.count(")")) for text in predictions]
    as_set = functools.partial(canonical_cogs, as_set=True)
    return {
        "tree_match": _tree_match(canonical_cogs, closed, gold),
        "set_tree_match": _tree_match(as_set, closed, gold),
        "string_match": exact_match(closed, gold),
    }


def funql_scores(
    arities: Mapping[str, int], predictions: Sequence[str], gold: Sequence[str]
) -> Scores:
    canonical = functools.partial(canonical_funql, arities=arities)
    return {
        "tree_match": _tree_match(canonical, predictions, gold),
        "string_match": exact_match(predictions, gold),
    }
