"""Words meet pieces by character offsets."""

import itertools
import string
import unicodedata
from collections.abc import Sequence

import tokenizers

from syntaxjax.corpus import scripts
from syntaxjax.corpus.scripts import Span
from syntaxjax.corpus.sentence import NO_HEAD, ROOT, Sentence
from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer


def words_of_pieces(pieces: Sequence[Span], words: Sequence[Span]) -> list[int]:
    """For each piece, the word that it shares most characters with, the earlier on a tie.

    A piece that touches no word, such as a lone space, goes to the next word. The result never
    falls, so a word's pieces are neighbours. A word can end up with none.
    """
    owners, first, last = [], 0, len(words) - 1
    for start, end in pieces:
        while first < last and words[first][1] <= start:
            first += 1
        if first < last and words[first + 1][0] < end:  # few pieces reach a second word
            most, candidate = 0, first
            while candidate <= last and words[candidate][0] < end:
                shared = min(end, words[candidate][1]) - max(start, words[candidate][0])
                if shared > most:
                    first, most = candidate, shared
                candidate += 1
        owners.append(first)
    return owners


def words_for_scoring(sentence: Sentence, encoding: tokenizers.Encoding) -> list[int]:
    """For each token of `sentence.text`, the word that `within_word_l2r` masks it with.

    These are the tokenizer's own words, as in the method's paper. In a script without spaces they
    are the sentence's annotated words, or else its characters.
    """
    text, offsets = sentence.text, encoding.offsets
    words = [word or 0 for word in encoding.word_ids]
    if scripts.is_unspaced(text):
        return words_of_pieces(offsets, sentence.spans or scripts.guessed_words(text))
    if not any(words):  # Llama's tokenizer, for one, never splits text into words
        return words_of_pieces(offsets, scripts.spaced_words(text))
    if text.isascii():
        return words
    # Byte-level tokenizers end a word at every combining accent or vowel sign.
    for index in range(1, len(words)):
        start = offsets[index][0]
        around = text[start - 1 : start + 1]
        in_word = [c.isalpha() or scripts.continues_character(c) for c in around]
        is_at_accent = any(map(scripts.continues_character, around))
        touches = offsets[index - 1][1] >= start
        continues = encoding.word_ids[index] == encoding.word_ids[index - 1]
        if continues or (touches and is_at_accent and all(in_word)):
            words[index] = words[index - 1]
    return words


def encode_word_by_word(tokenizer: Tokenizer, sentence: Sentence) -> tuple[list[int], list[int]]:
    """Token ids and each token's word, for probes of trees.

    English "don't" is set apart as "do n't", as in Clark et al. (2019), so that no piece spans
    two words. Punctuation stays attached where it is written so, because to most tokenizers a
    full stop after a space is another, rare token.

    Spaces would make Chinese, or a fused Hebrew token, into text that no model has seen. Such a
    sentence is encoded as it is written, as `prepare` does, and a word can end up with no piece.
    """
    words = sentence.words
    if must_stay_as_written(sentence):
        written = stripped(sentence)
        (encoding,) = tokenizer.encode([written.text])
        return encoding.ids, words_of_pieces(encoding.offsets, written.spans)
    attached = {
        index
        for index in range(1, len(words))
        if words[index - 1].end == words[index].start
        and (_is_punctuation(words[index - 1].form[-1]) or _is_punctuation(words[index].form[0]))
    }
    while True:
        text, spans = "", []
        for index, word in enumerate(words):
            if index > 0 and index not in attached:
                text += " "
            text += word.form
            spans.append((len(text) - len(word.form), len(text)))
        (encoding,) = tokenizer.encode([text])
        inside = {at for start, end in encoding.offsets for at in range(start + 1, end)}
        straddled = {index for index in attached if spans[index][0] in inside}
        if not straddled:
            return encoding.ids, words_of_pieces(encoding.offsets, spans)
        attached -= straddled


def with_visible_arcs(sentence: Sentence, word_of_token: Sequence[int]) -> Sentence:
    """Removes each arc that attention cannot show, because one of its words has no piece."""
    visible = {ROOT, *(word + 1 for word in word_of_token)}
    words = (
        word if {position, word.head} <= visible else word._replace(head=NO_HEAD)
        for position, word in enumerate(sentence.words, 1)
    )
    return sentence._replace(words=tuple(words))


def must_stay_as_written(sentence: Sentence) -> bool:
    """Whether the words do not spell the text, or touch in a script other than Latin."""
    text, words = sentence.text, sentence.words
    if scripts.is_unspaced(text) or any(text[w.start : w.end] != w.form for w in words):
        return True
    seams = [a.form[-1] + b.form[0] for a, b in itertools.pairwise(words) if a.end == b.start]
    return any(
        any(c.isalpha() and not scripts.is_latin(c) for c in seam)
        for seam in seams
        if not any(map(_is_punctuation, seam))
    )


def stripped(sentence: Sentence) -> Sentence:
    """Without the space that a parsed sentence keeps before it."""
    text = sentence.text.strip()
    shift = sentence.text.index(text)
    words = (w._replace(start=w.start - shift, end=w.end - shift) for w in sentence.words)
    return sentence._replace(text=text, words=tuple(words))


def _is_punctuation(character: str) -> bool:
    return character in string.punctuation or unicodedata.category(character).startswith("P")
