"""SyntaxGym (Gauthier et al., 2020): do the surprisals of regions fall as a theory predicts?"""

import itertools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from syntaxjax.corpus.readers.files import Paths, as_list, find_files
from syntaxjax.errors import UserError, require_positive
from syntaxjax.eval_data.syntaxgym import (
    METRICS,
    NOT_IN_THE_PAPERS_MEAN,
    Item,
    Suite,
    part_of_the_papers_suites,
    read_suites,
)
from syntaxjax.inference.batches import with_progress
from syntaxjax.inference.regions import Regions, RegionScorer
from syntaxjax.probes.base import COMMON_HELP, Headline, Probe, with_help
from syntaxjax.probes.results import (
    Result,
    controlled,
    item_writer,
    mean_accuracy,
    ratio_jackknife,
    read_as_written,
)
from syntaxjax.runs.loading import Model, ModelLike, load_model
from syntaxjax.storage.paths import PathLike

_ITEM_KEYS = ("suite", "item", "correct", "predictions", "bits")


@with_help(COMMON_HELP)
def syntaxgym(
    model: ModelLike,
    data: Paths,
    *,
    limit: int | None = None,
    items: PathLike | None = None,
    scoring: str | None = None,
    trailing_space: bool = False,
    space_before_punctuation: bool = False,
    control: bool = True,
    encoding: str = "utf-8",
) -> Result:
    """The mean over suites of the share of items for which the first prediction holds.

    That is the figure of Hu et al. (2020), who leave three of the published suites out of the mean.
    Surprisals are in bits, as SyntaxGym's formulas assume. A masked model does not see what
    follows a token. Chance differs from suite to suite, so the control is the untrained model.

    Args:
        data: SyntaxGym's JSON files, or a folder of them.
        limit: Use the first N items of each suite.
        items: A JSON Lines file that gets each item's regions, and which predictions hold.
        scoring: As for `pairs`, but a hybrid is read causally by default.
        space_before_punctuation: Join all regions by a space, as the published results did.
    """
    require_positive(limit=limit)
    paths = find_files(data, [".json"])
    suites = read_suites(paths, encoding)
    chosen = [(suite, item) for suite in suites for item in suite.items[:limit]]
    trained = load_model(model)

    def sentences() -> Iterator[tuple[tuple[str, list[int]], Regions]]:
        for _, item in chosen:
            for name, condition in item.conditions.items():
                text, spans = condition.joined(space_before_punctuation)
                yield (name, list(spans)), Regions(text, list(spans.values()))

    def measure(model: Model) -> Result:
        scorer = RegionScorer(model, scoring, incremental=True, trailing_space=trailing_space)
        scored = scorer(sentences())
        outcomes: dict[str, list[list[bool]]] = {suite.name: [] for suite in suites}
        with item_writer(items if model is trained else None, paths, _ITEM_KEYS) as write:
            for suite, item in with_progress(chosen, "items"):
                by_condition = {
                    name: dict(zip(numbers, nats, strict=True))
                    for (name, numbers), nats in itertools.islice(scored, len(item.conditions))
                }
                regions, holds = _judged(suite, item, by_condition)
                outcomes[suite.name].append(holds)
                place = {"suite": suite.name, "item": item.number}
                write(place | {"correct": holds[0], "predictions": holds, "bits": regions})
        by_suite = {name: np.array(holds) for name, holds in outcomes.items()}
        return {
            **_mean_over_suites(by_suite),
            "items_beyond_the_limit": sum(len(suite.items) for suite in suites) - len(chosen),
            **scorer.summary(),
            "space_before_punctuation": space_before_punctuation,
            "data": " ".join(as_list(data)),
            "suites": {name: _of_one_suite(holds) for name, holds in by_suite.items()},
        }

    return read_as_written(trained, controlled(trained, measure, control, "accuracy"))


def _of_one_suite(holds: np.ndarray) -> Result:
    """`holds` is [items, predictions]."""
    return mean_accuracy([holds[:, 0].sum()], [len(holds)]) | {
        "items": len(holds),
        "predictions": holds.mean(axis=0),
        "all_predictions": holds.all(axis=1).mean(),
    }


def _mean_over_suites(by_suite: Mapping[str, np.ndarray]) -> Result:
    """Each suite has [items, predictions]. Those that the paper leaves out count only if alone."""
    names = [name for name in by_suite if name not in NOT_IN_THE_PAPERS_MEAN] or list(by_suite)
    correct = [by_suite[name][:, 0] for name in names]
    counts = np.array([len(items) for items in correct])
    values = mean_accuracy([items.sum() for items in correct], counts)
    if partial := part_of_the_papers_suites(dict(zip(names, counts.tolist(), strict=True))):
        values["partial"] = partial
    if left_out := [name for name in by_suite if name not in names]:
        values["left_out_of_the_mean"] = left_out
    weights = np.repeat(1 / counts, counts)
    jackknife = ratio_jackknife(np.concatenate(correct) * weights, weights)
    return values | {"jackknife": jackknife, "items": counts.sum()}


def _judged(
    suite: Suite, item: Item, by_condition: Mapping[str, Mapping[int, np.ndarray]]
) -> tuple[dict[str, dict[int, float]], list[bool]]:
    """Each region's value in bits, and whether each prediction holds. An empty region has 0."""
    regions = {}
    for name, condition in item.conditions.items():
        regions[name] = dict.fromkeys(condition.regions, 0.0)
        for number, nats in by_condition[name].items():
            if len(nats):
                regions[name][number] = float(METRICS[suite.metric](nats / math.log(2)))

    def lookup(name: str, region: int | None) -> float:
        value = sum(regions[name].values()) if region is None else regions[name][region]
        if math.isnan(value):
            raise UserError(
                f"{suite.name}, item {item.number}: a prediction reads a token that has no score. "
                "Either this --scoring skips the first token, or the model's weights are NaN."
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
    better = {"accuracy": "higher"}
    may_differ = ("scoring",)
    in_every_study = False
    rank = 12
    version = 2

    def item_texts(self, path: Path) -> Iterator[str]:
        for suite in read_suites(find_files(path, [".json"]), "utf-8"):
            for item in suite.items:
                yield " / ".join(sorted(x.joined()[0] for x in item.conditions.values()))
