"""What the trainer needs from an input pipeline, the order of the data, and budgets of data."""

import bisect
import functools
from collections.abc import Callable, Mapping
from typing import Protocol

import numpy as np

from syntaxjax.config.keys import TrainKeys
from syntaxjax.errors import UserError
from syntaxjax.models.batch import HostBatch

# The second word of a NumPy seed, which keeps the uses of one run's seed independent.
ORDER_STREAM, NOISE_STREAM, HELD_OUT_STREAM = range(3)
_MOST_STEPS = 1 << 31

#: A batch's number of rows -> [rows], true for those that this host's devices get.
LocalRows = Callable[[int], np.ndarray]
#: Steps -> how much data they have seen, such as `words_seen` and `epochs`.
Progress = Callable[[int], Mapping[str, float]]


class Pipeline(Protocol):
    """Batches follow from the seed and the step alone, so there is no iterator state to save.

    Steps count finished updates, so the first batch is that of step 0.
    """

    @property
    def microbatches(self) -> int:
        """Into how many a batch is split, to be run one after another."""

    def batch(self, step: int, local_rows: LocalRows | None = None) -> HostBatch:
        """Other hosts' rows may be left empty."""

    def progress(self, step: int) -> dict[str, float]:
        """How much data the first `step` updates have seen."""


def batches_of_call(
    pipeline: Pipeline, steps: range, updates: int, local_rows: LocalRows | None = None
) -> HostBatch:
    """[updates x microbatches, rows, ...]. Past `steps`, the last batch only fills the shape."""
    batches = [pipeline.batch(step, local_rows) for step in steps]
    batches += batches[-1:] * (updates - len(steps))
    count = updates * pipeline.microbatches
    return {
        name: np.stack([batch[name] for batch in batches]).reshape(count, -1, *rows.shape[1:])
        for name, rows in batches[0].items()
    }


class EpochOrder:
    """An endless sequence of items in which every epoch is a new permutation."""

    def __init__(self, items: int, seed: int) -> None:
        self._items, self._seed = items, seed
        self.permutation = functools.lru_cache(maxsize=2)(
            lambda epoch: np.random.default_rng([seed, ORDER_STREAM, epoch]).permutation(items)
        )

    def __reduce__(self) -> tuple[type["EpochOrder"], tuple[int, int]]:
        """A cache cannot be pickled."""
        return EpochOrder, (self._items, self._seed)

    def take(self, start: int, count: int) -> np.ndarray:
        epochs, offsets = np.divmod(np.arange(start, start + count), self._items)
        return np.concatenate(
            [self.permutation(int(epoch))[offsets[epochs == epoch]] for epoch in np.unique(epochs)]
        )


def last_step_within(progress: Progress, unit: str, amount: float) -> int:
    """The most steps that see no more than `amount` of `words_seen` or `epochs`."""

    def is_past(step: int) -> bool:
        return progress(step)[unit] > amount

    beyond = 1
    while not is_past(beyond):
        beyond *= 2
        if beyond >= _MOST_STEPS:
            raise UserError(f"A budget of {amount:,} is more than {_MOST_STEPS // 2:,} steps.")
    return bisect.bisect_left(range(beyond), True, lo=beyond // 2, key=is_past) - 1


def budgeted_steps(train: TrainKeys, progress: Progress) -> int:
    """The most that stay within `train.words` and `train.epochs`; `train.steps` without either."""
    budgets = {"words_seen": train.words, "epochs": train.epochs}
    allowed = [last_step_within(progress, unit, n) for unit, n in budgets.items() if n]
    if 0 in allowed:
        raise UserError("One batch is more than train.words or train.epochs allows. Raise that.")
    return min(allowed, default=train.steps)
