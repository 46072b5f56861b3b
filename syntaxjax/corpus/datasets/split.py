"""The input of `prepare`: checked and counted once, then streamed as training or held-out text."""

import hashlib
import itertools
import logging
from collections.abc import Iterator
from typing import NamedTuple

from tqdm.auto import tqdm

from syntaxjax.corpus.datasets.manifest import PartName, SourceRecord
from syntaxjax.corpus.readers.passages import PassageReader, TextData, TextSource, text_sources
from syntaxjax.corpus.scripts import is_unspaced
from syntaxjax.corpus.sentence import Sentence
from syntaxjax.corpus.synthetic import is_synthetic
from syntaxjax.errors import UserError, abridged

log = logging.getLogger(__name__)

_HELD_OUT_SHARE = 0.02
_MOST_HELD_OUT = 20_000  # passages
_LONGEST_HELD_OUT_RUN = 20
_CHUNK_CHARACTERS = 100_000


class PassageBatch(NamedTuple):
    """A unit of work, from one source and for one part."""

    part: PartName
    source: int
    passages: list[Sentence]
    unspaced: bool

    @property
    def characters(self) -> int:
        return sum(len(passage.text) for passage in self.passages)


class SplitInput:
    """Reads everything once, so that a bad line stops the work before hours of parsing."""

    def __init__(self, inputs: TextData, dev: TextData, reader: PassageReader) -> None:
        held_out = text_sources(dev)
        training = [origin for origin in text_sources(inputs) if origin not in held_out]
        self._origins = [*training, *held_out]
        log.info("Training text: %s", abridged(list(map(str, training))))
        if held_out:
            names = abridged(list(map(str, held_out)))
            log.info("Held-out text, kept out of training: %s", names)
        with tqdm(desc="Checking", unit="char", unit_scale=True, leave=False, delay=1) as progress:
            self.sources = [_survey(origin, "train", reader, progress) for origin in training]
            self.sources += [_survey(origin, "dev", reader, progress) for origin in held_out]
        self.characters = sum(source["characters"] for source in self.sources)
        reader.report()
        self.reading, self.repairs = reader.reading, dict(+reader.counts)
        # Later passes have a reader of their own, so that nothing is counted twice.
        self._reader = PassageReader(reader.encoding, reader.text_field, reader.skip_bad)
        total = sum(source["passages"] for source in self.sources if source["part"] == "train")
        if not total:
            raise UserError("There is no training text: --input is empty, or all of it is --dev.")
        # Evenly spaced runs of passages: every source is sampled, and neighbours stay together.
        wanted = min(max(1, round(total * _HELD_OUT_SHARE)), _MOST_HELD_OUT, total - 1)
        runs = max(1, min(wanted, 20), wanted // _LONGEST_HELD_OUT_RUN)
        self._run_length = 0 if held_out else wanted // runs
        self._period = total // runs

    def chunks(self) -> Iterator[PassageBatch]:
        """All passages, in the same chunks at every call."""
        position = 0
        for index, source in enumerate(self.sources):
            pending: dict[PartName, list[Sentence]] = {}
            sizes = {"train": 0, "dev": 0}
            previous = source["part"]
            for passage in self._reader.read(self._origins[index]):
                held_out = position % self._period >= self._period - self._run_length
                part: PartName = "dev" if held_out else source["part"]
                if part != previous:  # its neighbour is elsewhere
                    passage = passage._replace(starts_document=True)
                position, previous = position + 1, part
                pending.setdefault(part, []).append(passage)
                sizes[part] += len(passage.text)
                if sizes[part] >= _CHUNK_CHARACTERS:
                    yield PassageBatch(part, index, pending.pop(part), source["unspaced"])
                    sizes[part] = 0
            for part, passages in pending.items():
                yield PassageBatch(part, index, passages, source["unspaced"])

    def first_unspaced_lines(self, count: int) -> list[str]:
        origins = [
            origin
            for origin, source in zip(self._origins, self.sources, strict=True)
            if source["unspaced"] and source["raw_passages"]
        ]
        lines = (passage.text for origin in origins for passage in self._reader.read(origin))
        return list(itertools.islice(filter(is_unspaced, lines), count))

    def training_sample(self, characters: int) -> Iterator[tuple[Sentence, bool]]:
        """About `characters` of the training text, evenly spread, and whether it is unspaced."""
        share, due = characters / self.characters, 1.0
        for chunk in self.chunks():
            for passage in chunk.passages if chunk.part == "train" else ():
                if due >= 1:
                    yield passage, chunk.unspaced
                    due -= 1
                due += share


def _survey(
    origin: TextSource, part: PartName, reader: PassageReader, progress: tqdm
) -> SourceRecord:
    digest = hashlib.sha256()
    passages = raw_passages = characters = 0
    for passage in reader.read(origin):
        passages += 1
        raw_passages += not passage.words
        characters += len(passage.text)
        digest.update(repr(passage).encode())
        progress.update(len(passage.text))
    if not passages:
        log.warning("%s has no text.", origin)
    return SourceRecord(
        name=str(origin),
        part=part,
        passages=passages,
        raw_passages=raw_passages,
        characters=characters,
        sha256=digest.hexdigest(),
        unspaced=reader.reading.is_unspaced(str(origin)),
        synthetic=is_synthetic(str(origin), reader.encoding),
    )
