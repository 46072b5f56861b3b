"""Greedy decoding by a causal network, with a key-value cache, as one compiled loop.

Shape letters: B prompts, T tokens of the longest text, H heads, d head width, V vocabulary.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from syntaxjax.models.architecture import Architecture, Params
from syntaxjax.models.attention import KeysValues
from syntaxjax.models.attention_mask import AttentionMask
from syntaxjax.models.layers import take_positions
from syntaxjax.models.networks import LanguageModel, bind
from syntaxjax.models.transformer import Rows, Transformer

#: For each block, [B, H, T, d] keys and values. In this order of axes, no step transposes them.
_Cache = list[KeysValues]


class _Texts(NamedTuple):
    """Each text starts at the left of its row, so a token's place there is its position."""

    tokens: jax.Array  # [B, T]
    lengths: jax.Array  # [B]
    done: jax.Array  # [B]
    cache: _Cache


@functools.partial(jax.jit, static_argnums=(0, 3, 4))
def continue_prompts(
    architecture: Architecture, params: Params, rows: Rows, most_tokens: int, end_id: int
) -> tuple[jax.Array, jax.Array]:
    """[B, T] each prompt with its continuation, and [B] their lengths, without the end token."""
    network, row = bind(architecture, params), jnp.arange(len(rows["tokens"]))
    longest = min(rows["tokens"].shape[1] + most_tokens, architecture.max_positions)
    lengths = rows["segments"].sum(axis=1)
    limits = jnp.minimum(lengths + most_tokens, longest)

    def append(texts: _Texts, logits_BV: jax.Array, cache: _Cache) -> _Texts:
        chosen = logits_BV.argmax(axis=-1).astype(texts.tokens.dtype)
        tokens = texts.tokens.at[row, texts.lengths].set(chosen, mode="drop")
        done = texts.done | (chosen == end_id)
        lengths = texts.lengths + ~done
        return _Texts(tokens, lengths, done | (lengths == limits), cache)

    tokens = jnp.pad(rows["tokens"], ((0, 0), (0, longest - rows["tokens"].shape[1])))
    texts = _Texts(tokens, lengths, done=lengths == 0, cache=[])
    # A body of a user's own may mix tokens in ways that a cache of keys and values would miss.
    has_cache = type(network.body) is Transformer
    if has_cache:
        texts = append(texts, *_read_prompts(network, rows, longest))
    read = _read_last_token if has_cache else _read_again
    texts = jax.lax.while_loop(
        lambda texts: ~texts.done.all(), lambda texts: append(texts, *read(network, texts)), texts
    )
    return texts.tokens, texts.lengths


def _read_prompts(network: LanguageModel, rows: Rows, longest: int) -> tuple[jax.Array, _Cache]:
    """The logits after each prompt, and a cache with room for `longest` tokens."""
    cache = []

    def cached(x_BTHd: jax.Array) -> jax.Array:
        room = longest - x_BTHd.shape[1]
        return jnp.pad(x_BTHd.swapaxes(1, 2), ((0, 0), (0, 0), (0, room), (0, 0)))

    def fill_cache(block: int, new: KeysValues) -> KeysValues:
        cache.append(jax.tree.map(cached, new))
        return new

    last_B1 = rows["segments"].sum(axis=1, keepdims=True) - 1
    hidden = network.body({**rows, "causal": True}, at=last_B1, update_cache=fill_cache).final
    return network.logits(hidden[:, 0]), cache


def _read_last_token(network: LanguageModel, texts: _Texts) -> tuple[jax.Array, _Cache]:
    """The logits after each text, of which the cache lacks only the last token."""
    body, cache, (count, longest) = network.body, list(texts.cache), texts.tokens.shape
    at_B1 = jnp.maximum(texts.lengths - 1, 0)[:, None]

    def write(cached: jax.Array, new_B1Hd: jax.Array) -> jax.Array:
        return cached.at[jnp.arange(count), :, at_B1[:, 0]].set(new_B1Hd[:, 0])

    def update_cache(block: int, new: KeysValues) -> KeysValues:
        cache[block] = jax.tree.map(write, cache[block], new)
        return jax.tree.map(lambda x: x.swapaxes(1, 2), cache[block])

    kind = body.architecture.positions
    mask = AttentionMask(
        visible=jnp.arange(longest) <= at_B1[..., None],
        bias=body.position_bias(longest)[:, at_B1].swapaxes(0, 1) if kind == "relative" else None,
        positions=at_B1 if kind == "rotary" else None,
        queries=at_B1,
    )
    rows = {"tokens": take_positions(texts.tokens, at_B1), "positions": at_B1}
    return network.logits(body(rows, mask=mask, update_cache=update_cache).final[:, 0]), cache


def _read_again(network: LanguageModel, texts: _Texts) -> tuple[jax.Array, _Cache]:
    """The logits after each text, from all of its tokens."""
    index = jnp.arange(texts.tokens.shape[1])
    segments = (index < texts.lengths[:, None]).astype(int)
    rows = {"tokens": texts.tokens, "segments": segments, "positions": index * segments}
    return network.logits(network.hidden_at({**rows, "causal": True}, texts.lengths - 1)), []
