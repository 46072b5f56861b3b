"""The surprisal of each word of a text."""

import array
import collections
from collections.abc import Iterator

import numpy as np

from syntaxjax.corpus.readers.passages import TextData
from syntaxjax.corpus.scripts import spaced_words
from syntaxjax.errors import UserError
from syntaxjax.inference.regions import Regions, RegionScorer
from syntaxjax.inference.text import Text
from syntaxjax.probes.base import TEXT_HELP, Headline, Probe, with_help
from syntaxjax.probes.results import (
    Result,
    controlled,
    item_writer,
    ratio_interval,
    ratio_jackknife,
)
from syntaxjax.runs.loading import Model, ModelLike, load_model
from syntaxjax.storage.paths import PathLike

_ITEM_KEYS = ("sentence", "position", "word", "surprisal", "tokens")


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

    A word is what stands between spaces. Its surprisal is minus the sum of its tokens' scores. A
    masked model also sees the words to the right. A text that is longer than those that the model
    was trained on is read through a sliding window of that length.

    Args:
        data: Text files with a sentence on each line, a dataset, or sentences in a list or a
            DataFrame; by default the run's held-out text.
        items: A JSON Lines file that gets a line for each word, in input order.
        scoring: As for `pairs`, but a hybrid is read causally by default.
        context: The model also reads this many earlier sentences of the same document.
    """
    if context < 0:
        raise UserError(f"context must not be negative, and is {context}.")
    trained = load_model(model)
    text = Text(trained, data, limit, encoding)
    if context and limit and text.dataset:
        raise UserError("With --limit, a dataset's sentences are not neighbours. Drop --context.")

    def measure(model: Model) -> Result:
        scorer = RegionScorer(model, scoring, trailing_space=trailing_space)
        totals, counts = array.array("d"), array.array("q")
        with item_writer(items if model is trained else None, text.files, _ITEM_KEYS) as write:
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
        mean |= {"jackknife": ratio_jackknife(totals, counts), "words": sum(counts)}
        return mean | {"context": context} | scorer.summary() | text.summary()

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
    better = {"surprisal": "lower"}
    comparable = ("words", "scoring")
    in_every_study = False
    version = 2
