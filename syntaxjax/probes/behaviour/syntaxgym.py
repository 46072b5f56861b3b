"""SyntaxGym (Gauthier et al., 2020): do the surprisals of regions fall as a theory predicts?"""

import itertools
import math
from collections.abc import Mapping

import numpy as np

from syntaxjax.corpus.readers.files import Paths, as_list, find_files
from syntaxjax.errors import UserError, require_positive
from syntaxjax.eval_data.syntaxgym import METRICS, Item, Suite, read_suites
from syntaxjax.inference.batches import with_progress
from syntaxjax.inference.regions import Regions, RegionScorer
from syntaxjax.probes.base import COMMON_HELP, Headline, Probe, with_help
from syntaxjax.probes.results import Result, controlled, item_writer, mean_accuracy
from syntaxjax.runs.loading import Model, ModelLike, load_model
from syntaxjax.storage.paths import PathLike


@with_help(COMMON_HELP)
def syntaxgym(
    model: ModelLike,
    data: Paths,
    *,
    limit: int | None = None,
    items: PathLike | None = None,
    scoring: str | None = None,
    trailing_space: bool = False,
    control: bool = True,
    encoding: str = "utf-8",
) -> Result:
    """The mean over suites of the share of items for which all predictions hold.

    Surprisals are in bits, as SyntaxGym's formulas assume. A masked model does not see what
    follows a token. Chance differs from suite to suite, so the control is the untrained model.

    Args:
        data: SyntaxGym's JSON files, or a folder of them.
        limit: Use the first N items of each suite.
        items: A JSON Lines file that gets each item's regions, and which predictions hold.
    """
    require_positive(limit=limit)
    paths = find_files(data, [".json"])
    suites = read_suites(paths, encoding)
    chosen = [(suite, item) for suite in suites for item in suite.items[:limit]]
    trained = load_model(model)

    def measure(model: Model) -> Result:
        scorer = RegionScorer(model, scoring, incremental=True, trailing_space=trailing_space)
        scored = scorer(
            (name, Regions(condition.text, list(condition.spans.values())))
            for _, item in chosen
            for name, condition in item.conditions.items()
        )
        tallies = {suite.name: np.zeros(2, int) for suite in suites}
        with item_writer(items if model is trained else None, paths) as write:
            for suite, item in with_progress(chosen, "items"):
                by_condition = dict(itertools.islice(scored, len(item.conditions)))
                regions, holds = _judged(suite, item, by_condition)
                tallies[suite.name] += all(holds), 1
                place = {"suite": suite.name, "item": item.number}
                write(place | {"correct": all(holds), "predictions": holds, "bits": regions})
        correct, counts = np.transpose(list(tallies.values()))
        by_suite = {
            name: mean_accuracy([right], [count]) | {"items": count}
            for name, (right, count) in tallies.items()
        }
        beyond = sum(len(suite.items) for suite in suites) - len(chosen)
        values = {"items": len(chosen), "items_beyond_the_limit": beyond, **scorer.summary()}
        name = " ".join(as_list(data))
        return {**mean_accuracy(correct, counts), **values, "data": name, "suites": by_suite}

    return controlled(trained, measure, control, "accuracy")


def _judged(
    suite: Suite, item: Item, by_condition: Mapping[str, list[np.ndarray]]
) -> tuple[dict[str, dict[int, float]], list[bool]]:
    """Each region's value in bits, and whether each prediction holds. An empty region has 0."""
    regions = {}
    for name, condition in item.conditions.items():
        regions[name] = dict.fromkeys(sorted(condition.numbers), 0.0)
        for number, nats in zip(condition.spans, by_condition[name], strict=True):
            if len(nats):
                regions[name][number] = float(METRICS[suite.metric](nats / math.log(2)))

    def lookup(name: str, region: int | None) -> float:
        value = sum(regions[name].values()) if region is None else regions[name][region]
        if math.isnan(value):
            raise UserError(
                f"{suite.name}, item {item.number}: a prediction reads a token that this --scoring "
                "leaves unscored. Use another."
            )
        return value

    return regions, [prediction(lookup) for prediction in suite.predictions]


class SyntaxGym(Probe):
    """Accuracy on SyntaxGym's suites of predictions about surprisal."""

    name = "syntaxgym"
    measure = staticmethod(syntaxgym)
    needs = ("files",)
    headline = Headline(
        key="accuracy", label="SyntaxGym accuracy (%)", scale=100, digits=1, trials="items"
    )
    may_differ = ("scoring",)
    in_every_study = False
    rank = 12
