"""Finding a treebank's words in its text."""

import difflib
import unicodedata
from collections.abc import Sequence
from typing import Any, NamedTuple

from syntaxjax.corpus.scripts import continues_character, is_latin
from syntaxjax.corpus.sentence import ROOT, Sentence, Word


class Surface(NamedTuple):
    """A token as it is written, which spells one word or several."""

    form: str  # empty for a token of white space
    space_after: bool
    first_word: int  # counted from 1
    last_word: int


def locate_words(text: str, surfaces: Sequence[Surface], words: Sequence[Word]) -> Sentence:
    """Gives each word its offsets in `text`, or in the text that the forms spell if that fails."""
    written = [surface for surface in surfaces if surface.form]
    # A treebank's text may be decomposed where its forms are not, or the reverse.
    for normal_form in (None, "NFC", "NFD"):
        if starts := _token_starts(text, [_normal(s.form, normal_form) for s in written]):
            break
    else:
        text = ""
        for surface in surfaces:
            text += surface.form
            if (surface.space_after or not surface.form) and not text.endswith(" "):
                text += " "
        text, normal_form = text.strip(), None
        starts = _token_starts(text, [surface.form for surface in written])
    located = list(words)
    for surface, start in zip(written, starts, strict=True):
        token = _normal(surface.form, normal_form)
        indices = range(surface.first_word - 1, surface.last_word)
        forms = [_normal(words[index].form, normal_form) for index in indices]
        token_end, concatenates = start + len(token), "".join(forms) == token
        for index, form in zip(indices, forms, strict=True):
            # "du" = "de" + "le": the first word takes the whole token.
            end = start + len(form) if concatenates else token_end
            located[index] = words[index]._replace(form=form, start=start, end=end)
            start = end
    return Sentence(text, _without_spaces(located))


def _normal(text: str, normal_form: Any) -> str:
    return unicodedata.normalize(normal_form, text) if normal_form else text


def _token_starts(text: str, tokens: Sequence[str]) -> list[int]:
    """Nothing, unless the text is these tokens and white space."""
    starts, cursor = [], 0
    for token in tokens:
        start = text.find(token, cursor)
        if start < 0 or text[cursor:start].strip():
            return []
        starts.append(start)
        cursor = start + len(token)
    return [] if text[cursor:].strip() else starts


def _without_spaces(words: Sequence[Word]) -> tuple[Word, ...]:
    """What depended on a token of white space now depends on that token's head."""
    if all(word.form for word in words):
        return tuple(words)
    kept = [position for position, word in enumerate(words, 1) if word.form]
    renumbered = {old: new for new, old in enumerate(kept, 1)}

    def head_of(word: Word) -> int:
        while word.head > ROOT and word.head not in renumbered:
            word = words[word.head - 1]
        return renumbered.get(word.head, word.head)

    return tuple(word._replace(head=head_of(word)) for word in words if word.form)


def split_fused_tokens(sentence: Sentence) -> Sentence:
    """Gives each word of a token such as Hebrew "ba-gina" the characters that it is written with.

    In `sentence`, the first word of such a token has all of it, and the others are empty. A word
    that is not written stays empty, as the article between "b" and "gina" does.
    """
    words = list(sentence.words)
    if all(word.start < word.end for word in words):
        return sentence
    starts = [index for index, word in enumerate(words) if word.start < word.end]
    for first, after in zip(starts, [*starts[1:], len(words)], strict=False):
        parts, offset = words[first:after], words[first].start
        token = sentence.text[offset : parts[0].end]
        if len(parts) == 1 or _is_contraction(token, parts, first):
            continue
        forms = [_folded(word.form) for word in parts]
        word_starts = _word_starts(_folded(token), forms, 0, len(token))
        end = len(token)
        for index in reversed(range(len(parts))):
            start = word_starts[index] if index else 0
            if start is None or (start > 0 and continues_character(token[start])):
                start = end
            words[first + index] = parts[index]._replace(start=offset + start, end=offset + end)
            end = start
    return sentence._replace(words=tuple(words))


def _is_contraction(token: str, parts: Sequence[Word], first: int) -> bool:
    """French "des" and German "im" have no seam, and none of their words heads another."""
    positions = range(first + 1, first + len(parts) + 1)
    return is_latin(token[0]) and not any(word.head in positions for word in parts)


def _folded(text: str) -> str:
    return "".join(character.lower()[0] for character in text)


def _word_starts(token: str, forms: Sequence[str], low: int, high: int) -> list[int | None]:
    """Where each form starts in `token[low:high]`. The longest match is placed first."""
    matches = [
        difflib.SequenceMatcher(None, token, form, autojunk=False).find_longest_match(low, high)
        for form in forms
    ]
    if not any(match.size for match in matches):
        return [None] * len(forms)
    best = max(range(len(forms)), key=lambda index: matches[index].size)
    start, end = matches[best].a, matches[best].a + matches[best].size
    before = _word_starts(token, forms[:best], low, start)
    return [*before, start, *_word_starts(token, forms[best + 1 :], end, high)]
