"""The arrays that a dataset is made of, and how sentences become them."""

import collections
import dataclasses
import json
from collections.abc import Sequence

import numpy as np

from syntaxjax.corpus.scripts import Span, guessed_words, spaced_words
from syntaxjax.corpus.sentence import ROOT, Sentence, pos_column
from syntaxjax.corpus.tokenizers.alignment import words_of_pieces
from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer
from syntaxjax.errors import UserError

#: Name -> little-endian type. docs/formats.md says what each holds.
COLUMNS = {
    "token_id": "<i4",
    "token_piece": "<i2",
    "token_parent": "<i2",
    "token_pos": "i1",
    "word_start": "<i4",
    "word_end": "<i4",
    "word_tag": "<i2",
    "word_head": "<i2",
    "word_relation": "<i2",
    "sentence_tokens": "<i4",
    "sentence_words": "<i4",
    "sentence_bytes": "<i4",
    "sentence_source": "<i4",
    "sentence_starts_document": "u1",
    "strings": "u1",
}
#: These index the manifest's lists of labels.
_LABELLED_COLUMNS = ("word_tag", "word_relation")
UNTAGGED = -1
MAX_SENTENCE_TOKENS = 2**15 - 1


@dataclasses.dataclass
class Chunk:
    """Consecutive sentences of one source. Labelled columns still hold their strings."""

    columns: dict[str, np.ndarray]
    counts: collections.Counter[str]


def word_spans(sentence: Sentence, unspaced: bool) -> list[Span]:
    """`unspaced` says that its source has text without spaces between the words."""
    split = guessed_words if unspaced else spaced_words
    return sentence.spans or split(sentence.text)


def encode_sentences(
    sentences: Sequence[Sentence], tokenizer: Tokenizer, source: int, unspaced: bool = False
) -> Chunk:
    values: dict[str, list] = {name: [] for name in COLUMNS}
    counts: collections.Counter[str] = collections.Counter()
    encodings = tokenizer.encode([sentence.text for sentence in sentences])
    for sentence, encoding in zip(sentences, encodings, strict=True):
        if len(encoding) > MAX_SENTENCE_TOKENS:
            raise UserError(
                f"The sentence that starts {sentence.text[:40]!r} has over "
                f"{MAX_SENTENCE_TOKENS:,} tokens. Split it."
            )
        words = sentence.words
        spans = word_spans(sentence, unspaced)
        word_of_token = words_of_pieces(encoding.offsets, spans)
        first_piece: dict[int, int] = {}
        for position, word_index in enumerate(word_of_token):
            first_piece.setdefault(word_index, position)
        values["token_id"] += encoding.ids
        values["token_piece"] += [i - first_piece[w] for i, w in enumerate(word_of_token)]

        parents = [0] * len(word_of_token)
        for index, word in enumerate(words):
            if word.head > ROOT and index in first_piece and word.head - 1 in first_piece:
                parents[first_piece[index]] = first_piece[word.head - 1] - first_piece[index]
                counts["arcs"] += 1
            elif word.head > ROOT:
                counts["arcs_without_pieces"] += 1
        values["token_parent"] += parents
        tags = [pos_column(word.tag) if word.tag else UNTAGGED for word in words]
        values["token_pos"] += [tags[w] if words else UNTAGGED for w in word_of_token]

        for field in ("start", "end", "tag", "head", "relation"):
            values[f"word_{field}"] += [getattr(word, field) for word in words]
        strings = [sentence.text, [word.form for word in words], [word.lemma for word in words]]
        packed = json.dumps(strings, ensure_ascii=False, separators=(",", ":")).encode()
        values["strings"].append(packed)
        values["sentence_tokens"].append(len(word_of_token))
        values["sentence_words"].append(len(words))
        values["sentence_bytes"].append(len(packed))
        values["sentence_source"].append(source)
        values["sentence_starts_document"].append(sentence.starts_document)

        counts["sentences"] += 1
        counts["sentences_with_trees"] += sentence.has_tree
        counts["words"] += len(spans)
        counts["words_without_pieces"] += len(spans) - len(first_piece)
        counts["tokens"] += len(word_of_token)

    strings_column = np.frombuffer(b"".join(values.pop("strings")), np.uint8)
    columns = {
        name: np.array(column, str if name in _LABELLED_COLUMNS else COLUMNS[name])
        for name, column in values.items()
    }
    counts["tagged_tokens"] = int(np.sum(columns["token_pos"] != UNTAGGED))
    counts["unknown_tokens"] = int(np.sum(columns["token_id"] == tokenizer.unknown_id))
    return Chunk(columns | {"strings": strings_column}, counts)
