"""Minimal pairs: does the model prefer the grammatical sentence?"""

import collections
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from syntaxjax.components.objective import Framed
from syntaxjax.components.probe import Headline, Probe
from syntaxjax.corpus.readers.minimal_pairs.pair import Pair
from syntaxjax.corpus.readers.pairs import PairData, PairFiles
from syntaxjax.errors import UserError
from syntaxjax.probes.measuring.results import Result, result, wilson_interval
from syntaxjax.probes.measuring.scoring import (
    count_past_training,
    encode_whole,
    scoring_of,
    sentence_score,
    token_scores,
    warn_of_untrained_positions,
)
from syntaxjax.probes.measuring.text import chunks, warn_of_unspaced_sentences, with_progress
from syntaxjax.runs.models import Model, ModelLike, load_model
from syntaxjax.storage.paths import PathLike, local_path
from syntaxjax.storage.records import plain

if TYPE_CHECKING:
    import pandas

_SCORED_AT_ONCE = 2048

#: Pairs, correct pairs and ties, by phenomenon and paradigm.
_Outcomes = dict[tuple[str, str], np.ndarray]


class ScoredPair(NamedTuple):
    pair: Pair
    sequences: list[Framed]  # good, bad
    tokens: list[np.ndarray]  # their tokens' log-probabilities
    good: float
    bad: float

    @property
    def finite(self) -> bool:
        return bool(np.isfinite(self.good) and np.isfinite(self.bad))

    @property
    def correct(self) -> bool:
        return self.finite and self.good > self.bad

    @property
    def tied(self) -> bool:
        return self.finite and self.good == self.bad


class PairScorer:
    """One pass over the pairs, and what a result must say about it."""

    def __init__(
        self, model: Model, pairs: PairFiles, scoring: str, per_token: bool = False
    ) -> None:
        self._model, self._pairs, self._scoring, self._per_token = model, pairs, scoring, per_token
        unknown = model.tokenizer.unknown_id
        self._ties = self._non_finite = self._with_unknown = self._past_training = 0
        # This pass also finds a sentence that cannot be scored before any time is spent.
        for sequences in map(self._encode, chunks(pairs, _SCORED_AT_ONCE)):
            self._with_unknown += sum(unknown in s.tokens[s.text_positions] for s in sequences)
            self._past_training += count_past_training(model, sequences)
        warn_of_untrained_positions(model, self._past_training)
        warn_of_unspaced_sentences((pair.good for pair in pairs), scoring)

    def _encode(self, pairs: list[Pair]) -> list[Framed]:
        sentences = [sentence for pair in pairs for sentence in (pair.good, pair.bad)]
        return encode_whole(self._model, sentences, [p.place for p in pairs for _ in range(2)])

    def __iter__(self) -> Iterator[ScoredPair]:
        pairs = with_progress(self._pairs, "pairs", self._pairs.count)
        for chunk in chunks(pairs, _SCORED_AT_ONCE):
            sequences = self._encode(chunk)
            scores = token_scores(self._model, sequences, self._scoring)
            for index, pair in enumerate(chunk):
                both = slice(2 * index, 2 * index + 2)
                good, bad = (sentence_score(values, self._per_token) for values in scores[both])
                scored = ScoredPair(pair, sequences[both], scores[both], good, bad)
                self._ties += scored.tied
                self._non_finite += not scored.finite
                yield scored

    def summary(self) -> dict[str, Any]:
        return {
            "pairs": self._pairs.count,
            "ties": self._ties,
            "non_finite": self._non_finite,
            "sentences_with_unknown_tokens": self._with_unknown,
            "sentences_past_trained_length": self._past_training,
            "scoring": self._scoring,
            "per_token": self._per_token,
            "data": self._pairs.name,
            "data_hash": self._pairs.hash,
            "read": self._pairs.read,
        }


def minimal_pairs(
    model: ModelLike,
    data: PairData,
    *,
    limit: int | None = None,
    scoring: str | None = None,
    per_token: bool = False,
    items: PathLike | None = None,
    order: str | None = None,
    columns: Sequence[str] = (),
    encoding: str = "utf-8",
) -> Result:
    """Accuracy on minimal pairs: the mean over paradigms of the share with good > bad.

    Ties and non-finite scores are counted, and are never correct.

    Args:
        model: A run, `RUN/checkpoints/STEP`, or a Hugging Face name or folder.
        data: Minimal pairs: a published suite, a table with good and bad columns, a list or a
            DataFrame.
        limit: Use the first N pairs of each paradigm.
        scoring: For a masked model, `original` (the default) or `within_word_l2r`. For a causal
            one, `causal` (the default) or `causal_no_bos`. A hybrid has those two, `mntp` (the
            default) and `mntp_within_word_l2r`.
        per_token: Compare means over tokens, and not sums.
        items: A JSON Lines file to write each pair's scores to.
        order: `good_first` or `bad_first`, for pairs that do not say which sentence is which.
        columns: The good and the bad column, and any paradigm's, if they have unusual names.
        encoding: The encoding of the input files.
    """
    pairs = PairFiles.of(data, limit, encoding, order, columns)
    model = load_model(model)
    scorer = PairScorer(model, pairs, scoring_of(model, scoring), per_token)
    outcomes: _Outcomes = collections.defaultdict(lambda: np.zeros(3, int))
    with _items_path(items, pairs).open("w", encoding="utf-8") as file:
        for scored in scorer:
            outcomes[scored.pair.phenomenon, scored.pair.paradigm] += 1, scored.correct, scored.tied
            if items:
                file.write(json.dumps(plain(_item(scored))) + "\n")

    def by(part: int) -> dict[str, Any]:
        return {
            name: _accuracy((key, tally) for key, tally in outcomes.items() if key[part] == name)
            for name in sorted({key[part] for key in outcomes})
        }

    values = _accuracy(outcomes.items()) | {"chance": 0.5}
    values["pooled_accuracy"] = sum(tally[1] for tally in outcomes.values()) / pairs.count
    return result(model, values | scorer.summary() | {"paradigms": by(1), "phenomena": by(0)})


def score_pairs(
    model: ModelLike,
    data: PairData,
    *,
    limit: int | None = None,
    scoring: str | None = None,
    per_token: bool = False,
    order: str | None = None,
    columns: Sequence[str] = (),
    encoding: str = "utf-8",
) -> "pandas.DataFrame":
    """A DataFrame with a row for each pair: its sentences, their scores, and if it is `correct`.

    Args:
        model: A run, `RUN/checkpoints/STEP`, or a Hugging Face name or folder.
        data: Minimal pairs: a published suite, a table with good and bad columns, a list or a
            DataFrame.
        limit: Use the first N pairs of each paradigm.
        scoring: For a masked model, `original` (the default) or `within_word_l2r`. For a causal
            one, `causal` (the default) or `causal_no_bos`. A hybrid has those two, `mntp` (the
            default) and `mntp_within_word_l2r`.
        per_token: Compare means over tokens, and not sums.
        order: `good_first` or `bad_first`, for pairs that do not say which sentence is which.
        columns: The good and the bad column, and any paradigm's, if they have unusual names.
        encoding: The encoding of the input files.
    """
    import pandas

    pairs = PairFiles.of(data, limit, encoding, order, columns)
    model = load_model(model)
    scorer = PairScorer(model, pairs, scoring_of(model, scoring), per_token)
    return pandas.DataFrame(map(_item, scorer))


def _accuracy(outcomes: Iterable[tuple[tuple[str, str], np.ndarray]]) -> dict[str, Any]:
    paradigms: dict[str, Any] = collections.defaultdict(int)
    for (_, paradigm), tally in outcomes:
        paradigms[paradigm] = paradigms[paradigm] + tally
    pairs, correct, ties = np.transpose([paradigms[name] for name in sorted(paradigms)])
    accuracy = float(np.mean(correct / pairs))
    # A mean over paradigms of unequal sizes is as uncertain as this many pairs.
    trials = len(pairs) ** 2 / np.sum(1 / pairs)
    interval = wilson_interval(accuracy, trials)
    return {"accuracy": accuracy, "interval": interval, "pairs": pairs.sum(), "ties": ties.sum()}


def _items_path(items: PathLike | None, pairs: PairFiles) -> Path:
    if not items:
        return Path(os.devnull)
    path = local_path(items)
    if path.exists() and any(map(path.samefile, pairs.files)):
        raise UserError(f"--items {items} is one of the inputs. Name a file outside --data.")
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _item(scored: ScoredPair) -> dict[str, Any]:
    return {
        "paradigm": scored.pair.paradigm,
        "phenomenon": scored.pair.phenomenon,
        "sentence_good": scored.pair.good,
        "sentence_bad": scored.pair.bad,
        "good_score": scored.good,
        "bad_score": scored.bad,
        "correct": scored.correct,
    }


class MinimalPairs(Probe):
    """Accuracy on minimal pairs."""

    name = "pairs"
    measure = staticmethod(minimal_pairs)
    needs = ("pairs",)
    headline = Headline(
        *("accuracy", "Minimal-pair accuracy (%)", 100, 1, "chance", "Chance"),
        onset="capability",
        trials="pairs",
    )
    comparable = ("scoring",)
    rank = 10

    def suits(self, run_config: Mapping[str, Any], writes_text: bool) -> bool:
        return not writes_text
