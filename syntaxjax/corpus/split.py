"""The input of `prepare`: checked and counted once, then streamed as training or held-out text."""

import dataclasses
import hashlib
import logging
from collections.abc import Iterator
from typing import NamedTuple

from tqdm.auto import tqdm

from syntaxjax.corpus import files
from syntaxjax.corpus.readers import PassageReader, find_sources
from syntaxjax.corpus.sentence import Sentence
from syntaxjax.errors import UserError

log = logging.getLogger(__name__)

_HELD_OUT_SHARE = 0.02
_MOST_HELD_OUT = 20_000  # passages
_LONGEST_HELD_OUT_RUN = 20
_CHUNK_CHARACTERS = 100_000


@dataclasses.dataclass
class Source:
    name: str
    part: str
    passages: int = 0
    raw_passages: int = 0  # without gold annotation
    characters: int = 0
    sha256: str = ""  # of the passages as read


class Passages(NamedTuple):
    """A unit of work, from one source and for one part."""

    part: str
    source: int
    passages: list[Sentence]

    @property
    def characters(self) -> int:
        return sum(len(passage.text) for passage in self.passages)


class SplitInput:
    """Reads everything once, so that a bad line stops the work before hours of parsing."""

    def __init__(self, inputs: files.Paths, dev: files.Paths, reader: PassageReader) -> None:
        self._reader = reader
        held_out = find_sources(dev)
        training = [name for name in find_sources(inputs) if name not in held_out]
        self.sources = [Source(name, "train") for name in training]
        self.sources += [Source(name, "dev") for name in held_out]
        log.info("Training text: %s", files.abridged(training))
        if held_out:
            log.info("Held-out text, kept out of training: %s", files.abridged(held_out))
        with tqdm(desc="Checking", unit="char", unit_scale=True, leave=False, delay=1) as progress:
            for source in self.sources:
                self._survey(source, progress)
        reader.report()
        self.repairs = dict(+reader.counts)
        total = sum(source.passages for source in self.sources if source.part == "train")
        if not total:
            raise UserError("There is no training text: --input is empty, or all of it is --dev.")
        # Evenly spaced runs of passages: every source is sampled, and neighbours stay together.
        wanted = min(max(1, round(total * _HELD_OUT_SHARE)), _MOST_HELD_OUT, total - 1)
        runs = max(1, min(wanted, 20), wanted // _LONGEST_HELD_OUT_RUN)
        self._run_length = 0 if held_out else wanted // runs
        self._period = total // runs

    def _survey(self, source: Source, progress: tqdm) -> None:
        digest = hashlib.sha256()
        for passage in self._reader.read(source.name):
            source.passages += 1
            source.raw_passages += not passage.words
            source.characters += len(passage.text)
            digest.update(repr(passage).encode())
            progress.update(len(passage.text))
        source.sha256 = digest.hexdigest()
        if not source.passages:
            log.warning("%s has no text.", source.name)

    @property
    def characters(self) -> int:
        return sum(source.characters for source in self.sources)

    def chunks(self) -> Iterator[Passages]:
        """All passages, in the same chunks at every call."""
        position = 0
        for index, source in enumerate(self.sources):
            pending: dict[str, list[Sentence]] = {}
            sizes = {"train": 0, "dev": 0}
            previous = source.part
            for passage in self._reader.read(source.name):
                held_out = position % self._period >= self._period - self._run_length
                part = "dev" if held_out else source.part
                if part != previous:  # its neighbour is elsewhere
                    passage = passage._replace(starts_document=True)
                position, previous = position + 1, part
                pending.setdefault(part, []).append(passage)
                sizes[part] += len(passage.text)
                if sizes[part] >= _CHUNK_CHARACTERS:
                    yield Passages(part, index, pending.pop(part))
                    sizes[part] = 0
            for part, passages in pending.items():
                yield Passages(part, index, passages)

    def training_sample(self, characters: int) -> Iterator[str]:
        """About `characters` of the training text, spread evenly over it."""
        share, due = characters / self.characters, 1.0
        for chunk in self.chunks():
            for passage in chunk.passages if chunk.part == "train" else ():
                if due >= 1:
                    yield passage.text
                    due -= 1
                due += share
