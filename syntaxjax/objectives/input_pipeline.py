"""The input pipeline of masked and causal models: from a dataset on disk to the batch of a step.

Sentences are packed into rows once. A step takes each dataset's rows in its epoch's order, adds
the annotation that the losses read, and has the objective choose what is predicted.
"""

import collections
import dataclasses
import functools
import logging
import math
import zlib
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from syntaxjax.config.keys import Config
from syntaxjax.corpus.packing.false_syntax import FalseLabels
from syntaxjax.corpus.packing.rows import NO_ROW, Frame, PackedRows, PackingSummary, WordLabels
from syntaxjax.corpus.sentence import NO_BRACKETS
from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer
from syntaxjax.errors import UserError
from syntaxjax.models.batch import HostBatch
from syntaxjax.objectives.mixture import MAIN, Mixture
from syntaxjax.training.data import (
    HELD_OUT_STREAM,
    NOISE_STREAM,
    EpochOrder,
    LocalRows,
    budgeted_steps,
)

log = logging.getLogger(__name__)

#: (rows, tokenizer, random) -> the arrays that an objective adds or replaces.
Labeller = Callable[[HostBatch, Tokenizer, np.random.Generator], Mapping[str, np.ndarray]]


@dataclasses.dataclass(kw_only=True)
class InputPipeline:
    config: Config
    mixture: Mixture
    tokenizer: Tokenizer  # the model's
    labelled: Labeller
    ends_text: bool  # whether an end token follows each example
    annotation: set[str]  # what the losses read of the words

    def __post_init__(self) -> None:
        tokenizer = self.tokenizer
        self.microbatches = self.config.train.accumulate
        before, after = (
            tokenizer.own_frame if self.ends_text else ([tokenizer.special("start")], [])
        )
        end = tokenizer.special("end") if tokenizer.has("end") else -1
        self._specials = len(before) + len(after)
        self._frame = Frame(before, after, end, tokenizer.padding_id)

        reads_labels = bool(self.annotation - {"heads"})  # packed rows have their heads
        self._by_dataset = [
            _DatasetRows(self.config, self.mixture, number, self._specials, reads_labels)
            for number in range(len(self.mixture.datasets))
        ]
        self.rows, self.epochs = self._by_dataset[MAIN].rows, self._by_dataset[MAIN].epochs
        self.steps = budgeted_steps(self.config.train, self.progress)

    @property
    def packing(self) -> PackingSummary:
        """The main dataset's, with the longest segment of any."""
        longest = max(source.rows.summary["longest_segment"] for source in self._by_dataset)
        return self.rows.summary | {"longest_segment": longest}

    def batch(self, step: int, local_rows: LocalRows | None = None) -> HostBatch:
        size = self.config.data.batch_size
        is_local = local_rows(size) if local_rows else np.ones(size, bool)
        starts, ends = self.mixture.rows_before(step), self.mixture.rows_before(step + 1)
        parts = []
        for source, start, end in zip(self._by_dataset, starts, ends, strict=True):
            is_wanted, is_local = is_local[: end - start], is_local[end - start :]
            if end > start:
                parts.append(source.build(start, is_wanted, self._frame))
        rows = _joined(parts)
        # Noise is drawn for empty rows too, so a row's does not depend on which host reads it.
        random = np.random.default_rng([self.config.seed, NOISE_STREAM, step])
        return self._with_labels(rows, random, progress=min(1, step / max(1, self.steps - 1)))

    def _with_labels(
        self, rows: HostBatch, random: np.random.Generator, progress: float
    ) -> HostBatch:
        labels = self.labelled(rows | {"progress": np.array(progress)}, self.tokenizer, random)
        batch = {**rows, **labels}
        del batch["next_tokens"], batch["is_text"], batch["sources"]
        return batch

    def unchanged_shares(self) -> dict[str, float]:
        """Under false syntax, the share of each kind of annotation that is true all the same.

        Each dataset that has the annotation counts by the rows that the run takes from it.
        """
        means, totals = collections.defaultdict[str, float](float), collections.Counter[str]()
        for source, rows in self._rows_read(self.steps):
            for kind, share in source.unchanged_shares().items():
                totals[kind] += rows
                means[kind] += (share - means[kind]) * (rows / totals[kind])
        return dict(means)

    def _rows_read(self, step: int) -> list[tuple["_DatasetRows", int]]:
        """The datasets that the first `step` updates read, each with its number of rows."""
        counts = zip(self._by_dataset, self.mixture.rows_before(step), strict=True)
        return [(source, rows) for source, rows in counts if rows]

    def progress(self, step: int) -> dict[str, float]:
        """Tokens and words are of all datasets. `epochs` are the main one's, `epochs_N` others'."""
        progress: dict[str, float] = {"tokens_seen": 0, "words_seen": 0}
        for number, rows in enumerate(self.mixture.rows_before(step)):
            counts = self.mixture.datasets[number].train.counts
            tokens = self._by_dataset[number].epochs.tokens_in(rows)
            epochs = tokens / counts["tokens"]
            progress["tokens_seen"] += tokens
            progress["words_seen"] += round(epochs * counts["whitespace_words"])
            progress["epochs" if number == MAIN else f"epochs_{number}"] = epochs

        read = self._rows_read(step) or [(self._by_dataset[MAIN], 0)]
        past_short = [source for source, rows in read if not source.epochs.are_short(rows)]
        if len(past_short) < len(read):
            lengths = [source.rows.summary["longest_segment"] for source in past_short]
            progress["length_limit"] = max([self.config.data.short_length, *lengths])
        return progress

    @functools.cached_property
    def _held_out_rows(self) -> PackedRows:
        """At the short epochs' length throughout, or the loss would drop where those end."""
        data, dev = self.config.data, self.mixture.main.dev
        longest = data.short_length if data.short_epochs else 0
        return PackedRows(dev, data.sequence_length, data.context, self._specials, longest)

    def held_out_batches(self) -> Iterator[HostBatch]:
        """About `eval.tokens` of held-out text, the same for every seed and batch size."""
        data, rows = self.config.data, self._held_out_rows
        order = np.random.default_rng([0, HELD_OUT_STREAM]).permutation(len(rows))
        chosen = order[: math.ceil(self.config.eval.tokens / data.sequence_length) or None]
        size = data.batch_size // self.microbatches
        chosen = np.pad(chosen, (0, -len(chosen) % size), constant_values=NO_ROW)

        def labelled_row(row: int) -> HostBatch:
            random = np.random.default_rng([0, HELD_OUT_STREAM, row - NO_ROW])
            return self._with_labels(rows.build(np.array([row]), self._frame), random, progress=1)

        for numbers in chosen.reshape(-1, size):
            yield _joined([labelled_row(row) for row in numbers])


class _DatasetRows:
    """One dataset's endless rows, with the annotation that the losses read."""

    def __init__(
        self, config: Config, mixture: Mixture, number: int, specials: int, reads_labels: bool
    ) -> None:
        self._dataset = dataset = mixture.datasets[number]
        data, train, left_out = config.data, dataset.train, mixture.left_out[number]
        self.rows = PackedRows(train, data.sequence_length, data.context, specials, 0, left_out)
        if not len(self.rows):
            besides = f", but for held-out text of {mixture.main.path}" if left_out else ""
            raise UserError(f"{dataset.path} has no tokens to train on{besides}.")
        # The main dataset keeps the order that it has alone. Another, which may hold the same
        # sentences reordered, gets an order of its own.
        offset = 0 if number == MAIN else zlib.crc32(train.fingerprint.encode()) << 32
        self.epochs = Epochs(self.rows, data.short_epochs, data.short_length, config.seed + offset)
        if len(mixture.datasets) > 1:
            log.info("In %s:", dataset.path)
        self._log_packing(self.rows)
        if self.epochs.short_rows:
            log.info("In the first %d epochs:", data.short_epochs)
            self._log_packing(self.epochs.short_rows)

        self._reads_labels = reads_labels
        self._has_brackets = bool(mixture.main.train.counts["sentences_with_brackets"])
        self._word_labels: WordLabels | None = None
        if data.false_syntax != "none":
            self._word_labels = FalseLabels(
                train, dataset.tokenizer, data.false_syntax, config.seed
            )
        elif reads_labels:
            self._word_labels = WordLabels(train, dataset.tokenizer)
        self._numbers_in_run = {
            "tags": mixture.label_numbers(dataset, "word_tag"),
            "relations": mixture.label_numbers(dataset, "word_relation"),
        }

    def build(self, start: int, is_wanted: np.ndarray, frame: Frame) -> HostBatch:
        """As `Epochs.build`. Every dataset gives the arrays that the main one does."""
        rows = self.epochs.build(start, is_wanted, frame)
        if not self._word_labels:
            return rows
        labels = self._word_labels.of(rows)
        for name, numbers in self._numbers_in_run.items():
            labels[name] = numbers[labels[name]]
        if not self._has_brackets:
            labels.pop("shared_brackets", None)
        elif "shared_brackets" not in labels:
            labels["shared_brackets"] = np.full_like(labels["tags"], NO_BRACKETS)
        # A control's batch has the arrays of its arm's, so that the two share a program.
        return rows | {name: labels[name] for name in labels if self._reads_labels or name in rows}

    def unchanged_shares(self) -> dict[str, float]:
        if not isinstance(self._word_labels, FalseLabels):
            return {}
        return self._word_labels.unchanged_shares(self._dataset.pos_counts)

    def _log_packing(self, rows: PackedRows) -> None:
        summary, counts = rows.summary, self._dataset.train.counts
        log.info("Packed rows have %.1f%% padding.", 100 * summary["padding"])
        if summary["sentences_split"]:
            loss = f", which loses {summary['arcs_lost']} of {counts['arcs']} arcs"
            log.info(
                f"{summary['sentences_split']} of {counts['sentences']} sentences are longer than "
                f"a row and were split{loss if counts['arcs'] else ''}."
            )


class Epochs:
    """An endless sequence of rows. Each epoch has every token of the text once.

    In the first `short_epochs`, no example is longer than `short_length`. Rows keep their shape.
    """

    def __init__(self, rows: PackedRows, short_epochs: int, short_length: int, seed: int) -> None:
        self._rows, self._order = rows, EpochOrder(len(rows), seed)
        self._short_epochs, self._short_count = short_epochs, 0
        self.short_rows = rows.with_longest(short_length) if short_epochs else None
        if self.short_rows:
            self._short_order = EpochOrder(len(self.short_rows), seed)
            self._short_count = short_epochs * len(self.short_rows)

    def build(self, start: int, is_wanted: np.ndarray, frame: Frame) -> HostBatch:
        """`PackedRows.build` of the rows from number `start` on. An unwanted one is left empty."""
        short = min(len(is_wanted), max(0, self._short_count - start))
        parts = []
        if self.short_rows and short:
            chosen = np.where(is_wanted[:short], self._short_order.take(start, short), NO_ROW)
            parts.append(self.short_rows.build(chosen, frame))
        if long := len(is_wanted) - short:
            chosen = self._order.take(self._among_long(start + short), long)
            parts.append(self._rows.build(np.where(is_wanted[short:], chosen, NO_ROW), frame))
        return _joined(parts)

    def are_short(self, count: int) -> bool:
        """Whether the first `count` rows are all of the short epochs."""
        return self._short_count > 0 and count <= self._short_count

    def tokens_in(self, count: int) -> int:
        """The text tokens in the first `count` rows."""
        if self.short_rows and count < self._short_count:
            rows, order = self.short_rows, self._short_order
        else:
            rows, order, count = self._rows, self._order, self._among_long(count)
        epoch, begun = divmod(count, len(rows))
        tokens = rows.text_tokens
        return int(epoch * tokens.sum() + tokens[order.permutation(epoch)[:begun]].sum())

    def _among_long(self, number: int) -> int:
        """The number that a row would have if no epoch were short."""
        return number - self._short_count + self._short_epochs * len(self._rows)


def _joined(batches: list[HostBatch]) -> HostBatch:
    if len(batches) == 1:
        return batches[0]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
