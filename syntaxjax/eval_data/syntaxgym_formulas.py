"""SyntaxGym's predictions, such as `(5;%bad%) > (5;%good%)`. They are parsed, never executed."""

import math
import operator
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from syntaxjax.errors import UserError

#: (condition, region) -> its surprisal. The region None is the whole sentence.
Lookup = Callable[[str, int | None], float]

_TOKEN = re.compile(
    r"\s*(?:\(\s*(?P<region>\d+|\*)\s*;\s*%(?P<condition>[^%]+)%\s*\)"
    r"|(?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)|(?P<sign>\S))"
)
_CLOSING = {"(": ")", "[": "]"}
_DEEPEST = 50
_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "<": operator.lt,
    ">": operator.gt,
    "=": lambda a, b: math.isclose(a, b, rel_tol=1e-5, abs_tol=1e-3),  # SyntaxGym's tolerance
    "&": operator.and_,
    "|": operator.or_,
}
#: From the loosest to the tightest: the signs, the type of their operands, and of their result.
_LEVELS = (("&|", bool, bool), ("<>=", float, bool), ("+-", float, float))


class _Term(NamedTuple):
    kind: type
    value: Callable[[Lookup], Any]


class Formula:
    """Call it with a `Lookup` to learn whether it holds. `&` and `|` bind alike, from the left."""

    def __init__(self, text: str, place: str) -> None:
        self._text, self._place = text, place
        self._tokens = list(_TOKEN.finditer(text))[::-1]
        #: The (condition, region) pairs that it reads.
        self.reads: set[tuple[str, int | None]] = set()
        term = self._expression(0, 0)
        if self._tokens:
            raise self._fault(f"has an unexpected {self._tokens[-1][0].strip()!r}")
        if term.kind is not bool:
            raise self._fault("compares nothing")
        self._value = term.value

    def __call__(self, lookup: Lookup) -> bool:
        return bool(self._value(lookup))

    def _fault(self, what: str) -> UserError:
        return UserError(
            f"{self._place}: the formula {self._text!r:.120} {what}. Write one such as "
            "(5;%bad%) > (5;%good%), with + - < > = & | and brackets."
        )

    def _take(self, signs: str) -> str | None:
        sign = self._tokens[-1]["sign"] if self._tokens else None
        return self._tokens.pop()["sign"] if sign and sign in signs else None

    def _expression(self, level: int, depth: int) -> _Term:
        if level == len(_LEVELS):
            return self._atom(depth)
        signs, operands, kind = _LEVELS[level]
        first, rest = self._expression(level + 1, depth), list[tuple[str, _Term]]()
        while sign := self._take(signs):
            left_kind, right = kind if rest else first.kind, self._expression(level + 1, depth)
            if left_kind is not operands or right.kind is not operands:
                raise self._fault(f"has the wrong kind of value beside {sign}")
            rest.append((sign, right))

        def value(lookup: Lookup) -> Any:
            so_far = first.value(lookup)
            for sign, term in rest:
                so_far = _OPERATIONS[sign](so_far, term.value(lookup))
            return so_far

        return _Term(kind, value) if rest else first

    def _atom(self, depth: int) -> _Term:
        if depth > _DEEPEST:
            raise self._fault("is nested too deeply")
        if opening := self._take("(["):
            inside = self._expression(0, depth + 1)
            if not self._take(_CLOSING[opening]):
                raise self._fault(f"lacks a {_CLOSING[opening]}")
            return inside
        factor = -1 if self._take("-") else 1
        if not self._tokens:
            raise self._fault("ends too early")
        token = self._tokens.pop()
        if token["sign"]:
            raise self._fault(f"has an unexpected {token['sign']!r}")
        if token["number"]:
            return _Term(float, lambda lookup: factor * float(token["number"]))
        cell = token["condition"], None if token["region"] == "*" else int(token["region"])
        self.reads.add(cell)
        return _Term(float, lambda lookup: factor * lookup(*cell))
