"""The attention probe in detail: every head on every relation, and one sentence's arcs."""

import collections
from typing import Any

import numpy as np

from syntaxjax.probes.batches import map_rows
from syntaxjax.probes.text import Text
from syntaxjax.probes.uas import credit_of_heads, is_scored, tally_of, tree_rows
from syntaxjax.runs.models import Model

_EXAMPLE_WORDS = 9


def head_views(model: Model, limit: int | None) -> dict[str, Any]:
    """On the run's held-out trees.

    Returns:
        relations: From the commonest, each one's [layers, heads] UAS, in the better direction.
        sentence: Each word's `form`, true `head`, and the one `named` by its relation's best head.
            It is the first sentence of about nine words, whatever the model makes of it.
    """
    text = Text(model, None, limit)
    tally = tally_of(model, text, "standard", all_words=False)
    sentence, row = min(
        (each for each in tree_rows(model, text, collections.Counter()) if len(each[0].words) > 1),
        key=lambda each: abs(len(each[0].words) - _EXAMPLE_WORDS),
    )
    # A head gets credit for a parent only if it names it, so each word is offered as everyone's.
    count = len(sentence.words)
    offers = ((parent, {**row, "parents": [parent] * count}) for parent in range(1, count + 1))
    credits = dict(map_rows(credit_of_heads, model, offers, "standard"))
    words = []
    for index, word in enumerate(sentence.words):
        named = None
        if is_scored(word):
            best = np.argmax(tally.heads[word.relation.lower()])
            named = next((n for n, each in credits.items() if each[index].flat[best]), None)
        words.append({"form": word.form, "head": word.head, "named": named})
    relations = {
        name: tally.heads[name].max(axis=0) / total for name, total in tally.words.most_common()
    }
    return {"relations": relations, "sentence": words}
