"""The layout of a T5's batches on accelerators: few, full rows that share the work evenly.

Shape letters: N batches, E examples in each. A last axis of 2 is the source and the target.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from syntaxjax.step.examples import ExampleSource
from syntaxjax.step.packing import ALIGNMENT, BatchLayout, Example, lengths_of, round_up

_SIMULATED_EXAMPLES, _FEWEST_BATCHES = 20_000, 20
_ENOUGH_FILL = 0.78  # of the target positions. Past it, the cost of long rows matters more.
_SHARES_THAT_FIT = (0.8, 0.85, 0.9, 0.93, 0.96, 0.98, 1.0)  # of batches, into the usual passes
_SHORTEST_ALIGNED = 64  # rounding up a shorter row would waste much of it
_ATTENTION_DOUBLES_AT = 2000  # positions in a row at which it costs about as much as all else


@dataclasses.dataclass(frozen=True)
class EvenLayout(BatchLayout):
    """Examples are dealt over the rows of as few microbatches as hold them, usually one.

    The other microbatches stay empty, and are skipped. They are there for an unusually long batch.
    """

    devices: int
    accumulate: int  # the fewest microbatches that are filled

    @classmethod
    def of(cls, source: ExampleSource, devices: int, accumulate: int = 1) -> "EvenLayout":
        """The shape that wastes least on batches drawn from `source.sample`."""
        best = max(_candidates(source, devices, accumulate), key=_Candidate.merit)
        microbatches = max(accumulate, math.ceil(source.batch_size / best.rows))
        source_length, target_length = best.lengths
        return cls(microbatches, best.rows, source_length, target_length, devices, accumulate)

    def rows_of(self, examples: Sequence[Example]) -> list[int]:
        lengths, size = lengths_of(examples)[None], self.rows_per_microbatch
        for passes in range(self.accumulate, self.microbatches + 1):
            rows, longest = _deal(lengths, passes * size)
            if np.all(longest <= (self.source_length, self.target_length)):
                # Neighbouring rows are about equally full, so they go to different devices.
                places = np.arange(passes * size).reshape(passes, self.devices, -1)
                return places.transpose(2, 0, 1).ravel()[rows[0]].tolist()
        raise ValueError("An example is longer than a row.")


def _deal(lengths_NE2: np.ndarray, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The longest example first, each into the row that it leaves shortest.

    Returns each example's row [N, E], and the lengths that the rows then need [N, 2].
    """
    totals = np.maximum(lengths_NE2.sum(axis=1, keepdims=True), 1)
    shares = lengths_NE2 / totals  # which makes sources and targets comparable
    batches = np.arange(len(shares))
    sources, targets = filled = np.zeros((2, len(shares), rows))
    row_of = np.zeros(shares.shape[:2], int)
    for examples in np.argsort(-shares.sum(axis=2), axis=1, stable=True).T:
        added = shares[batches, examples]
        emptiest = np.maximum(sources + added[:, :1], targets + added[:, 1:]).argmin(axis=1)
        filled[:, batches, emptiest] += added.T
        row_of[batches, examples] = emptiest
    return row_of, np.rint(filled.max(axis=2).T * totals[:, 0]).astype(int)


class _Candidate(NamedTuple):
    rows: int
    lengths: list[int]
    fill: float  # the share of the target positions that are run which hold a token
    cost: float

    def merit(self) -> tuple[float, float]:
        return min(self.fill, _ENOUGH_FILL), -self.cost


def _candidates(source: ExampleSource, devices: int, accumulate: int) -> list[_Candidate]:
    """Shapes that hold most batches in `accumulate` passes."""
    sample, random = lengths_of(source.sample), np.random.default_rng(0)
    shape = max(_FEWEST_BATCHES, _SIMULATED_EXAMPLES // source.batch_size), source.batch_size
    batches = random.choice(sample, shape) * (random.random((*shape, 1)) < source.kept_share)
    shortest = np.maximum(sample.max(axis=0), source.longest)  # a row must hold any one example
    tokens = batches.sum(axis=1).mean(axis=0)
    needed = functools.cache(lambda rows: _deal(batches, rows)[1])

    def candidate(rows: int, share_that_fits: float) -> _Candidate:
        exact = np.maximum(np.quantile(needed(rows * accumulate), share_that_fits, 0), shortest)
        lengths = [round_up(n, ALIGNMENT if n >= _SHORTEST_ALIGNED else 1) for n in exact]
        mean_passes, is_left = float(accumulate), np.ones(len(batches), bool)
        for count in itertools.count(accumulate):
            is_left &= np.any(needed(rows * count) > lengths, axis=1)
            if not is_left.any():
                break
            mean_passes += is_left.mean()
        cost = mean_passes * rows * sum(lengths) * (1 + sum(lengths) / _ATTENTION_DOUBLES_AT)
        return _Candidate(rows, lengths, tokens[1] / (mean_passes * rows * lengths[1]), cost)

    full_rows = np.min(tokens / shortest) / accumulate  # a mean pass fills so many of the shortest
    unit = devices * (4 if full_rows > 16 * devices else 1)  # many rows may be split to save memory
    sizes = {round_up(factor * full_rows, unit) for factor in (0.5, 0.65, 0.8, 1, 1.25)}
    return [candidate(rows, share) for rows in sorted(sizes) for share in _SHARES_THAT_FIT]
