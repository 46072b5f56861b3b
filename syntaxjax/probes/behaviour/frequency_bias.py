"""Frequency bias (Diehl Martinez et al., 2024): does frequency decide minimal pairs?"""

import array
import collections
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from syntaxjax.corpus.readers.passages import TextData
from syntaxjax.errors import require_choice
from syntaxjax.eval_data.minimal_pairs.reader import PairData, PairFiles
from syntaxjax.inference.pair_scores import PairScorer, ScoredPair
from syntaxjax.inference.scoring import scored_tokens, scoring_of
from syntaxjax.inference.text import counts_source, token_counts
from syntaxjax.probes import plots
from syntaxjax.probes.base import Headline, Probe, with_help
from syntaxjax.probes.behaviour.pairs import PAIR_HELP, copy_key
from syntaxjax.probes.behaviour.perplexity import FrequencyEffects
from syntaxjax.probes.plots import ArmResults, Plot, draw_over_seeds
from syntaxjax.probes.results import Result, bootstrap_interval, controlled, jackknife, seeded
from syntaxjax.runs.loading import Model, ModelLike, load_model


@with_help(PAIR_HELP)
def frequency_bias(
    model: ModelLike,
    data: PairData,
    *,
    limit: int | None = None,
    counts: TextData | None = None,
    scoring: str | None = None,
    pair_filter: str = "default",
    control: bool = True,
    seed: int = 0,
    order: str | None = None,
    columns: Sequence[str] = (),
    encoding: str = "utf-8",
) -> Result:
    """Accuracy where the good sentence has the commoner tokens, less that where the bad one has.

    A pair's delta is the mean ln count of the tokens that only its good sentence has, less that
    of the tokens that only its bad one has. The two groups are the top and bottom thirds by
    delta. The bias is a share, which the paper prints times 100. Zero is not chance: compare
    with `untrained_bias`. `pair_filter="authors"` keeps the pairs that the paper's code keeps.
    `frequency_correlation` and `by_count` are those of `perplexity`, on the good sentences.

    Args:
        pair_filter: `default`, or `authors` to keep the pairs that the paper's code keeps.
    """
    require_choice("pair_filter", pair_filter, ("default", "authors"))
    seeded(seed)  # checked before the slow part
    pairs = PairFiles.of(data, limit, encoding, order, columns)
    model = load_model(model)
    scoring = scoring_of(model, scoring)
    frequencies = token_counts(model, counts, encoding)
    log_counts = np.log(np.maximum(frequencies, 1))

    def measure(measured: Model) -> Result:
        scorer = PairScorer(measured, pairs, scoring, keep=pairs is data)
        effects = FrequencyEffects(frequencies)
        kept: dict[str, array.array[float]] = collections.defaultdict(lambda: array.array("d"))
        in_file_order = array.array("d")
        for scored in scorer:
            delta = pair_delta(*_text_tokens(scored), log_counts, pair_filter)
            in_file_order.extend((delta, scored.correct, copy_key(scored)))
            if not np.isnan(delta):
                kept[scored.pair.paradigm].extend((delta, scored.correct))
            if scored.finite:
                tokens = scored_tokens(model, scored.sequences[0], scorer.scoring)
                effects.add(tokens, -scored.tokens[0])
        paradigms = [np.reshape(values, (-1, 2)).T for _, values in sorted(kept.items())]
        deltas, correct = np.concatenate([np.empty((2, 0)), *paradigms], axis=1)
        overall = accuracy_gap(deltas, correct)
        biases = [accuracy_gap(*paradigm).bias for paradigm in paradigms]
        within = [bias for bias in biases if not np.isnan(bias)]
        has_interval = measured is model and not np.isnan(overall.bias)  # the control needs none
        return {
            "bias": overall.bias,
            "interval": _bootstrap(deltas, correct, seed) if has_interval else None,
            "jackknife": _jackknife(*np.reshape(in_file_order, (-1, 3)).T),
            "within_paradigm_bias": np.mean(within) if within else None,
            "paradigms_with_both_groups": len(within),
            "accuracy_of_kept": correct.mean() if len(correct) else None,
            "pairs_kept": len(deltas),
            "pair_filter": pair_filter,
            **counts_source(counts, model),
            **scorer.summary(),
            "thresholds": overall.thresholds,
            "groups": overall.groups,
            **effects.summary(),
        }

    keys = "bias", "within_paradigm_bias", "frequency_correlation"
    return controlled(model, measure, control, *keys)


def bias_and_jackknife(scorer: PairScorer, counts: np.ndarray) -> tuple[float, list[float]]:
    """Those of `frequency_bias` alone, for a probe that measures many models."""
    log_counts = np.log(np.maximum(counts, 1))
    rows = [
        (pair_delta(*_text_tokens(scored), log_counts, "default"), scored.correct, copy_key(scored))
        for scored in scorer
    ]
    deltas, correct, keys = np.array(rows, float).T
    kept = ~np.isnan(deltas)
    return accuracy_gap(deltas[kept], correct[kept]).bias, _jackknife(deltas, correct, keys)


def _text_tokens(scored: ScoredPair) -> tuple[list[int], list[int]]:
    good, bad = (side.tokens[side.text_positions].tolist() for side in scored.sequences)
    return good, bad


def pair_delta(good: list[int], bad: list[int], log_counts: np.ndarray, pair_filter: str) -> float:
    """NaN for a pair that the filter drops."""

    def mean(tokens: Collection[int]) -> float:
        return float(log_counts[sorted(tokens)].mean()) if tokens else 0.0

    only_good, only_bad = set(good) - set(bad), set(bad) - set(good)
    is_kept = bool(only_good and only_bad)
    if pair_filter == "authors":
        spans = _differing_spans(good, bad)
        is_kept = spans is not None and all(spans) and set(spans[0]) != set(spans[1])
    return mean(only_good) - mean(only_bad) if is_kept else np.nan


def _differing_spans(good: list[int], bad: list[int]) -> tuple[list[int], list[int]] | None:
    if good == bad:
        return None
    if spans := _removable_spans(good, bad):
        return spans
    if good[-1] != bad[-1] and (spans := _removable_spans(good[:-1], bad[:-1])):
        return spans[0] + good[-1:], spans[1] + bad[-1:]
    return None


def _removable_spans(good: list[int], bad: list[int]) -> tuple[list[int], list[int]] | None:
    """The shortest, then earliest, two unequal spans whose removal leaves equal sentences."""
    for size in range(max(0, len(good) - len(bad)), len(good)):
        other_size = size + len(bad) - len(good)
        starts: dict[tuple[int, ...], list[int]] = {}
        for start in range(len(bad) - other_size + 1):
            starts.setdefault((*bad[:start], *bad[start + other_size :]), []).append(start)
        for start in range(len(good) - size + 1):
            span = good[start : start + size]
            for other in starts.get((*good[:start], *good[start + size :]), ()):
                if span != bad[other : other + other_size]:
                    return span, bad[other : other + other_size]
    return None


class Gap(NamedTuple):
    bias: float
    thresholds: list[float]
    groups: dict[str, dict[str, float]]  # the `accuracy` and `pairs` of low, middle and high


def accuracy_gap(deltas: np.ndarray, correct: np.ndarray) -> Gap:
    """The groups are strictly under the 33rd percentile, and strictly over the 66th."""
    thresholds = np.percentile(deltas, [33, 66]).tolist() if len(deltas) else [np.nan, np.nan]
    low, high = deltas < thresholds[0], deltas > thresholds[1]
    groups = {
        name: {"accuracy": correct[group].mean() if group.any() else np.nan, "pairs": group.sum()}
        for name, group in (("low", low), ("middle", ~low & ~high), ("high", high))
    }
    return Gap(groups["high"]["accuracy"] - groups["low"]["accuracy"], thresholds, groups)


def _bootstrap(deltas: np.ndarray, correct: np.ndarray, seed: int) -> list[float] | None:
    """The 95% percentile interval over resampled pairs, with the thirds cut afresh each time."""
    order = np.lexsort((correct, deltas))  # so that the order of the input does not matter
    deltas, correct = deltas[order], correct[order]
    return bootstrap_interval(
        lambda draw: accuracy_gap(deltas[draw], correct[draw]).bias, len(deltas), seed
    )


def _jackknife(deltas: np.ndarray, correct: np.ndarray, keys: np.ndarray) -> list[float]:
    """Over all the pairs, since the tokenizer decides which of them have a delta."""

    def bias(pairs: np.ndarray) -> float:
        kept = pairs[~np.isnan(deltas[pairs])]
        return accuracy_gap(deltas[kept], correct[kept]).bias

    return jackknife(bias, len(deltas), keys.tolist())


class FrequencyBias(Probe):
    """How far token frequency decides minimal pairs."""

    name = "frequency_bias"
    version = 2
    measure = staticmethod(frequency_bias)
    needs = ("pairs", "counts")
    reorders_pairs = True
    headline = Headline(key="bias", label="Frequency bias (points)", scale=100, digits=1)
    may_differ = ("scoring",)
    suits_t5 = False
    rank = 30
    section = "Frequency and anisotropy"

    def figures(self, arms: Sequence[ArmResults]) -> Iterator[Plot]:
        names = {"low": "rarer", "middle": "about as common", "high": "commoner"}
        axes = plots.new_axes("The grammatical sentence's own tokens are", "Accuracy (%)", 4.0)
        draw_over_seeds(axes, arms, lambda seed: [seed["groups"][n]["accuracy"] for n in names])
        axes.set_xticks(range(len(names)), list(names.values()))
        plots.add_legend(axes)
        caption = (
            "Minimal-pair accuracy by relative frequency: the mean and the range over seeds. "
            "Frequency bias is the right end less the left."
        )
        yield Plot("frequency_bias_by_group", caption, axes)
