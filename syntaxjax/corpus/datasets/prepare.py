"""From text files to a dataset on disk."""

import dataclasses
import functools
import itertools
import logging
from pathlib import Path
from typing import Any

import joblib
from tqdm.auto import tqdm

from syntaxjax.corpus import synthetic
from syntaxjax.corpus.datasets.columns import Chunk, encode_sentences, word_spans
from syntaxjax.corpus.datasets.dataset import RULES_VERSION
from syntaxjax.corpus.datasets.publishing import write_dataset
from syntaxjax.corpus.datasets.recipe import settle_recipe
from syntaxjax.corpus.datasets.shards import Shards, ShardWriter, parse_shard
from syntaxjax.corpus.datasets.split import Passages, SplitInput
from syntaxjax.corpus.datasets.writer import DatasetWriter
from syntaxjax.corpus.parsing import annotation
from syntaxjax.corpus.readers import files
from syntaxjax.corpus.readers.passages import PassageReader, TextData
from syntaxjax.corpus.scripts import is_unspaced
from syntaxjax.corpus.sentence import Sentence
from syntaxjax.corpus.tokenizers import sentencepiece_model
from syntaxjax.corpus.tokenizers.byte_level import train_byte_level
from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer, load_tokenizer
from syntaxjax.errors import UserError, require_positive
from syntaxjax.storage.buckets import copy_folder, staged
from syntaxjax.storage.locks import exclusive
from syntaxjax.storage.paths import PathLike, location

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
) -> dict[str, Any]:
    """Writes a dataset to `out` and returns its manifest. Calling it again resumes.

    Args:
        inputs: Files, folders or globs of plain text, JSON Lines, Parquet or CoNLL-U, or
            `tfds:NAME`. Or the text itself: a list of sentences or of dictionaries, a pandas
            Series or a DataFrame. A list of strings is taken for paths unless one of them reads
            as a sentence.
        out: A new folder, or a `gs://` path.
        dev: Held-out text, in any of those forms. Without it, 2% of `inputs` is held out.
        vocab_size: Pieces of the BPE vocabulary to train; 8,192 by default.
        tokenizer: An existing one instead: a Hugging Face name or folder, a SentencePiece
            model file, a dataset or a run.
        lowercase: Whether the trained tokenizer folds case. The parser sees the original text.
        parser: The spaCy pipeline for raw text. Without it, raw text stays unparsed.
        workers: Processes; by default one per core.
        encoding: Of the input files.
        text_field: The field of records, or the column of a table, that holds the text.
        skip_bad: Whether to skip and count malformed CoNLL-U sentences.
        shard: `I/N` does share I of N, from 0, for `merge_shards`, and returns that shard's record.
        byte_level: Whether to train byte-level BPE, as GPT-2 has, in place of SentencePiece.
    """
    if tokenizer is not None and (vocab_size is not None or lowercase or byte_level):
        raise UserError(
            "--vocab_size, --lowercase and --byte_level train a tokenizer. Drop them, or "
            "--tokenizer."
        )
    vocab_size = DEFAULT_VOCAB_SIZE if vocab_size is None else vocab_size
    if vocab_size < sentencepiece_model.MIN_VOCAB_SIZE:
        raise UserError(
            f"--vocab_size must be at least {sentencepiece_model.MIN_VOCAB_SIZE}: 261 pieces are "
            "bytes and special tokens."
        )
    require_positive(workers=workers)
    folder, share = location(out), None if shard is None else parse_shard(shard)
    given = None if tokenizer is None else load_tokenizer(str(tokenizer))
    parser = None if parser is None else str(parser)
    pipeline = annotation.describe_pipeline(parser) if parser else None
    text = SplitInput(inputs, dev, PassageReader(encoding, text_field, skip_bad))
    _warn_of_misread_text(text, given, parser)
    to_train = (vocab_size, lowercase, "bytes") if byte_level else (vocab_size, lowercase)
    recipe = settle_recipe(folder, text, given or to_train, pipeline, share)

    def fill(writer: DatasetWriter | ShardWriter, where: Path) -> dict[str, Any]:
        if not writer.chunks:
            with staged(where) as local:
                chosen = given or _train_tokenizer(text, vocab_size, lowercase, byte_level, parser)
                chosen.save(local / "tokenizer")
        _encode_all(text, writer, str(where), recipe, parser, workers, share or (0, 1))
        return _describe(text, pipeline, _stored_tokenizer(str(where), recipe), encoding)

    if share is None:
        return write_dataset(folder, recipe, fill)
    with exclusive(folder):
        writer = ShardWriter(folder, recipe, *share)
        return writer.finish(fill(writer, folder))


def merge_shards(shards: files.Paths, out: PathLike) -> dict[str, Any]:
    """Joins all shards of `prepare(shard=...)` into the dataset that one call would have made.

    Args:
        shards: The folder of every shard, in any order.
        out: A new folder, or a `gs://` path.

    Returns:
        The dataset's manifest.
    """
    found = Shards([location(name) for name in files.as_list(shards)])

    def fill(writer: DatasetWriter, where: Path) -> dict[str, Any]:
        copy_folder(found.first / "tokenizer", where / "tokenizer")
        chunks = found.chunks(writer.chunks)
        for part, chunk in tqdm(chunks, "Merging", found.total, initial=writer.chunks, delay=1):
            writer.append(part, chunk)
        return found.description

    return write_dataset(location(out), found.recipe, fill)


def _warn_of_misread_text(text: SplitInput, given: Tokenizer | None, parser: str | None) -> None:
    if given:
        given.warn_if_not_composing(text.reading.first_decomposed)
    if not parser:
        text.reading.warn_of_unknown_words(log)
    elif lines := text.first_unspaced_lines(_LINES_TO_TRY_THE_PARSER_ON):
        annotation.warn_unless_it_finds_words(parser, lines)


def _with_word_boundaries(passage: Sentence, parser: str | None) -> str:
    """Marks where words end, as spaces would, so that a piece seldom spans two words."""
    spans = [(word.start, word.end) for word in passage.words]
    if parser and not spans:
        spans = annotation.split_words(parser, passage.text)
    cuts = [0, *(end for _, end in spans), len(passage.text)]
    parts = (passage.text[start:end] for start, end in itertools.pairwise(cuts))
    return sentencepiece_model.WORD_BOUNDARY.join(parts)


def _train_tokenizer(
    text: SplitInput, vocab_size: int, lowercase: bool, byte_level: bool, parser: str | None
) -> Tokenizer:
    log.info("Training a vocabulary of %d pieces.", vocab_size)
    sample = (
        _with_word_boundaries(passage, parser) if unspaced else passage.text
        for passage, unspaced in text.training_sample(_VOCABULARY_SAMPLE_CHARACTERS)
    )
    if byte_level:
        tokenizer = Tokenizer(*train_byte_level(sample, vocab_size, lowercase))
    else:
        model = sentencepiece_model.train_bpe(sample, vocab_size, lowercase)
        tokenizer = Tokenizer(*sentencepiece_model.convert_trained(model, lowercase))
    if tokenizer.size < vocab_size:
        log.warning("The text yields %d pieces, not the %d asked for.", tokenizer.size, vocab_size)
    return tokenizer


@functools.lru_cache(maxsize=1)
def _stored_tokenizer(folder: str, recipe: str) -> Tokenizer:
    """Loaded once a worker. Workers outlive a call, so `recipe` is part of the cache's key."""
    return load_tokenizer(folder)


def _encode(work: Passages, folder: str, recipe: str, parser: str | None) -> tuple[str, int, Chunk]:
    annotated = [[passage] for passage in work.passages]
    if parser:
        annotated = annotation.annotate(parser, work.passages)
    sentences = list(itertools.chain.from_iterable(annotated))
    tokenizer = _stored_tokenizer(folder, recipe)
    chunk = encode_sentences(sentences, tokenizer, work.source, work.unspaced)
    # What word budgets count. Where white space sets no words apart, the words themselves do.
    for passage, its_sentences in zip(work.passages, annotated, strict=True):
        if work.unspaced and is_unspaced(passage.text):
            words = sum(len(word_spans(sentence, unspaced=True)) for sentence in its_sentences)
        else:
            words = len(passage.text.split())
        chunk.counts["whitespace_words"] += words
    return work.part, work.characters, chunk


def _encode_all(
    text: SplitInput,
    writer: DatasetWriter | ShardWriter,
    folder: str,
    recipe: str,
    parser: str | None,
    workers: int | None,
    share: tuple[int, int],
) -> None:
    chunks = itertools.islice(text.chunks(), share[0], None, share[1])
    characters = max(1, text.characters // share[1])
    done = sum(chunk.characters for chunk in itertools.islice(chunks, writer.chunks))
    if done:
        log.info("Resuming at %.0f%%.", 100 * done / characters)
    per_worker = _PARSED_CHARACTERS_PER_WORKER if parser else _UNPARSED_CHARACTERS_PER_WORKER
    workers = workers or min(joblib.cpu_count(), 1 + max(0, characters - done) // per_worker)
    with (
        joblib.parallel_config("loky", inner_max_num_threads=1),
        tqdm(
            desc="Parsing" if parser else "Tokenising",
            total=characters,
            initial=done,
            unit="char",
            unit_scale=True,
            mininterval=1,
            delay=1,
        ) as progress,
    ):
        jobs = (joblib.delayed(_encode)(chunk, folder, recipe, parser) for chunk in chunks)
        results = joblib.Parallel(workers, return_as="generator", batch_size=1)(jobs)
        for part, size, chunk in results:
            writer.append(part, chunk)
            progress.update(size)


def _describe(
    text: SplitInput, pipeline: dict[str, Any] | None, tokenizer: Tokenizer, encoding: str
) -> dict[str, Any]:
    sources = [
        dataclasses.asdict(source) | {"synthetic": synthetic.is_synthetic(source.name, encoding)}
        for source in text.sources
    ]
    return {
        "synthetic": any(source["synthetic"] for source in sources),
        "parser": pipeline,
        "tokenizer_fingerprint": tokenizer.fingerprint,
        "sources": sources,
        "repairs": text.repairs,
        "read": text.reading.record(),
        "rules_version": RULES_VERSION,
    }
