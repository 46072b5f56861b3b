"""The first pass over the input of `prepare`, which checks, counts and hashes every source.

Treebanks are slow to read. So workers read them, once, and later passes get their sentences from a
temporary file.
"""

import hashlib
import marshal
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from tqdm.auto import tqdm

from syntaxjax.corpus.datasets.manifest import PartName, SourceRecord
from syntaxjax.corpus.datasets.packed import Passage
from syntaxjax.corpus.datasets.workers import in_workers, worker_count
from syntaxjax.corpus.readers.passages import PassageReader, TextSource, TreeFormat, tree_format
from syntaxjax.corpus.sentence import Sentence
from syntaxjax.corpus.synthetic import is_synthetic, synthetic_description
from syntaxjax.errors import UserError

_HASHED_WORD = "Word(form=%r, start=%d, end=%d, lemma=%r, tag=%r, head=%d, relation=%r)"
_CHARACTERS_PER_JOB = 600_000
# Below this size, starting a worker takes longer than the work.
_BYTES_PER_WORKER, _GZIP_RATIO = 12_000_000, 5


class Source:
    """One file, TFDS dataset or text in memory. `reader` has what the survey counted in it."""

    def __init__(self, origin: TextSource, part: PartName, options: PassageReader) -> None:
        self.origin, self.part, self.reader = origin, part, options.fresh()
        self.digest, self.raw_passages = hashlib.sha256(), 0
        self.trees = tree_format(origin, options.encoding)
        self._kept: list[tuple[IO[bytes], int, int]] = []  # a file, an offset in it, and a size

    def record(self) -> SourceRecord:
        name, reading = str(self.origin), self.reader.reading
        record = SourceRecord(
            name=name,
            part=self.part,
            passages=reading.counts["passages"],
            raw_passages=self.raw_passages,
            characters=reading.counts["characters"],
            sha256=self.digest.hexdigest(),
            unspaced=reading.is_unspaced(name),
            synthetic=is_synthetic(name, self.reader.encoding),
        )
        if record["synthetic"] and (text := synthetic_description(name, self.reader.encoding)):
            record["description"] = text
        return record

    def passages(self) -> Iterator[Passage]:
        if not self.trees:
            yield from map(Passage.of, self.reader.fresh().passages(self.origin))
        for file, offset, size in self._kept:
            file.seek(offset)
            yield from map(Passage._make, marshal.loads(file.read(size)))

    def keep(self, passages: list[tuple[str, bool, bytes]], file: IO[bytes]) -> None:
        for text, starts_document, packed_words in passages:
            self.digest.update(f"{starts_document} {text}\n".encode() + packed_words)
        self._kept.append((file, file.tell(), file.write(marshal.dumps(passages))))

    def first_version_hash(self) -> str:
        """Format version 1 hashed a treebank as other sources are, without what it did not keep."""
        digest = hashlib.sha256()
        for passage in self.passages():
            digest.update(_hashed(passage.sentence()))
        return digest.hexdigest()


def survey(sources: Sequence[Source], scratch: IO[bytes], workers: int | None) -> int:
    """Fills the sources in, and returns the number of workers that it used."""
    treebanks = [source for source in sources if source.trees]
    paths = [Path(str(source.origin)) for source in treebanks]
    size = sum(path.stat().st_size * (_GZIP_RATIO if path.suffix == ".gz" else 1) for path in paths)
    workers = worker_count(workers, size, _BYTES_PER_WORKER)
    with tqdm(desc="Checking", unit="char", unit_scale=True, leave=False, delay=1) as progress:
        for result in in_workers(_read_trees, _jobs(treebanks), workers if treebanks else 1):
            if isinstance(result, UserError):
                raise result
            source = treebanks[result.source]
            source.reader.merge(result.reader)
            source.keep(result.passages, scratch)
            progress.update(result.reader.reading.counts["characters"])
        for source in sources:
            for sentence in () if source.trees else source.reader.read(source.origin):
                source.raw_passages += not sentence.words
                source.digest.update(_hashed(sentence))
                progress.update(len(sentence.text))
    return workers


def _hashed(sentence: Sentence) -> bytes:
    """Datasets store a hash of this, so its form must not change."""
    text, words, starts_document = sentence
    listed = ", ".join(_HASHED_WORD % word[:7] for word in words) + "," * (len(words) == 1)
    return f"Sentence(text={text!r}, words=({listed}), starts_document={starts_document})".encode()


class _Job(NamedTuple):
    source: int
    name: str
    reader: PassageReader
    trees: TreeFormat
    blocks: list[object]
    starts_source: bool


class _Result(NamedTuple):
    source: int
    reader: PassageReader
    passages: list[tuple[str, bool, bytes]]  # plain tuples, which are sent faster


def _jobs(treebanks: Sequence[Source]) -> Iterator[_Job]:
    for index, source in enumerate(treebanks):
        name, trees, starts_source = str(source.origin), source.trees, True
        assert trees
        for batch in trees.batches_of(Path(name), source.reader.encoding, _CHARACTERS_PER_JOB):
            yield _Job(index, name, source.reader.fresh(), trees, batch, starts_source)
            # Skipped sentences may fill the first batches.
            starts_source = starts_source and not _has_sentence(trees, batch)


def _has_sentence(trees: TreeFormat, blocks: list[object]) -> bool:
    return any(True for _ in PassageReader(skip_bad=True).read_blocks("", trees, blocks))


def _read_trees(job: _Job) -> _Result | UserError:
    """An error is returned, so that the first in the file is the one that is raised."""
    passages = list[tuple[str, bool, bytes]]()
    try:
        for sentence in job.reader.read_blocks(job.name, job.trees, job.blocks):
            text, starts_document, packed_words = Passage.of(sentence)
            starts_source = job.starts_source and not passages
            passages.append((text, starts_document or starts_source, packed_words))
    except UserError as error:
        return error
    return _Result(job.source, job.reader, passages)
