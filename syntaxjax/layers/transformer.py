"""Embeddings and a stack of blocks, over rows of packed sequences."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx

from syntaxjax.layers.architecture import Architecture
from syntaxjax.layers.block import DROPOUT_SITES, INITIAL_STD, Block, Observer, Table, layer_norm
from syntaxjax.layers.dropout import dropout, dropout_seeds
from syntaxjax.layers.sharding import ROWS, TENSOR, split

Params = dict[str, Any]


class Outputs(NamedTuple):
    final: jax.Array  # [B, M, D]: what a head reads, after the final LayerNorm if there is one
    layers: list[jax.Array]  # the embeddings, then each block: [B, T, D], the last [B, M, D]
    observed: list[Any]  # what the observer returned in each block


def embedding(
    rows: int, architecture: Architecture, rngs: nnx.Rngs, kind: type[nnx.Embed] = nnx.Embed
) -> nnx.Embed:
    initialiser = nnx.initializers.normal(INITIAL_STD)
    return kind(rows, architecture.width, embedding_init=initialiser, rngs=rngs)


class Transformer(nnx.Module):
    def __init__(self, architecture: Architecture, rngs: nnx.Rngs) -> None:
        self.architecture = architecture
        self.tokens = embedding(architecture.vocab_size, architecture, rngs, Table)
        positions = architecture.max_positions + architecture.position_offset
        self.positions = embedding(positions, architecture, rngs)
        self.blocks = nnx.List([Block(architecture, rngs) for _ in range(architecture.layers)])
        if architecture.token_types:
            self.token_types = embedding(architecture.token_types, architecture, rngs)
        if architecture.embedding_norm:
            self.embedding_norm = layer_norm(architecture, rngs)
        if architecture.pre_norm:
            self.final_norm = layer_norm(architecture, rngs)

    def __call__(
        self,
        rows: Mapping[str, jax.Array],
        *,
        dropout_key: jax.Array | None = None,
        at: jax.Array | None = None,
        observe: Observer | None = None,
    ) -> Outputs:
        """Runs packed rows. A token sees its own segment and no other.

        Args:
            rows: [B, T] arrays `tokens`, `positions` (from 0 in each segment), `segments`
                (0 for padding) and optionally `token_types`.
            dropout_key: None turns dropout off.
            at: [B, M] positions. The last block is computed for these alone.
            observe: Applied to each block's attention weights, which are not kept.
        """
        architecture = self.architecture
        seeds: Any = [None] * (architecture.layers + 1)
        if dropout_key is not None:
            seeds = dropout_seeds(dropout_key, architecture.layers + 1, DROPOUT_SITES)

        x = self.tokens(rows["tokens"])
        x += self.positions(rows["positions"] + architecture.position_offset)
        if architecture.token_types and "token_types" in rows:
            x += self.token_types(rows["token_types"])
        elif architecture.token_types:
            x += self.token_types.embedding[0]
        if architecture.embedding_norm:
            x = self.embedding_norm(x)
        x = dropout(x, architecture.dropout, None if dropout_key is None else seeds[-1, 0])

        layers, observed = [x], []
        for index, block in enumerate(self.blocks):
            run = functools.partial(block, observe=observe)
            run = jax.checkpoint(run) if architecture.remat else run  # type: ignore[assignment]
            x, seen = run(
                x, rows["segments"], seeds[index], at if index == architecture.layers - 1 else None
            )
            layers.append(x)
            observed.append(seen)
        return Outputs(self.final_norm(x) if architecture.pre_norm else x, layers, observed)


class Network(nnx.Module):
    """A transformer with a head. Its parameters live outside it, as a plain nested dict."""

    def __init__(self, architecture: Architecture, rngs: nnx.Rngs) -> None:
        self.architecture = architecture
        self.body = Transformer(architecture, rngs)

    @classmethod
    def initial_params(cls, architecture: Architecture, key: jax.Array) -> Params:
        return nnx.to_pure_dict(nnx.state(cls(architecture, nnx.Rngs(key))))

    @classmethod
    def param_shapes(cls, architecture: Architecture) -> Params:
        return jax.eval_shape(lambda: cls.initial_params(architecture, jax.random.key(0)))

    @classmethod
    def bind(cls, architecture: Architecture, params: Params) -> Self:
        return nnx.merge(_graph(cls, architecture), params)


@functools.cache
def _graph(network: type[Network], architecture: Architecture) -> nnx.GraphDef:
    return nnx.graphdef(nnx.eval_shape(lambda: network(architecture, nnx.Rngs(0))))


class LanguageModel(Network):
    """A network that scores the vocabulary: logits = features(hidden) . output_table + bias."""

    def __init__(self, architecture: Architecture, rngs: nnx.Rngs) -> None:
        super().__init__(architecture, rngs)
        if not architecture.tie_embeddings:
            self.output = embedding(architecture.vocab_size, architecture, rngs)

    def hidden_at(self, rows: Mapping[str, jax.Array], at_B: jax.Array) -> jax.Array:
        """[B, D]: the state that predicts for each row's position `at`."""
        return self.body(rows, at=at_B[:, None]).final[:, 0]

    def features(self, hidden: jax.Array) -> jax.Array:
        """[..., D] -> [..., D], in the space of the output table."""
        return hidden

    def project(self, features: jax.Array) -> jax.Array:
        """[..., D] -> [..., V] float32 logits, and any padding."""
        architecture = self.architecture
        table = self.body.tokens if architecture.tie_embeddings else self.output
        dtype, padding = architecture.dtype, architecture.vocab_padding
        logits = jnp.einsum(
            "nd,vd->nv",
            split(features.reshape(-1, features.shape[-1]).astype(dtype), ROWS),
            split(jnp.pad(table.embedding[...].astype(dtype), ((0, padding), (0, 0))), TENSOR),
            preferred_element_type=jnp.float32,
        )
        if padding:
            logits = jnp.where(jnp.arange(logits.shape[1]) < architecture.vocab_size, logits, -1e30)
        return split(logits, ROWS, TENSOR).reshape(*features.shape[:-1], -1)

    def logits(self, hidden: jax.Array) -> jax.Array:
        return self.project(self.features(hidden))
