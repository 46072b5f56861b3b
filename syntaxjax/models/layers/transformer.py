"""Embeddings and a stack of blocks, over rows of packed sequences.

Shape letters: B rows, T tokens, M chosen positions, D width.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from flax import nnx

from syntaxjax.models.architecture import Architecture
from syntaxjax.models.layers.attention import Observer, Sight
from syntaxjax.models.layers.basic import INITIAL_STD, TokenTable, norm_layer, small_table
from syntaxjax.models.layers.block import Block
from syntaxjax.models.layers.dropout import dropout, dropout_seeds
from syntaxjax.models.layers.fused_attention import visibility
from syntaxjax.models.layers.positions import PositionBias

#: `Transformer.__call__` says which arrays these are.
Rows = Mapping[str, Any]


class Outputs(NamedTuple):
    final: jax.Array  # [B, M, D]: what a head reads, after the final norm if there is one
    layers: list[jax.Array]  # the embeddings, then each block: [B, T, D], the last [B, M, D]
    observed: list[Any]  # what the observer returned in each block


def stack_seeds(key: jax.Array | None, layers: int, sites: int) -> Any:
    """[layers + 1, sites, 2] dropout seeds. The last entry is for the stack's input and output."""
    return [None] * (layers + 1) if key is None else dropout_seeds(key, layers + 1, sites)


def run_block(block: Block, x: jax.Array, remat: bool, *more: Any, **options: Any) -> Any:
    def run(x: jax.Array) -> Any:
        return block(x, *more, **options)

    return jax.checkpoint(run)(x) if remat else run(x)


class Transformer(nnx.Module):
    def __init__(self, architecture: Architecture, rngs: nnx.Rngs) -> None:
        self.architecture, width = architecture, architecture.width
        self.tokens = TokenTable(architecture, rngs, INITIAL_STD)
        if architecture.positions == "learned":
            rows = architecture.max_positions + architecture.position_offset
            self.positions = small_table(rows, width, rngs)
        elif architecture.positions == "relative":
            self.position_bias = PositionBias(architecture, False, rngs)
        self.blocks = nnx.List([Block(architecture, rngs, n) for n in range(architecture.layers)])
        if architecture.token_types:
            self.token_types = small_table(architecture.token_types, width, rngs)
        if architecture.embedding_norm:
            self.embedding_norm = norm_layer(architecture, rngs)
        if architecture.pre_norm:
            self.final_norm = norm_layer(architecture, rngs)

    @property
    def dropout_sites(self) -> int:
        """In one block."""
        return 4 if self.architecture.feedforward_dropout else 3

    def __call__(
        self,
        rows: Rows,
        *,
        dropout_key: jax.Array | None = None,
        at: jax.Array | None = None,
        observe: Observer | Mapping[int, Observer] | None = None,
    ) -> Outputs:
        """Runs packed rows. A token sees its own segment and no other.

        Args:
            rows: [B, T] arrays `tokens`, `positions` (from 0 in each segment), `segments`
                (0 for padding) and optionally `token_types`. `causal` is a bool for all rows, or
                is [B]. `blocked` [B, T, layers, H] may mark keys whose weights are zeroed.
                With `branches`, a token sees only those of branch 0 and of its own.
            dropout_key: None turns dropout off.
            at: [B, M] positions. The last block is computed for these alone.
            observe: One for all blocks, or some by their block's number.
        """
        architecture = self.architecture
        seeds = stack_seeds(dropout_key, architecture.layers, self.dropout_sites)
        input_seed, output_seed = (None, None) if dropout_key is None else seeds[-1, :2]
        x = dropout(self.embed(rows), architecture.dropout, input_seed)
        sight = self.sight(rows)
        layers, observed = [x], []
        for index, block in enumerate(self.blocks):
            x, seen = run_block(
                *(block, x, architecture.remat, seeds[index], sight),
                at=at if index == architecture.layers - 1 else None,
                observe=observe.get(index) if isinstance(observe, Mapping) else observe,
                blocked=rows["blocked"][:, :, index].mT if "blocked" in rows else None,
            )
            layers.append(x)
            observed.append(seen)
        return Outputs(self.finish(x, output_seed), layers, observed)

    def embed(self, rows: Rows) -> jax.Array:
        architecture = self.architecture
        x = self.tokens(rows["tokens"])
        if architecture.positions == "learned":
            x += self.positions(rows["positions"] + architecture.position_offset)
        if architecture.token_types and "token_types" in rows:
            x += self.token_types(rows["token_types"])
        elif architecture.token_types:
            x += self.token_types.embedding[0]
        return self.embedding_norm(x) if architecture.embedding_norm else x

    def sight(self, rows: Rows) -> Sight:
        kind, segments = self.architecture.positions, rows["segments"]
        visible = visibility(segments, rows["causal"])
        if "branches" in rows:
            of_keys = rows["branches"][:, None, :]
            visible &= (of_keys == 0) | (of_keys == rows["branches"][:, :, None])
        return Sight(
            visible,
            self.position_bias(segments.shape[1]) if kind == "relative" else None,
            rows["positions"] if kind == "rotary" else None,
            segments,
            rows["causal"],
        )

    def finish(self, x: jax.Array, seed: jax.Array | None) -> jax.Array:
        """What the head reads of the last block's output."""
        return self.final_norm(x) if self.architecture.pre_norm else x
