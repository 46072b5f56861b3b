"""What masked and causal language modelling share: packed rows in, loss terms out."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from syntaxjax.corpus.dataset import Dataset
from syntaxjax.corpus.packing import NO_ROW, PackedRows
from syntaxjax.errors import UserError
from syntaxjax.layers.architecture import Architecture
from syntaxjax.layers.block import take_positions
from syntaxjax.layers.transformer import LanguageModel, Outputs, Params
from syntaxjax.losses import attention, smoothing
from syntaxjax.losses.schedules import Pacing, Stages
from syntaxjax.training.order import HELD_OUT_STREAM, NOISE_STREAM, EpochOrder
from syntaxjax.training.task import Batch, LossTerm, OwnRows

SMOOTHING_KINDS = ("none", "uniform", "syntactic")
NORMALIZATIONS = ("example", "arc", "sum")
#: Past this many logits on a device, the head runs in blocks and keeps none of them.
MOST_LOGITS = 1 << 27

#: (params, batch, outputs, step) -> further terms of the loss.
ExtraLoss = Callable[[Params, Batch, Outputs, jax.Array], Mapping[str, LossTerm]]


@dataclasses.dataclass(frozen=True)
class Smoothing:
    kind: str = "none"
    alpha: Pacing = Pacing(0.0)  # noqa: RUF009
    temperature: float = 0.025


@dataclasses.dataclass(frozen=True)
class Penalty:
    weight: Stages = Stages(0.0)  # noqa: RUF009
    kind: str = "max"
    direction: str = "both"
    normalize: str = "example"


@dataclasses.dataclass
class LanguageTask(abc.ABC):
    """The stage is whether the penalty is on. A family says what is predicted, in `add_labels`."""

    network: ClassVar[type[LanguageModel]]
    specials: ClassVar[int]  # special tokens in a segment

    architecture: Architecture
    dataset: Dataset
    batch_size: int
    sequence_length: int
    seed: int = 0
    context: str = "sentence"
    smoothing: Smoothing = Smoothing()
    penalty: Penalty = Penalty()
    extra_loss: ExtraLoss | None = None
    splits: int = 1  # devices x accumulated parts

    def __post_init__(self) -> None:
        counts, path = self.dataset.train.counts, self.dataset.path
        remedy = "Prepare it with --parser en_core_web_sm, or from CoNLL-U."
        if self.smoothing.kind == "syntactic" and not counts["tagged_tokens"]:
            raise UserError(f"Syntactic smoothing needs POS tags, and {path} has none. {remedy}")
        if self.penalty.weight.is_ever_on and not counts["arcs"]:
            raise UserError(f"The attention penalty needs trees, and {path} has none. {remedy}")
        if not counts["tokens"]:
            raise UserError(f"{path} has no tokens to train on.")
        tokenizer = self.dataset.tokenizer
        self._frame = tokenizer.special("start"), tokenizer.special("end"), tokenizer.padding_id
        self.rows = PackedRows(
            self.dataset.train, self.sequence_length, self.context, self.specials
        )
        self._order = EpochOrder(len(self.rows), self.seed)

    @abc.abstractmethod
    def add_labels(self, rows: dict[str, np.ndarray], rng: np.random.Generator) -> None:
        """Adds `labels` [B, M], -1 where unscored, and their positions `scored` unless M = T."""

    def _labelled(self, rows: PackedRows, chosen: np.ndarray, *seed: int) -> dict[str, np.ndarray]:
        batch = rows.build(chosen, *self._frame)
        self.add_labels(batch, np.random.default_rng(seed))
        del batch["next_tokens"], batch["is_text"]
        return batch

    def batch(self, step: int, own_rows: OwnRows | None = None) -> dict[str, np.ndarray]:
        chosen = self._order.take(step * self.batch_size, self.batch_size)
        if own_rows:
            # Noise is drawn for empty rows too, so a row's does not depend on who reads it.
            chosen = np.where(own_rows(len(chosen)), chosen, NO_ROW)
        return self._labelled(self.rows, chosen, self.seed, NOISE_STREAM, step)

    @functools.cached_property
    def _held_out_rows(self) -> PackedRows:
        return PackedRows(self.dataset.dev, self.sequence_length, self.context, self.specials)

    def held_out_batches(self, tokens: int, size: int) -> Iterator[dict[str, np.ndarray]]:
        """About `tokens` of held-out text (0: all), the same for every seed and batch size."""
        rows = self._held_out_rows
        chosen = np.random.default_rng([0, HELD_OUT_STREAM]).permutation(len(rows))
        chosen = chosen[: math.ceil(tokens / self.sequence_length) or None]
        for start in range(0, len(chosen), size):
            some = chosen[start : start + size]
            singles = [
                self._labelled(rows, np.array([row]), 0, HELD_OUT_STREAM, row - NO_ROW)
                for row in np.pad(some, (0, size - len(some)), constant_values=NO_ROW)
            ]
            yield {
                name: np.concatenate([single[name] for single in singles]) for name in singles[0]
            }

    def progress(self, step: int) -> dict[str, float]:
        counts = self.dataset.train.counts
        epoch, rows = divmod(step * self.batch_size, len(self.rows))
        tokens = epoch * counts["tokens"]
        tokens += int(self.rows.text_tokens[self._order.permutation(epoch)[:rows]].sum())
        epochs = tokens / counts["tokens"]
        words = round(epochs * counts["whitespace_words"])
        return {"tokens_seen": tokens, "words_seen": words, "epochs": epochs}

    def initial_params(self, key: jax.Array) -> Params:
        return self.network.initial_params(self.architecture, key)

    def stage(self, step: int) -> bool:
        return self.penalty.weight.is_on(step)

    def scheduled_values(self, step: jax.Array, stage: bool) -> dict[str, jax.Array]:
        values = {"attention_penalty_weight": self.penalty.weight(step)} if stage else {}
        if self.smoothing.kind != "none":
            values["smoothing_alpha"] = self.smoothing.alpha(step)
        return values

    def loss_terms(
        self, params: Params, batch: Batch, step: jax.Array, key: jax.Array | None, stage: bool
    ) -> dict[str, LossTerm]:
        def arcs(weights: jax.Array) -> jax.Array:
            return attention.arc_attention(weights, batch["word_ids"], batch["parents"])

        model = self.network.bind(self.architecture, params)
        at = batch.get("scored")
        # A user's term may read any position, so it gets the whole last layer.
        early, late = (None, at) if self.extra_loss else (at, None)
        outputs = model.body(batch, dropout_key=key, at=early, observe=arcs if stage else None)
        plain, smoothed = self._head_losses(
            model, take_positions(outputs.final, late), batch["labels"], step
        )

        targets = jnp.sum(batch["labels"] >= 0)
        terms = {"cross_entropy": LossTerm(plain, targets)}
        if self.smoothing.kind != "none":
            terms["cross_entropy"] = LossTerm(plain, targets, weight=None)
            terms["smoothed_cross_entropy"] = LossTerm(smoothed, targets)
        if stage:
            terms["attention_penalty"] = self._penalty_term(outputs, batch, step)
        for name, term in (
            self.extra_loss(params, batch, outputs, step).items() if self.extra_loss else ()
        ):
            if name in (*terms, "loss", "step"):
                raise UserError(f"The loss term {name!r} already exists. Give yours another name.")
            terms[name] = term
        return terms

    def _penalty_term(self, outputs: Outputs, batch: Batch, step: jax.Array) -> LossTerm:
        penalty = self.penalty
        by_row = attention.penalty_of_arcs(
            jnp.stack(outputs.observed), penalty.kind, penalty.direction
        )
        counts = {
            "example": batch["segments"].max(axis=1).sum(),
            "arc": jnp.sum(batch["parents"] > 0),
            "sum": None,
        }
        return LossTerm(by_row.sum(), counts[penalty.normalize], penalty.weight(step))

    def _head_losses(
        self, model: LanguageModel, hidden_BMD: jax.Array, labels_BM: jax.Array, step: jax.Array
    ) -> jax.Array:
        """[2]: the summed cross-entropy, plain and smoothed."""
        kind, alpha = self.smoothing.kind, self.smoothing.alpha(step)
        vocab_size = self.architecture.vocab_size

        def of_block(block: tuple[jax.Array, jax.Array]) -> jax.Array:
            logits, labels = model.logits(block[0]), block[1]
            smoothed = plain = smoothing.cross_entropy(logits, labels)
            if kind == "uniform":
                smoothed = smoothing.uniform_cross_entropy(logits, labels, alpha, vocab_size)
            elif kind == "syntactic":
                counts = self.dataset.pos_counts
                counts = np.pad(counts, ((0, logits.shape[-1] - len(counts)), (0, 0)))
                temperature = self.smoothing.temperature
                smoothed = smoothing.smoothed_cross_entropy(
                    logits, labels, counts, alpha, temperature
                )
            return jnp.stack([plain.sum(), smoothed.sum()])

        positions = labels_BM.shape[1]
        blocks = math.ceil(self.batch_size / self.splits * positions * vocab_size / MOST_LOGITS)
        if blocks == 1:
            return of_block((hidden_BMD, labels_BM))

        def in_blocks(x: jax.Array, fill: int) -> jax.Array:
            padding = [(0, 0), (0, -positions % blocks), *[(0, 0)] * (x.ndim - 2)]
            return jnp.stack(jnp.split(jnp.pad(x, padding, constant_values=fill), blocks, axis=1))

        stacked = in_blocks(hidden_BMD, 0), in_blocks(labels_BM, -1)
        return jax.lax.map(jax.checkpoint(of_block), stacked).sum(axis=0)
