"""Any models on the same items, with paired intervals over those items."""

import collections
import dataclasses
import itertools
import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from syntaxjax.config.catalogue import Catalogue, References
from syntaxjax.config.user_code import code_as_loaded
from syntaxjax.corpus.readers.passages import TextData
from syntaxjax.errors import UserError
from syntaxjax.eval_data.minimal_pairs.reader import PairData, PairFiles
from syntaxjax.evaluation.selection import (
    ProbeData,
    ProbeFiles,
    files_by_probe,
    tracked_measurements,
)
from syntaxjax.inference.pair_scores import PairScorer
from syntaxjax.inference.scoring import scoring_of
from syntaxjax.probes.results import Z_95, Result, effective_count, mean_accuracy
from syntaxjax.reports.summary import HIGHER, LOWER, NO_EVIDENCE
from syntaxjax.runs.loading import Model, ModelLike, load_model, require_model
from syntaxjax.storage.records import plain

log = logging.getLogger(__name__)

_NOTE = (
    "The intervals cover the choice of items. They do not cover the choice of seed, which can move "
    "a small model's score as much: to compare methods, run a study."
)
_COUNTS = ("ties", "non_finite", "sentences_with_unknown_tokens", "sentences_past_trained_length")


def compare(
    models: Sequence[ModelLike],
    pairs: PairData,
    *,
    limit: int | None = None,
    scoring: Sequence[str] = (),
    probes: str | Sequence[str] = (),
    treebank: TextData | None = None,
    text: TextData | None = None,
    counts: TextData | None = None,
    files: ProbeFiles = (),
    sentences: int | None = None,
    control: bool = False,
    order: str | None = None,
    columns: Sequence[str] = (),
    encoding: str = "utf-8",
    components: References = (),
) -> Result:
    """Scores models on the same minimal pairs, and gives their differences with 95% intervals.

    Args:
        models: Two or more runs, checkpoints, or Hugging Face names or folders.
        pairs: Minimal pairs: a published suite, a table, a list or a DataFrame.
        limit: Use the first N pairs of each paradigm, and items of each subset in `files`.
        scoring: One for all models, or one for each; by default each model's own.
        probes: Further probes, whose headlines are shown side by side.
        treebank: Trees, for those probes.
        text: Text, for those probes.
        counts: A corpus to count tokens in, for those probes.
        files: By name, the data of probes that read their own, as in `{"syntaxgym": "suites"}`.
        sentences: How many sentences those probes read; by default all.
        control: Whether they also measure the controls that need a model, such as the untrained.
        order: `good_first` or `bad_first`, for pairs that do not say which sentence is which.
        columns: The good and the bad column, and any paradigm's, if they have unusual names.
        encoding: The encoding of the input files.
        components: Files of your own probes, and of any family or objective that a run needs.

    Returns:
        `models`, each with its accuracy; the `differences` of each from each earlier one; and by
        `phenomena`, those from the first. A difference is `model` less `baseline`.
    """
    if isinstance(models, str) or not isinstance(models, Sequence) or len(models) < 2:
        raise UserError("Name two models or more. For one, use `syntaxjax eval pairs`.")
    scorings = [scoring] if isinstance(scoring, str) else [*scoring] or [""]
    if len(scorings) not in (1, len(models)):
        raise UserError(f"Name one --scoring, or one for each of the {len(models)} models.")
    for each in models:
        require_model(each, components)
    opened = PairFiles(pairs, limit, encoding, order, columns)
    further = []
    if probes or files:
        data = ProbeData(opened, treebank, text, counts, encoding, files=files)
        catalogue = Catalogue(components)
        names = probes or list(files_by_probe(files, catalogue))
        further = tracked_measurements(names, catalogue, data, (sentences, limit), None, True)

    rows, correct, measured = [], [], []
    for each, asked in zip(models, itertools.cycle(scorings)):
        model = load_model(each, components=components)
        name = model.name if isinstance(each, Model) else str(each)
        log.info("Scoring %s.", name)
        scorer = PairScorer(model, opened, scoring_of(model, asked or None))
        correct.append(np.fromiter((scored.correct for scored in scorer), bool))
        read = scorer.summary()
        rows.append({"model": name, "scoring": read["scoring"], **{k: read[k] for k in _COUNTS}})
        with code_as_loaded():
            for each_probe in further:
                options = {**each_probe.options, "scoring": read["scoring"]}
                measurement = dataclasses.replace(each_probe, options=options, control=control)
                measured.append({"model": name, **measurement(model)})

    groups = _groups(opened)
    every: dict[str, list[int]] = collections.defaultdict(list)
    for paradigms in groups.values():
        for paradigm, at in paradigms.items():
            every[paradigm] += at
    whole = list(every.values())
    rows = [
        {"model": row["model"], **_accuracy(own, whole), **row}
        for row, own in zip(rows, correct, strict=True)
    ]

    def difference(first: int, second: int, paradigms: Sequence[list[int]]) -> dict[str, Any]:
        names = {"model": rows[second]["model"], "baseline": rows[first]["model"]}
        return names | paired_difference(correct[second], correct[first], paradigms)

    values: dict[str, Any] = {"pairs": opened.count, "note": _NOTE}
    values |= {"partial": opened.partial} if opened.partial else {}
    values |= {"data": opened.name, "data_hash": opened.hash, "read": opened.read, "models": rows}
    numbers = range(len(models))
    values["differences"] = [difference(*two, whole) for two in itertools.combinations(numbers, 2)]
    values["phenomena"] = [
        {"phenomenon": phenomenon, **difference(0, number, list(paradigms.values()))}
        for phenomenon, paradigms in sorted(groups.items())
        for number in numbers[1:]
    ]
    return plain(values | {"probes": measured})


def _groups(pairs: PairFiles) -> dict[str, dict[str, list[int]]]:
    """The pairs' numbers, by phenomenon and then by paradigm."""
    groups: dict[str, dict[str, list[int]]] = {}
    for number, pair in enumerate(pairs):
        groups.setdefault(pair.phenomenon, {}).setdefault(pair.paradigm, []).append(number)
    return groups


def _accuracy(correct: np.ndarray, paradigms: Sequence[list[int]]) -> dict[str, Any]:
    return mean_accuracy([correct[at].sum() for at in paradigms], list(map(len, paradigms)))


def paired_difference(
    correct: np.ndarray, baseline: np.ndarray, paradigms: Sequence[list[int]]
) -> dict[str, Any]:
    """Of the means over paradigms. Only the pairs on which the two models disagree count.

    The interval is Agresti and Min's (2005), which adds half a pair to each of the four outcomes,
    so that it has a width even where the models always agree.
    """
    won, lost = (
        _accuracy(each, paradigms)["accuracy"]
        for each in (correct & ~baseline, baseline & ~correct)
    )
    count = effective_count(list(map(len, paradigms)))
    up, down = ((share * count + 0.5) / (count + 2) for share in (won, lost))
    half = Z_95 * math.sqrt((up + down - (up - down) ** 2) / (count + 2))
    low, high = max(-1.0, up - down - half), min(1.0, up - down + half)
    return {
        "accuracy": _accuracy(correct, paradigms)["accuracy"],
        "baseline_accuracy": _accuracy(baseline, paradigms)["accuracy"],
        "difference": won - lost,
        "interval": [low, high],
        "verdict": HIGHER if low > 0 else LOWER if high < 0 else NO_EVIDENCE,
    }
