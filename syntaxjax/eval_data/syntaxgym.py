"""SyntaxGym's test suites (Gauthier et al., 2020): one JSON file each.

A suite's predictions are formulas, such as `(5;%bad%) > (5;%good%)`. They are parsed, and never
executed.
"""

import json
import logging
import math
import operator
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from syntaxjax.corpus.readers import files
from syntaxjax.corpus.scripts import Span
from syntaxjax.errors import UserError, require_choice

log = logging.getLogger(__name__)

#: (condition, region) -> its surprisal. The region None is the whole sentence.
Lookup = Callable[[str, int | None], float]

_TOKEN = re.compile(
    r"\s*(?:\(\s*(?P<region>\d+|\*)\s*;\s*%(?P<condition>[^%]+)%\s*\)"
    r"|(?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)|(?P<sign>\S))"
)
_CLOSING = {"(": ")", "[": "]"}
_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "<": operator.lt,
    ">": operator.gt,
    "=": lambda a, b: math.isclose(a, b, rel_tol=1e-5, abs_tol=1e-3),  # SyntaxGym's tolerance
    "&": operator.and_,
    "|": operator.or_,
}
#: From the loosest to the tightest: the signs, and the type of their operands.
_LEVELS = (("&|", bool), ("<>=", float), ("+-", float))

#: What a suite's `metric` makes of the surprisals of a region's tokens.
METRICS: dict[str, Callable[[np.ndarray], float]] = {
    "sum": np.sum,
    "mean": np.mean,
    "median": np.median,
    "range": np.ptp,
    "max": np.max,
    "min": np.min,
}
_RELATIONS = {"lessthan": "<", "greaterthan": ">", "equals": "="}


class Formula:
    """Call it with a `Lookup` to learn whether it holds. `&` and `|` bind alike, from the left."""

    def __init__(self, text: str, place: str) -> None:
        self._text, self._place = text, place
        #: The (condition, region) pairs that it reads.
        self.reads = {_cell(token) for token in _TOKEN.finditer(text) if token["condition"]}
        self(lambda condition, region: 0.0)  # no part is ever skipped, so this meets every fault

    def __call__(self, lookup: Lookup) -> bool:
        self._tokens = list(_TOKEN.finditer(self._text))[::-1]
        try:
            holds = self._expression(lookup)
        except RecursionError:
            raise self._fault("is nested too deeply") from None
        if self._tokens:
            raise self._fault(f"has an unexpected {self._tokens[-1][0].strip()!r}")
        if not isinstance(holds, bool):
            raise self._fault("compares nothing")
        return holds

    def _fault(self, what: str) -> UserError:
        return UserError(
            f"{self._place}: the formula {self._text!r:.120} {what}. Write one such as "
            "(5;%bad%) > (5;%good%), with + - < > = & | and brackets."
        )

    def _take(self, signs: str) -> str | None:
        sign = self._tokens[-1]["sign"] if self._tokens else None
        return self._tokens.pop()["sign"] if sign and sign in signs else None

    def _expression(self, lookup: Lookup, level: int = 0) -> float | bool:
        if level == len(_LEVELS):
            return self._atom(lookup)
        signs, kind = _LEVELS[level]
        left = self._expression(lookup, level + 1)
        while sign := self._take(signs):
            right = self._expression(lookup, level + 1)
            if not (isinstance(left, kind) and isinstance(right, kind)):
                raise self._fault(f"has the wrong kind of value beside {sign}")
            left = _OPERATIONS[sign](left, right)
        return left

    def _atom(self, lookup: Lookup) -> float | bool:
        if opening := self._take("(["):
            inside = self._expression(lookup)
            if not self._take(_CLOSING[opening]):
                raise self._fault(f"lacks a {_CLOSING[opening]}")
            return inside
        factor = -1 if self._take("-") else 1
        if not self._tokens:
            raise self._fault("ends too early")
        token = self._tokens.pop()
        if token["sign"]:
            raise self._fault(f"has an unexpected {token['sign']!r}")
        return factor * float(token["number"] or lookup(*_cell(token)))


def _cell(token: re.Match[str]) -> tuple[str, int | None]:
    return token["condition"], None if token["region"] == "*" else int(token["region"])


class Condition(NamedTuple):
    text: str
    spans: dict[int, Span]  # by the region's number; an empty region has none
    numbers: frozenset[int]  # of all its regions


class Item(NamedTuple):
    number: int
    conditions: dict[str, Condition]


class Suite(NamedTuple):
    name: str
    metric: str
    predictions: list[Formula]
    items: list[Item]


def read_suites(paths: list[Path], encoding: str) -> list[Suite]:
    suites, first_file = [], dict[str, Path]()
    for path in paths:
        suites.append(_read_suite(path, encoding))
        if (other := first_file.setdefault(suites[-1].name, path)) != path:
            raise UserError(f"{other} and {path} are both the suite {suites[-1].name}. Drop one.")
    items, first = sum(len(suite.items) for suite in suites), suites[0].items[0].conditions
    log.info("Read %d SyntaxGym suites, with %d items.", len(suites), items)
    log.info("The first item: %s.", "; ".join(f"{name} {c.text!r}" for name, c in first.items()))
    return suites


def _read_suite(path: Path, encoding: str) -> Suite:
    try:
        content = json.loads("\n".join(line for _, line in files.read_lines(path, encoding)))
        meta = content.get("meta", {})
        suite = Suite(
            name=str(meta.get("name") or files.stem(path)),
            metric=meta.get("metric", "sum"),
            predictions=[
                Formula(_formula_text(entry), str(path)) for entry in content["predictions"]
            ],
            items=[
                _item(item["conditions"], item.get("item_number", n), path)
                for n, item in enumerate(content["items"], 1)
            ],
        )
    except UserError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{path} is not a SyntaxGym suite: {cause}.") from None
    require_choice(f"The metric of {path}", str(suite.metric), METRICS)
    if not (suite.items and suite.predictions):
        raise UserError(f"{path} needs both items and predictions.")
    for item in suite.items:
        for name, region in (cell for formula in suite.predictions for cell in formula.reads):
            condition = item.conditions.get(name)
            if not condition or (region is not None and region not in condition.numbers):
                lacking = f"region {region} of {name}" if condition else f"the condition {name}"
                raise UserError(
                    f"{path}, item {item.number}: a prediction reads {lacking}, which it lacks."
                )
    return suite


def _formula_text(prediction: str | dict[str, str]) -> str:
    """The first suites named a relation between two conditions, and had no formula."""
    if isinstance(prediction, str):
        return prediction
    if "relation" not in prediction:
        return prediction["formula"]
    left, right = (
        f"({prediction['region_number']};%{prediction[side]}%)"
        for side in ("l_operand", "r_operand")
    )
    return f"{left} {_RELATIONS[prediction['relation']]} {right}"


def _item(entries: list[Any], number: int, path: Path) -> Item:
    """`entries` are the item's conditions, as they are in the file."""
    conditions: dict[str, Condition] = {}
    for condition in entries:
        name, text, spans = condition["condition_name"], "", {}
        regions = {int(part["region_number"]): part["content"] for part in condition["regions"]}
        for region in sorted(regions):
            if words := " ".join((regions[region] or "").split()):
                text += words if not text or words[0] in ",.;:!?" else f" {words}"
                spans[region] = len(text) - len(words), len(text)
        if not text or name in conditions or len(regions) < len(condition["regions"]):
            raise UserError(
                f"{path}, item {number}: {name} is empty, or it or a region is repeated."
            )
        conditions[name] = Condition(text, spans, frozenset(regions))
    return Item(number, conditions)
