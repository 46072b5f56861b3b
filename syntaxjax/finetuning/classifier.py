"""Sentence classification and regression on top of a pre-trained body."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from syntaxjax.losses.base import LossTerm
from syntaxjax.losses.cross_entropy import cross_entropy
from syntaxjax.models.architecture import Architecture, Params
from syntaxjax.models.batch import Batch, HostBatch
from syntaxjax.models.layers import (
    INITIAL_STD,
    Linear,
    activate,
    dropout,
    dropout_seeds,
    norm_layer,
)
from syntaxjax.models.networks import Network
from syntaxjax.models.sharding import WeightAxes
from syntaxjax.models.transformer import Rows
from syntaxjax.runs.loading import Model
from syntaxjax.training.data import EpochOrder, LocalRows
from syntaxjax.training.train_step import Scheduled, Task


class Classifier(Network):
    """An encoder's start token goes through a pooler. A causal model's last token does not."""

    def __init__(
        self, architecture: Architecture, rngs: nnx.Rngs, outputs: int, causal: bool
    ) -> None:
        super().__init__(architecture, rngs)
        self.causal, width = causal, architecture.width
        if not causal:
            self.pooler = Linear(width, width, architecture, rngs)
            self.pooler_norm = norm_layer(architecture, rngs) if architecture.pooler_norm else None
        self.scores = nnx.Linear(
            width,
            outputs,
            use_bias=not causal,
            kernel_init=nnx.initializers.normal(INITIAL_STD),
            rngs=rngs,
        )

    def __call__(self, rows: Rows, at: jax.Array, key: jax.Array | None) -> jax.Array:
        """[B, M, outputs], for the examples that are read at positions `at` [B, M]."""
        x = self.body({**rows, "causal": self.causal}, dropout_key=key, at=at).final
        if not self.causal:
            seed = None if key is None else dropout_seeds(jax.random.fold_in(key, 1), 1)[0]
            x = activate(self.pooler(x), self.architecture.pooler_activation, self.architecture)
            x = self.pooler_norm(x) if self.pooler_norm else x
            x = dropout(x, self.architecture.dropout, seed)
        return self.scores(x)


def bind_classifier(architecture: Architecture, params: Params) -> Classifier:
    outputs, causal = params["scores"]["kernel"].shape[1], "pooler" not in params
    return Classifier.bind(architecture, params, outputs, causal)


class Encoded(NamedTuple):
    tokens: np.ndarray
    token_types: np.ndarray
    at: int  # where the head reads
    truncated: bool


def encode_example(model: Model, texts: Sequence[str], max_length: int) -> Encoded:
    """As the exported tokenizer frames it. What is too long is cut from the longer text's end."""
    tokenizer, causal = model.tokenizer, model.objective.causal
    owners: list[int | None]
    if not model.objective.ends_text:
        ids = [tokenizer.special("start")] if tokenizer.frames_text else []
        owners = [None] * len(ids)
        for text, encoding in enumerate(tokenizer.encode(texts)):
            ids += [tokenizer.special("end")] * text + encoding.ids
            owners += [None] * text + [text] * len(encoding)
        type_ids = [0] * len(ids)
    else:
        (encoding,) = tokenizer.encode_framed([(texts[0], texts[1]) if texts[1:] else texts[0]])
        ids, owners, type_ids = encoding.ids, encoding.sequence_ids, encoding.type_ids
    parts = [[i for i, owner in enumerate(owners) if owner == text] for text in (1, 0)]
    kept, excess = np.ones(len(ids), bool), len(ids) - max_length
    for _ in range(excess):
        kept[max(parts, key=len).pop()] = False
    tokens = np.array(ids, np.int32)[kept]
    types = np.array(type_ids, np.int32)[kept] * (model.architecture.token_types > 1)
    return Encoded(tokens, types, len(tokens) - 1 if causal else 0, bool(excess > 0))


@dataclasses.dataclass(eq=False, kw_only=True)
class ClassificationPipeline:
    """Each batch is `batch_size` examples, packed into rows of one fixed shape."""

    examples: Sequence[Encoded]
    labels: np.ndarray
    batch_size: int
    steps: int
    seed: int
    devices: int
    microbatches: int = 1

    def __post_init__(self) -> None:
        self._order = EpochOrder(len(self.examples), self.seed)
        self._lengths = np.array([len(example.tokens) for example in self.examples])
        rows = self.batch_size * self._lengths.mean() / self._lengths.max()
        self._rows = self.devices * max(1, int(rows / self.devices))
        self._length = self._slots = 0
        for rows_of_step in map(self._packed, range(self.steps)):
            self._length = max(self._length, *(self._lengths[row].sum() for row in rows_of_step))
            self._slots = max(self._slots, *map(len, rows_of_step))
        self._length = 8 * math.ceil(self._length / 8)

    def _packed(self, step: int) -> list[list[int]]:
        """The longest example first, each into the emptiest row."""
        chosen = np.asarray(self._order.take(step * self.batch_size, self.batch_size))
        rows: list[list[int]] = [[] for _ in range(self._rows)]
        filled = np.zeros(self._rows, int)
        for index in chosen[np.argsort(-self._lengths[chosen], kind="stable")].tolist():
            emptiest = int(filled.argmin())
            rows[emptiest].append(index)
            filled[emptiest] += self._lengths[index]
        return rows

    def batch(self, step: int, local_rows: LocalRows | None = None) -> HostBatch:
        names = ("tokens", "token_types", "positions", "segments")
        batch: HostBatch = {n: np.zeros((self._rows, self._length), np.int32) for n in names}
        for name, dtype in (("at", np.int32), ("labels", np.float32), ("used", np.float32)):
            batch[name] = np.zeros((self._rows, self._slots), dtype)
        for row, indices in enumerate(self._packed(step)):
            start = 0
            for slot, index in enumerate(indices):
                example = self.examples[index]
                span = row, slice(start, start + len(example.tokens))
                batch["tokens"][span], batch["token_types"][span] = example[:2]
                batch["positions"][span] = np.arange(len(example.tokens))
                batch["segments"][span] = slot + 1
                batch["at"][row, slot], batch["used"][row, slot] = start + example.at, 1
                batch["labels"][row, slot] = self.labels[index]
                start += len(example.tokens)
        return batch

    def progress(self, step: int) -> dict[str, float]:
        return {"epochs": step * self.batch_size / len(self.examples)}


@dataclasses.dataclass(frozen=True)
class ClassificationTask(Task):
    causal: bool
    classes: int  # 0 for regression

    def initial_params(self, key: jax.Array) -> Params:
        return Classifier.initial_params(self.architecture, key, self.classes or 1, self.causal)

    def weight_axes(self) -> WeightAxes:
        return {}  # fine-tuning splits the rows alone

    def loss_terms(
        self,
        params: Params,
        batch: Batch,
        step: jax.Array,
        key: jax.Array | None,
        scheduled: Scheduled,
    ) -> dict[str, LossTerm]:
        scores = bind_classifier(self.architecture, params)(batch, batch["at"], key)
        if self.classes:
            name, losses = "cross_entropy", cross_entropy(scores, batch["labels"].astype(jnp.int32))
        else:
            name, losses = "squared_error", jnp.square(scores[..., 0] - batch["labels"])
        return {name: LossTerm(jnp.sum(losses * batch["used"]), batch["used"].sum())}
