"""Making a trained parser split raw text into the words of its treebank."""

import collections
import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any

from syntaxjax.corpus import scripts
from syntaxjax.corpus.parsing.segmenter import Segmenter, train_segmenter
from syntaxjax.corpus.scripts import Span
from syntaxjax.corpus.sentence import ROOT, Sentence, Word
from syntaxjax.errors import UserError

log = logging.getLogger(__name__)

#: spaCy's English and French rules reach 0.97 on UD's treebanks.
LEAST_WORD_F1 = 0.9
_SAMPLED_SENTENCES = 2000
_ANY_LANGUAGE = "xx"

Tree = Sequence[Word]


def written_tokens(sentence: Sentence) -> list[Word]:
    """The tree over tokens that raw text has: French "du" is one, annotated as its highest word."""
    words = sentence.words

    def depth(word: Word) -> int:
        steps = 0
        while word.head != ROOT:
            word, steps = words[word.head - 1], steps + 1
        return steps

    written_so_far = itertools.accumulate(int(word.start < word.end) for word in words)
    token_of = [ROOT, *(max(1, count) for count in written_so_far)]
    groups = collections.defaultdict(list)
    for position, word in enumerate(words, 1):
        groups[token_of[position]].append(word)
    tokens = []
    for group in groups.values():
        start, end = next((word.start, word.end) for word in group if word.start < word.end)
        top = min(group, key=depth) if len(group) > 1 else group[0]
        form = scripts.composed(sentence.text[start:end])[0]
        tokens.append(top._replace(form=form, start=start, end=end, head=token_of[top.head]))
    return tokens


def blank_pipeline(language: str) -> Any:
    import spacy

    try:
        spacy.util.get_lang_class(language.lower())
    except ImportError:
        raise UserError(f"spaCy has no --language {language!r}; xx fits any.") from None
    try:
        return spacy.blank(language.lower())
    except ImportError:  # its rules for Japanese, Korean, Thai and Vietnamese need other packages
        return spacy.blank(_ANY_LANGUAGE)


def segmenter_if_needed(blank: Any, trees: Sequence[Tree], seed: int) -> Segmenter | None:
    """None if the rules of the blank pipeline find the treebank's words."""
    sample = trees[:: max(1, len(trees) // _SAMPLED_SENTENCES)]
    agreement = word_f1(blank.make_doc, sample)
    if agreement >= LEAST_WORD_F1:
        return None
    log.info(
        "spaCy's rules (%s) find the treebank's words with an F1 of %.2f, so splitting text into "
        "words is learned from the treebank.",
        *(blank.lang, agreement),
    )
    return train_segmenter([_as_raw_text(tree) for tree in trees], seed)


def word_f1(make_document: Callable[[str], Any], trees: Sequence[Tree]) -> float:
    right = total = 0
    for text, words in map(_as_raw_text, trees):
        found = {(token.idx, token.idx + len(token)) for token in make_document(text)}
        right += len(found.intersection(words))
        total += len(found) + len(words)
    return 2 * right / total


def _as_raw_text(tree: Tree) -> tuple[str, list[Span]]:
    """The text and its words. Chinese has no spaces, even if its treebank does not say so."""
    is_unspaced = scripts.is_unspaced("".join(word.form for word in tree))
    text, spans = "", []
    for index, word in enumerate(tree):
        if index and tree[index - 1].end < word.start:
            is_in_script = scripts.UNSPACED_CHARACTER.search(text[-1] + word.form[0])
            text += "" if is_unspaced and is_in_script else " "
        spans.append((len(text), len(text) + len(word.form)))
        text += word.form
    return text, spans
