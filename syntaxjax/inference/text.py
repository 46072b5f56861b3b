"""The text and trees that a probe reads, as a model's inputs; and a text's token counts."""

import collections
import hashlib
import itertools
import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from syntaxjax.corpus.datasets.dataset import Dataset, is_dataset
from syntaxjax.corpus.derivation.reordering import Reordering
from syntaxjax.corpus.overlap import LEAST_SENTENCE_WORDS
from syntaxjax.corpus.readers.passages import (
    PassageReader,
    TextData,
    TextSource,
    hash_of_sources,
    is_named,
    named_paths,
    text_sources,
)
from syntaxjax.corpus.sentence import ROOT, Sentence
from syntaxjax.corpus.tokenizers.alignment import (
    encode_word_by_word,
    stripped,
    with_visible_arcs,
    words_for_scoring,
)
from syntaxjax.errors import UserError, require_positive
from syntaxjax.inference.batches import chunks, with_progress
from syntaxjax.objectives.base import Framed, ModelInput
from syntaxjax.runs.loading import Model, ModelLike, load_model
from syntaxjax.runs.run import find_run

log = logging.getLogger(__name__)

_ENCODED_AT_ONCE = 1024
_USUAL_SHARE_OF_COPIES = 0.1  # any two texts share some sentences, such as "Thank you."

#: What a result says of its data: names, counts and, under `read`, the record of the files' reader.
DataSummary = dict[str, str | int | Mapping[str, object]]


class MissingData(UserError):
    """A probe lacks data. The advice names a flag of `eval`, so other commands give their own."""

    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(f"{cause} {advice}".rstrip())
        self.cause = cause


class Place(NamedTuple):
    source: str
    number: int  # of the sentence, in the whole text


class NumberedTree(NamedTuple):
    number: int  # among the sentences that have a tree and fit the model
    sentence: Sentence


def frame(model: Model, ids: Iterable[int], word_ids: Iterable[int]) -> Framed:
    """A text's tokens, between the special tokens that the model expects around them."""
    start, end = model.objective.frame(model.tokenizer)
    words = [*[-1] * len(start), *word_ids, *[-1] * len(end)]
    return Framed(np.array([*start, *ids, *end], np.int32), np.array(words, np.int32))


def _letters(sentence: Sentence) -> str:
    """Equal for copies of a sentence that differ in their spaces or letter case."""
    return "".join(sentence.text.casefold().split())


def room_for_text(model: Model, length: int | None = None) -> int:
    """The text tokens in an input of `length`, by default the longest that the model trained on."""
    return (length or model.trained_length) - len(frame(model, [], []).tokens)


class Text:
    """Files, text in memory, a dataset's held-out part or, by default, that of the model's run.

    `limit` takes the first sentences of files. A dataset's are stored source by source, so
    there it takes evenly spaced ones. Each pass streams the text again.
    A model of a reordered language gets each sentence in its own order.
    """

    def __init__(
        self,
        model: Model,
        data: TextData | None,
        limit: int | None,
        encoding: str = "utf-8",
        part: str = "dev",
    ) -> None:
        require_positive(limit=limit)
        self._model, self._limit, self._part = model, limit, part
        self._reader = PassageReader(encoding)
        self._sources: list[TextSource] = []
        if data is None or not is_named(data):
            if model.run is None:
                raise MissingData(f"{model.name} has no held-out text.", "Name some with --data.")
            try:
                self.dataset: Dataset | None = model.run.dataset()
            except UserError as error:
                raise MissingData(str(error), "Or name the text with --data.") from None
            self.name = str(self.dataset.path)
        elif dataset := _dataset_named(data):
            self.dataset, self.name = dataset, str(dataset.path)
        else:
            self.dataset, self._sources = None, list(text_sources(data))
            self.name = " ".join(named_paths(data)) or str(self._sources[0])
        self.files = [source for source in self._sources if isinstance(source, str)]
        self.counts = collections.Counter[str]()
        self.skipped = collections.Counter[str]()  # by `trees`
        self._has_reported = False
        self._scored_elsewhere: set[str] = set()  # sentences that it leaves out, by `separate`

    def sentences(self) -> Iterator[tuple[Place, Sentence]]:
        self.counts, self.skipped = collections.Counter(), collections.Counter()
        self._reader = PassageReader(self._reader.encoding)
        stream = self._of_dataset(self.dataset) if self.dataset else self._of_sources()
        unseen = self._without_scored(itertools.islice(stream, self._limit))
        first = with_progress(unseen, "sentences", self._limit)
        for number, (source, sentence) in enumerate(first):
            self.counts["sentences"] += 1
            yield Place(source, number), sentence
        if self.counts["sentences_also_scored"] and not self.counts["sentences"]:
            raise UserError(f"All of {self.name} is also in --data. Name other trees, or drop it.")
        if not self.counts["sentences"]:
            wanted = "held-out text" if self.dataset and self._part == "dev" else "text"
            raise UserError(f"{self.name} has no {wanted}.")
        self._report()

    def _without_scored(
        self, stream: Iterable[tuple[str, Sentence]]
    ) -> Iterator[tuple[str, Sentence]]:
        for source, sentence in stream:
            if self._scored_elsewhere and self._copy_key(sentence) in self._scored_elsewhere:
                self.counts["sentences_also_scored"] += 1
            else:
                yield source, sentence

    def _copy_key(self, sentence: Sentence) -> str:
        """A dataset's sentence and its copy in a file may have been shuffled in different ways."""
        letters = _letters(sentence)
        return "".join(sorted(letters)) if self._model.reordering else letters

    def sequences(self, model: Model) -> Iterator[tuple[Place, Framed]]:
        """Each sentence, framed. One that is too long for the model comes in parts."""
        room, tokenizer = room_for_text(model), model.tokenizer
        for chunk in chunks(self.sentences(), _ENCODED_AT_ONCE):
            sentences = [stripped(sentence) for _, sentence in chunk]
            encodings = tokenizer.encode([sentence.text for sentence in sentences])
            for (place, _), sentence, encoding in zip(chunk, sentences, encodings, strict=True):
                ids, words = encoding.ids, words_for_scoring(sentence, encoding)
                self.counts["tokens"] += len(ids)
                self.counts["unknown_tokens"] += ids.count(tokenizer.unknown_id)
                self.counts["sentences_split"] += len(ids) > room
                if len(ids) > room:
                    sentence_name = f"sentence {place.number + 1} of {self.name}"
                    model.require_all_positions(f"{sentence_name} is too long to be read whole")
                for start in range(0, len(ids), room):
                    part = slice(start, start + room)
                    yield place, frame(model, ids[part], words[part])
        if not self.counts["tokens"]:
            raise UserError(f"The tokenizer finds no tokens in {self.name}.")

    def trees(self, model: Model) -> Iterator[tuple[NumberedTree, ModelInput]]:
        """Each sentence that has a tree and fits the model, with the row to run it in."""
        numbers = itertools.count()
        for _, sentence in self.sentences():
            if not sentence.has_tree:
                self.skipped["no_tree"] += 1
                continue
            ids, word_ids = encode_word_by_word(model.tokenizer, sentence)
            if max(len(ids), len(sentence.words)) > room_for_text(model):
                self.skipped["too_long"] += 1
                continue
            tokens, words = frame(model, ids, word_ids)
            # A word with no piece gives and gets no attention. Words must still fit in the row.
            padding = (0, max(0, len(sentence.words) - len(tokens)))
            row = {
                "tokens": np.pad(tokens, padding),
                "segments": np.pad(np.ones_like(tokens), padding),
                "word_ids": np.pad(words, padding, constant_values=-1),
                "parents": [word.head for word in sentence.words],
            }
            visible = with_visible_arcs(sentence, word_ids)
            self.skipped["arcs"] += sum(
                word.head > ROOT and word != kept
                for word, kept in zip(sentence.words, visible.words, strict=True)
            )
            yield NumberedTree(next(numbers), visible), row

    def separate(self, data: TextData | None, limit: int | None, flag: str) -> "Text":
        """Text to fit on, which `flag` names: a dataset's training part, or other sources.

        It leaves out the sentences that this text has too, but for a few short, common ones.
        """
        other = Text(self._model, data, limit, self._reader.encoding, part="train")
        ours, theirs = (
            [os.path.realpath(name) if isinstance(name, str) else name for name in text._sources]
            for text in (self, other)
        )
        if any(source in theirs for source in ours):
            raise UserError(f"{flag} names a file of --data. Name other trees, or drop it.")
        if not self.dataset or other.name != self.name:  # `prepare` has kept its two parts apart
            scored = {self._copy_key(sentence) for _, sentence in self.sentences()}
            copies = [x for _, x in other.sentences() if self._copy_key(x) in scored]
            if len(copies) <= _USUAL_SHARE_OF_COPIES * other.counts["sentences"]:
                copies = [copy for copy in copies if len(copy.words) >= LEAST_SENTENCE_WORDS]
            other._scored_elsewhere = set(map(self._copy_key, copies))
        return other

    def summary(self) -> DataSummary:
        """What the last pass read."""
        self._report()
        is_synthetic = self.dataset and self.dataset.manifest["synthetic"]
        name = f"{self.name} (synthetic)" if is_synthetic else self.name
        read = self._reader.reading.record()
        return {"data": name, **self.counts, **+self._reader.counts, "read": read}

    def trees_summary(self) -> DataSummary:
        """What the last pass over `trees` read. It logs what was left out."""
        no_tree, too_long, arcs = (self.skipped[key] for key in ("no_tree", "too_long", "arcs"))
        if no_tree + too_long == self.counts["sentences"]:
            fault = "are all too long for the model" if too_long else "have no arcs"
            raise MissingData(
                f"The sentences of {self.name} {fault}.", "Name a CoNLL-U file with --data."
            )
        if no_tree or too_long:
            message = "Left out %d sentences with no tree, and %d too long for the model."
            log.info(message, no_tree, too_long)
        if arcs:
            log.info("Left out %d arcs, because one of their words has no piece.", arcs)
        return self.summary() | {
            "sentences_without_tree": no_tree,
            "sentences_too_long": too_long,
            "arcs_without_pieces": arcs,
        }

    def _report(self) -> None:
        if self.counts["sentences"] and not self._has_reported:
            self._has_reported = True
            self._reader.report(log)
            self._reader.reading.warn_of_unknown_words(log)
            self._model.tokenizer.warn_if_not_composing(self._reader.reading.first_decomposed)

    def _of_sources(self) -> Iterator[tuple[str, Sentence]]:
        reordering = self._model.reordering
        for source in self._sources:
            for sentence in self._reader.read(source):
                moved = reordering.apply(sentence, _letters(sentence)) if reordering else sentence
                yield str(source), moved

    def _of_dataset(self, dataset: Dataset) -> Iterator[tuple[str, Sentence]]:
        part, sources = getattr(dataset, self._part), dataset.manifest["sources"]
        self._reader.reading.add_format(f"a dataset's {part.name} part")
        wanted = self._model.reordering
        stored = Reordering.of(dataset.manifest.get("derivations", ()))
        if wanted and stored and wanted != stored:
            raise UserError(
                f"{self._model.name} knows the word order {wanted}, and {dataset.path} has "
                f"{stored}, which is not comparable. Name the original dataset."
            )
        count = min(len(part), self._limit or len(part))
        for number in range(count):
            index = number * len(part) // count
            source = sources[part.columns["sentence_source"][index]]["name"]
            sentence = part.corrected(index)
            if wanted and not stored:
                sentence = wanted.apply(sentence, part.place(index))
            self._reader.reading.add_sentence(source, sentence)
            yield source, sentence


def read_sentences(
    model: ModelLike,
    data: TextData | None = None,
    *,
    limit: int | None = None,
    encoding: str = "utf-8",
) -> list[str]:
    """The sentences that the shipped probes would read, for a probe of your own.

    Args:
        model: A run, `RUN/checkpoints/STEP`, or a Hugging Face name or folder.
        data: Files or a dataset; by default the run's held-out sentences.
        limit: How many sentences to read; by default all.
        encoding: The encoding of the input files.
    """
    text = Text(load_model(model), data, limit, encoding)
    return [stripped(sentence).text for _, sentence in text.sentences()]


def _dataset_named(data: TextData) -> Dataset | None:
    names = named_paths(data)
    if runs := list(filter(find_run, names)):
        raise UserError(f"{runs[0]} is a run, where text or a dataset should be named.")
    if not any(map(is_dataset, names)):
        return None
    if len(names) > 1:
        raise UserError("A prepared dataset cannot be mixed with other paths. Name it alone.")
    return Dataset(names[0])


def content_hash(data: TextData, encoding: str) -> str:
    """Identifies the contents of files, a dataset, TFDS records or text in memory, not a path."""
    if dataset := _dataset_named(data):
        # The fingerprint is of the columns, which number the tags and relations.
        manifest = dataset.manifest
        fingerprints = manifest["fingerprint"], manifest["tokenizer_fingerprint"]
        facts = [*fingerprints, manifest["tags"], manifest["relations"]]
        return hashlib.sha256(json.dumps(facts).encode()).hexdigest()
    return hash_of_sources(text_sources(data), encoding)


def knows_its_counts(model: Model) -> bool:
    """A run that started from a pretrained model has counted only a part of what it saw."""
    return model.run is not None and not model.run.config.model.pretrained


def counts_source(counts: TextData | None, model: Model | None = None) -> dict[str, str]:
    if counts is None or not is_named(counts):
        if model and model.run and model.run.other_datasets:
            return {"counts": "the run's main dataset, without the others that it read"}
        return {"counts": "the run's training text"}
    return {"counts": " ".join(named_paths(counts)) or str(text_sources(counts)[0])}


def token_counts(model: Model, counts: TextData | None, encoding: str = "utf-8") -> np.ndarray:
    """[V] occurrences in some text, in a dataset's training part, or in that of the run."""
    size = model.architecture.vocab_size
    if counts is None or not is_named(counts):
        if model.run is None or not knows_its_counts(model):
            raise MissingData(
                f"The text that {model.name} was first trained on is unknown.",
                "Name a corpus to count tokens in with --counts.",
            )
        return np.pad(model.run.token_counts, (0, size - len(model.run.token_counts)))
    dataset = _dataset_named(counts)
    if dataset and dataset.tokenizer.fingerprint == model.tokenizer.fingerprint:
        return np.pad(dataset.token_counts, (0, size - len(dataset.token_counts)))
    text = Text(model, counts, None, encoding, part="train")
    total = np.zeros(size, np.int64)
    for chunk in chunks(text.sentences(), 8 * _ENCODED_AT_ONCE):
        encodings = model.tokenizer.encode([sentence.text.strip() for _, sentence in chunk])
        ids = np.fromiter(itertools.chain.from_iterable(e.ids for e in encodings), np.int64)
        total += np.bincount(ids, minlength=size)
    if not total.any():
        raise UserError(f"{text.name} has no tokens to count.")
    return total


def frequency_bins(counts: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """[V] each token's bin, and the bins' names: 0, 1-9, 10-99, ..."""
    edges = 10 ** np.arange(len(str(int(counts.max()))))
    names = ["0", *(f"{edge:,}-{10 * edge - 1:,}" for edge in edges.tolist())]
    return np.searchsorted(edges, counts, side="right"), names
