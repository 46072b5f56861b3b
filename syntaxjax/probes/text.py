"""The text that a probe reads, and its token counts."""

import collections
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from tqdm import tqdm

from syntaxjax.corpus import files
from syntaxjax.corpus.dataset import Dataset, Part, is_dataset
from syntaxjax.corpus.readers import PassageReader, find_sources
from syntaxjax.corpus.sentence import Sentence
from syntaxjax.errors import UserError, require_positive
from syntaxjax.runs.folder import find_run
from syntaxjax.runs.models import Model

Item = TypeVar("Item")

_ENCODED_AT_ONCE = 1024


class Framed(NamedTuple):
    """What the model reads: a start token (not T5), text, and an encoder's end token."""

    tokens: np.ndarray
    word_ids: np.ndarray  # the tokenizer's word of each token; -1 for the frame

    @property
    def text_positions(self) -> np.ndarray:
        return np.flatnonzero(self.word_ids >= 0)


class Place(NamedTuple):
    source: str
    number: int  # of the sentence, in the whole text


def frame(model: Model, ids: Iterable[int], word_ids: Iterable[Any]) -> Framed:
    start = [] if model.architecture.seq2seq else [model.tokenizer.special("start")]
    end = [] if model.architecture.causal else [model.tokenizer.special("end")]
    words = [*[-1] * len(start), *word_ids, *[-1] * len(end)]
    return Framed(np.array([*start, *ids, *end], np.int32), np.array(words, np.int32))


def room_for_text(model: Model, length: int | None = None) -> int:
    """The text tokens in an input of `length`, by default the longest that the model trained on."""
    return (length or model.trained_length) - len(frame(model, [], []).tokens)


def chunks(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    iterator = iter(items)
    return iter(lambda: list(itertools.islice(iterator, size)), [])


def with_progress(items: Iterable[Item], unit: str, total: int | None = None) -> Iterable[Item]:
    """A bar on a terminal, once the work has taken a few seconds."""
    return tqdm(items, total=total, unit=f" {unit}", delay=3, leave=False, disable=None)


class Text:
    """Files, a dataset's held-out part or, by default, that of the model's run.

    `limit` takes the first sentences of files. A dataset's are stored source by source, so
    there it takes evenly spaced ones. Each pass streams the text again.
    """

    def __init__(
        self,
        model: Model,
        data: files.Paths | None,
        limit: int | None,
        encoding: str = "utf-8",
        part: str = "dev",
    ) -> None:
        require_positive(limit=limit)
        self._limit, self._encoding, self._part = limit, encoding, part
        self._dataset = _dataset_named(data) if data else None
        if not data:
            if model.run is None:
                raise UserError(f"{model.name} has no held-out text. Name some text with --data.")
            self._dataset = model.run.dataset()
        self._sources = [] if self._dataset else find_sources(data or [])
        self.name = (
            str(self._dataset.path) if self._dataset else " ".join(files.as_list(data or []))
        )
        self.counts: collections.Counter[str] = collections.Counter()

    def sentences(self) -> Iterator[tuple[Place, Sentence]]:
        self.counts = collections.Counter()
        stream = self._of_dataset(self._dataset) if self._dataset else self._of_files()
        first = with_progress(itertools.islice(stream, self._limit), "sentences", self._limit)
        for number, (source, sentence) in enumerate(first):
            self.counts["sentences"] += 1
            yield Place(source, number), sentence
        if not self.counts["sentences"]:
            raise UserError(f"{self.name} has no {'held-out ' * bool(self._dataset)}text.")

    def sequences(self, model: Model) -> Iterator[tuple[Place, Framed]]:
        """Each sentence, framed. One that is too long for the model comes in parts."""
        room, tokenizer = room_for_text(model), model.tokenizer
        for chunk in chunks(self.sentences(), _ENCODED_AT_ONCE):
            encodings = tokenizer.encode([sentence.text.strip() for _, sentence in chunk])
            for (place, _), encoding in zip(chunk, encodings, strict=True):
                ids, words = encoding.ids, encoding.word_ids
                self.counts["tokens"] += len(ids)
                self.counts["unknown_tokens"] += ids.count(tokenizer.unknown_id)
                self.counts["sentences_split"] += len(ids) > room
                for start in range(0, len(ids), room):
                    part = slice(start, start + room)
                    yield place, frame(model, ids[part], words[part])
        if not self.counts["tokens"]:
            raise UserError(f"The tokenizer finds no tokens in {self.name}.")

    def shares_files_with(self, other: "Text") -> bool:
        return bool(
            {*map(os.path.realpath, self._sources)} & {*map(os.path.realpath, other._sources)}
        )

    def summary(self) -> dict[str, Any]:
        """What the last pass read."""
        synthetic = bool(self._dataset and self._dataset.manifest["synthetic"])
        return {"data": self.name + " (synthetic)" * synthetic, **self.counts}

    def _of_files(self) -> Iterator[tuple[str, Sentence]]:
        reader = PassageReader(self._encoding)
        for source in self._sources:
            for sentence in reader.read(source):
                self.counts.update(reader.counts)
                reader.counts.clear()
                yield source, sentence

    def _of_dataset(self, dataset: Dataset) -> Iterator[tuple[str, Sentence]]:
        part, sources = getattr(dataset, self._part), dataset.manifest["sources"]
        count = min(len(part), self._limit or len(part))
        for number in range(count):
            index = number * len(part) // count
            yield sources[part.columns["sentence_source"][index]]["name"], part[index]


def _dataset_named(paths: files.Paths) -> Dataset | None:
    names = files.as_list(paths)
    if runs := list(filter(find_run, names)):
        raise UserError(f"{runs[0]} is a run, where text or a dataset should be named.")
    if not any(map(is_dataset, names)):
        return None
    if len(names) > 1:
        raise UserError("A prepared dataset cannot be mixed with other paths. Name it alone.")
    return Dataset(names[0])


def knows_its_counts(model: Model) -> bool:
    """A run that started from a pretrained model has counted only a part of what it saw."""
    return model.run is not None and not model.run.config["model"]["pretrained"]


def counts_source(counts: files.Paths | None) -> dict[str, str]:
    return {"counts": " ".join(files.as_list(counts)) if counts else "the run's training text"}


def token_counts(model: Model, counts: files.Paths | None, encoding: str = "utf-8") -> np.ndarray:
    """[V] occurrences in text files, in a dataset's training part, or in that of the run."""
    size = model.architecture.vocab_size
    if not counts:
        if model.run is None or not knows_its_counts(model):
            raise UserError(
                f"The text that {model.name} was first trained on is unknown. Name a corpus to "
                "count tokens in with --counts."
            )
        return _padded(model.run.token_counts, size)
    dataset = _dataset_named(counts)
    if dataset and dataset.tokenizer.fingerprint == model.tokenizer.fingerprint:
        return _padded(dataset.token_counts, size)
    reader = PassageReader(encoding)
    sources: Sequence[Part | Iterator[Sentence]] = (
        [dataset.train] if dataset else [reader.read(source) for source in find_sources(counts)]
    )
    total = np.zeros(size, np.int64)
    sentences = with_progress(itertools.chain.from_iterable(sources), "sentences counted")
    for chunk in chunks(sentences, 8 * _ENCODED_AT_ONCE):
        encodings = model.tokenizer.encode([sentence.text.strip() for sentence in chunk])
        ids = np.fromiter(itertools.chain.from_iterable(e.ids for e in encodings), np.int64)
        total += np.bincount(ids, minlength=size)
    reader.report()
    if not total.any():
        raise UserError(f"{files.abridged(files.as_list(counts))} has no tokens to count.")
    return total


def _padded(counts: np.ndarray, size: int) -> np.ndarray:
    return np.pad(counts, (0, size - len(counts)))


def frequency_bins(counts: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """[V] each token's bin, and the bins' names: 0, 1-9, 10-99, ..."""
    edges = 10 ** np.arange(len(str(int(counts.max()))))
    names = ["0", *(f"{edge:,}-{10 * edge - 1:,}" for edge in edges.tolist())]
    return np.searchsorted(edges, counts, side="right"), names
