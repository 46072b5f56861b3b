"""T5 (Raffel et al., 2020), original and gated, with STEP's prefix."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from syntaxjax.layers.block import Observer, Table, take_positions
from syntaxjax.layers.dropout import dropout, dropout_seeds
from syntaxjax.layers.transformer import LanguageModel, Outputs, Transformer
from syntaxjax.seq2seq.architecture import T5Architecture
from syntaxjax.seq2seq.layers import (
    Attention,
    FeedForward,
    Memory,
    PositionBias,
    masked_bias,
    rms_norm,
)
from syntaxjax.seq2seq.transformations import OPERATIONS

Rows = Mapping[str, jax.Array]


def _table(
    rows: int, width: int, rngs: nnx.Rngs, std: float = 1, kind: type[nnx.Embed] = nnx.Embed
) -> nnx.Embed:
    return kind(rows, width, embedding_init=nnx.initializers.normal(std), rngs=rngs)


def _seeds(key: jax.Array | None, layers: int) -> Any:
    """[layers + 1, 3 sublayers, 2 sites]. The last entry is for the stack's input and output."""
    return [[None] * 3] * (layers + 1) if key is None else dropout_seeds(key, layers + 1, 3, 2)


def _unchanged(memory: Memory) -> Memory:
    return memory


class Block(nnx.Module):
    def __init__(self, architecture: T5Architecture, cross: bool, rngs: nnx.Rngs) -> None:
        self.attention = Attention(architecture, rngs)
        if cross:
            self.cross_attention = Attention(architecture, rngs)
        self.feedforward = FeedForward(architecture, rngs)


class Encoder(Transformer):
    """Is called as the other families' bodies are, so that the probes read it unchanged."""

    def __init__(self, architecture: T5Architecture, rngs: nnx.Rngs) -> None:
        self.architecture = architecture
        self.tokens = _table(architecture.vocab_size, architecture.width, rngs, kind=Table)
        self.position_bias = PositionBias(architecture, False, rngs)
        self.blocks: Any = nnx.List(
            [Block(architecture, False, rngs) for _ in range(architecture.layers)]
        )
        self.final_norm: Any = rms_norm(architecture, rngs)

    def __call__(
        self,
        rows: Rows,
        *,
        dropout_key: jax.Array | None = None,
        at: jax.Array | None = None,
        observe: Observer | None = None,
        prefix_table: jax.Array | None = None,
    ) -> Outputs:
        """As `Transformer`, with two more optional arrays in `rows`.

        `prefix` [B, T] is a row of `prefix_table` to embed in place of the token, or -1.
        `blocked` [B, T, layers, H] is true where a head's weight onto that key is zeroed.
        """
        architecture = self.architecture
        seeds = _seeds(dropout_key, architecture.layers)
        x = self.tokens(rows["tokens"])
        if prefix_table is not None:
            x = jnp.where(rows["prefix"][..., None] >= 0, prefix_table[rows["prefix"]], x)
        x = dropout(x, architecture.dropout, None if dropout_key is None else seeds[-1, 0, 0])
        visible = rows["segments"][:, :, None] == rows["segments"][:, None, :]
        bias = masked_bias(visible, self.position_bias(x.shape[1]))

        def run(index: int, x: jax.Array) -> tuple[jax.Array, Any]:
            block, seed = self.blocks[index], seeds[index]
            blocked = rows["blocked"][:, :, index].mT if "blocked" in rows else None
            x, weights = block.attention(x, _unchanged, bias, seed[0], blocked)
            return block.feedforward(x, seed[1]), observe(weights) if observe else None

        layers, observed = [x], []
        for index in range(architecture.layers):
            layer = functools.partial(run, index)
            x, seen = (jax.checkpoint(layer) if architecture.remat else layer)(x)
            layers.append(x)
            observed.append(seen)
        final = self.final_norm(take_positions(x, at))
        last_seed = None if dropout_key is None else seeds[-1, 0, 1]
        return Outputs(dropout(final, architecture.dropout, last_seed), layers, observed)


class Decoder(nnx.Module):
    def __init__(self, architecture: T5Architecture, rngs: nnx.Rngs) -> None:
        self.architecture = architecture
        self.position_bias = PositionBias(architecture, True, rngs)
        self.blocks = nnx.List(
            [Block(architecture, True, rngs) for _ in range(architecture.decoder_layers)]
        )
        self.final_norm = rms_norm(architecture, rngs)

    def memories(self, encoded_BTD: jax.Array) -> list[Memory]:
        return [block.cross_attention.memory(encoded_BTD) for block in self.blocks]

    def __call__(
        self,
        x_BMD: jax.Array,
        bias: jax.Array,
        memories: list[Memory],
        cross_bias: jax.Array,
        dropout_key: jax.Array | None = None,
        remember: Callable[[int, Memory], Memory] = lambda layer, memory: memory,
    ) -> jax.Array:
        """`remember` turns a layer's new keys and values into all that it attends to.

        With k times as many rows as `memories`, each k neighbouring rows share an input.
        """
        architecture = self.architecture
        seeds = _seeds(dropout_key, architecture.decoder_layers)

        def run(index: int, x: jax.Array) -> jax.Array:
            block, seed = self.blocks[index], seeds[index]
            x, _ = block.attention(x, functools.partial(remember, index), bias, seed[0])
            by_input = x.reshape(len(cross_bias), -1, architecture.width)
            by_input, _ = block.cross_attention(by_input, memories[index], cross_bias, seed[1])
            return block.feedforward(by_input.reshape(x.shape), seed[2])

        ends = (None, None) if dropout_key is None else seeds[-1, 0]
        x = dropout(x_BMD, architecture.dropout, ends[0])
        for index in range(architecture.decoder_layers):
            layer = functools.partial(run, index)
            x = (jax.checkpoint(layer) if architecture.remat else layer)(x)
        return dropout(self.final_norm(x), architecture.dropout, ends[1])


class RuleTables(nnx.Module):
    """Relation 0 is that of the filler slots."""

    def __init__(self, architecture: T5Architecture, rngs: nnx.Rngs) -> None:
        self.relations = _table(len(architecture.relations) + 1, architecture.width, rngs)
        self.operations = _table(len(OPERATIONS), architecture.width, rngs)

    def __call__(self) -> jax.Array:
        """Row `relation * 14 + operation` is that rule's vector, the sum of its two rows."""
        sums = self.relations.embedding[...][:, None] + self.operations.embedding[...]
        return sums.reshape(-1, sums.shape[-1])


class T5(LanguageModel):
    architecture: T5Architecture
    body: Encoder

    def __init__(self, architecture: T5Architecture, rngs: nnx.Rngs) -> None:
        self.architecture, width = architecture, architecture.width
        self.body, self.decoder = Encoder(architecture, rngs), Decoder(architecture, rngs)
        if not architecture.tie_embeddings:
            std = 1 if architecture.scale_output else width**-0.5
            self.output = _table(architecture.vocab_size, width, rngs, std)
        if architecture.relations:
            self.rules = RuleTables(architecture, rngs)
        if architecture.tuned_prefix:
            self.prefix = _table(architecture.tuned_prefix, width, rngs)

    def features(self, hidden: jax.Array) -> jax.Array:
        architecture = self.architecture
        return hidden * architecture.width**-0.5 if architecture.scale_output else hidden

    def encode(self, rows: Rows, **options: Any) -> Outputs:
        """`rows["prefix"]` indexes the tuned prefix if there is one, and else the rules."""
        table = None
        if "prefix" in rows and self.architecture.tuned_prefix:
            table = self.prefix.embedding[...]
        elif "prefix" in rows and self.architecture.relations:
            table = self.rules()
        return self.body(rows, prefix_table=table, **options)

    def decode(
        self, encoded: jax.Array, rows: Rows, dropout_key: jax.Array | None = None
    ) -> jax.Array:
        """[B, M, D] for `target_tokens`. A target sees the source with its segment number."""
        targets = rows["target_segments"][:, :, None]
        earlier = (targets == targets.mT) & jnp.tri(targets.shape[1], dtype=bool)
        return self.decoder(
            self.body.tokens(rows["target_tokens"]),
            masked_bias(earlier, self.decoder.position_bias(targets.shape[1])),
            self.decoder.memories(encoded),
            masked_bias(targets == rows["segments"][:, None, :]),
            dropout_key,
        )

    def hidden_at(self, rows: Rows, at_B: jax.Array) -> jax.Array:
        """The decoder's state once it has repeated the sentinel at `at`, as in denoising."""
        sentinel = take_positions(rows["tokens"], at_B[:, None])
        tokens = jnp.pad(sentinel, ((0, 0), (1, 0)), constant_values=self.architecture.padding_id)
        targets = {"target_tokens": tokens, "target_segments": jnp.ones_like(tokens)}
        return self.decode(self.body(rows).final, {**rows, **targets})[:, 1]
