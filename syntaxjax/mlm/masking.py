"""Dynamic masking of whole batches."""

import dataclasses
import math

import numpy as np


@dataclasses.dataclass(frozen=True)
class Masking:
    """Of the chosen tokens, some become the mask token, some a random one, and the rest stay."""

    rate: float = 0.15
    mask_share: float = 0.9
    random_share: float = 0.1

    def apply(
        self,
        tokens: np.ndarray,
        is_text: np.ndarray,
        mask_id: int,
        ordinary_ids: np.ndarray,
        rng: np.random.Generator,
    ) -> dict[str, np.ndarray]:
        """Corrupted `tokens` [B, T], and `scored` positions with their `labels` [B, M].

        A row of n text tokens gets rate * n of them, rounded up or down at random. Each token is
        then chosen with probability `rate` exactly, and M = ceil(rate * T) slots never overflow.
        Spare slots have the label -1.
        """
        slots = math.ceil(self.rate * tokens.shape[1])
        wanted = np.floor(self.rate * is_text.sum(axis=1) + rng.random(len(tokens)))
        scored = np.argsort(np.where(is_text, rng.random(tokens.shape), 2), axis=1, kind="stable")
        scored = scored[:, :slots].astype(np.int32)
        used = np.arange(slots) < wanted[:, None]

        original = np.take_along_axis(tokens, scored, axis=1)
        fate = np.where(used, rng.random(scored.shape), np.inf)
        shown = np.select(
            [fate < self.mask_share, fate < self.mask_share + self.random_share],
            [mask_id, rng.choice(ordinary_ids, scored.shape)],
            original,
        )
        corrupted = tokens.copy()
        np.put_along_axis(corrupted, scored, shown, axis=1)
        return {"tokens": corrupted, "scored": scored, "labels": np.where(used, original, -1)}
