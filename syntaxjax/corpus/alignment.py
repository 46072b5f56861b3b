"""Words meet pieces by character offsets."""

import string
import unicodedata
from collections.abc import Sequence

from syntaxjax.corpus.sentence import Sentence
from syntaxjax.corpus.tokenizer import Tokenizer

Span = tuple[int, int]


def words_of_pieces(pieces: Sequence[Span], words: Sequence[Span]) -> list[int]:
    """For each piece, the word that it shares most characters with, the earlier on a tie.

    A piece that touches no word, such as a lone space, goes to the next word. The result never
    falls, so a word's pieces are neighbours. A word can end up with none.
    """
    owners, first, last = [], 0, len(words) - 1
    for start, end in pieces:
        while first < last and words[first][1] <= start:
            first += 1
        most, candidate = 0, first
        while candidate <= last and words[candidate][0] < end:
            shared = min(end, words[candidate][1]) - max(start, words[candidate][0])
            if shared > most:
                first, most = candidate, shared
            candidate += 1
        owners.append(first)
    return owners


def encode_word_by_word(tokenizer: Tokenizer, sentence: Sentence) -> tuple[list[int], list[int]]:
    """Token ids and each token's word, such that no piece spans two words.

    This is for probes, which need every word. Punctuation stays attached where it is written
    so, because to most tokenizers a full stop after a space is another, rare token.
    """
    words = sentence.words
    attached = {
        index
        for index in range(1, len(words))
        if words[index - 1].end == words[index].start
        and (_is_punctuation(words[index - 1].form[-1]) or _is_punctuation(words[index].form[0]))
    }
    while True:
        text, spans = "", []
        for index, word in enumerate(words):
            text += " " * (index > 0 and index not in attached) + word.form
            spans.append((len(text) - len(word.form), len(text)))
        (encoding,) = tokenizer.encode([text])
        inside = {at for start, end in encoding.offsets for at in range(start + 1, end)}
        straddled = {index for index in attached if spans[index][0] in inside}
        if not straddled:
            return encoding.ids, words_of_pieces(encoding.offsets, spans)
        attached -= straddled


def _is_punctuation(character: str) -> bool:
    return character in string.punctuation or unicodedata.category(character).startswith("P")
