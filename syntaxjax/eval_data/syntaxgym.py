"""SyntaxGym's test suites (Gauthier et al., 2020): one JSON file each."""

import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from syntaxjax.corpus.readers import files
from syntaxjax.corpus.scripts import Span
from syntaxjax.errors import UserError, require_choice
from syntaxjax.eval_data.syntaxgym_formulas import Formula

log = logging.getLogger(__name__)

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
