"""The z-loss (Chowdhery et al., 2022), which keeps the logits from drifting."""

from collections.abc import Mapping

import jax

from syntaxjax.losses.base import LossInputs, LossTerm, Reads, WeightedLoss
from syntaxjax.models.architecture import Params


class ZLoss(WeightedLoss):
    """The mean over the labels of logsumexp(logits)^2. Its usual weight is 1e-4."""

    name = "z_loss"

    def describe(self) -> str:
        return f"A z-loss of weight {self.weight}."

    def reads(self) -> Reads:
        return Reads(logits=True)

    def reduce_logits(
        self, logits: jax.Array, labels: jax.Array, scheduled: Mapping[str, jax.Array]
    ) -> jax.Array:
        return jax.nn.logsumexp(logits, axis=-1) ** 2

    def terms(self, params: Params, seen: LossInputs) -> LossTerm:
        return seen.mean_over_labels(seen.logits)
