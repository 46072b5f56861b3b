"""The `extra_loss` of `train`: a plain function as a loss."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from syntaxjax.losses.base import Loss, LossInputs, LossTerm, Reads
from syntaxjax.models.architecture import Params
from syntaxjax.models.batch import Batch

#: (params, batch, outputs, step) -> further terms of the loss.
ExtraLoss = Callable[[Params, Batch, Any, jax.Array], Mapping[str, LossTerm]]


class FunctionLoss(Loss):
    name = "extra_loss"

    def __init__(self, function: ExtraLoss) -> None:
        self.function = function

    def describe(self) -> str:
        name = getattr(self.function, "__name__", "unnamed")
        return f"A further loss of the user's own, {name}."

    def reads(self) -> Reads:
        return Reads(final=True)

    def terms(self, params: Params, seen: LossInputs) -> Mapping[str, LossTerm]:
        return self.function(seen.network_params, seen.batch, seen.outputs, seen.step)
