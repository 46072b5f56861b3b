"""The context-window probe: how much does a wider context help?"""

import collections
from collections.abc import Iterator, Sequence

import numpy as np

from syntaxjax.corpus.readers.passages import TextData
from syntaxjax.errors import require_positive
from syntaxjax.inference.questions import answers
from syntaxjax.inference.text import Text, frame
from syntaxjax.objectives.base import ModelInput
from syntaxjax.probes.base import TEXT_HELP, Headline, Probe, with_help
from syntaxjax.probes.results import Result, ratio_jackknife, result, seeded
from syntaxjax.runs.loading import ModelLike, load_model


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
    A masked model's, and a hybrid's, lies around it. The result says which, as `context`.

    Args:
        sizes: The numbers of tokens of context.
    """
    for size in sizes:
        require_positive(sizes=size)
    model = load_model(model)
    model.require_all_positions("this probe cuts spans out of sentences")
    text, generator = Text(model, data, limit, encoding), seeded(seed)
    widths = [*sorted(set(sizes)), model.trained_length]

    def rows() -> Iterator[tuple[tuple[int, int, int], ModelInput]]:
        for place, sequence in text.sequences(model):
            ids = sequence.tokens[sequence.text_positions]
            target, share_before = int(generator.integers(len(ids))), generator.random()
            for index, size in enumerate(widths):
                start, end = max(0, target - size), target + 1
                if not model.objective.causal:
                    start, end = span_around(target, size, share_before, len(ids))
                framed = frame(model, ids[start:end], range(end - start))
                position = int(framed.text_positions[target - start])
                row = model.objective.question(model.tokenizer, framed, position)
                yield (place.number, index, end - start - 1), row

    sums = np.zeros((len(widths), 4))
    gains: dict[int, float] = collections.defaultdict(float)  # by sentence, as are the targets
    targets = collections.Counter[int]()
    for (sentence, index, context), (value,) in answers(model, rows()):
        sums[index] += 1, value, np.exp(value), context
        if index == 0:
            gains[sentence] -= float(value)
            targets[sentence] += 1
        if index == len(widths) - 1:
            gains[sentence] += float(value)
    means = sums[:, 1:] / sums[:, :1]
    table = {
        name: dict(zip(("log_probability", "probability", "mean_context"), row, strict=True))
        for name, row in zip([*map(str, widths[:-1]), "whole"], means, strict=True)
    }
    values = {"gain": means[-1, 0] - means[0, 0], "targets": int(sums[0, 0])}
    sentences = range(text.counts["sentences"])
    values["jackknife"] = ratio_jackknife(*([x[n] for n in sentences] for x in (gains, targets)))
    values["context"] = "before the target" if model.objective.causal else "around the target"
    values["uniform_log_probability"] = -np.log(model.architecture.vocab_size)
    return result(model, values | text.summary() | {"sizes": table})


def span_around(target: int, size: int, share_before: float, length: int) -> tuple[int, int]:
    """`size` + 1 positions that hold `target`. A larger size gives a span around this one."""
    start = max(0, min(target - int(share_before * (size + 1)), length - size - 1))
    return start, min(length, start + size + 1)


class ContextWindow(Probe):
    """How much a wider context helps."""

    name = "context"
    version = 2
    measure = staticmethod(context_window)
    needs = ("text",)
    headline = Headline(key="gain", label="Gain from context (nats)", control="")
    comparable = ("context",)
    in_every_study = False
