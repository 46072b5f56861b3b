"""Training T5 on any source of examples."""

import dataclasses
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np

from syntaxjax.errors import UserError
from syntaxjax.layers.transformer import Params
from syntaxjax.losses.smoothing import cross_entropy
from syntaxjax.seq2seq.architecture import T5Architecture
from syntaxjax.seq2seq.model import T5
from syntaxjax.seq2seq.packing import Layout
from syntaxjax.seq2seq.sources import Source
from syntaxjax.training.language_task import ExtraLoss
from syntaxjax.training.task import Batch, LossTerm, OwnRows

#: The token embeddings and the output layer.
EMBEDDINGS = ("body.tokens", "output")


@dataclasses.dataclass
class Seq2SeqTask:
    """The loss is the mean cross-entropy over all of a batch's target tokens."""

    architecture: T5Architecture
    source: Source
    devices: int = 1
    accumulate: int = 1
    frozen: Collection[str] = ()  # dotted paths of parameters
    extra_loss: ExtraLoss | None = None
    in_one_pass: bool = False

    def __post_init__(self) -> None:
        source = self.source
        self.layout = (Layout.in_one_pass if self.in_one_pass else Layout.fitted)(
            source.sample(), source.batch_size, self.devices, self.accumulate, source.longest
        )

    def initial_params(self, key: jax.Array) -> Params:
        return T5.initial_params(self.architecture, key)

    def batch(self, step: int, own_rows: OwnRows | None = None) -> dict[str, np.ndarray]:
        examples, dropped = self.source.examples(step)
        batch = self.layout.pack(examples, self.architecture.padding_id)
        batch["dropped"] = dropped * np.eye(len(batch["tokens"]), 1, dtype=np.int32)
        return batch

    def stage(self, step: int) -> None:
        return None

    def scheduled_values(self, step: jax.Array, stage: None) -> dict[str, jax.Array]:
        return {}

    def progress(self, step: int) -> dict[str, float]:
        return self.source.progress(step)

    def loss_terms(
        self, params: Params, batch: Batch, step: jax.Array, key: jax.Array | None, stage: None
    ) -> dict[str, LossTerm]:
        def frozen(path: jax.tree_util.KeyPath, weight: jax.Array) -> jax.Array:
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            return jax.lax.stop_gradient(weight) if name.startswith(tuple(self.frozen)) else weight

        params = jax.tree.map_with_path(frozen, params)
        network = T5.bind(self.architecture, params)
        keys = (None, None) if key is None else jax.random.split(key)
        encoded = network.encode(batch, dropout_key=keys[0])
        logits = network.logits(network.decode(encoded.final, batch, keys[1]))
        losses = cross_entropy(logits, batch["labels"])
        terms = {"cross_entropy": LossTerm(losses.sum(), jnp.sum(batch["labels"] >= 0))}
        if "dropped" in batch:
            terms["examples_dropped"] = LossTerm(batch["dropped"].sum(), None, weight=None)
        extra = self.extra_loss(params, batch, encoded, step) if self.extra_loss else {}
        for name in extra.keys() & {*terms, "loss", "step"}:
            raise UserError(f"The loss term {name!r} already exists. Give yours another name.")
        return {**terms, **extra}
