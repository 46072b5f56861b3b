"""Greedy and beam decoding with a key-value cache, each as one compiled loop.

Shape letters: B inputs, K beams, N the most new tokens, V vocabulary.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from syntaxjax.models.architecture import Params
from syntaxjax.models.encoder_decoder import Seq2SeqArchitecture, bind_t5
from syntaxjax.models.layers.attention import Memory, Sight
from syntaxjax.models.layers.transformer import Rows

#: (tokens [B * K], position, cache) -> (logits [B * K, V], cache)
_Advance = Callable[[jax.Array, jax.Array, list[Memory]], tuple[jax.Array, list[Memory]]]

_FIRST_ROOM = 48


class _Search(NamedTuple):
    position: jax.Array
    cache: list[Memory]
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
    memories = _swapped(network.decoder.memories(network.encode(rows).final))
    source_sight = Sight(rows["segments"][:, None, :] > 0)
    positions = network.decoder.position_bias(most_tokens)

    def advance(
        tokens: jax.Array, position: jax.Array, cache: list[Memory]
    ) -> tuple[jax.Array, list[Memory]]:
        cache = list(cache)

        def remember(layer: int, new: Memory) -> Memory:
            write = functools.partial(jax.lax.dynamic_update_slice_in_dim, axis=2)
            cache[layer] = jax.tree.map(
                lambda a, b: write(a, b, position), cache[layer], _swapped(new)
            )
            return _swapped(cache[layer])

        room = cache[0][0].shape[2]
        earlier = (jnp.arange(room) <= position)[None, None]
        sight = Sight(earlier, positions[:, position, None, :room])
        embedded = network.body.tokens(tokens[:, None])
        hidden = network.decoder(
            embedded, sight, _swapped(memories), source_sight, remember=remember
        )
        return network.logits(hidden[:, 0]), cache

    inputs = len(rows["tokens"])
    shape = inputs * beams, architecture.heads, 0, architecture.head_width
    empty = jnp.zeros(shape, architecture.array_dtype)
    search = _Search(
        position=jnp.int32(0),
        cache=[(empty, empty)] * architecture.decoder_layers,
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
    for room in sorted({min(_FIRST_ROOM, most_tokens), most_tokens}):
        search = _search_until(room, step, search)
    return (search.tokens if search.best_tokens is None else search.best_tokens)[:, 0, 1:]


def _swapped(memory: Any) -> Any:
    """Between [B, T, H, d] and [B, H, T, d]. The loop holds the latter, so no step transposes."""
    return jax.tree.map(lambda x: x.swapaxes(1, 2), memory)


def _search_until(room: int, step: Callable[[_Search], _Search], search: _Search) -> _Search:
    def grown(x: jax.Array) -> jax.Array:
        return jnp.pad(x, [(0, 0), (0, 0), (0, room - x.shape[2]), (0, 0)])

    search = search._replace(cache=jax.tree.map(grown, search.cache))
    return jax.lax.while_loop(lambda s: (s.position < room) & ~s.done.all(), step, search)


def _greedy_step(advance: _Advance, end_id: int, search: _Search) -> _Search:
    logits, cache = advance(search.tokens[:, 0, search.position], search.position, search.cache)
    chosen, position = logits.argmax(axis=-1), search.position + 1
    tokens = search.tokens.at[:, 0, position].set(chosen)
    return _Search(position, cache, tokens, search.done | (chosen == end_id))


def _beam_step(advance: _Advance, end_id: int, length_penalty: float, search: _Search) -> _Search:
    """A finished beam scores log p / length ** penalty. The rules are transformers' defaults."""
    assert search.scores is not None and search.best_tokens is not None
    assert search.best_scores is not None
    (inputs, beams, room), position = search.tokens.shape, search.position + 1
    each = jnp.arange(inputs)[:, None]
    last = search.tokens[:, :, search.position].ravel()
    logits, cache = advance(last, search.position, search.cache)
    totals = search.scores[..., None] + jax.nn.log_softmax(logits).reshape(inputs, beams, -1)

    # At most K of the best 2K end here, so K are left to go on.
    scores, choices = jax.lax.top_k(totals.reshape(inputs, -1), 2 * beams)
    parents, chosen = jnp.divmod(choices, logits.shape[-1])
    tokens = search.tokens[each, parents].at[:, :, position].set(chosen)
    ended = (chosen == end_id) | (position == room - 1)

    divisor = position**length_penalty
    finishing = ended & (jnp.arange(2 * beams) < beams) & ~search.done[:, None]
    pooled = jnp.hstack([search.best_scores, jnp.where(finishing, scores / divisor, -jnp.inf)])
    best_scores, best = jax.lax.top_k(pooled, beams)
    best_tokens = jnp.hstack([search.best_tokens, tokens])[each, best]

    scores, kept = jax.lax.top_k(jnp.where(ended, -jnp.inf, scores), beams)
    sources = (each * beams + parents[each, kept]).ravel()
    cache = jax.tree.map(lambda x: x[sources], cache)
    done = search.done | (scores[:, 0] / divisor <= best_scores[:, -1])
    return _Search(position, cache, tokens[each, kept], done, scores, best_tokens, best_scores)
