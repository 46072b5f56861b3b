"""Training T5 on any source of examples."""

import dataclasses
from collections.abc import Collection

import jax
import numpy as np

from syntaxjax.losses.base import LossTerm, mean_over_labels
from syntaxjax.losses.combined import ActiveLosses
from syntaxjax.losses.cross_entropy import cross_entropy
from syntaxjax.models.architecture import Params
from syntaxjax.models.batch import Batch, HostBatch
from syntaxjax.models.encoder_decoder import Seq2SeqArchitecture, bind_t5
from syntaxjax.models.networks import dotted
from syntaxjax.step.even_layout import EvenLayout
from syntaxjax.step.examples import ExampleSource
from syntaxjax.step.packing import BatchLayout
from syntaxjax.training.data import LocalRows
from syntaxjax.training.mesh import Mesh
from syntaxjax.training.train_step import Scheduled, Task

#: The token embeddings and the output layer.
EMBEDDINGS = ("body.tokens", "output")


def layout_for(source: ExampleSource, mesh: Mesh, accumulate: int = 1) -> BatchLayout:
    """A CPU runs small microbatches as fast as large ones. An accelerator needs large ones."""
    if mesh.platform != "cpu":
        return EvenLayout.of(source, mesh.row_shards, accumulate)
    return BatchLayout.fitted(
        source.sample, source.batch_size, mesh.row_shards, accumulate, source.longest
    )


@dataclasses.dataclass(frozen=True)
class Seq2SeqPipeline:
    """Packs the examples of each step into rows of one layout."""

    source: ExampleSource
    layout: BatchLayout
    start_id: int  # the decoder's first input

    @property
    def microbatches(self) -> int:
        return self.layout.microbatches

    def batch(self, step: int, local_rows: LocalRows | None = None) -> HostBatch:
        examples, dropped = self.source.examples(step)
        batch = self.layout.pack(examples, self.start_id)
        batch["dropped"] = dropped * np.eye(len(batch["tokens"]), 1, dtype=np.int32)
        return batch

    def progress(self, step: int) -> dict[str, float]:
        return self.source.progress(step)


@dataclasses.dataclass(frozen=True)
class Seq2SeqTask(Task):
    """The loss is the mean cross-entropy over all of a batch's target tokens."""

    pipeline: Seq2SeqPipeline
    architecture: Seq2SeqArchitecture
    frozen: Collection[str] = ()  # dotted paths of parameters

    def loss_terms(
        self,
        params: Params,
        batch: Batch,
        step: jax.Array,
        key: jax.Array | None,
        scheduled: Scheduled,
    ) -> dict[str, LossTerm]:
        def frozen(path: jax.tree_util.KeyPath, weight: jax.Array) -> jax.Array:
            is_frozen = dotted(path).startswith(tuple(self.frozen))
            return jax.lax.stop_gradient(weight) if is_frozen else weight

        params = jax.tree.map_with_path(frozen, params)
        network = bind_t5(self.architecture, params)
        keys = (None, None) if key is None else jax.random.split(key)
        active = ActiveLosses(self.losses, batch, scheduled)
        encoded = network.encode(batch, dropout_key=keys[0], observe=active.observers())
        logits = network.logits(network.decode(encoded.final, batch, keys[1]))
        losses = cross_entropy(logits, batch["labels"])
        terms = {"cross_entropy": mean_over_labels(losses, batch)}
        if "dropped" in batch:
            terms["examples_dropped"] = LossTerm(batch["dropped"].sum(), None, weight=None)
        of_logits = active.of_logits(logits, batch["labels"])
        return active.with_terms(terms, params, encoded, of_logits, step, key)
