"""From text files to a dataset on disk."""

import functools
import hashlib
import itertools
import json
import logging
from pathlib import Path
from typing import NamedTuple

from tqdm.auto import tqdm

from syntaxjax.corpus.datasets.columns import Chunk, encode_sentences
from syntaxjax.corpus.datasets.manifest import (
    MANIFEST,
    PROGRESS,
    SHARD,
    Contents,
    Description,
    Manifest,
    PartName,
    ShardRecord,
    checked_record,
)
from syntaxjax.corpus.datasets.packed import Passage
from syntaxjax.corpus.datasets.split import PassageBatch, SplitInput
from syntaxjax.corpus.datasets.workers import in_workers, worker_count
from syntaxjax.corpus.datasets.writer import (
    DatasetWriter,
    Shards,
    ShardWriter,
    parse_shard,
    write_dataset,
)
from syntaxjax.corpus.parsing import annotation
from syntaxjax.corpus.readers import files
from syntaxjax.corpus.readers.passages import PassageReader, TextData
from syntaxjax.corpus.scripts import guessed_words, is_unspaced
from syntaxjax.corpus.sentence import Sentence
from syntaxjax.corpus.tokenizers import training
from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer, load_tokenizer, stored_tokenizer
from syntaxjax.errors import UserError, require_positive
from syntaxjax.storage.folders import exclusive
from syntaxjax.storage.migrations.datasets import RULES_VERSION, is_first_version, refuse_unfinished
from syntaxjax.storage.paths import PathLike, copy_folder, location, staged

log = logging.getLogger(__name__)

DEFAULT_VOCAB_SIZE = 8192
_VOCABULARY_SAMPLE_CHARACTERS = 60_000_000
_LINES_TO_TRY_THE_PARSER_ON = 100
# Below these sizes, starting a worker takes longer than the work.
_PARSED_CHARACTERS_PER_WORKER = 150_000
_UNPARSED_CHARACTERS_PER_WORKER = 2_000_000


def prepare(
    inputs: TextData,
    out: PathLike,
    *,
    dev: TextData = (),
    test: TextData = (),
    vocab_size: int | None = None,
    tokenizer: PathLike | None = None,
    lowercase: bool = False,
    parser: PathLike | None = None,
    workers: int | None = None,
    encoding: str = "utf-8",
    text_field: str = "text",
    skip_bad: bool = False,
    shard: str | None = None,
    byte_level: bool = False,
) -> Manifest | ShardRecord:
    """Writes a dataset to `out`. Repeating the command resumes it.

    Args:
        inputs: Files, folders or globs of plain text, JSON Lines, Parquet, CoNLL-U or Penn
            brackets, or `tfds:NAME`. In Python, also the text itself: a list of sentences or of
            dictionaries, a pandas Series or a DataFrame. A list of strings is taken for paths
            unless one of them reads as a sentence.
        out: A new folder, or a `gs://` path.
        dev: Held-out text, in any of those forms. Without it, 2% of `inputs` is held out. Either
            way, held-out passages that also occur in training are left out, and counted.
        test: Text for a third part, to report on after settings were chosen on `dev`. Passages that
            also occur in another part are left out. Probes read it as `OUT/test`.
        vocab_size: Pieces of the BPE vocabulary to train; 8,192 by default.
        tokenizer: An existing one instead: a Hugging Face name or folder, a SentencePiece
            model file, a dataset or a run.
        lowercase: Whether the trained tokenizer folds case. The parser sees the original text.
        parser: The name or folder of the spaCy pipeline for raw text. Without it, raw text stays
            unparsed.
        workers: Processes; by default one per core.
        encoding: Of the input files.
        text_field: The field of records, or the column of a table, that holds the text.
        skip_bad: Whether to skip and count a treebank's malformed sentences.
        shard: `I/N` does share I of N, from 0, for `syntaxjax merge` or `merge_shards` to join.
        byte_level: Whether to train byte-level BPE, as GPT-2 has, in place of SentencePiece.

    Returns:
        The dataset's manifest or, with `shard`, that shard's record.
    """
    if tokenizer is not None and (vocab_size is not None or lowercase or byte_level):
        raise UserError(
            "--vocab_size, --lowercase and --byte_level train a tokenizer. Drop them, or "
            "--tokenizer."
        )
    vocab_size = DEFAULT_VOCAB_SIZE if vocab_size is None else vocab_size
    if vocab_size < training.MIN_VOCAB_SIZE:
        raise UserError(
            f"--vocab_size must be at least {training.MIN_VOCAB_SIZE}: 261 pieces are "
            "bytes and special tokens."
        )
    require_positive(workers=workers)
    folder, share = location(out), None if shard is None else parse_shard(shard)
    refuse_unfinished(folder / (SHARD if share else PROGRESS))
    given = None if tokenizer is None else _given_tokenizer(str(tokenizer), folder)
    parser = None if parser is None else str(parser)
    pipeline = annotation.describe_pipeline(parser) if parser else None
    reader = PassageReader(encoding, text_field, skip_bad, cuts_long_lines=True)
    text = SplitInput(inputs, dev, test, reader, workers)
    if given:
        given.warn_if_not_composing(text.reading.first_decomposed)
    if not parser:
        text.reading.warn_of_unknown_words(log)
    elif lines := text.first_unspaced_lines(_LINES_TO_TRY_THE_PARSER_ON):
        annotation.warn_unless_it_finds_words(parser, lines)
    to_train = [vocab_size, lowercase, "bytes"] if byte_level else [vocab_size, lowercase]
    if (stored := _stored_record(folder)) and is_first_version(stored):
        text.hash_as_first_version()
    recipe = _recipe(text, given.fingerprint if given else to_train, pipeline)
    if text.leaks and stored and stored["recipe"] == recipe:
        log.warning(
            f"{folder} keeps the held-out text that an earlier release gave it, since runs may "
            f"depend on it. Of its {text.held_out_passages:,} passages, {len(text.leaks):,} also "
            "occur in the training text. A new folder would leave those out."
        )
    elif text.leaks:
        text.leave_out_leaks()
        recipe = hashlib.sha256(f"{recipe} without leaks".encode()).hexdigest()

    def fill(writer: DatasetWriter | ShardWriter, where: Path) -> Description:
        if not writer.chunks:
            chosen = given or _train_tokenizer(text, parser, vocab_size, lowercase, byte_level)
            with staged(where) as local:
                chosen.save(local / "tokenizer")
        encoder = _Encoder(str(where), recipe, parser)
        _encode_all(text, encoder, writer, workers=workers, share=share or (0, 1))
        return Description(
            synthetic=any(source["synthetic"] for source in text.sources),
            parser=pipeline,
            tokenizer_fingerprint=_tokenizer_of(encoder).fingerprint,
            sources=text.sources,
            repairs=text.repairs,
            read=text.reading.record(),
            rules_version=RULES_VERSION,
        )

    if share is None:
        return write_dataset(folder, recipe, fill)
    with exclusive(folder):
        writer = ShardWriter(folder, recipe, *share)
        return writer.finish(fill(writer, folder))


def merge_shards(shards: files.Paths, out: PathLike) -> Manifest:
    """Joins all shards of `prepare(shard=...)` into the dataset that one call would have made.

    Args:
        shards: The folder of every shard, in any order.
        out: A new folder, or a `gs://` path.

    Returns:
        The dataset's manifest.
    """
    joined = Shards([location(name) for name in files.as_list(shards)])

    def fill(writer: DatasetWriter, where: Path) -> Description:
        stored_tokenizer(joined.first, joined.description["tokenizer_fingerprint"])
        copy_folder(joined.first / "tokenizer", where / "tokenizer")
        chunks = joined.chunks(writer.chunks)
        for part, chunk in tqdm(chunks, "Merging", joined.total, initial=writer.chunks, delay=1):
            writer.append(part, chunk)
        return joined.description

    return write_dataset(location(out), joined.recipe, fill)


def _given_tokenizer(name: str, folder: Path) -> Tokenizer:
    """The folder's own copy if it has one, since transformers may write the same rules anew."""
    given = load_tokenizer(name)
    if not (folder / "tokenizer" / "tokenizer_config.json").is_file():
        return given
    stored = load_tokenizer(folder)
    return stored if stored.encodes_like(given) else given


def _recipe(text: SplitInput, pieces: object, pipeline: annotation.ParserRecord | None) -> str:
    """A hash of the input and the options. Datasets store it, so its form must not change.

    That holds for `pieces` too: a tokenizer's fingerprint, or the options for training one.
    """
    sources = [[source["part"], source["sha256"]] for source in text.sources]
    # These rules change the input after it is read, so its hashes do not show them.
    rules = ["unspaced"] if any(source["unspaced"] for source in text.sources) else []
    if pipeline:
        parser_rules = ("lines_with_markers", "decomposed_raw_passages")
        rules += [name for name in parser_rules if text.reading.counts[name]]
    return hashlib.sha256(json.dumps([pieces, pipeline, *sources, *rules]).encode()).hexdigest()


def _stored_record(folder: Path) -> Contents | ShardRecord | None:
    """Of the dataset or the shard that the folder holds, finished or not."""
    for name, record_type in ((MANIFEST, Manifest), (PROGRESS, Contents), (SHARD, ShardRecord)):
        if (folder / name).is_file():
            return checked_record(folder / name, record_type)
    return None


def _with_word_boundaries(passage: Sentence, parser: str | None) -> str:
    """Marks where words end, as spaces would, so that a piece seldom spans two words."""
    spans = passage.spans
    if parser and not spans:
        spans = annotation.split_words(parser, passage.text)
    cuts = [0, *(end for _, end in spans), len(passage.text)]
    parts = (passage.text[start:end] for start, end in itertools.pairwise(cuts))
    return training.WORD_BOUNDARY.join(parts)


def _train_tokenizer(
    text: SplitInput, parser: str | None, size: int, lowercase: bool, byte_level: bool
) -> Tokenizer:
    log.info("Training a vocabulary of %d pieces.", size)
    sample = (
        _with_word_boundaries(passage.sentence(), parser) if unspaced else passage.text
        for passage, unspaced in text.training_sample(_VOCABULARY_SAMPLE_CHARACTERS)
    )
    train = training.train_byte_level if byte_level else training.train_sentencepiece
    tokenizer = train(sample, size, lowercase)
    if tokenizer.size < size:
        log.warning("The text yields %d pieces, not the %d asked for.", tokenizer.size, size)
    return tokenizer


class _Encoder(NamedTuple):
    """What a worker needs to turn passages into columns."""

    folder: str  # which has the tokenizer
    recipe: str  # workers outlive a call, so this tells two datasets in one folder apart
    parser: str | None


@functools.lru_cache(maxsize=1)
def _tokenizer_of(encoder: _Encoder) -> Tokenizer:
    return load_tokenizer(encoder.folder)


def _encode(encoder: _Encoder, batch: PassageBatch) -> tuple[PartName, int, Chunk]:
    annotated = [[passage] for passage in batch.passages]
    if encoder.parser:
        parsed = annotation.annotate(encoder.parser, [p.sentence() for p in batch.passages])
        annotated = [list(map(Passage.of, sentences)) for sentences in parsed]
    sentences = list(itertools.chain.from_iterable(annotated))
    chunk = encode_sentences(sentences, _tokenizer_of(encoder), batch.source, batch.unspaced)
    # What word budgets count. Where white space sets no words apart, the words themselves do.
    for passage, its_sentences in zip(batch.passages, annotated, strict=True):
        if batch.unspaced and is_unspaced(passage.text):
            words = sum(len(s.fields()["form"] or guessed_words(s.text)) for s in its_sentences)
        else:
            words = len(passage.text.split())
        chunk.counts["whitespace_words"] += words
    return batch.part, batch.characters, chunk


def _encode_all(
    text: SplitInput,
    encoder: _Encoder,
    writer: DatasetWriter | ShardWriter,
    workers: int | None,
    share: tuple[int, int],
) -> None:
    parser = encoder.parser
    shard_index, shard_count = share
    chunks = itertools.islice(text.chunks(), shard_index, None, shard_count)
    characters = max(1, text.characters // shard_count)
    done = sum(chunk.characters for chunk in itertools.islice(chunks, writer.chunks))
    if done:
        log.info("Resuming at %.0f%%.", 100 * done / characters)
    per_worker = _PARSED_CHARACTERS_PER_WORKER if parser else _UNPARSED_CHARACTERS_PER_WORKER
    # Workers that have read a treebank are running already.
    workers = max(text.workers, worker_count(workers, characters - done, per_worker))
    with tqdm(
        desc="Parsing" if parser else "Tokenising",
        total=characters,
        initial=done,
        unit="char",
        unit_scale=True,
        mininterval=1,
        delay=1,
    ) as progress:
        for part, size, chunk in in_workers(functools.partial(_encode, encoder), chunks, workers):
            writer.append(part, chunk)
            progress.update(size)
