"""The input of `prepare`: checked and counted once, then streamed in its three parts."""

import collections
import itertools
import logging
import tempfile
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from syntaxjax.corpus.datasets.manifest import PARTS, PartName
from syntaxjax.corpus.datasets.packed import Passage
from syntaxjax.corpus.datasets.survey import Source, survey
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
        self,
        inputs: TextData,
        dev: TextData,
        test: TextData,
        reader: PassageReader,
        workers: int | None,
    ) -> None:
        scratch = tempfile.TemporaryFile()  # noqa: SIM115, as it lasts as long as this does
        weakref.finalize(self, scratch.close)
        tested = [Source(origin, "test", reader) for origin in text_sources(test)]
        named_dev = [Source(origin, "dev", reader) for origin in text_sources(dev)]
        named = [source.origin for source in (*named_dev, *tested)]
        training = [Source(o, "train", reader) for o in text_sources(inputs) if o not in named]
        self.workers = survey([*training, *named_dev, *tested], scratch, workers)
        held_out = _without_copies(named_dev, tested)
        if named_dev and not held_out:
            raise UserError("--dev and --test name the same text. Name other text with one.")
        training = _without_copies(training, [*held_out, *tested])
        self._sources = [*training, *held_out, *tested]
        log.info("Training text: %s", _names(training))
        if held_out:
            log.info("Held-out text, kept out of training: %s", _names(held_out))
        if tested:
            log.info("Test text, kept out of training and the held-out text: %s", _names(tested))
        self.sources = [source.record() for source in self._sources]
        self._firsts = [0, *itertools.accumulate(source["passages"] for source in self.sources)]
        self.characters = sum(source["characters"] for source in self.sources)
        for source, record in zip(self._sources, self.sources, strict=True):
            reader.merge(source.reader)
            if not record["passages"]:
                log.warning("%s has no text.", source.origin)
        reader.report()
        self.reading, self.repairs = reader.reading, dict(+reader.counts)
        passages = collections.Counter[str]()
        for record in self.sources:
            passages[record["part"]] += record["passages"]
        if not (total := passages["train"]):
            raise UserError(
                "There is no training text: --input is empty, or all of it is --dev or --test."
            )
        # Evenly spaced runs of passages: every source is sampled, and neighbours stay together.
        wanted = min(max(1, round(total * _HELD_OUT_SHARE)), _MOST_HELD_OUT, total - 1)
        runs = max(1, min(wanted, 20), wanted // _LONGEST_HELD_OUT_RUN)
        self._run_length = 0 if held_out else wanted // runs
        self._period = total // runs
        self.held_out_passages = passages["dev"] + total // self._period * self._run_length
        #: Indices among the held-out passages, of those that also occur in training.
        self.leaks = find_leaks(self._texts("dev"), self._texts("train"))
        self._left_out: dict[PartName, set[int]] = collections.defaultdict(set)
        if held_out and 0 < len(self.leaks) == self.held_out_passages:
            raise UserError(
                f"No held-out text would remain: all of {_names(held_out)} also occurs in the "
                "training text. If a file of --input was joined from it and others, name those "
                "others instead. Otherwise name other text with --dev."
            )
        if tested:
            self._leave_out_test_leaks(tested, passages["test"])

    def _leave_out_test_leaks(self, tested: list[Source], passages: int) -> None:
        """Settings are chosen on the held-out text, so the test part must not have that either."""
        seen = itertools.chain(self._texts("train"), self._texts("dev"))
        leaks = self._left_out["test"] = find_leaks(self._texts("test"), seen)
        if len(leaks) == passages:
            raise UserError(
                f"No test text would remain: {_names(tested)} is empty, or all of it also occurs "
                "in the training or the held-out text. Name other text with --test."
            )
        if leaks:
            self.repairs["test_passages_left_out"] = len(leaks)
            log.info(
                f"Left out {len(leaks):,} of {passages:,} test passages, which also occur in the "
                "training or the held-out text."
            )

    def hash_as_first_version(self) -> None:
        """So that a folder of that version is recognised."""
        for source, record in zip(self._sources, self.sources, strict=True):
            if source.trees:
                record["sha256"] = source.first_version_hash()

    def leave_out_leaks(self) -> None:
        self._left_out["dev"] = self.leaks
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
            yield "dev" if is_held_out and source.part == "train" else source.part, passage

    def _texts(self, wanted: PartName) -> Iterator[str]:
        for index, source in enumerate(self._sources):
            if source.part == wanted or (wanted == "dev" and self._run_length):
                yield from (passage.text for part, passage in self._parts(index) if part == wanted)

    def chunks(self) -> Iterator[PassageBatch]:
        """All passages that are not left out, in the same chunks at every call."""
        indices = {part: itertools.count() for part in PARTS}
        for index, source in enumerate(self.sources):
            pending: dict[PartName, list[Passage]] = {}
            sizes = dict.fromkeys(PARTS, 0)
            previous: str | None = source["part"]
            for part, passage in self._parts(index):
                if next(indices[part]) in self._left_out[part]:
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
        sources = [source for source in self.sources if source["part"] != "test"]
        share, due = characters / sum(source["characters"] for source in sources), 1.0
        for chunk in self.chunks():
            for passage in chunk.passages if chunk.part == "train" else ():
                if due >= 1:
                    yield passage, chunk.unspaced
                    due -= 1
                due += share


def _without_copies(sources: list[Source], held_out: list[Source]) -> list[Source]:
    """Sources are compared by what was read from them, whatever their names or encodings."""
    parts = {source.digest.digest(): source.part for source in held_out}
    copies = [source for source in sources if source.digest.digest() in parts]
    for copy in copies:
        flag = "input" if copy.part == "train" else copy.part
        part = parts[copy.digest.digest()]
        log.info("Left out of --%s, as the same text as in --%s: %s", flag, part, copy.origin)
    return [source for source in sources if source not in copies]


def _names(sources: list[Source]) -> str:
    return abridged([str(source.origin) for source in sources])
