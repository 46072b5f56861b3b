"""The input of `prepare`: checked and counted once, then streamed as training or held-out text."""

import itertools
import logging
import tempfile
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from syntaxjax.corpus.datasets.manifest import PartName
from syntaxjax.corpus.datasets.survey import Passage, Source, survey
from syntaxjax.corpus.overlap import find_leaks
from syntaxjax.corpus.readers.passages import PassageReader, TextData, text_sources
from syntaxjax.corpus.scripts import is_unspaced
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
            raise UserError("There is no training text: --input is empty, or all of it is --dev.")
        # Evenly spaced runs of passages: every source is sampled, and neighbours stay together.
        wanted = min(max(1, round(total * _HELD_OUT_SHARE)), _MOST_HELD_OUT, total - 1)
        runs = max(1, min(wanted, 20), wanted // _LONGEST_HELD_OUT_RUN)
        self._run_length = 0 if held_out else wanted // runs
        self._period = total // runs
        self.held_out_passages = self._firsts[-1] - total + total // self._period * self._run_length
        #: Indices among the held-out passages, of those that also occur in training.
        self.leaks = find_leaks(self._texts("dev"), self._texts("train"))
        self._left_out: set[int] = set()
        if held_out and 0 < len(self.leaks) == self.held_out_passages:
            raise UserError(
                f"No held-out text would remain: all of {_names(held_out)} also occurs in the "
                "training text. If a file of --input was joined from it and others, name those "
                "others instead. Otherwise name other text with --dev."
            )

    def leave_out_leaks(self) -> None:
        self._left_out = self.leaks
        self.repairs["held_out_passages_left_out"] = len(self.leaks)
        log.info(
            f"Left out {len(self.leaks):,} of {self.held_out_passages:,} held-out passages, which "
            "also occur in the training text."
        )
        if len(self.leaks) == self.held_out_passages:
            log.warning(
                "The dataset has no held-out text, because --input repeats itself. For a held-out "
                "loss, remove the repeats, or name other text with --dev."
            )

    def _parts(self, index: int) -> Iterator[tuple[PartName, Passage]]:
        """A source's passages, each after its part."""
        source, first = self._sources[index], self._firsts[index]
        for position, passage in enumerate(source.passages(), first):
            is_held_out = position % self._period >= self._period - self._run_length
            yield "dev" if is_held_out else source.part, passage

    def _texts(self, wanted: PartName) -> Iterator[str]:
        for index, source in enumerate(self._sources):
            if source.part == wanted or self._run_length:
                yield from (passage.text for part, passage in self._parts(index) if part == wanted)

    def chunks(self) -> Iterator[PassageBatch]:
        """All passages that are not left out, in the same chunks at every call."""
        held_out_indices = itertools.count()
        for index, source in enumerate(self.sources):
            pending: dict[PartName, list[Passage]] = {}
            sizes = {"train": 0, "dev": 0}
            previous: PartName | None = source["part"]
            for part, passage in self._parts(index):
                if part == "dev" and next(held_out_indices) in self._left_out:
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
