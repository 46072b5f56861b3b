"""The arrays that a dataset is made of, and how sentences become them."""

import dataclasses
import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from syntaxjax.corpus.datasets.packed import Passage
from syntaxjax.corpus.scripts import guessed_words, spaced_words
from syntaxjax.corpus.sentence import NO_HEAD, ROOT, pos_column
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
#: By how a column's name starts, the column that says how many of its entries each sentence has.
SIZES = {"token": "sentence_tokens", "word": "sentence_words", "strings": "sentence_bytes"}
#: The columns that index a list of labels, and that list's name in the manifest.
LABELS: dict[str, Literal["tags", "relations", "fine_tags", "features"]] = {
    "word_tag": "tags",
    "word_relation": "relations",
    "word_fine_tag": "fine_tags",
    "word_features": "features",
}
_WORD_FIELDS = {name: name.removeprefix("word_") for name in COLUMNS if name.startswith("word_")}
UNTAGGED = -1
MAX_SENTENCE_TOKENS = 2**15 - 1
_compact_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


@dataclasses.dataclass
class Chunk:
    """Consecutive sentences of one source."""

    columns: dict[str, np.ndarray]
    counts: Counter[str]
    labels: dict[str, list[str]]  # by column, the chunk's own labels


def encode_sentences(
    sentences: Sequence[Passage], tokenizer: Tokenizer, source: int, unspaced: bool = False
) -> Chunk:
    """`unspaced` says that the source has text without spaces between the words."""
    encodings = tokenizer.encode([sentence.text for sentence in sentences])
    split = guessed_words if unspaced else spaced_words
    values: dict[str, list[int]] = {name: [] for name in COLUMNS}
    # Each gives a new label the next number. The empty label has 0.
    numbers = {name: defaultdict(itertools.count(1).__next__, {"": 0}) for name in LABELS}
    strings, owners = list[bytes](), list[int]()
    words = 0
    for sentence, encoding in zip(sentences, encodings, strict=True):
        if len(encoding) > MAX_SENTENCE_TOKENS:
            raise UserError(
                f"The sentence that starts {sentence.text[:40]!r} has over "
                f"{MAX_SENTENCE_TOKENS:,} tokens. Split it."
            )
        fields = sentence.fields()
        spans = list(zip(fields["start"], fields["end"], strict=True)) or split(sentence.text)
        owners += words_of_pieces(encoding.offsets, spans)
        strings.append(_compact_json([sentence.text, fields["form"], fields["lemma"]]).encode())
        values["token_id"] += encoding.ids
        values["sentence_words"].append(len(fields["form"]))
        for name, field in _WORD_FIELDS.items():
            is_label = name in LABELS
            values[name] += (
                map(numbers[name].__getitem__, fields[field]) if is_label else fields[field]
            )
        words += len(spans)

    values["sentence_tokens"] = list(map(len, encodings))
    values["sentence_bytes"] = list(map(len, strings))
    values["sentence_source"] = [source] * len(sentences)
    values["sentence_starts_document"] = [sentence.starts_document for sentence in sentences]
    labels = {name: list(numbers[name]) for name in LABELS}
    columns = {name: np.array(values[name], dtype) for name, dtype in COLUMNS.items()}
    columns["strings"] = np.frombuffer(b"".join(strings), np.uint8)
    columns |= _token_annotation(columns, np.array(owners, np.int64), labels["word_tag"])
    return Chunk(columns, count_columns(columns, words, tokenizer.unknown_id), labels)


def count_columns(columns: Mapping[str, np.ndarray], words: int, unknown_id: int) -> Counter[str]:
    """A part's counts, but for `whitespace_words`. `words` includes those of unannotated text."""
    arcs, sizes = np.count_nonzero(columns["token_parent"]), columns["sentence_words"]
    sentence_of_word = np.arange(len(sizes)).repeat(sizes)
    with_trees = np.bincount(sentence_of_word[columns["word_head"] != NO_HEAD])
    counts = {
        "sentences": len(sizes),
        "sentences_with_trees": np.count_nonzero(with_trees),
        "sentences_with_brackets": np.sum(columns["word_shared_brackets"] == 0),
        "words": words,
        "words_with_fine_tags": np.count_nonzero(columns["word_fine_tag"]),
        "words_with_features": np.count_nonzero(columns["word_features"]),
        "words_without_pieces": words - np.sum(columns["token_piece"] == 0),
        "tokens": len(columns["token_id"]),
        "tagged_tokens": np.sum(columns["token_pos"] != UNTAGGED),
        "unknown_tokens": np.sum(columns["token_id"] == unknown_id),
        "arcs": arcs,
        "arcs_without_pieces": np.sum(columns["word_head"] > ROOT) - arcs,
    }
    return Counter({name: int(n) for name, n in counts.items()})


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
