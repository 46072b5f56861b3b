"""The input pipeline of masked and causal models: from a dataset on disk to the batch of a step.

Sentences are packed into rows once. A step takes its rows in the epoch's order, adds the
annotation that the losses read, and has the objective choose what is predicted.
"""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from syntaxjax.config.keys import Config
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.corpus.packing.false_syntax import FalseLabels
from syntaxjax.corpus.packing.rows import NO_ROW, Frame, PackedRows, WordLabels
from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer
from syntaxjax.errors import UserError
from syntaxjax.models.batch import HostBatch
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
    dataset: Dataset
    tokenizer: Tokenizer  # the model's
    labelled: Labeller
    ends_text: bool  # whether an end token follows each example
    annotation: set[str]  # what the losses read of the words

    def __post_init__(self) -> None:
        data, train, tokenizer = self.config.data, self.dataset.train, self.tokenizer
        if not train.counts["tokens"]:
            raise UserError(f"{self.dataset.path} has no tokens to train on.")
        self.microbatches = self.config.train.accumulate
        before, after = (
            tokenizer.own_frame if self.ends_text else ([tokenizer.special("start")], [])
        )
        end = tokenizer.special("end") if tokenizer.has("end") else -1
        self._specials = len(before) + len(after)
        self._frame = Frame(before, after, end, tokenizer.padding_id)

        self.rows = PackedRows(train, data.sequence_length, data.context, self._specials)
        self.epochs = Epochs(self.rows, data.short_epochs, data.short_length, self.config.seed)
        self._log_packing(self.rows)
        if self.epochs.short_rows:
            log.info("In the first %d epochs:", self.config.data.short_epochs)
            self._log_packing(self.epochs.short_rows)
        self.steps = budgeted_steps(self.config.train, self.progress)

        self._reads_labels = bool(self.annotation - {"heads"})  # packed rows have their heads
        self._word_labels: WordLabels | None = None
        if data.false_syntax != "none":
            seed = self.config.seed
            self._word_labels = FalseLabels(train, self.dataset.tokenizer, data.false_syntax, seed)
        elif self._reads_labels:
            self._word_labels = WordLabels(train, self.dataset.tokenizer)

    def batch(self, step: int, local_rows: LocalRows | None = None) -> HostBatch:
        size = self.config.data.batch_size
        is_local = local_rows(size) if local_rows else np.ones(size, bool)
        rows = self.epochs.build(step * size, is_local, self._frame)
        if self._word_labels:
            labels = self._word_labels.of(rows)
            # A control's batch has the arrays of its arm's, so that the two share a program.
            rows |= {name: labels[name] for name in labels if self._reads_labels or name in rows}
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
        """Under false syntax, the share of each kind of annotation that is true all the same."""
        if not isinstance(self._word_labels, FalseLabels):
            return {}
        return self._word_labels.unchanged_shares(self.dataset.pos_counts)

    def progress(self, step: int) -> dict[str, float]:
        counts, rows = self.dataset.train.counts, step * self.config.data.batch_size
        tokens = self.epochs.tokens_in(rows)
        epochs = tokens / counts["tokens"]
        words = round(epochs * counts["whitespace_words"])
        progress = {"tokens_seen": tokens, "words_seen": words, "epochs": epochs}
        if self.epochs.are_short(rows):
            progress["length_limit"] = self.config.data.short_length
        return progress

    @functools.cached_property
    def _held_out_rows(self) -> PackedRows:
        """At the short epochs' length throughout, or the loss would drop where those end."""
        data, dev = self.config.data, self.dataset.dev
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

    def _log_packing(self, rows: PackedRows) -> None:
        summary, counts = rows.summary, self.dataset.train.counts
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
