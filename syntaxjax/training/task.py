"""What the trainer needs from whatever it trains."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from syntaxjax.losses.base import LossTerm
from syntaxjax.models.architecture import Params
from syntaxjax.models.axes import WeightAxes
from syntaxjax.models.batch import Batch

#: A batch's number of rows -> [rows], true for those that this host's devices get.
OwnRows = Callable[[int], np.ndarray]
#: For each loss that is on at a step, its numbers by name, such as its weight.
Scheduled = Mapping[str, Mapping[str, Any]]


class Task(Protocol):
    """Steps count finished updates, so the first batch is that of step 0."""

    def initial_params(self, key: jax.Array) -> Params: ...

    def weight_axes(self) -> WeightAxes: ...

    def batch(self, step: int, own_rows: OwnRows | None = None) -> dict[str, np.ndarray]:
        """A function of the seed and the step alone. Other hosts' rows may be left empty."""

    def loss_terms(
        self,
        params: Params,
        batch: Batch,
        step: jax.Array,
        key: jax.Array | None,
        scheduled: Scheduled,
    ) -> dict[str, LossTerm]:
        """`key` seeds dropout, and is None in evaluation."""

    def progress(self, step: int) -> dict[str, float]:
        """How much data the first `step` updates have seen."""


class Turn(NamedTuple):
    """A task that gets one update in each step."""

    task: Task
    accumulate: int = 1  # parts of its batch, which are run one after another
