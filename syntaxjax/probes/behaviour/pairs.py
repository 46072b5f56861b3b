"""Minimal pairs: does the model prefer the grammatical sentence?"""

import array
import collections
import itertools
import operator
import re
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from syntaxjax.errors import UserError
from syntaxjax.eval_data.minimal_pairs.reader import PairData, PairFiles
from syntaxjax.inference.pair_scores import PairScorer, ScoredPair
from syntaxjax.inference.scoring import scored_tokens
from syntaxjax.probes.base import COMMON_HELP, Headline, Probe, with_help
from syntaxjax.probes.plots import GREY, ArmResults, Plot, add_legend, by_category, by_seed
from syntaxjax.probes.results import (
    Result,
    item_writer,
    jackknife_groups,
    jackknife_interval,
    mean_accuracy,
    ratio_jackknife,
    result,
)
from syntaxjax.probes.table_formats import Table
from syntaxjax.runs.loading import ModelLike, load_model
from syntaxjax.storage.paths import PathLike
from syntaxjax.storage.records import plain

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


class Tally(NamedTuple):
    """Sums over a paradigm's pairs of one phenomenon. The lists are by group of the jackknife.

    A result keeps them, so that a report can compare arms on any paradigms without scoring again.
    """

    phenomenon: str
    paradigm: str
    pairs: Sequence[int]
    correct: Sequence[int]
    margin: Sequence[float]
    ties: int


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

    Ties and non-finite scores are counted, and are never correct. The `margin` is the mean over
    paradigms of the good sentence's score less the bad one's.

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
    parts: dict[tuple[str, str], int] = {}  # a number for each phenomenon and paradigm
    outcomes, margins = array.array("q"), array.array("d")
    with item_writer(items, pairs.files, ("good_score", "bad_score", "correct")) as write:
        for scored in scorer:
            part = parts.setdefault((scored.pair.phenomenon, scored.pair.paradigm), len(parts))
            outcomes.extend((part, scored.correct, scored.tied, copy_key(scored)))
            margins.append(scored.good - scored.bad if scored.finite else np.nan)
            if items:
                write(_item(scored, scorer, tokens))
    part_of, correct, tied, keys = np.asarray(outcomes).reshape(-1, 4).T
    group_of = jackknife_groups(keys.tolist())

    def sums(of_pairs: np.ndarray) -> np.ndarray:
        totals = np.zeros((len(parts), group_of.max() + 1), of_pairs.dtype)
        np.add.at(totals, (part_of, group_of), of_pairs)
        return totals

    counts, right, ties, margin = map(sums, (np.ones_like(tied), correct, tied, np.array(margins)))
    tallies = [
        Tally(phenomenon, paradigm, counts[n], right[n], margin[n], ties[n].sum())
        for (phenomenon, paradigm), n in sorted(parts.items())
    ]
    values = _headlines(tallies)
    if pairs.partial:  # printed beside the accuracy
        values = {"accuracy": values["accuracy"], "partial": pairs.partial} | values
    values |= {"pooled_accuracy": correct.mean(), **scorer.summary()}
    for key, kind in (("paradigms", "paradigm"), ("phenomena", "phenomenon")):
        name_of = operator.attrgetter(kind)
        by_name = itertools.groupby(sorted(tallies, key=name_of), name_of)
        values[key] = {name: _means(list(of_name)) for name, of_name in by_name}
    values["tallies"] = [tally._asdict() for tally in tallies]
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


def _means(tallies: Sequence[Tally]) -> Result:
    """Over paradigms, which count equally."""
    paradigm_of = np.unique([tally.paradigm for tally in tallies], return_inverse=True)[1]
    totals = np.array([[t.pairs, t.correct, t.margin] for t in tallies], float).sum(axis=2)
    pairs, correct, margin = (np.bincount(paradigm_of, column) for column in totals.T)
    counts = {"pairs": int(pairs.sum()), "ties": sum(tally.ties for tally in tallies)}
    return {**mean_accuracy(correct, pairs), **counts, "margin": np.mean(margin / pairs)}


def _headlines(tallies: Sequence[Tally]) -> Result:
    """The means, with their floors and their noise."""
    sizes = collections.Counter[str]()
    for tally in tallies:
        sizes[tally.paradigm] += sum(tally.pairs)
    weights = [1 / sizes[tally.paradigm] for tally in tallies]
    sums = np.array([[t.pairs, t.correct, t.margin] for t in tallies], float)  # [parts, 3, groups]
    by_group = np.tensordot(weights, sums, axes=1)
    pairs, correct, margin = by_group[:, by_group[0] > 0]
    means, of_margin = _means(tallies), ratio_jackknife(margin, pairs)
    return {
        "accuracy": means["accuracy"],
        "interval": means["interval"],
        "chance": 0.5,
        "jackknife": ratio_jackknife(correct, pairs),
        "margin": means["margin"],
        "margin_interval": jackknife_interval(means["margin"], of_margin),
        "chance_margin": 0.0,
        "margin_jackknife": of_margin,
    } | means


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


def _source(data: str) -> str:
    """BLiMP's folder is called `data`, and pairs that were given in memory are kept by a hash."""
    path = Path(data)
    name = f"{path.parent.name}/{path.name}".lstrip("/") if path.name == "data" else path.name
    return "" if re.fullmatch(r"[0-9a-f]{16}", path.stem) else f", from {name}"


class MinimalPairs(Probe):
    """Accuracy on minimal pairs."""

    name = "pairs"
    version = 3
    measure = staticmethod(minimal_pairs)
    needs = ("pairs",)
    reorders_pairs = True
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
    further_headlines = (
        Headline(
            key="margin",
            label="Minimal-pair margin (nats)",
            digits=2,
            control="chance_margin",
            control_label="Chance",
            onset="margin",
        ),
    )
    better = {"accuracy": "higher", "margin": "higher"}
    may_differ = ("scoring",)
    suits_t5 = False
    rank = 10

    def parts(self, data: PairFiles) -> set[str]:
        return {name for pair in data for name in (pair.paradigm, pair.phenomenon)}

    def restricted(self, result: Mapping[str, Any], parts: Collection[str]) -> Result:
        tallies = [Tally(**stored) for stored in result.get("tallies", ())]
        if not {name for tally in tallies for name in tally[:2]} >= set(parts):
            return {}
        return plain(_headlines([t for t in tallies if {t.paradigm, t.phenomenon} & set(parts)]))

    def methods_sentences(self, result: Mapping[str, Any]) -> Iterator[str]:
        yield (
            f"Minimal-pair accuracy is the mean over {len(result['paradigms'])} paradigms "
            f"({result['pairs']:,} pairs{_source(result['data'])}), with ties as errors."
        )
        if "margin" in result:
            yield "The margin is the same mean of the good sentence's score less the bad one's."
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
