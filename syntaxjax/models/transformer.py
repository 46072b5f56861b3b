"""The one transformer block, for every family, and a stack of blocks over rows of packed sequences.

Shape letters: B rows, T tokens, M chosen positions, D width.
"""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from syntaxjax.models.architecture import Architecture
from syntaxjax.models.attention import Attention, KeysValues, Observer, PositionBias
from syntaxjax.models.attention_mask import AttentionMask, segment_mask
from syntaxjax.models.cpu_kernels import barrier
from syntaxjax.models.edits import NO_EDITS, Editor
from syntaxjax.models.layers import (
    INITIAL_STD,
    Linear,
    TokenTable,
    activate,
    dropout,
    dropout_seeds,
    initial_std,
    norm_layer,
    small_table,
    take_positions,
)
from syntaxjax.models.sharding import NARROWING, ROWS, WIDENING, sharding_constraint

#: `Transformer.__call__` says which arrays these are.
Rows = Mapping[str, Any]


class Block(Attention):
    """Self-attention, then a decoder's attention to its source, then an MLP.

    It inherits its self-attention, so that its weights lie side by side: `blocks.0.query`.
    """

    def __init__(
        self, architecture: Architecture, rngs: nnx.Rngs, number: int, in_decoder: bool = False
    ) -> None:
        # The order of these layers decides a seed's first weights.
        super().__init__(architecture, rngs, number)
        has_norm = number > 0 or architecture.first_norm
        self.attention_norm = norm_layer(architecture, rngs) if has_norm else nnx.identity
        if in_decoder:
            self.cross_attention = Attention(architecture, rngs)
            self.cross_attention_norm = norm_layer(architecture, rngs)
        width, units = architecture.width, architecture.feedforward
        std = initial_std(architecture, width)
        self.feedforward_in = Linear(width, units, architecture, rngs, WIDENING, std)
        if architecture.gated:
            self.feedforward_gate = Linear(width, units, architecture, rngs, WIDENING, std)
        out_std = initial_std(architecture, units, is_output=True)
        self.feedforward_out = Linear(units, width, architecture, rngs, NARROWING, out_std)
        self.feedforward_norm = norm_layer(architecture, rngs)

    def __call__(
        self,
        x_BTD: jax.Array,
        mask: AttentionMask,
        seeds: jax.Array | None,
        *,
        at: jax.Array | None = None,
        observe: Observer | None = None,
        edit: Editor = NO_EDITS,
        update_cache: Callable[[KeysValues], KeysValues] | None = None,
        source: tuple[KeysValues, AttentionMask] | None = None,
    ) -> tuple[jax.Array, Any]:
        """The block's output, and what `observe` returned.

        Args:
            x_BTD: The residual stream.
            mask: What each position sees of its own row.
            seeds: Each dropout takes the next. None turns dropout off.
            at: [B, M] the positions to return; by default all.
            observe: Gets the self-attention's heads for every query, whatever `at` is.
            edit: Gets each site's array, and returns what the block goes on with.
            update_cache: Adds keys and values to a key-value cache, and returns all that it holds.
            source: The encoder's keys and values, and which of them each position sees. With k
                times as many rows as the source, each k neighbouring rows share one of its rows.
        """
        architecture, pre_norm = self.architecture, self.architecture.pre_norm
        seed = itertools.repeat(None) if seeds is None else iter(seeds)
        if self.is_local:
            mask = mask.within(architecture.local_window)

        y = self.attention_norm(x_BTD) if pre_norm else x_BTD
        keys_values = self.keys_values(y, mask.positions)
        if update_cache:
            keys_values = update_cache(keys_values)
        y, observed = self.attend(
            y, keys_values, mask, next(seed), at=at, observe=observe, edit=edit
        )
        x = self.residual(take_positions(x_BTD, at), y, next(seed), self.attention_norm)

        if source:
            keys_values, mask = source
            x = x.reshape(len(mask.visible), -1, architecture.width)
            y = self.cross_attention_norm(x) if pre_norm else x
            y, _ = self.cross_attention.attend(
                y, keys_values, mask, next(seed), edit=edit.within("cross_")
            )
            x = self.residual(x, y, next(seed), self.cross_attention_norm).reshape(x_BTD.shape)

        y = take_positions(x_BTD, at) if architecture.parallel_residual else x
        y = self.feedforward_norm(y) if pre_norm else y
        y = self.mlp(y, next(seed) if architecture.feedforward_dropout else None)
        return self.residual(x, edit("mlp", y), next(seed), self.feedforward_norm), observed

    def mlp(self, x: jax.Array, seed: jax.Array | None) -> jax.Array:
        """out(activation(W x)), or out(activation(W x) * V x) if it is gated."""
        architecture = self.architecture

        @jax.checkpoint  # the gradient keeps only the inputs, which are the block's widest arrays
        def activation(hidden: jax.Array, gate: jax.Array | None) -> jax.Array:
            hidden = activate(hidden, architecture.activation, architecture)
            return hidden if gate is None else hidden * gate

        hidden = self.feedforward_in(x)
        hidden = activation(hidden, self.feedforward_gate(x) if architecture.gated else None)
        return self.feedforward_out(dropout(hidden, architecture.dropout, seed))

    def residual(
        self, x: jax.Array, y: jax.Array, seed: jax.Array | None, norm: Callable[..., jax.Array]
    ) -> jax.Array:
        """x + dropout(y). A post-norm model applies `norm` to the sum."""
        architecture = self.architecture
        # The gradient is a sum over all later layers, which each use would work out again.
        x = barrier(x + dropout(y, architecture.dropout, seed), architecture)
        return sharding_constraint(x if architecture.pre_norm else norm(x), ROWS)


def run_block(
    block: Block, x_BTD: jax.Array, edit: Editor, at: jax.Array | None = None, **options: Any
) -> tuple[jax.Array, Any]:
    """Calls the block, and edits its output, which is the next layer of the residual stream."""
    # An edit gets all positions, so the block may leave out the others only if there is none.
    at_first, at_last = (None, at) if edit.edits else (at, None)

    def run(x: jax.Array) -> tuple[jax.Array, Any]:
        return block(x, at=at_first, edit=edit, **options)

    x, observed = jax.checkpoint(run)(x_BTD) if block.architecture.remat else run(x_BTD)
    return take_positions(edit.in_layer(edit.layer + 1)("residual", x), at_last), observed


def stack_seeds(
    key: jax.Array | None, layers: int, sites: int, part_B: jax.Array | None = None
) -> tuple[jax.Array | None, list[jax.Array | None], jax.Array | None]:
    """Dropout seeds for a stack's input, for the sites in each block, and for its output."""
    if key is None:
        return None, [None] * layers, None
    seeds = dropout_seeds(key, layers + 1, sites)
    if part_B is not None:
        seeds = jnp.concatenate([seeds, jnp.full((layers + 1, sites, 1), part_B[0])], axis=-1)
    input_seed, output_seed = seeds[-1, :2]
    return input_seed, [seeds[index] for index in range(layers)], output_seed


class Outputs(NamedTuple):
    final: jax.Array  # [B, M, D]: what a head reads, after the final norm if there is one
    layers: list[jax.Array]  # the embeddings, then each block: [B, T, D], the last [B, M, D]
    observed: list[Any]  # what the observer returned in each block


class Transformer(nnx.Module):
    editor = NO_EDITS  # `bind` sets it

    def __init__(self, architecture: Architecture, rngs: nnx.Rngs) -> None:
        self.architecture, width = architecture, architecture.width
        self.tokens = TokenTable(architecture, rngs, INITIAL_STD)
        if architecture.positions == "learned":
            rows = architecture.max_positions + architecture.position_offset
            self.positions = small_table(rows, width, rngs)
        elif architecture.positions == "relative":
            self.position_bias = PositionBias(architecture, rngs)
        self.blocks = nnx.List([Block(architecture, rngs, n) for n in range(architecture.layers)])
        if architecture.token_types:
            self.token_types = small_table(architecture.token_types, width, rngs)
        if architecture.embedding_norm:
            self.embedding_norm = norm_layer(architecture, rngs)
        if architecture.pre_norm:
            self.final_norm = norm_layer(architecture, rngs)
        self.dropout_sites = 4 if architecture.feedforward_dropout else 3  # in one block

    def __call__(
        self,
        rows: Rows,
        *,
        dropout_key: jax.Array | None = None,
        at: jax.Array | None = None,
        observe: Observer | Mapping[int, Observer] | None = None,
        mask: AttentionMask | None = None,
        update_cache: Callable[[int, KeysValues], KeysValues] | None = None,
    ) -> Outputs:
        """Runs packed rows. A token sees its own segment and no other.

        Args:
            rows: [B, T] arrays `tokens`, `positions` (from 0 in each segment), `segments`
                (0 for padding) and optionally `token_types`. `causal` is a bool for all rows, or
                is [B].
            dropout_key: None turns dropout off.
            at: [B, M] positions. The last block is computed for these alone.
            observe: One for all blocks, or some by their block's number.
            mask: In place of the rows' own, as for a prefix tree or the keys of a cache.
            update_cache: Turns a block's number and new keys and values into all that it sees.
        """
        architecture, edit = self.architecture, self.editor.on_rows(rows)
        input_seed, seeds, output_seed = stack_seeds(
            dropout_key, architecture.layers, self.dropout_sites, rows.get("part")
        )
        x = dropout(self.embed(rows), architecture.dropout, input_seed)
        x = edit("residual", edit("embeddings", x))
        mask = mask or self.attention_mask(rows)
        layers, observed = [x], []
        for index, block in enumerate(self.blocks):
            x, seen = run_block(
                block,
                x,
                edit.in_layer(index),
                mask=mask,
                seeds=seeds[index],
                at=at if index == architecture.layers - 1 else None,
                observe=observe.get(index) if isinstance(observe, Mapping) else observe,
                update_cache=functools.partial(update_cache, index) if update_cache else None,
            )
            layers.append(x)
            observed.append(seen)
        return Outputs(self.finish(x, output_seed), layers, observed)

    def from_layer(
        self,
        rows: Rows,
        layer: int | jax.Array,
        x_BTD: jax.Array,
        at: jax.Array | None = None,
        mask: AttentionMask | None = None,
    ) -> jax.Array:
        """`Outputs.final`, where `x` stands for `Outputs.layers[layer]`. No lower block is run.

        `layer` may be an input of the program, so that one program serves all layers.
        """
        edit, mask, x = self.editor.on_rows(rows), mask or self.attention_mask(rows), x_BTD

        def run(index: int, at: jax.Array | None, x: jax.Array) -> jax.Array:
            block = self.blocks[index]
            return run_block(block, x, edit.in_layer(index), mask=mask, seeds=None, at=at)[0]

        for index in range(self.architecture.layers):
            kept = at if index == self.architecture.layers - 1 else None
            skip = functools.partial(take_positions, positions_BM=kept)
            x = jax.lax.cond(index >= layer, functools.partial(run, index, kept), skip, x)
        return self.finish(x, None)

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

    def attention_mask(self, rows: Rows) -> AttentionMask:
        kind, segments = self.architecture.positions, rows["segments"]
        return AttentionMask(
            segment_mask(segments, rows["causal"]),
            bias=self.position_bias(segments.shape[1]) if kind == "relative" else None,
            positions=rows["positions"] if kind == "rotary" else None,
            segments=segments,
            causal=rows["causal"],
        )

    def finish(self, x: jax.Array, seed: jax.Array | None) -> jax.Array:
        """What the head reads of the last block's output."""
        return self.final_norm(x) if self.architecture.pre_norm else x
