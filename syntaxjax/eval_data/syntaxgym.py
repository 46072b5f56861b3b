"""SyntaxGym's test suites (Gauthier et al., 2020): one JSON file each.

A suite's predictions are formulas, such as `(5;%bad%) > (5;%good%)`. They are parsed, and never
executed.
"""

import json
import logging
import math
import operator
import re
from collections.abc import Callable, Mapping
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

#: The 31 suites that Hu et al. (2020) take the mean over, and the items that those have.
_PAPERS_SUITES = frozenset(
    "center_embed center_embed_mod cleft cleft_modifier fgd_hierarchy fgd_object fgd_pp "  # noqa: SIM905
    "fgd_subject mvrr mvrr_mod npi_orc_any npi_orc_ever npi_src_any npi_src_ever npz_ambig "
    "npz_ambig_mod npz_obj npz_obj_mod number_orc number_prep number_src reflexive_orc_fem "
    "reflexive_orc_masc reflexive_prep_fem reflexive_prep_masc reflexive_src_fem "
    "reflexive_src_masc subordination subordination_orc-orc subordination_pp-pp "
    "subordination_src-src".split()
)
_PAPERS_ITEMS = 799
#: They are published with the others.
NOT_IN_THE_PAPERS_MEAN = ("fgd-embed3", "fgd-embed4", "nn-nv-rpl")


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
    regions: dict[int, str]  # by rising number; some may be empty

    def joined(self, space_before_punctuation: bool = False) -> tuple[str, dict[int, Span]]:
        """The sentence, and where in it each region is that is not empty."""
        text, spans = "", {}
        for number, words in self.regions.items():
            if words:
                touches = not text or (words[0] in ",.;:!?" and not space_before_punctuation)
                text += words if touches else f" {words}"
                spans[number] = len(text) - len(words), len(text)
        return text, spans


class Item(NamedTuple):
    number: float | str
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
    shown = (f"{name} {condition.joined()[0]!r}" for name, condition in first.items())
    log.info("The first item: %s.", "; ".join(shown))
    return suites


def part_of_the_papers_suites(sizes: Mapping[str, int]) -> str | None:
    """In words, if suites with these numbers of items are some of the paper's and not all."""
    own = [size for name, size in sizes.items() if name in _PAPERS_SUITES]
    if not own or sum(own) >= _PAPERS_ITEMS:
        return None
    return (
        f"Part of SyntaxGym: {len(own)} of {len(_PAPERS_SUITES)} suites, "
        f"{sum(own)} of {_PAPERS_ITEMS} items"
    )


def _read_suite(path: Path, encoding: str) -> Suite:
    try:
        content = json.loads("\n".join(line for _, line in files.read_lines(path, encoding)))
        meta = content.get("meta", {})
        suite = Suite(
            name=str(meta.get("name") or files.stem(path)),
            metric=str(meta.get("metric", "sum")),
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
    except RecursionError:
        raise UserError(f"{path} is not a SyntaxGym suite: it is nested too deeply.") from None
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{path} is not a SyntaxGym suite: {cause}.") from None
    require_choice(f"The metric of {path}", suite.metric, METRICS)
    if not (suite.items and suite.predictions):
        raise UserError(f"{path} needs both items and predictions.")
    for item in suite.items:
        for name, region in (cell for formula in suite.predictions for cell in formula.reads):
            condition = item.conditions.get(name)
            if not condition or (region is not None and region not in condition.regions):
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


def _item(entries: list[Any], number: object, path: Path) -> Item:
    """`entries` are the item's conditions, as they are in the file."""
    if not isinstance(number, int | float | str):
        raise UserError(f"{path}: an item_number is {number!r:.40}. Write a number.")
    conditions: dict[str, Condition] = {}
    for condition in entries:
        name, parts = condition["condition_name"], condition["regions"]
        regions = {int(part["region_number"]): (part["content"] or "").split() for part in parts}
        if not any(regions.values()) or name in conditions or len(regions) < len(parts):
            raise UserError(
                f"{path}, item {number}: {name} is empty, or it or a region is repeated."
            )
        conditions[name] = Condition({n: " ".join(regions[n]) for n in sorted(regions)})
    return Item(number, conditions)
