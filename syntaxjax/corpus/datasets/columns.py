"""The arrays that a dataset is made of, and how sentences become them."""

import collections
import dataclasses
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from syntaxjax.corpus.scripts import Span, guessed_words, spaced_words
from syntaxjax.corpus.sentence import ROOT, Sentence, Word, pos_column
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
    "word_fine_tag": "<i4",
    "word_features": "<i4",
    "word_shared_brackets": "<i2",
}
#: The columns that index a list of labels, and that list's name in the manifest.
LABELS: dict[str, Literal["tags", "relations", "fine_tags", "features"]] = {
    "word_tag": "tags",
    "word_relation": "relations",
    "word_fine_tag": "fine_tags",
    "word_features": "features",
}
UNTAGGED = -1
MAX_SENTENCE_TOKENS = 2**15 - 1
_compact_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


@dataclasses.dataclass
class Chunk:
    """Consecutive sentences of one source."""

    columns: dict[str, np.ndarray]
    counts: collections.Counter[str]
    labels: dict[str, list[str]]  # by column, the chunk's own labels in sorted order


def word_spans(sentence: Sentence, unspaced: bool) -> list[Span]:
    """`unspaced` says that its source has text without spaces between the words."""
    split = guessed_words if unspaced else spaced_words
    return sentence.spans or split(sentence.text)


def encode_sentences(
    sentences: Sequence[Sentence], tokenizer: Tokenizer, source: int, unspaced: bool = False
) -> Chunk:
    encodings = tokenizer.encode([sentence.text for sentence in sentences])
    token_ids, owners, span_counts = list[int](), list[int](), list[int]()
    for sentence, encoding in zip(sentences, encodings, strict=True):
        if len(encoding) > MAX_SENTENCE_TOKENS:
            raise UserError(
                f"The sentence that starts {sentence.text[:40]!r} has over "
                f"{MAX_SENTENCE_TOKENS:,} tokens. Split it."
            )
        spans = word_spans(sentence, unspaced)
        token_ids += encoding.ids
        owners += words_of_pieces(encoding.offsets, spans)
        span_counts.append(len(spans))

    strings = list(map(_packed_strings, sentences))
    words = itertools.chain.from_iterable(sentence.words for sentence in sentences)
    fields = dict(itertools.zip_longest(Word._fields, zip(*words, strict=True), fillvalue=()))
    values: dict[str, Sequence[object]] = {
        "token_id": token_ids,
        **{f"word_{name}": fields[name] for name in fields if f"word_{name}" in COLUMNS},
        "sentence_tokens": list(map(len, encodings)),
        "sentence_words": [len(sentence.words) for sentence in sentences],
        "sentence_bytes": list(map(len, strings)),
        "sentence_source": [source] * len(sentences),
        "sentence_starts_document": [sentence.starts_document for sentence in sentences],
    }
    labels = {name: sorted(set(fields[name.removeprefix("word_")])) for name in LABELS}
    for name, listed in labels.items():
        numbers: dict[object, int] = {label: number for number, label in enumerate(listed)}
        values[name] = list(map(numbers.__getitem__, values[name]))
    columns = {name: np.array(column, COLUMNS[name]) for name, column in values.items()}
    columns["strings"] = np.frombuffer(b"".join(strings), np.uint8)
    columns |= _token_annotation(columns, np.array(owners, np.int64), labels["word_tag"])

    arcs = np.count_nonzero(columns["token_parent"])
    counts = {
        "sentences": len(sentences),
        "sentences_with_trees": sum(sentence.has_tree for sentence in sentences),
        "sentences_with_brackets": sum(sentence.has_brackets for sentence in sentences),
        "words": sum(span_counts),
        "words_with_fine_tags": sum(map(bool, fields["fine_tag"])),
        "words_with_features": sum(map(bool, fields["features"])),
        "words_without_pieces": sum(span_counts) - np.sum(columns["token_piece"] == 0),
        "tokens": len(token_ids),
        "tagged_tokens": np.sum(columns["token_pos"] != UNTAGGED),
        "unknown_tokens": token_ids.count(tokenizer.unknown_id),
        "arcs": arcs,
        "arcs_without_pieces": np.sum(columns["word_head"] > ROOT) - arcs,
    }
    return Chunk(columns, collections.Counter({name: int(n) for name, n in counts.items()}), labels)


def _packed_strings(sentence: Sentence) -> bytes:
    words = sentence.words
    return _compact_json(
        [sentence.text, [w.form for w in words], [w.lemma for w in words]]
    ).encode()


def _token_annotation(
    columns: Mapping[str, np.ndarray], owners: np.ndarray, tags: Sequence[str]
) -> dict[str, np.ndarray]:
    """`owners` has each token's word in its sentence, from 0, and `word_tag` indexes `tags`."""
    token_counts, word_counts = columns["sentence_tokens"], columns["sentence_words"]
    tokens, sentences = np.arange(len(owners)), np.arange(len(token_counts)).repeat(token_counts)
    is_first = (np.diff(owners, prepend=-1) != 0) | (np.diff(sentences, prepend=-1) != 0)
    pieces = tokens - np.maximum.accumulate(np.where(is_first, tokens, 0))

    first_words = word_counts.cumsum() - word_counts
    annotated = np.flatnonzero(word_counts[sentences])
    words = first_words[sentences[annotated]] + owners[annotated]  # among the chunk's
    column_of_tag = np.array([pos_column(tag) if tag else UNTAGGED for tag in tags], np.int64)
    pos = np.full(len(tokens), UNTAGGED)
    pos[annotated] = column_of_tag[columns["word_tag"][words]]

    heads = columns["word_head"]
    first_pieces = np.full(len(heads), -1)
    first_pieces[words[is_first[annotated]]] = annotated[is_first[annotated]]
    dependents = np.flatnonzero(heads > ROOT)
    starts = first_pieces[dependents]
    ends = first_pieces[(first_words.repeat(word_counts) + heads - 1)[dependents]]
    has_pieces, parents = (starts >= 0) & (ends >= 0), np.zeros(len(tokens), np.int64)
    parents[starts[has_pieces]] = (ends - starts)[has_pieces]
    values = {"token_piece": pieces, "token_pos": pos, "token_parent": parents}
    return {name: column.astype(COLUMNS[name]) for name, column in values.items()}
