"""The loss of a masked or causal model: a batch in, loss terms out."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from syntaxjax.losses.base import LossTerm, mean_over_labels
from syntaxjax.losses.combined import ActiveLosses
from syntaxjax.losses.cross_entropy import cross_entropy
from syntaxjax.models.architecture import Params
from syntaxjax.models.batch import Batch
from syntaxjax.models.layers import take_positions
from syntaxjax.models.networks import bind
from syntaxjax.training.train_step import Scheduled, Task

#: Past this many logits on a device, the head runs in blocks and keeps none of them.
MOST_LOGITS = 1 << 27


@dataclasses.dataclass(frozen=True)
class LanguageModelTask(Task):
    causal: bool  # of rows that have no flag of their own
    row_shards: int  # the devices that a batch's rows are split over

    def loss_terms(
        self,
        params: Params,
        batch: Batch,
        step: jax.Array,
        key: jax.Array | None,
        scheduled: Scheduled,
    ) -> dict[str, LossTerm]:
        network, scored = bind(self.architecture, params), batch.get("scored")
        rows, length = batch["tokens"].shape
        implied: Batch = {
            "causal": jnp.full(rows, self.causal),
            "scored": jnp.broadcast_to(jnp.arange(length), (rows, length)),
        }
        active = ActiveLosses(self.losses, implied | batch, scheduled)
        # Unless a loss reads it, the last block is computed at the scored positions only.
        in_network, afterwards = (None, scored) if active.needs_whole_output else (scored, None)
        outputs = network.body(
            {"causal": self.causal, **batch},
            dropout_key=key,
            at=in_network,
            observe=active.observers(),
        )

        def head(hidden: jax.Array, labels: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
            logits = network.logits(hidden)
            return cross_entropy(logits, labels), active.of_logits(logits, labels)

        hidden, labels = take_positions(outputs.final, afterwards), batch["labels"]
        logits_on_a_device = labels.size / self.row_shards * self.architecture.vocab_size
        blocks = math.ceil(logits_on_a_device / MOST_LOGITS)
        losses, of_logits = _in_blocks(head, hidden, labels, blocks)
        terms = {"cross_entropy": mean_over_labels(losses, batch)}
        if "causal" in batch:  # one kind of row may learn while the other does not
            is_causal = batch["causal"][:, None] > 0
            for kind, is_of_kind in (("causal", is_causal), ("masked", ~is_causal)):
                total, count = jnp.sum(losses * is_of_kind), jnp.sum(is_of_kind & (labels >= 0))
                terms[f"{kind}_cross_entropy"] = LossTerm(total, count, weight=None)
        return active.with_terms(terms, params, outputs, of_logits, step, key)


def _in_blocks(
    head: Callable[[jax.Array, jax.Array], Any],
    hidden_BMD: jax.Array,
    labels_BM: jax.Array,
    blocks: int,
) -> Any:
    """`head`, on some of the positions at a time. All that it returns starts [B, M]."""
    if blocks == 1:
        return head(hidden_BMD, labels_BM)
    positions = labels_BM.shape[1]

    def stacked(x: jax.Array, fill: int) -> jax.Array:
        padding = [(0, 0), (0, -positions % blocks), *[(0, 0)] * (x.ndim - 2)]
        return jnp.stack(jnp.split(jnp.pad(x, padding, constant_values=fill), blocks, axis=1))

    by_block = jax.lax.map(
        jax.checkpoint(lambda block: head(*block)), (stacked(hidden_BMD, 0), stacked(labels_BM, -1))
    )
    return jax.tree.map(lambda x: jnp.concatenate(list(x), axis=1)[:, :positions], by_block)
