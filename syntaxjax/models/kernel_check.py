"""A quick test of a fused attention kernel against plain attention, on the device itself."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from syntaxjax.models.architecture import Architecture
from syntaxjax.models.attention import attention_weights
from syntaxjax.models.attention_mask import AttentionMask, segment_mask
from syntaxjax.models.fused_attention import fused_attention

#: bfloat16 rounds by 0.4%. One key too many or too few in each row moves a result by 10% or more.
_TOLERANCE = 0.03


@functools.cache
def disagreement(architecture: Architecture, length: int, device: Any) -> str:
    """How `architecture.attention` differs in values or gradients, or fails. Empty if it is right.

    It is tried at the model's own sizes, on packed rows: causal ones, masked ones and a mix.
    """
    random, rows = np.random.default_rng(0), 2
    shape = 4, rows, length, architecture.heads, architecture.head_size
    arrays = random.standard_normal(shape, np.float32).astype(jnp.dtype(architecture.dtype))
    # The first row has short examples and padding. The second is one example, across all blocks.
    at = np.arange(length)
    segments = np.array([np.where(at < length - 3, 1 + at // 7, 0), np.ones(length)], np.int32)
    try:
        on_device = jax.device_put((arrays, segments), device)
        worst = np.max(jax.device_get(_errors(architecture, *on_device)))
    except Exception as error:  # each compiler and driver has errors of its own
        cause = " ".join(str(error).split())[:200]
        return f"the {architecture.attention} kernel fails here ({type(error).__name__}: {cause})"
    if worst <= _TOLERANCE:
        return ""
    return f"the {architecture.attention} kernel differs from plain attention by {worst:.0%} here"


@functools.partial(jax.jit, static_argnums=0)
def _errors(architecture: Architecture, arrays: jax.Array, segments: jax.Array) -> jax.Array:
    """For each mask and each row: those of the output and its three gradients, by their norms."""

    def plain(q: jax.Array, k: jax.Array, v: jax.Array, mask: AttentionMask) -> jax.Array:
        weights = attention_weights(architecture, q, k, mask)
        return jnp.einsum("bhmt,bthd->bmhd", weights, v)

    def results(attend: Any, arrays: jax.Array, mask: AttentionMask) -> jax.Array:
        *inputs, cotangent = arrays
        output, pullback = jax.vjp(lambda q, k, v: attend(q, k, v, mask), *inputs)
        stacked = jnp.stack([output, *pullback(cotangent)]).astype(jnp.float32)
        return stacked.reshape(*stacked.shape[:2], -1)

    kinds: tuple[bool | jax.Array, ...] = False, True, jnp.array([True, False])
    masks = [
        AttentionMask(segment_mask(segments, causal), segments=segments, causal=causal)
        for causal in kinds
    ]
    if any(map(architecture.is_local, range(architecture.layers))):
        masks += [mask.within(architecture.local_window) for mask in masks]
    errors = []
    for mask in masks:
        fused = results(functools.partial(fused_attention, architecture), arrays, mask)
        with jax.default_matmul_precision("highest"):
            expected = results(plain, arrays.astype(jnp.float32), mask)
        errors.append(jnp.linalg.norm(fused - expected, axis=2) / jnp.linalg.norm(expected, axis=2))
    return jnp.stack(errors)
