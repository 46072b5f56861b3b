"""The JSON records of a dataset and of a shard. docs/formats.md describes the folders."""

import typing
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

from syntaxjax.corpus.parsing.annotation import ParserRecord
from syntaxjax.corpus.readers.reading import TextSummary
from syntaxjax.errors import UserError
from syntaxjax.storage.migrations.datasets import read_record

MANIFEST = "manifest.json"
PROGRESS = "progress.json"
SHARD = "shard.json"

PartName = Literal["train", "dev", "test"]
PARTS: tuple[PartName, ...] = ("train", "dev", "test")


class PartCounts(TypedDict):
    sentences: int
    sentences_with_trees: int  # dependency trees
    sentences_with_brackets: int
    words: int
    words_with_fine_tags: int
    words_with_features: int
    whitespace_words: int  # what word budgets count
    words_without_pieces: int
    tokens: int
    tagged_tokens: int
    unknown_tokens: int
    arcs: int
    arcs_without_pieces: int


def no_counts() -> PartCounts:
    return typing.cast(PartCounts, dict.fromkeys(PartCounts.__annotations__, 0))


class SourceRecord(TypedDict):
    """One file, one TFDS dataset, or text in memory."""

    name: str
    part: PartName | Literal["unused"]
    passages: int
    raw_passages: int  # without gold annotation
    characters: int
    sha256: str  # of the passages as read
    unspaced: bool  # whether it has text without spaces between the words
    synthetic: bool
    description: NotRequired[str]  # of how synthetic text was generated
    tree_scheme: NotRequired[str | None]  # a shard has not seen enough to tell


class FilterRecord(TypedDict):
    action: str  # remove or keep
    name: str
    patterns: list[list[dict[str, Any]]]  # none for a function


class DerivationRecord(TypedDict):
    """What one `derive` did."""

    source: str  # the fingerprint of the dataset that it read
    seed: int
    description: list[str]  # sentences for a paper's methods
    filter: NotRequired[FilterRecord]
    size_of: NotRequired[str]  # a fingerprint
    reorder: NotRequired[str]
    #: By held-out part, its `Part.hashes` before reordering, unless that changed its token count.
    hashes_as_written: NotRequired[dict[str, dict[str, str]]]


class Description(TypedDict):
    """What the text was, and how it was read."""

    synthetic: bool
    parser: ParserRecord | None
    tokenizer_fingerprint: str
    sources: list[SourceRecord]
    repairs: dict[str, int]  # how much was cut or skipped
    read: TextSummary
    rules_version: int
    derivations: NotRequired[list[DerivationRecord]]  # in order; the rest is of the first source


class Contents(TypedDict):
    """What the columns hold. progress.json is this alone."""

    format_version: int
    rules_version: int
    train: PartCounts
    dev: PartCounts
    test: PartCounts
    tags: list[str]  # which word_tag indexes
    relations: list[str]  # which word_relation indexes
    fine_tags: list[str]  # which word_fine_tag indexes
    features: list[str]  # which word_features indexes
    recipe: str  # a hash of the input and the options
    fingerprint: str  # a hash of the columns that training and the probes read
    file_bytes: dict[str, int]
    # Only until the dataset is finished:
    chunks: NotRequired[int]
    source_relations: NotRequired[dict[str, list[str]]]  # by the index of each source with trees


class Manifest(Description, Contents):
    """A finished dataset. `sentences`, `words` and `tokens` are of the training part."""

    sentences: int
    words: int
    tokens: int
    vocab_size: int
    unigram_entropy: float  # -sum p ln p: the cross-entropy of a model that knows no context
    tree_schemes: list[str]
    pos_columns: list[str]


class ShardRecord(TypedDict):
    """A shard has `chunks` and `description` once it is finished."""

    format_version: int
    rules_version: int
    recipe: str
    shard: list[int]  # [I, N]
    chunks: NotRequired[int]
    description: NotRequired[Description]


def damaged(file: Path, fault: str = "is damaged") -> UserError:
    return UserError(f"{file} {fault}. Copy it again, or delete its folder and make that anew.")


def checked_record(file: Path, record_type: type) -> Any:
    """The JSON file's content, which has the fields of one of the classes above."""
    try:
        record = read_record(file)
    except (AttributeError, TypeError, RecursionError):
        raise damaged(file) from None
    if field := _first_misfit(record, record_type, "it"):
        raise damaged(file, f"is damaged: {field} is missing, or of another type")
    return record


def _first_misfit(value: Any, hint: Any, name: str) -> str | None:
    """The name of a field that is not what its type says. Unions are not checked."""
    kind = dict if typing.is_typeddict(hint) else typing.get_origin(hint) or hint
    if kind in (dict, list, str, int, float, bool) and not isinstance(value, kind):
        return name
    inner = []
    if typing.is_typeddict(hint):
        hints = typing.get_type_hints(hint)
        if missing := hint.__required_keys__ - value.keys():
            return min(missing)
        inner = [(value[key], hints[key], key) for key in hints if key in value]
    elif kind in (dict, list):
        items = value.values() if kind is dict else value
        inner = [(item, typing.get_args(hint)[-1], name) for item in items]
    return next(filter(None, (_first_misfit(*field) for field in inner)), None)
