"""From text files to a dataset on disk."""

import dataclasses
import functools
import hashlib
import itertools
import json
import logging
import shutil
from pathlib import Path
from typing import Any

import joblib
from tqdm.auto import tqdm

from syntaxjax.corpus import annotation, files, sentencepiece_model, synthetic
from syntaxjax.corpus.columns import Chunk, encode_sentences
from syntaxjax.corpus.dataset import FORMAT_VERSION, MANIFEST
from syntaxjax.corpus.readers import PassageReader
from syntaxjax.corpus.sentence import tree_scheme
from syntaxjax.corpus.split import Passages, SplitInput
from syntaxjax.corpus.tokenizer import Tokenizer, load_tokenizer
from syntaxjax.corpus.writer import DatasetWriter
from syntaxjax.errors import UserError, require_positive
from syntaxjax.storage import PathLike, exclusive, local_path, read_versioned

log = logging.getLogger(__name__)

DEFAULT_VOCAB_SIZE = 8192
_VOCABULARY_SAMPLE_CHARACTERS = 60_000_000
# Below these sizes, starting a worker takes longer than the work.
_PARSED_CHARACTERS_PER_WORKER = 150_000
_UNPARSED_CHARACTERS_PER_WORKER = 2_000_000


def prepare(
    inputs: files.Paths,
    out: PathLike,
    *,
    dev: files.Paths = (),
    vocab_size: int | None = None,
    tokenizer: PathLike | None = None,
    lowercase: bool = False,
    parser: PathLike | None = None,
    workers: int | None = None,
    encoding: str = "utf-8",
    text_field: str = "text",
    skip_bad: bool = False,
) -> dict[str, Any]:
    """Writes a dataset to `out` and returns its manifest. Calling it again resumes.

    Args:
        inputs: Files, folders or globs of plain text, JSON Lines or CoNLL-U, gzipped or not,
            or `tfds:NAME`.
        out: A new folder.
        dev: Held-out text. Without it, 2% of `inputs` is held out.
        vocab_size: Pieces of the SentencePiece BPE vocabulary to train; 8,192 by default.
        tokenizer: An existing one instead: a Hugging Face name or folder, a SentencePiece
            model file, a dataset or a run.
        lowercase: Whether the trained tokenizer folds case. The parser sees the original text.
        parser: The spaCy pipeline for raw text. Without it, raw text stays unparsed.
        workers: Processes; by default one per core.
        encoding: Of the input files.
        text_field: The field of JSON Lines or TFDS records that holds the text.
        skip_bad: Whether to skip and count malformed CoNLL-U sentences.
    """
    if tokenizer is not None and (vocab_size is not None or lowercase):
        raise UserError("--vocab_size and --lowercase train a tokenizer. Drop them or --tokenizer.")
    vocab_size = DEFAULT_VOCAB_SIZE if vocab_size is None else vocab_size
    if vocab_size < sentencepiece_model.MIN_VOCAB_SIZE:
        raise UserError(
            f"--vocab_size must be at least {sentencepiece_model.MIN_VOCAB_SIZE}: 261 pieces are "
            "bytes and special tokens."
        )
    require_positive(workers=workers)
    folder = local_path(out)
    given = None if tokenizer is None else load_tokenizer(str(tokenizer))
    parser = None if parser is None else str(parser)
    pipeline = annotation.describe_pipeline(parser) if parser else None
    text = SplitInput(inputs, dev, PassageReader(encoding, text_field, skip_bad))

    options: list[Any] = [given.fingerprint if given else [vocab_size, lowercase], pipeline]
    options += [[source.part, source.sha256] for source in text.sources]
    recipe = hashlib.sha256(json.dumps(options).encode()).hexdigest()
    if (folder / MANIFEST).is_file():
        manifest = read_versioned(folder / MANIFEST, FORMAT_VERSION)
        if manifest["recipe"] != recipe:
            raise UserError(f"{folder} already holds another dataset. Name a new folder.")
        log.info("%s is already prepared.", folder)
        return manifest

    with exclusive(folder):
        writer = DatasetWriter(folder, recipe)
        if not writer.chunks:
            shutil.rmtree(folder / "tokenizer", ignore_errors=True)
            (given or _train_tokenizer(text, vocab_size, lowercase)).save(folder / "tokenizer")
        _encode_all(text, writer, folder, recipe, parser, workers)
        saved = _stored_tokenizer(folder, recipe)
        manifest = writer.finish(saved.size, _describe(text, writer, pipeline, saved))
    _report(manifest)
    return manifest


def _train_tokenizer(text: SplitInput, vocab_size: int, lowercase: bool) -> Tokenizer:
    log.info("Training a vocabulary of %d pieces.", vocab_size)
    sample = text.training_sample(_VOCABULARY_SAMPLE_CHARACTERS)
    model = sentencepiece_model.train_bpe(sample, vocab_size, lowercase)
    tokenizer = Tokenizer(*sentencepiece_model.convert_trained(model, lowercase))
    if tokenizer.size < vocab_size:
        log.warning("The text yields %d pieces, not the %d asked for.", tokenizer.size, vocab_size)
    return tokenizer


@functools.lru_cache(maxsize=1)
def _stored_tokenizer(folder: Path, recipe: str) -> Tokenizer:
    """Loaded once a worker. Workers outlive a call, so `recipe` is part of the cache's key."""
    return load_tokenizer(folder)


def _encode(
    work: Passages, folder: Path, recipe: str, parser: str | None
) -> tuple[str, int, Chunk]:
    sentences = annotation.annotate(parser, work.passages) if parser else work.passages
    chunk = encode_sentences(sentences, _stored_tokenizer(folder, recipe), work.source)
    chunk.counts["whitespace_words"] = sum(len(passage.text.split()) for passage in work.passages)
    return work.part, work.characters, chunk


def _encode_all(
    text: SplitInput,
    writer: DatasetWriter,
    folder: Path,
    recipe: str,
    parser: str | None,
    workers: int | None,
) -> None:
    chunks = text.chunks()
    done = sum(chunk.characters for chunk in itertools.islice(chunks, writer.chunks))
    if done:
        log.info("Resuming at %.0f%%.", 100 * done / text.characters)
    per_worker = _PARSED_CHARACTERS_PER_WORKER if parser else _UNPARSED_CHARACTERS_PER_WORKER
    workers = workers or min(joblib.cpu_count(), 1 + (text.characters - done) // per_worker)
    with (
        joblib.parallel_config("loky", inner_max_num_threads=1),
        tqdm(
            desc="Parsing" if parser else "Tokenising",
            total=text.characters,
            initial=done,
            unit="char",
            unit_scale=True,
            mininterval=1,
        ) as progress,
    ):
        jobs = (joblib.delayed(_encode)(chunk, folder, recipe, parser) for chunk in chunks)
        results = joblib.Parallel(workers, return_as="generator", batch_size=1)(jobs)
        for part, characters, chunk in results:
            writer.append(part, chunk)
            progress.update(characters)


def _describe(
    text: SplitInput, writer: DatasetWriter, pipeline: dict[str, Any] | None, tokenizer: Tokenizer
) -> dict[str, Any]:
    sources = []
    for index, source in enumerate(text.sources):
        relations = writer.source_relations.get(index)
        if relations and pipeline and source.raw_passages:
            relations = pipeline["relations"]  # a short text may use none that tell
        sources.append(
            dataclasses.asdict(source)
            | {"tree_scheme": tree_scheme(relations) if relations else None}
            | {"synthetic": synthetic.is_synthetic(source.name)}
        )
    return {
        "synthetic": any(source["synthetic"] for source in sources),
        "tree_schemes": sorted({source["tree_scheme"] for source in sources} - {None}),
        "parser": pipeline and {key: pipeline[key] for key in ("name", "version")},
        "tokenizer_fingerprint": tokenizer.fingerprint,
        "sources": sources,
        "repairs": text.repairs,
    }


def _report(manifest: dict[str, Any]) -> None:
    train = manifest["train"]
    if len(manifest["tree_schemes"]) > 1:
        log.warning(
            "The trees mix the schemes %s, which choose different heads: ClearNLP hangs a noun "
            "on its preposition, UD the reverse. The attention penalty and UAS will see both.",
            " and ".join(manifest["tree_schemes"]),
        )
    if not manifest["parser"] and any(source["raw_passages"] for source in manifest["sources"]):
        log.info("Raw text was left unparsed. The syntactic losses need --parser en_core_web_sm.")
    if train["arcs_without_pieces"]:
        log.info(
            "%d of %d arcs are left out of the attention penalty: one of their words shares its "
            "only piece with a neighbour.",
            train["arcs_without_pieces"],
            train["arcs"] + train["arcs_without_pieces"],
        )
    if train["unknown_tokens"]:
        log.warning("%d tokens are the tokenizer's unknown token.", train["unknown_tokens"])
