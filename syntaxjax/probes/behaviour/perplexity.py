"""Perplexity and pseudo-perplexity, and how they depend on token frequency."""

import collections

import numpy as np

from syntaxjax.corpus.readers.passages import TextData, is_named
from syntaxjax.errors import UserError
from syntaxjax.inference.batches import chunks
from syntaxjax.inference.scoring import scored_tokens, scoring_of, token_scores
from syntaxjax.inference.text import (
    Text,
    counts_source,
    frequency_bins,
    knows_its_counts,
    token_counts,
)
from syntaxjax.probes.base import TEXT_HELP, Headline, Probe, with_help
from syntaxjax.probes.results import Result, ratio_jackknife, result
from syntaxjax.probes.sentence_groups import GROUPS
from syntaxjax.runs.loading import ModelLike, load_model

_SCORED_AT_ONCE = 4096


@with_help(TEXT_HELP)
def perplexity(
    model: ModelLike,
    data: TextData | None = None,
    *,
    limit: int | None = None,
    scoring: str | None = None,
    counts: TextData | None = None,
    encoding: str = "utf-8",
) -> Result:
    """exp(-mean log-probability of a token), one sentence or line at a time.

    For a masked model this is the pseudo-perplexity. Where token counts are known, from the
    run or from the corpus `counts`, the result also has the unigram floor, the loss by
    frequency, and the correlation of a sentence's log perplexity with its mean log count.
    A line that is longer than the model's inputs were in training is scored in parts.

    Args:
        scoring: As for `pairs`, but a hybrid's default is `causal`, which gives a true perplexity.
    """
    model = load_model(model)
    scoring = scoring_of(model, scoring, left_to_right=True)
    text = Text(model, data, limit, encoding)
    frequency = None
    if is_named(counts) or knows_its_counts(model):
        frequency = FrequencyEffects(token_counts(model, counts, encoding))
    sources: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(2))
    groups = np.zeros((GROUPS, 2))  # the loss and the tokens of each group of sentences
    for chunk in chunks(text.sequences(model), _SCORED_AT_ONCE):
        scores = token_scores(model, [sequence for _, sequence in chunk], scoring)
        for (place, sequence), logs in zip(chunk, scores, strict=True):
            if len(logs):
                sources[place.source] += [-logs.sum(), len(logs)]
                groups[place.number % GROUPS] += [-logs.sum(), len(logs)]
                if frequency:
                    frequency.add(scored_tokens(model, sequence, scoring), -logs)
    if not sources:
        raise UserError(f"{text.name} has no token that {scoring} scores.")

    def summary(totals: np.ndarray) -> dict[str, float]:
        nats = totals[0] / totals[1]
        return {"perplexity": np.exp(nats), "nats_per_token": nats, "scored_tokens": int(totals[1])}

    values: Result = summary(np.sum(list(sources.values()), axis=0))
    nats, lengths = groups[: text.counts["sentences"]].T
    values["jackknife"] = np.exp(ratio_jackknife(nats, lengths))
    values["uniform_perplexity"] = model.architecture.vocab_size
    if frequency:
        values |= frequency.summary() | counts_source(counts, model)
    values |= {"scoring": scoring, **text.summary()}
    return result(model, values | {"sources": {name: summary(t) for name, t in sources.items()}})


class FrequencyEffects:
    """Running sums that relate the losses of sentences' tokens to their counts."""

    def __init__(self, counts: np.ndarray) -> None:
        self._log_counts = np.log(np.maximum(counts, 1))
        self._unigram_nats = -np.log((counts + 1) / (counts + 1).sum())
        self._bins, self._names = frequency_bins(counts)
        self._loss, self._seen = np.zeros(len(counts)), np.zeros(len(counts))
        self._moments = np.zeros((3, 3))

    def add(self, tokens: np.ndarray, losses: np.ndarray) -> None:
        np.add.at(self._loss, tokens, losses)
        np.add.at(self._seen, tokens, 1)
        point = np.array([1, self._log_counts[tokens].mean(), losses.mean()])
        self._moments += np.outer(point, point)

    def summary(self) -> dict[str, float | dict[str, dict[str, float]] | None]:
        if not self._seen.any():
            return {}
        moments = self._moments / self._moments[0, 0]
        covariance = moments[1:, 1:] - np.outer(moments[0, 1:], moments[0, 1:])
        variances = np.diag(covariance)
        varies = (variances > 1e-12).all()
        loss, seen = (np.bincount(self._bins, sums) for sums in (self._loss, self._seen))
        return {
            "unigram_perplexity": np.exp(self._unigram_nats @ self._seen / self._seen.sum()),
            "frequency_correlation": covariance[0, 1] / variances.prod() ** 0.5 if varies else None,
            "by_count": {
                name: {"nats_per_token": total / tokens, "scored_tokens": int(tokens)}
                for name, total, tokens in zip(self._names, loss, seen, strict=True)
                if tokens
            },
        }


class Perplexity(Probe):
    """Perplexity or pseudo-perplexity."""

    name = "perplexity"
    version = 2
    measure = staticmethod(perplexity)
    needs = ("text",)
    headline = Headline(key="perplexity", label="Perplexity", digits=1, control="")
    better = {"perplexity": "lower"}
    comparable = ("scoring", "scored_tokens")
    in_every_study = False
