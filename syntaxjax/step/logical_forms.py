"""Logical forms in one spelling, so that equal trees are equal strings. Nothing here recurses."""

import re
from collections.abc import Mapping

MAX_NESTING = 200
_UNORDERED = ("intersection", "or")

_TERM = re.compile(r" ?(\*?) ?([^ (),=*]++) ?(\(?)")
_ROLE = re.compile(r" ?([^ (),=*][^(),=*]*+)=")
_AFTER_TERM = re.compile(r" ?([,)])")
_VARIABLE = re.compile(r"[(,] ?(x ?_ ?)?\d+ ?[,)]|^LAMBDA \w \.")


class Malformed(ValueError):
    pass


def close_brackets(text: str) -> str:
    return text + " )" * (text.count("(") - text.count(")"))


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
