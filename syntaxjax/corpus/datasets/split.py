"""The input of `prepare`: checked and counted once, then streamed as training or held-out text."""

import itertools
import logging
import tempfile
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from syntaxjax.corpus.datasets.manifest import PartName
from syntaxjax.corpus.datasets.survey import Passage, Source, survey
from syntaxjax.corpus.overlap import find_overlap
from syntaxjax.corpus.readers.passages import PassageReader, TextData, text_sources
from syntaxjax.corpus.scripts import is_unspaced
from syntaxjax.errors import UserError, abridged

log = logging.getLogger(__name__)

_HELD_OUT_SHARE = 0.02
_MOST_HELD_OUT = 20_000  # passages
_LONGEST_HELD_OUT_RUN = 20
_CHUNK_CHARACTERS = 100_000
_NO_TRAINING_TEXT = "There is no training text: --input is empty, or all of it is in --dev."


class PassageBatch(NamedTuple):
    """A unit of work, from one source and for one part."""

    part: PartName
    source: int
    passages: list[Passage]
    unspaced: bool

    @property
    def characters(self) -> int:
        return sum(len(passage.text) for passage in self.passages)


class SplitInput:
    """Reads everything once, so that a bad line stops the work before hours of parsing."""

    def __init__(
        self, inputs: TextData, dev: TextData, reader: PassageReader, workers: int | None
    ) -> None:
        scratch = tempfile.TemporaryFile()  # noqa: SIM115, as it lasts as long as this does
        weakref.finalize(self, scratch.close)
        held_out = [Source(origin, "dev", reader) for origin in text_sources(dev)]
        named = [source.origin for source in held_out]
        training = [Source(o, "train", reader) for o in text_sources(inputs) if o not in named]
        self.workers = survey([*training, *held_out], scratch, workers)
        training = _without_copies(training, held_out)
        self._sources = [*training, *held_out]
        log.info("Training text: %s", _names(training))
        if held_out:
            log.info("Held-out text, kept out of training: %s", _names(held_out))
        self.sources = [source.record() for source in self._sources]
        self._firsts = [0, *itertools.accumulate(source["passages"] for source in self.sources)]
        self.characters = sum(source["characters"] for source in self.sources)
        for source, record in zip(self._sources, self.sources, strict=True):
            reader.merge(source.reader)
            if not record["passages"]:
                log.warning("%s has no text.", source.origin)
        reader.report()
        self.reading, self.repairs = reader.reading, dict(+reader.counts)
        total = sum(source["passages"] for source in self.sources if source["part"] == "train")
        if not total:
            raise UserError(_NO_TRAINING_TEXT)
        # Evenly spaced runs of passages: every source is sampled, and neighbours stay together.
        wanted = min(max(1, round(total * _HELD_OUT_SHARE)), _MOST_HELD_OUT, total - 1)
        runs = max(1, min(wanted, 20), wanted // _LONGEST_HELD_OUT_RUN)
        self._run_length = 0 if held_out else wanted // runs
        self._period = total // runs
        self._leave_out_overlap(total, is_chosen=bool(held_out))

    def _leave_out_overlap(self, training: int, is_chosen: bool) -> None:
        """Sets `left_out`, the positions of the passages that go in neither part."""
        total = sum(source["passages"] for source in self.sources)
        held_out = total - training + training // self._period * self._run_length
        overlap = find_overlap(self._texts("dev"), self._texts("train"), total)
        self.left_out = overlap.to_leave_out(is_chosen, training)
        if not self.left_out:
            return
        is_of_training = self.left_out is overlap.training
        if is_of_training and len(self.left_out) == training:
            raise UserError(_NO_TRAINING_TEXT)
        part = "training" if is_of_training else "held-out"
        self.repairs["held_out_passages_also_in_training"] = len(overlap.held_out)
        self.repairs[f"{part.replace('-', '_')}_passages_left_out"] = len(self.left_out)
        log.info(
            f"{len(overlap.held_out):,} of {held_out:,} held-out passages also occur in the "
            f"training text, so {len(self.left_out):,} {part} passages are left out."
        )

    def _parts(self, index: int) -> Iterator[tuple[int, PartName, Passage]]:
        """A source's passages, each after its position among all passages and its part."""
        source, first = self._sources[index], self._firsts[index]
        for position, passage in enumerate(source.passages(), first):
            is_held_out = position % self._period >= self._period - self._run_length
            yield position, "dev" if is_held_out else source.part, passage

    def _texts(self, wanted: PartName) -> Iterator[tuple[int, str]]:
        for index, source in enumerate(self._sources):
            if source.part == wanted or self._run_length:
                passages = self._parts(index)
                yield from ((at, passage.text) for at, part, passage in passages if part == wanted)

    def chunks(self) -> Iterator[PassageBatch]:
        """All passages that are not left out, in the same chunks at every call."""
        for index, source in enumerate(self.sources):
            pending: dict[PartName, list[Passage]] = {}
            sizes = {"train": 0, "dev": 0}
            previous: PartName | None = source["part"]
            for position, part, passage in self._parts(index):
                if position in self.left_out:
                    previous = None
                    continue
                if part != previous:  # its neighbour is elsewhere
                    passage = passage._replace(starts_document=True)
                previous = part
                pending.setdefault(part, []).append(passage)
                sizes[part] += len(passage.text)
                if sizes[part] >= _CHUNK_CHARACTERS:
                    yield PassageBatch(part, index, pending.pop(part), source["unspaced"])
                    sizes[part] = 0
            for part, passages in pending.items():
                yield PassageBatch(part, index, passages, source["unspaced"])

    def first_unspaced_lines(self, count: int) -> list[str]:
        sources = [
            source
            for source, record in zip(self._sources, self.sources, strict=True)
            if record["unspaced"] and record["raw_passages"]
        ]
        lines = (passage.text for source in sources for passage in source.passages())
        return list(itertools.islice(filter(is_unspaced, lines), count))

    def training_sample(self, characters: int) -> Iterator[tuple[Passage, bool]]:
        """About `characters` of the training text, evenly spread, and whether it is unspaced."""
        share, due = characters / self.characters, 1.0
        for chunk in self.chunks():
            for passage in chunk.passages if chunk.part == "train" else ():
                if due >= 1:
                    yield passage, chunk.unspaced
                    due -= 1
                due += share


def _without_copies(training: list[Source], held_out: list[Source]) -> list[Source]:
    """Sources are compared by what was read from them, whatever their names or encodings."""
    digests = {source.digest.digest() for source in held_out}
    if copies := [source for source in training if source.digest.digest() in digests]:
        log.info("Left out of --input, as the same text as in --dev: %s", _names(copies))
    return [source for source in training if source not in copies]


def _names(sources: list[Source]) -> str:
    return abridged([str(source.origin) for source in sources])
