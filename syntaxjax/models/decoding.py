"""A T5's greedy and beam decoding with a key-value cache, each as one compiled loop.

Shape letters: B inputs, K beams, N the most new tokens, V vocabulary.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from syntaxjax.models.architecture import Params
from syntaxjax.models.attention import KeysValues
from syntaxjax.models.attention_mask import AttentionMask
from syntaxjax.models.encoder_decoder import Seq2SeqArchitecture, bind_t5
from syntaxjax.models.transformer import Rows

#: The key-value cache: for each block of the decoder, [B * K, H, T, d] keys and values.
_Cache = list[KeysValues]
#: (tokens [B * K], position, cache) -> (logits [B * K, V], cache)
_Advance = Callable[[jax.Array, jax.Array, _Cache], tuple[jax.Array, _Cache]]

_FIRST_CACHE_LENGTH = 48


class _Search(NamedTuple):
    position: jax.Array
    cache: _Cache
    tokens: jax.Array  # [B, K, N + 1], from the start token
    done: jax.Array  # [B]
    scores: jax.Array | None = None  # [B, K] log-probabilities of the open beams
    best_tokens: jax.Array | None = None  # [B, K, N + 1] finished beams, the best first
    best_scores: jax.Array | None = None


@functools.partial(jax.jit, static_argnums=(0, 3, 4))
def decode(
    architecture: Seq2SeqArchitecture,
    params: Params,
    rows: Rows,
    most_tokens: int,
    beams: int = 1,
    length_penalty: float = 1.0,
) -> jax.Array:
    """[B, N] for one input a row. What follows a row's first end token means nothing."""
    network = bind_t5(architecture, params)
    source = _swapped(network.decoder.source_keys_values(network.encode(rows).final))
    source_mask = AttentionMask(rows["segments"][:, None, :] > 0)
    bias = network.decoder.position_bias(most_tokens)

    def advance(tokens: jax.Array, position: jax.Array, cache: _Cache) -> tuple[jax.Array, _Cache]:
        cache = list(cache)

        def write(cached: jax.Array, new: jax.Array) -> jax.Array:
            return jax.lax.dynamic_update_slice_in_dim(cached, new, position, axis=2)

        def update_cache(block: int, new: KeysValues) -> KeysValues:
            cache[block] = jax.tree.map(write, cache[block], _swapped(new))
            return _swapped(cache[block])

        length = cache[0].keys.shape[2]
        is_written = (jnp.arange(length) <= position)[None, None]
        mask = AttentionMask(is_written, bias[:, position, None, :length])
        x = network.body.tokens(tokens[:, None])
        targets = {"positions": position}
        x = network.decoder(
            x, targets, mask, _swapped(source), source_mask, update_cache=update_cache
        )
        return network.logits(x[:, 0]), cache

    inputs = len(rows["tokens"])
    shape = inputs * beams, architecture.heads, 0, architecture.head_width
    empty = jnp.zeros(shape, architecture.array_dtype)
    search = _Search(
        position=jnp.int32(0),
        cache=[KeysValues(empty, empty)] * architecture.decoder_layers,
        tokens=jnp.full((inputs, beams, most_tokens + 1), architecture.padding_id),
        done=~rows["segments"].any(axis=1),
    )
    step = functools.partial(_greedy_step, advance, architecture.end_id)
    if beams > 1:
        never = jnp.full((inputs, beams), -jnp.inf, jnp.float32)
        search = search._replace(
            scores=never.at[:, 0].set(0), best_tokens=search.tokens, best_scores=never
        )
        step = functools.partial(_beam_step, advance, architecture.end_id, length_penalty)
    # Every step reads the whole cache, and most outputs are short, so it starts small.
    for length in sorted({min(_FIRST_CACHE_LENGTH, most_tokens), most_tokens}):
        search = _search_until(length, step, search)
    return (search.tokens if search.best_tokens is None else search.best_tokens)[:, 0, 1:]


def _swapped(keys_values: Any) -> Any:
    """Between [B, T, H, d] and [B, H, T, d]. The loop holds the latter, so no step transposes."""
    return jax.tree.map(lambda x: x.swapaxes(1, 2), keys_values)


def _search_until(length: int, step: Callable[[_Search], _Search], search: _Search) -> _Search:
    def grown(x: jax.Array) -> jax.Array:
        return jnp.pad(x, [(0, 0), (0, 0), (0, length - x.shape[2]), (0, 0)])

    search = search._replace(cache=jax.tree.map(grown, search.cache))
    return jax.lax.while_loop(lambda s: (s.position < length) & ~s.done.all(), step, search)


def _greedy_step(advance: _Advance, end_id: int, search: _Search) -> _Search:
    logits, cache = advance(search.tokens[:, 0, search.position], search.position, search.cache)
    chosen, position = logits.argmax(axis=-1), search.position + 1
    tokens = search.tokens.at[:, 0, position].set(chosen)
    return _Search(position, cache, tokens, search.done | (chosen == end_id))


def _beam_step(advance: _Advance, end_id: int, length_penalty: float, search: _Search) -> _Search:
    """A finished beam scores log p / length ** penalty. The rules are transformers' defaults."""
    assert search.scores is not None and search.best_tokens is not None
    assert search.best_scores is not None
    inputs, beams, length = search.tokens.shape
    position = search.position + 1
    row = jnp.arange(inputs)[:, None]
    last = search.tokens[:, :, search.position].ravel()
    logits, cache = advance(last, search.position, search.cache)
    totals = search.scores[..., None] + jax.nn.log_softmax(logits).reshape(inputs, beams, -1)

    # At most K of the best 2K end here, so K are left to go on.
    scores, choices = jax.lax.top_k(totals.reshape(inputs, -1), 2 * beams)
    parents, chosen = jnp.divmod(choices, logits.shape[-1])
    tokens = search.tokens[row, parents].at[:, :, position].set(chosen)
    ended = (chosen == end_id) | (position == length - 1)

    divisor = position**length_penalty
    finishing = ended & (jnp.arange(2 * beams) < beams) & ~search.done[:, None]
    pooled = jnp.hstack([search.best_scores, jnp.where(finishing, scores / divisor, -jnp.inf)])
    best_scores, best = jax.lax.top_k(pooled, beams)
    best_tokens = jnp.hstack([search.best_tokens, tokens])[row, best]

    scores, kept = jax.lax.top_k(jnp.where(ended, -jnp.inf, scores), beams)
    sources = (row * beams + parents[row, kept]).ravel()
    cache = jax.tree.map(lambda x: x[sources], cache)
    done = search.done | (scores[:, 0] / divisor <= best_scores[:, -1])
    return _Search(position, cache, tokens[row, kept], done, scores, best_tokens, best_scores)
