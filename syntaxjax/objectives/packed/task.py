"""Training on packed rows of text: rows in, loss terms out."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.corpus.packing.false_syntax import FalseLabels
from syntaxjax.corpus.packing.rows import NO_ROW, PackedRows
from syntaxjax.corpus.packing.words import WordLabels
from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer
from syntaxjax.errors import UserError
from syntaxjax.losses.base import LossTerm, mean_over_labels
from syntaxjax.losses.combined import ActiveLosses, Losses
from syntaxjax.losses.cross_entropy import cross_entropy
from syntaxjax.models.architecture import Architecture, Params
from syntaxjax.models.axes import WeightAxes
from syntaxjax.models.batch import Batch
from syntaxjax.models.layers.basic import take_positions
from syntaxjax.models.networks import bind, network_class
from syntaxjax.objectives.packed.epochs import Epochs, Short
from syntaxjax.training.order import HELD_OUT_STREAM, NOISE_STREAM
from syntaxjax.training.task import OwnRows, Scheduled

#: Past this many logits on a device, the head runs in blocks and keeps none of them.
MOST_LOGITS = 1 << 27

#: (rows, tokenizer, random) -> the arrays that an objective adds or replaces.
Labeller = Callable[[dict[str, np.ndarray], Tokenizer, np.random.Generator], Mapping[str, Any]]


@dataclasses.dataclass
class PackedTask:
    architecture: Architecture
    dataset: Dataset
    tokenizer: Tokenizer
    labelled: Labeller
    causal: bool  # of rows that have no flag of their own
    specials: int  # special tokens in a segment
    losses: Losses
    batch_size: int
    sequence_length: int
    context: str = "sentence"
    seed: int = 0
    splits: int = 1  # devices x accumulated parts
    steps: Callable[[], int] = lambda: 1  # of the whole run
    short: Short = Short()  # noqa: RUF009 (it is immutable)
    false_syntax: str = "none"

    def __post_init__(self) -> None:
        if not self.dataset.train.counts["tokens"]:
            raise UserError(f"{self.dataset.path} has no tokens to train on.")
        tokenizer, train = self.tokenizer, self.dataset.train
        self._frame = tokenizer.special("start"), tokenizer.special("end"), tokenizer.padding_id
        self.rows = PackedRows(train, self.sequence_length, self.context, self.specials)
        self.epochs = Epochs(self.rows, self.short, self.seed)
        # The rows have their heads anyway.
        needs_labels = self.losses.annotation - {"heads"}
        self._word_labels = WordLabels(train, self.dataset.tokenizer) if needs_labels else None
        if self.false_syntax != "none":
            tokenizer = self.dataset.tokenizer
            self._word_labels = FalseLabels(train, tokenizer, self.false_syntax, self.seed)

    def _with_labels(
        self, rows: dict[str, np.ndarray], progress: float, *seed: int
    ) -> dict[str, np.ndarray]:
        shown = rows | {"progress": np.array(progress)}
        batch = {**rows, **self.labelled(shown, self.tokenizer, np.random.default_rng(seed))}
        del batch["next_tokens"], batch["is_text"], batch["sources"]
        return batch

    def batch(self, step: int, own_rows: OwnRows | None = None) -> dict[str, np.ndarray]:
        # Noise is drawn for empty rows too, so a row's does not depend on who reads it.
        is_own = own_rows(self.batch_size) if own_rows else np.ones(self.batch_size, bool)
        rows = self.epochs.build(step * self.batch_size, is_own, *self._frame)
        if self._word_labels:
            rows |= self._word_labels.of(rows)
        progress = min(1, step / max(1, self.steps() - 1))
        return self._with_labels(rows, progress, self.seed, NOISE_STREAM, step)

    @functools.cached_property
    def _held_out_rows(self) -> PackedRows:
        """At the short epochs' length throughout, or the loss would drop where those end."""
        longest = self.short.length if self.short.epochs else 0
        return PackedRows(
            self.dataset.dev, self.sequence_length, self.context, self.specials, longest
        )

    def held_out_batches(self, tokens: int, size: int) -> Iterator[dict[str, np.ndarray]]:
        """About `tokens` of held-out text (0: all), the same for every seed and batch size."""
        rows = self._held_out_rows
        chosen = np.random.default_rng([0, HELD_OUT_STREAM]).permutation(len(rows))
        chosen = chosen[: math.ceil(tokens / self.sequence_length) or None]

        def single(row: int) -> dict[str, np.ndarray]:
            built = rows.build(np.array([row]), *self._frame)
            return self._with_labels(built, 1, 0, HELD_OUT_STREAM, row - NO_ROW)

        for start in range(0, len(chosen), size):
            some = chosen[start : start + size]
            singles = list(map(single, np.pad(some, (0, size - len(some)), constant_values=NO_ROW)))
            yield {name: np.concatenate([each[name] for each in singles]) for name in singles[0]}

    def progress(self, step: int) -> dict[str, float]:
        counts = self.dataset.train.counts
        tokens = self.epochs.tokens_in(step * self.batch_size)
        epochs = tokens / counts["tokens"]
        words = round(epochs * counts["whitespace_words"])
        progress = {"tokens_seen": tokens, "words_seen": words, "epochs": epochs}
        if self.epochs.is_short(step * self.batch_size):
            progress["length_limit"] = self.short.length
        return progress

    def initial_params(self, key: jax.Array) -> Params:
        network = network_class(self.architecture).initial_params(self.architecture, key)
        return network | self.losses.initial_params(key)

    def weight_axes(self) -> WeightAxes:
        return network_class(self.architecture).weight_axes(self.architecture)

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
        implied = {
            "causal": jnp.full(rows, self.causal),
            "scored": jnp.broadcast_to(jnp.arange(length), (rows, length)),
        }
        active = ActiveLosses(self.losses, {**implied, **batch}, scheduled)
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
        logits = self.batch_size / self.splits * labels.shape[1] * self.architecture.vocab_size
        losses, of_logits = _in_blocks(head, hidden, labels, math.ceil(logits / MOST_LOGITS))
        terms = {"cross_entropy": mean_over_labels(losses, batch)}
        if "causal" in batch:  # one kind of row may learn while the other does not
            is_causal = batch["causal"][:, None] > 0
            for kind, own in (("causal", is_causal), ("masked", ~is_causal)):
                count = jnp.sum(own & (labels >= 0))
                terms[f"{kind}_cross_entropy"] = LossTerm(jnp.sum(losses * own), count, None)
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
