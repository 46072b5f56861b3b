"""How well a model predicts a text: its perplexity, each word's surprisal, and context's gain."""

import array
import collections
from collections.abc import Iterator, Sequence

import numpy as np

from syntaxjax.corpus.readers.passages import TextData, is_named
from syntaxjax.corpus.scripts import spaced_words
from syntaxjax.errors import UserError, require_positive
from syntaxjax.inference.batches import chunks, map_rows
from syntaxjax.inference.regions import Regions, RegionScorer
from syntaxjax.inference.scoring import score_at, scored_tokens, scoring_of, token_scores
from syntaxjax.inference.text import (
    Text,
    counts_source,
    frame,
    frequency_bins,
    knows_its_counts,
    token_counts,
)
from syntaxjax.objectives.base import Row
from syntaxjax.probes.base import TEXT_HELP, Headline, Probe, with_help
from syntaxjax.probes.results import Result, controlled, item_writer, ratio_interval, result, seeded
from syntaxjax.runs.loading import Model, ModelLike, load_model
from syntaxjax.storage.paths import PathLike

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
    """
    model = load_model(model)
    scoring, text = scoring_of(model, scoring), Text(model, data, limit, encoding)
    frequency = None
    if is_named(counts) or knows_its_counts(model):
        frequency = FrequencyEffects(token_counts(model, counts, encoding))
    sources: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(2))
    for chunk in chunks(text.sequences(model), _SCORED_AT_ONCE):
        scores = token_scores(model, [sequence for _, sequence in chunk], scoring)
        for (place, sequence), logs in zip(chunk, scores, strict=True):
            if len(logs):
                sources[place.source] += [-logs.sum(), len(logs)]
                if frequency:
                    frequency.add(scored_tokens(model, sequence, scoring), -logs)
    if not sources:
        raise UserError(f"{text.name} has no token that {scoring} scores.")

    def summary(totals: np.ndarray) -> dict[str, float]:
        nats = totals[0] / totals[1]
        return {"perplexity": np.exp(nats), "nats_per_token": nats, "scored_tokens": int(totals[1])}

    values: Result = summary(np.sum(list(sources.values()), axis=0))
    values["uniform_perplexity"] = model.architecture.vocab_size
    if frequency:
        values |= frequency.summary() | counts_source(counts)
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
    measure = staticmethod(perplexity)
    needs = ("text",)
    headline = Headline(key="perplexity", label="Perplexity", control="")
    comparable = ("scoring", "scored_tokens")
    in_every_study = False


@with_help(TEXT_HELP)
def surprisal(
    model: ModelLike,
    data: TextData | None = None,
    *,
    limit: int | None = None,
    items: PathLike | None = None,
    scoring: str | None = None,
    context: int = 0,
    trailing_space: bool = False,
    control: bool = False,
    encoding: str = "utf-8",
) -> Result:
    """The mean surprisal of a word in nats, and on request that of every word.

    A word is what stands between spaces. Its surprisal is minus the sum of its tokens' scores, so
    by default a sentence's surprisals add up to minus its score. A masked model also sees the
    words to the right.

    Args:
        data: Text files with a sentence on each line, a dataset, or sentences in a list or a
            DataFrame; by default the run's held-out text.
        items: A JSON Lines file that gets a line for each word, in input order.
        context: The model also reads this many earlier sentences of the same document.
    """
    if context < 0:
        raise UserError(f"context must not be negative, and is {context}.")
    trained = load_model(model)
    text = Text(trained, data, limit, encoding)
    if context and limit and text.is_dataset:
        raise UserError("With --limit, a dataset's sentences are not neighbours. Drop --context.")

    def measure(model: Model) -> Result:
        scorer = RegionScorer(model, scoring, trailing_space=trailing_space)
        totals, counts = array.array("d"), array.array("q")
        with item_writer(items if model is trained else None, text.files) as write:
            for (sentence, words), by_word in scorer(_words(text, context)):
                values = [tokens.sum() for tokens in by_word]
                for index, word in enumerate(words):
                    place = {"sentence": sentence, "position": index + 1, "word": word}
                    write(place | {"surprisal": values[index], "tokens": len(by_word[index])})
                totals.append(np.nansum(values))
                counts.append(int(np.sum(~np.isnan(values))))
        if not sum(counts):
            raise UserError(f"{text.name} has no word that can be scored.")
        mean = {"surprisal": sum(totals) / sum(counts), "interval": ratio_interval(totals, counts)}
        return mean | {"words": sum(counts), "context": context} | scorer.summary() | text.summary()

    return controlled(trained, measure, control, "surprisal")


def _words(text: Text, context: int) -> Iterator[tuple[tuple[int, list[str]], Regions]]:
    """Each sentence's number and words, and those words as regions after its context."""
    earlier, source = collections.deque[str](maxlen=context), None
    for place, sentence in text.sentences():
        if sentence.starts_document or place.source != source:
            earlier.clear()
        current, source = sentence.text.strip(), place.source
        whole = " ".join([*earlier, current])
        shift = len(whole) - len(current)
        if spans := [(start + shift, end + shift) for start, end in spaced_words(current)]:
            words = [whole[start:end] for start, end in spans]
            yield (place.number + 1, words), Regions(whole, spans)
            earlier.append(current)


class Surprisal(Probe):
    """The surprisal of each word."""

    name = "surprisal"
    measure = staticmethod(surprisal)
    needs = ("text",)
    headline = Headline(key="surprisal", label="Surprisal of a word (nats)")
    comparable = ("words", "scoring")
    in_every_study = False


@with_help(TEXT_HELP)
def context_window(
    model: ModelLike,
    data: TextData | None = None,
    *,
    limit: int | None = 1000,
    sizes: Sequence[int] = (1, 2, 4, 8, 16, 32),
    seed: int = 0,
    encoding: str = "utf-8",
) -> Result:
    """The likelihood of one random token in each sentence, given only n of its neighbours.

    Every size, and every checkpoint, gets the same targets in nested spans. A span ends where its
    sentence does, so `mean_context` can be under n. `gain` is the log-probability with the whole
    sentence, less that with the smallest context. A causal model's context precedes the target.

    Args:
        sizes: The numbers of tokens of context.
    """
    for size in sizes:
        require_positive(sizes=size)
    model = load_model(model)
    text, generator = Text(model, data, limit, encoding), seeded(seed)
    widths = [*sorted(set(sizes)), model.architecture.max_positions]

    def rows() -> Iterator[tuple[tuple[int, int], Row]]:
        for _, sequence in text.sequences(model):
            ids = sequence.tokens[sequence.text_positions]
            target, share_before = int(generator.integers(len(ids))), generator.random()
            for index, size in enumerate(widths):
                start, end = max(0, target - size), target + 1
                if not model.objective.causal:
                    start, end = span_around(target, size, share_before, len(ids))
                framed = frame(model, ids[start:end], range(end - start))
                position = int(framed.text_positions[target - start])
                row = model.objective.question(model.tokenizer, framed, position)
                yield (index, end - start - 1), row

    sums = np.zeros((len(widths), 4))
    for (index, context), value in map_rows(score_at, model, rows()):
        sums[index] += 1, value, np.exp(value), context
    means = sums[:, 1:] / sums[:, :1]
    table = {
        name: dict(zip(("log_probability", "probability", "mean_context"), row, strict=True))
        for name, row in zip([*map(str, widths[:-1]), "whole"], means, strict=True)
    }
    values = {"gain": means[-1, 0] - means[0, 0], "targets": int(sums[0, 0])}
    values["uniform_log_probability"] = -np.log(model.architecture.vocab_size)
    return result(model, values | text.summary() | {"sizes": table})


def span_around(target: int, size: int, share_before: float, length: int) -> tuple[int, int]:
    """`size` + 1 positions that hold `target`. A larger size gives a span around this one."""
    start = max(0, min(target - int(share_before * (size + 1)), length - size - 1))
    return start, min(length, start + size + 1)


class ContextWindow(Probe):
    """How much a wider context helps."""

    name = "context"
    measure = staticmethod(context_window)
    needs = ("text",)
    headline = Headline(key="gain", label="Gain from context (nats)", control="")
    in_every_study = False
