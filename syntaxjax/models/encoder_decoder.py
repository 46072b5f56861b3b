"""An encoder and a decoder of the shared blocks, with a prefix of vectors before the input.

Shape letters: B rows, T source tokens, M target tokens, D width.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import nnx

from syntaxjax.models.architecture import Architecture, Params
from syntaxjax.models.attention import KeysValues, PositionBias
from syntaxjax.models.attention_mask import AttentionMask, segment_mask
from syntaxjax.models.edits import NO_EDITS
from syntaxjax.models.layers import TokenTable, dropout, norm_layer, small_table, take_positions
from syntaxjax.models.networks import LanguageModel, bind
from syntaxjax.models.transformer import Block, Outputs, Rows, Transformer, run_block, stack_seeds

_DROPOUT_SITES = 6  # two in each of a decoder block's three sublayers


@dataclasses.dataclass(frozen=True, kw_only=True)
class Seq2SeqArchitecture(Architecture):
    """`layers` is the encoder's depth. Positions are relative, so `max_positions` is a limit."""

    decoder_layers: int
    scale_output: bool  # by width ** -0.5, before the output table
    relations: tuple[str, ...] = ()  # those that a rule of STEP can name; none without STEP
    operations: int = 14  # that a rule can name
    tuned_prefix: int = 0  # vectors that take the rules' place after fine-tuning

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "relations", tuple(self.relations))  # JSON gives a list


class Encoder(Transformer):
    """`rows` may have `prefix` [B, T]: a row of `prefix_table` to embed, or -1 for the token."""

    def __init__(self, architecture: Architecture, rngs: nnx.Rngs) -> None:
        # The order of these draws decides a seed's first weights.
        self.architecture = architecture
        self.tokens = TokenTable(architecture, rngs, std=1)
        self.position_bias = PositionBias(architecture, rngs)
        self.final_norm = norm_layer(architecture, rngs)
        self.blocks = nnx.List([Block(architecture, rngs, n) for n in range(architecture.layers)])
        self.dropout_sites = _DROPOUT_SITES

    def embed(self, rows: Rows) -> jax.Array:
        x = self.tokens(rows["tokens"])
        if "prefix_table" not in rows:
            return x
        return jnp.where(rows["prefix"][..., None] >= 0, rows["prefix_table"][rows["prefix"]], x)

    def attention_mask(self, rows: Rows) -> AttentionMask:
        return super().attention_mask({**rows, "causal": False})

    def finish(self, x: jax.Array, seed: jax.Array | None) -> jax.Array:
        return dropout(self.final_norm(x), self.architecture.dropout, seed)


class Decoder(nnx.Module):
    editor = NO_EDITS  # `bind` sets it

    def __init__(self, architecture: Seq2SeqArchitecture, rngs: nnx.Rngs) -> None:
        self.architecture = architecture
        self.position_bias = PositionBias(architecture, rngs, causal=True)
        self.final_norm = norm_layer(architecture, rngs)
        numbers = range(architecture.decoder_layers)
        self.blocks = nnx.List([Block(architecture, rngs, n, in_decoder=True) for n in numbers])

    def source_keys_values(self, encoded_BTD: jax.Array) -> list[KeysValues]:
        """What each block's cross-attention reads of the encoder's output."""
        return [block.cross_attention.keys_values(encoded_BTD) for block in self.blocks]

    def __call__(
        self,
        x_BMD: jax.Array,
        rows: Rows,
        mask: AttentionMask,
        source: list[KeysValues],
        source_mask: AttentionMask,
        dropout_key: jax.Array | None = None,
        update_cache: Callable[[int, KeysValues], KeysValues] | None = None,
    ) -> jax.Array:
        """`rows` has the targets' `segments` or `positions`. See `Transformer.__call__`."""
        architecture, edit = self.architecture, self.editor.within("decoder.").on_rows(rows)
        input_seed, seeds, output_seed = stack_seeds(
            dropout_key, len(self.blocks), _DROPOUT_SITES, rows.get("part")
        )
        x = dropout(x_BMD, architecture.dropout, input_seed)
        x = edit("residual", edit("embeddings", x))
        for index, block in enumerate(self.blocks):
            x, _ = run_block(
                block,
                x,
                edit.in_layer(index),
                mask=mask,
                seeds=seeds[index],
                update_cache=functools.partial(update_cache, index) if update_cache else None,
                source=(source[index], source_mask),
            )
        return dropout(self.final_norm(x), architecture.dropout, output_seed)


class RuleTables(nnx.Module):
    """The prefix vectors of STEP's rules. Relation 0 is that of the filler slots."""

    def __init__(self, architecture: Seq2SeqArchitecture, rngs: nnx.Rngs) -> None:
        self.relations = small_table(len(architecture.relations) + 1, architecture.width, rngs, 1)
        self.operations = small_table(architecture.operations, architecture.width, rngs, 1)

    def __call__(self) -> jax.Array:
        """Row `relation * operations + operation` is that rule's vector: the sum of two rows."""
        sums = self.relations.embedding[...][:, None] + self.operations.embedding[...]
        return sums.reshape(-1, sums.shape[-1])


class EncoderDecoder(LanguageModel):
    """The encoder is the `body`, so probes read it as they read other families."""

    architecture: Seq2SeqArchitecture

    def __init__(self, architecture: Seq2SeqArchitecture, rngs: nnx.Rngs) -> None:
        self.architecture, width = architecture, architecture.width
        self.body, self.decoder = Encoder(architecture, rngs), Decoder(architecture, rngs)
        if not architecture.tie_embeddings:
            std = 1 if architecture.scale_output else width**-0.5
            self.output = TokenTable(architecture, rngs, std)
        if architecture.relations:
            self.rules = RuleTables(architecture, rngs)
        if architecture.tuned_prefix:
            self.prefix = small_table(architecture.tuned_prefix, width, rngs, 1)

    def features(self, hidden: jax.Array) -> jax.Array:
        architecture = self.architecture
        return hidden * architecture.width**-0.5 if architecture.scale_output else hidden

    def encode(self, rows: Rows, **options: Any) -> Outputs:
        """`rows["prefix"]` indexes the tuned prefix if there is one, and else the rules."""
        if "prefix" in rows and self.architecture.tuned_prefix:
            rows = {**rows, "prefix_table": self.prefix.embedding[...]}
        elif "prefix" in rows and self.architecture.relations:
            rows = {**rows, "prefix_table": self.rules()}
        return self.body(rows, **options)

    def decode(
        self, encoded: jax.Array, rows: Rows, dropout_key: jax.Array | None = None
    ) -> jax.Array:
        """[B, M, D] for `target_tokens`. A target sees the source with its segment number."""
        targets = rows["target_segments"]
        bias = self.decoder.position_bias(targets.shape[1])
        return self.decoder(
            self.body.tokens(rows["target_tokens"]),
            rows={"segments": targets, "part": rows.get("part")},
            mask=AttentionMask(segment_mask(targets, causal=True), bias),
            source=self.decoder.source_keys_values(encoded),
            source_mask=AttentionMask(targets[:, :, None] == rows["segments"][:, None, :]),
            dropout_key=dropout_key,
        )

    def hidden_at(self, rows: Rows, at_B: jax.Array) -> jax.Array:
        """The decoder's state once it has repeated the sentinel at `at`, as in denoising."""
        return self._after_sentinel(self.body(rows).final, rows, at_B[:, None])[:, 0]

    def hidden_from(
        self, rows: Rows, layer: jax.Array, x_BTD: jax.Array, mask: AttentionMask | None = None
    ) -> jax.Array:
        """The layer is the encoder's, and each row has one sentinel."""
        encoded = self.body.from_layer(rows, layer, x_BTD, mask=mask)
        return self._after_sentinel(encoded, rows, rows["at"])

    def _after_sentinel(self, encoded: jax.Array, rows: Rows, at_B1: jax.Array) -> jax.Array:
        sentinel = take_positions(rows["tokens"], at_B1)
        tokens = jnp.pad(sentinel, ((0, 0), (1, 0)), constant_values=self.architecture.padding_id)
        targets = {"target_tokens": tokens, "target_segments": jnp.ones_like(tokens)}
        return self.decode(encoded, {**rows, **targets})[:, 1:]


def bind_t5(architecture: Seq2SeqArchitecture, params: Params) -> EncoderDecoder:
    return cast(EncoderDecoder, bind(architecture, params))
