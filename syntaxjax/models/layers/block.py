"""The one transformer block, for every family.

Shape letters: B rows, T tokens, M chosen positions, D width.
"""

import itertools
from typing import Any

import jax
from flax import nnx

from syntaxjax.models.architecture import Architecture
from syntaxjax.models.axes import ROWS
from syntaxjax.models.layers.attention import Attention, Memory, Seeds, Sight
from syntaxjax.models.layers.basic import (
    NARROWING,
    WIDENING,
    Linear,
    activate,
    initial_std,
    norm_layer,
    stored,
    take_positions,
)
from syntaxjax.models.layers.dropout import dropout
from syntaxjax.models.layers.sharding import split


class FeedForward(nnx.Module):
    """A residual sublayer: out(activation(W x)), or out(activation(W x) * V x) if it is gated."""

    def __init__(self, architecture: Architecture, rngs: nnx.Rngs) -> None:
        self.architecture = architecture
        width, units = architecture.width, architecture.feedforward
        std = initial_std(architecture, width)
        self.activated = Linear(width, units, architecture, rngs, WIDENING, std)
        if architecture.gated:
            self.gated = Linear(width, units, architecture, rngs, WIDENING, std)
        out_std = initial_std(architecture, units, is_output=True)
        self.out = Linear(units, width, architecture, rngs, NARROWING, out_std)
        self.norm = norm_layer(architecture, rngs)

    def __call__(self, x: jax.Array, read: jax.Array, seeds: Seeds) -> jax.Array:
        """Adds to the residual stream `x` what it makes of `read`, which is usually `x` itself."""
        architecture = self.architecture
        normed = self.norm(read) if architecture.pre_norm else read

        @jax.checkpoint  # its gradient keeps the inputs alone, which are the layer's widest arrays
        def units_of(activated: jax.Array, gate: jax.Array | None) -> jax.Array:
            units = activate(activated, architecture.activation, architecture)
            return units if gate is None else units * gate

        units = units_of(self.activated(normed), self.gated(normed) if architecture.gated else None)
        if architecture.feedforward_dropout:
            units = dropout(units, architecture.dropout, next(seeds))
        x = stored(x + dropout(self.out(units), architecture.dropout, next(seeds)), architecture)
        return split(x if architecture.pre_norm else self.norm(x), ROWS)


class Block(nnx.Module):
    """Self-attention, then a decoder's attention to its source, then a feed-forward layer."""

    def __init__(
        self, architecture: Architecture, rngs: nnx.Rngs, number: int, cross: bool = False
    ) -> None:
        self.architecture, self.number = architecture, number
        self.attention = Attention(architecture, rngs, number)
        if cross:
            self.cross_attention = Attention(architecture, rngs)
        self.feedforward = FeedForward(architecture, rngs)

    def __call__(
        self,
        x_BTD: jax.Array,
        seeds: jax.Array | None,
        sight: Sight,
        source: tuple[Memory, Sight] | None = None,
        **options: Any,
    ) -> tuple[jax.Array, Any]:
        """The block's output, and what an observer returned.

        Args:
            x_BTD: The residual stream.
            seeds: [sites, 2] for dropout, or None to turn it off.
            sight: What each position sees of its own row.
            source: The encoder's keys and values, and which of them each position sees. With k
                times as many rows as the source, each k neighbouring rows share one of its rows.
            options: Those of `Attention`, for the self-attention.
        """
        each_seed: Seeds = itertools.repeat(None) if seeds is None else iter(seeds)
        if self.architecture.is_local(self.number):
            sight = sight.within(self.architecture.local_window)
        x, observed = self.attention(x_BTD, sight, each_seed, **options)
        if source:
            memory, of_source = source
            by_source = x.reshape(len(of_source.visible), -1, x.shape[-1])
            by_source, _ = self.cross_attention(by_source, of_source, each_seed, memory=memory)
            x = by_source.reshape(x.shape)
        read = (
            take_positions(x_BTD, options.get("at")) if self.architecture.parallel_residual else x
        )
        return self.feedforward(x, read, each_seed), observed
