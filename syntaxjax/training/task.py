"""What the trainer needs from whatever it trains."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax.typing import ArrayLike

from syntaxjax.layers.transformer import Params

#: Arrays whose first axis is rows. `segments` is 0 at padding.
Batch = Mapping[str, Any]
#: A batch's number of rows -> [rows], true for those that this host's devices get.
OwnRows = Callable[[int], np.ndarray]


class LossTerm(NamedTuple):
    """Adds weight * total / divisor to the loss, and logs total / divisor.

    Both are summed over all devices and accumulated parts before the division, so the result
    does not depend on how a batch is split. A divisor of 0 gives 0.
    """

    total: ArrayLike
    divisor: ArrayLike | None  # must depend on the batch alone; None leaves the total undivided
    weight: ArrayLike | None = 1.0  # None logs the term without training on it


class Task(Protocol):
    """Steps count finished updates, so the first batch is that of step 0."""

    def initial_params(self, key: jax.Array) -> Params: ...

    def batch(self, step: int, own_rows: OwnRows | None = None) -> dict[str, np.ndarray]:
        """A function of the seed and the step alone. Other hosts' rows may be left empty."""

    def stage(self, step: int) -> Hashable:
        """What selects the program to compile."""

    def loss_terms(
        self, params: Params, batch: Batch, step: jax.Array, key: jax.Array | None, stage: Any
    ) -> dict[str, LossTerm]:
        """`key` seeds dropout, and is None in evaluation."""

    def scheduled_values(self, step: jax.Array, stage: Any) -> dict[str, jax.Array]:
        """Settings that vary with the step, for the log."""

    def progress(self, step: int) -> dict[str, float]:
        """How much data the first `step` updates have seen."""
