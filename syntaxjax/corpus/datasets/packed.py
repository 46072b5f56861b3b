"""A sentence whose words are packed as bytes, which are quick to store and to send to a worker."""

import marshal
from typing import Any, NamedTuple

from syntaxjax.corpus.sentence import Sentence, Word, as_words

#: Datasets store a hash of the bytes. Later versions may write equal values in different ways.
_MARSHAL_VERSION = 2
_NO_WORDS = ((),) * len(Word._fields)


class Passage(NamedTuple):
    """Most passes over the input need only the text, and the last needs the words by field."""

    text: str
    starts_document: bool
    packed_words: bytes = b""

    @classmethod
    def of(cls, sentence: Sentence) -> "Passage":
        by_field = tuple(zip(*sentence.words, strict=True))
        packed = marshal.dumps(by_field, _MARSHAL_VERSION) if by_field else b""
        return cls(sentence.text, sentence.starts_document, packed)

    def fields(self) -> dict[str, tuple[Any, ...]]:
        """For each field of `Word`, its values in all the words."""
        by_field = marshal.loads(self.packed_words) if self.packed_words else _NO_WORDS
        return dict(zip(Word._fields, by_field, strict=True))

    def sentence(self) -> Sentence:
        words = as_words(zip(*self.fields().values(), strict=True))
        return Sentence(self.text, tuple(words), self.starts_document)
