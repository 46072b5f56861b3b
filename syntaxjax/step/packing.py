"""Source-target examples, packed into rows."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer
from syntaxjax.eval_data.source_target import SourceTarget
from syntaxjax.models.batch import HostBatch

ALIGNMENT = 8
_MICROBATCHES_IN_USE = 3  # so about a sixth of the rows that are run are empty


class Example(NamedTuple):
    """The encoder reads the prefix, then the source. Source and target have the end token."""

    source: Sequence[int]
    target: Sequence[int]
    prefix: Sequence[int] = ()  # rows of the model's prefix table

    @property
    def input_length(self) -> int:
        return len(self.prefix) + len(self.source)

    def encoder_row(self) -> dict[str, list[int]]:
        return {
            "tokens": [*[0] * len(self.prefix), *self.source],
            "prefix": [*self.prefix, *[-1] * len(self.source)],
        }


def pair_example(tokenizer: Tokenizer, pair: SourceTarget, prefix_length: int) -> Example:
    source, target = tokenizer.encode([pair.source, pair.target])
    end = tokenizer.special("end")
    return Example([*source.ids, end], [*target.ids, end], range(prefix_length))


def lengths_of(examples: Sequence[Example]) -> np.ndarray:
    """[examples, 2] the positions that each takes in the encoder and in the decoder."""
    return np.array([(e.input_length, len(e.target)) for e in examples], int).reshape(-1, 2)


def round_up(number: float, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple


def _longest_first(examples: Sequence[Example]) -> list[int]:
    return np.argsort(-lengths_of(examples).sum(axis=1), stable=True).tolist()


@dataclasses.dataclass(frozen=True)
class BatchLayout:
    """A batch's shape. It has a row for every example, so any batch fits.

    Packing fills the first rows only, and the train step skips microbatches that stay empty. So the
    number of examples is exact, one program serves all batches, and padding costs little.
    """

    microbatches: int
    rows_per_microbatch: int
    source_length: int
    target_length: int

    @classmethod
    def fitted(
        cls,
        sample: Sequence[Example],
        batch_size: int,
        devices: int = 1,
        accumulate: int = 1,
        longest: tuple[int, int] = (0, 0),
    ) -> "BatchLayout":
        """Rows that hold the longest example, and in which sources and targets fill up together."""
        lengths = lengths_of(sample)
        most, mean = np.maximum(lengths.max(axis=0), longest), lengths.mean(axis=0)
        per_row = np.max(most / mean)
        exact = np.round(per_row * mean).astype(int).tolist()
        source, target = (round_up(n, ALIGNMENT) if per_row > 1 else n for n in exact)
        microbatches = max(accumulate, per_row * _MICROBATCHES_IN_USE if per_row > 1 else 1)
        rows = round_up(batch_size / microbatches, devices)
        return cls(math.ceil(batch_size / rows), rows, source, target)

    def rows_of(self, examples: Sequence[Example]) -> list[int]:
        """Each example's row: the first that has room for it."""
        room = [(self.source_length, self.target_length)] * len(examples)
        rows = [0] * len(examples)
        for index in _longest_first(examples):
            inputs, outputs = examples[index].input_length, len(examples[index].target)
            row = next(n for n, free in enumerate(room) if inputs <= free[0] and outputs <= free[1])
            rows[index], room[row] = row, (room[row][0] - inputs, room[row][1] - outputs)
        return rows

    def pack(self, examples: Sequence[Example], start_id: int) -> HostBatch:
        """`example_ids` says which example a label is of."""
        rows = self.microbatches * self.rows_per_microbatch
        sources = {"tokens": 0, "segments": 0, "prefix": -1}
        targets = {"target_tokens": 0, "target_segments": 0, "labels": -1, "example_ids": -1}
        batch = {
            name: np.full((rows, length), fill, np.int32)
            for fills, length in ((sources, self.source_length), (targets, self.target_length))
            for name, fill in fills.items()
        }

        used, row_of = [(0, 0, 0)] * rows, self.rows_of(examples)
        for index in _longest_first(examples):
            example, row = examples[index], row_of[index]
            inputs, outputs = example.input_length, len(example.target)
            left, right, count = used[row]
            used[row] = left + inputs, right + outputs, count + 1
            source, target = np.s_[row, left : left + inputs], np.s_[row, right : right + outputs]
            for name, values in example.encoder_row().items():
                batch[name][source] = values
            batch["segments"][source] = batch["target_segments"][target] = count + 1
            batch["target_tokens"][target] = start_id, *example.target[:-1]
            batch["labels"][target], batch["example_ids"][target] = example.target, index
        return batch

    def held_out_batches(self, examples: Sequence[Example], start_id: int) -> list[HostBatch]:
        """Any number of examples, as batches of `rows_per_microbatch` rows. For evaluation."""
        size, batches = self.microbatches * self.rows_per_microbatch, []
        for first in range(0, len(examples), size):
            batch = self.pack(examples[first : first + size], start_id)
            batch["example_ids"] += first * (batch["example_ids"] >= 0)
            for row in range(0, size, self.rows_per_microbatch):
                if batch["segments"][row].any():
                    batches.append(
                        {k: v[row : row + self.rows_per_microbatch] for k, v in batch.items()}
                    )
        return batches
