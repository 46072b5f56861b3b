"""The order of the data, as a function of the seed and the position."""

import functools

import numpy as np

# The second word of a NumPy seed, which keeps the uses of one run's seed independent.
ORDER_STREAM, NOISE_STREAM, HELD_OUT_STREAM = range(3)


class EpochOrder:
    """An endless sequence of items in which every epoch is a new permutation."""

    def __init__(self, items: int, seed: int) -> None:
        self._items = items
        self.permutation = functools.lru_cache(maxsize=2)(
            lambda epoch: np.random.default_rng([seed, ORDER_STREAM, epoch]).permutation(items)
        )

    def take(self, start: int, count: int) -> np.ndarray:
        epochs, offsets = np.divmod(np.arange(start, start + count), self._items)
        return np.concatenate(
            [self.permutation(int(epoch))[offsets[epochs == epoch]] for epoch in np.unique(epochs)]
        )
