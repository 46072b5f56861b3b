"""A treebank's sentences as a model's inputs, with a count of what had to be left out."""

import collections
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from syntaxjax.corpus.sentence import ROOT, Sentence
from syntaxjax.corpus.tokenizers.alignment import encode_word_by_word, with_visible_arcs
from syntaxjax.errors import UserError
from syntaxjax.inference.framing import frame, room_for_text
from syntaxjax.inference.text import Text
from syntaxjax.objectives.base import Row
from syntaxjax.runs.loading import Model

log = logging.getLogger(__name__)


def tree_rows(
    model: Model, text: Text, skipped: collections.Counter[str]
) -> Iterator[tuple[Sentence, Row]]:
    for _, sentence in text.sentences():
        if not sentence.has_tree:
            skipped["no_tree"] += 1
            continue
        ids, word_ids = encode_word_by_word(model.tokenizer, sentence)
        if max(len(ids), len(sentence.words)) > room_for_text(model):
            skipped["too_long"] += 1
            continue
        tokens, words = frame(model, ids, word_ids)
        # A word with no piece gives and gets no attention. Words must still fit in the row.
        spare = (0, max(0, len(sentence.words) - len(tokens)))
        row = {
            "tokens": np.pad(tokens, spare),
            "word_ids": np.pad(words, spare, constant_values=-1),
            "length": len(tokens),
            "parents": [word.head for word in sentence.words],
        }
        visible = with_visible_arcs(sentence, word_ids)
        skipped["arcs"] += sum(
            word.head > ROOT and word != kept
            for word, kept in zip(sentence.words, visible.words, strict=True)
        )
        yield visible, row


def trees_summary(text: Text, skipped: collections.Counter[str]) -> dict[str, Any]:
    """What a finished pass of `tree_rows` read. It logs what was left out."""
    if skipped["no_tree"] + skipped["too_long"] == text.counts["sentences"]:
        reason = "are all too long for the model" if skipped["too_long"] else "have no arcs"
        raise UserError(f"The sentences of {text.name} {reason}. Name a CoNLL-U file with --data.")
    if skipped["no_tree"] or skipped["too_long"]:
        log.info(
            "Left out %d sentences with no tree, and %d too long for the model.",
            *(skipped["no_tree"], skipped["too_long"]),
        )
    if skipped["arcs"]:
        log.info("Left out %d arcs, because one of their words has no piece.", skipped["arcs"])
    return text.summary() | {
        "sentences_without_tree": skipped["no_tree"],
        "sentences_too_long": skipped["too_long"],
        "arcs_without_pieces": skipped["arcs"],
    }
