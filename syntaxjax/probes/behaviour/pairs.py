"""Minimal pairs: does the model prefer the grammatical sentence?"""

import array
import collections
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from syntaxjax.errors import UserError
from syntaxjax.eval_data.minimal_pairs.reader import PairData, PairFiles
from syntaxjax.inference.pair_scores import PairScorer, ScoredPair
from syntaxjax.inference.scoring import scored_tokens
from syntaxjax.probes.base import COMMON_HELP, Headline, Probe, with_help
from syntaxjax.probes.plots import GREY, ArmResults, Plot, add_legend, by_category, by_seed
from syntaxjax.probes.results import Result, item_writer, mean_accuracy, ratio_jackknife, result
from syntaxjax.probes.table_formats import Table
from syntaxjax.runs.loading import ModelLike, load_model
from syntaxjax.storage.paths import PathLike

if TYPE_CHECKING:
    import pandas

PAIR_HELP = COMMON_HELP | {
    "data": "A published suite of pairs, a table with good and bad columns, a list or a DataFrame.",
    "limit": "Use the first N pairs of each paradigm.",
    "per_token": "Compare means over tokens, and not sums.",
    "per_byte": "Compare sums divided by the UTF-8 bytes of the scored text.",
    "tokens": "Give each pair's scored tokens too, with their log-probabilities.",
    "order": "`good_first` or `bad_first`, for pairs that do not say which sentence is which.",
    "columns": "The good and the bad column, and any paradigm's, if they have unusual names.",
}
_MOST_PHENOMENA_DRAWN = 30
_SCORINGS = {
    "original": "pseudo-log-likelihood, with one token masked at a time",
    "mntp": "pseudo-log-likelihood, with each masked token predicted from the position before it",
    "causal": "log-probability after a start token",
}


@with_help(PAIR_HELP)
def minimal_pairs(
    model: ModelLike,
    data: PairData,
    *,
    limit: int | None = None,
    scoring: str | None = None,
    per_token: bool = False,
    per_byte: bool = False,
    tokens: bool = False,
    items: PathLike | None = None,
    order: str | None = None,
    columns: Sequence[str] = (),
    encoding: str = "utf-8",
) -> Result:
    """Accuracy on minimal pairs: the mean over paradigms of the share with good > bad.

    Ties and non-finite scores are counted, and are never correct.

    Args:
        scoring: For a masked model, `original` (the default) or `within_word_l2r`. For a causal
            one, `causal` (the default) or `causal_no_bos`. A hybrid has those two, `mntp` (the
            default) and `mntp_within_word_l2r`.
        items: A JSON Lines file to write each pair's scores to.
    """
    if tokens and not items:
        raise UserError("--tokens writes to the file of --items. Name one.")
    pairs = PairFiles.of(data, limit, encoding, order, columns)
    model = load_model(model)
    scorer = PairScorer(model, pairs, scoring, per_token, per_byte, keep=pairs is data)
    groups: dict[tuple[str, str], int] = {}  # a number for each phenomenon and paradigm
    outcomes = array.array("q")
    with item_writer(items, pairs.files, ("good_score", "bad_score", "correct")) as write:
        for scored in scorer:
            group = groups.setdefault((scored.pair.phenomenon, scored.pair.paradigm), len(groups))
            outcomes.extend((group, scored.correct, scored.tied, copy_key(scored)))
            if items:
                write(_item(scored, scorer, tokens))
    group_of, correct, tied, keys = np.asarray(outcomes).reshape(-1, 4).T
    # Pairs, correct pairs and ties.
    tallies = np.transpose([np.bincount(group_of, x) for x in (None, correct, tied)]).astype(int)
    paradigms: dict[str, np.ndarray] = {}
    phenomena: dict[str, list[np.ndarray]] = collections.defaultdict(list)
    for (phenomenon, paradigm), group in sorted(groups.items()):
        paradigms[paradigm] = paradigms.get(paradigm, 0) + tallies[group]
        phenomena[phenomenon].append(tallies[group])
    paradigms = dict(sorted(paradigms.items()))

    values: Result = _accuracy(list(paradigms.values())) | {"chance": 0.5}
    if pairs.partial:  # printed beside the accuracy
        values = {"accuracy": values["accuracy"], "partial": pairs.partial} | values
    values |= {"pooled_accuracy": correct.mean(), **scorer.summary()}
    weights = np.array([1 / paradigms[paradigm][0] for _, paradigm in groups])[group_of]
    values["jackknife"] = ratio_jackknife(correct * weights, weights, keys.tolist())
    values["paradigms"] = {name: _accuracy([tally]) for name, tally in paradigms.items()}
    values["phenomena"] = {name: _accuracy(rows) for name, rows in phenomena.items()}
    return result(model, values)


@with_help(PAIR_HELP)
def score_pairs(
    model: ModelLike,
    data: PairData,
    *,
    limit: int | None = None,
    scoring: str | None = None,
    per_token: bool = False,
    per_byte: bool = False,
    tokens: bool = False,
    order: str | None = None,
    columns: Sequence[str] = (),
    encoding: str = "utf-8",
) -> "pandas.DataFrame":
    """A DataFrame with a row for each pair: its sentences, their scores, and if it is `correct`."""
    import pandas

    pairs = PairFiles.of(data, limit, encoding, order, columns)
    scorer = PairScorer(load_model(model), pairs, scoring, per_token, per_byte, keep=pairs is data)
    return pandas.DataFrame(_item(scored, scorer, tokens) for scored in scorer)


def copy_key(scored: ScoredPair) -> int:
    """Equal for the copies of a pair, which are no further evidence."""
    return zlib.crc32(f"{scored.pair.good}\n{scored.pair.bad}".encode(errors="replace"))


def _accuracy(paradigms: Sequence[np.ndarray]) -> dict[str, float | list[float]]:
    """Each paradigm is its numbers of pairs, of correct pairs and of ties."""
    pairs, correct, ties = np.transpose(paradigms)
    return {**mean_accuracy(correct, pairs), "pairs": pairs.sum(), "ties": ties.sum()}


def _item(scored: ScoredPair, scorer: PairScorer, tokens: bool) -> dict[str, Any]:
    """A line of --items, or a row of the DataFrame."""
    pair, model = scored.pair, scorer.model
    item: dict[str, Any] = {"paradigm": pair.paradigm, "phenomenon": pair.phenomenon}
    item |= {"sentence_good": pair.good, "sentence_bad": pair.bad, **pair.as_row()}
    item |= {"good_score": scored.good, "bad_score": scored.bad, "correct": scored.correct}
    if tokens:
        for index, side in enumerate(("good", "bad")):
            ids = scored_tokens(model, scored.sequences[index], scorer.scoring).tolist()
            item[f"{side}_tokens"] = list(map(model.tokenizer.piece, ids))
            item[f"{side}_token_scores"] = scored.tokens[index].tolist()
    return item


class MinimalPairs(Probe):
    """Accuracy on minimal pairs."""

    name = "pairs"
    version = 2
    measure = staticmethod(minimal_pairs)
    needs = ("pairs",)
    headline = Headline(
        key="accuracy",
        label="Minimal-pair accuracy (%)",
        scale=100,
        digits=1,
        control="chance",
        control_label="Chance",
        onset="capability",
        trials="pairs",
    )
    may_differ = ("scoring",)
    suits_t5 = False
    rank = 10

    def methods_sentences(self, result: Mapping[str, Any]) -> Iterator[str]:
        yield (
            f"Minimal-pair accuracy is the mean over {len(result['paradigms'])} paradigms "
            f"({result['pairs']:,} pairs, from {Path(result['data']).name}), with ties as errors."
        )
        score = _SCORINGS.get(result["scoring"], f"summed {result['scoring']} scores")
        yield f"Sentences were compared by their {score}."

    def figures(self, arms: Sequence[ArmResults]) -> Iterator[Plot | Table]:
        names = list(arms[0].first["phenomena"])
        if len(names) < 2 or any(list(arm.first["phenomena"]) != names for arm in arms):
            return

        def accuracies(seed: Mapping[str, Any]) -> list[float]:
            return [seed["phenomena"][name]["accuracy"] for name in names]

        if len(names) <= _MOST_PHENOMENA_DRAWN:
            axes = by_category(arms, names, accuracies, "Accuracy (%)")
            axes.axvline(50, color=GREY, linestyle=":", label="chance")
            add_legend(axes)
            caption = "Minimal pairs by phenomenon: the mean and the range over seeds."
            yield Plot("pairs_by_phenomenon", caption, axes)
        means = [by_seed(arm, accuracies).mean(axis=0) for arm in arms]
        rows = [
            [name, arms[0].first["phenomena"][name]["pairs"], *values]
            for name, values in zip(names, np.transpose(means).tolist(), strict=True)
        ]
        caption = "Minimal-pair accuracy (%) by phenomenon: the mean over seeds."
        yield Table("phenomena", caption, ["Phenomenon", "Pairs", *(a.name for a in arms)], rows)
