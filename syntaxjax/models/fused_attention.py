"""Attention by an accelerator's own kernel, which never stores the weights.

Shape letters: B rows, T tokens, H heads, d head width.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from syntaxjax.models.architecture import Architecture
from syntaxjax.models.attention_mask import AttentionMask
from syntaxjax.models.sharding import AXES, ROWS, TENSOR

KERNELS = {"gpu": "cudnn", "tpu": "splash"}
_SPLASH_BLOCKS = (512, 384, 256, 128)  # a TPU works in tiles of 128


def obstacle(architecture: Architecture, length: int, device: Any, platform: str) -> str | None:
    """Why no kernel can compute exactly this model's attention, if none can."""
    head_width, on_gpu = architecture.head_size, platform == "gpu"
    multiple = 2 if on_gpu else _SPLASH_BLOCKS[-1]
    reasons = {
        "it needs a GPU or a TPU": platform not in KERNELS,
        "relative positions add a learned bias to the scores": architecture.positions == "relative",
        "the scores are not divided by sqrt(d)": not architecture.scale_scores,
        # Splash has no dropout. cuDNN's seed is compiled in and it counts its own calls, so its
        # masks would follow from neither the run's seed nor the step.
        "model.attention_dropout is not 0": architecture.attention_dropout > 0,
        f"data.sequence_length is not a multiple of {multiple}": length % multiple,
        "cuDNN needs an NVIDIA GPU from Ampere on": on_gpu and compute_capability(device) < 8,
        "the kernels multiply in bfloat16": architecture.dtype != "bfloat16",
        "cuDNN needs a head width of 8, 16, ... 128": on_gpu and head_width not in range(8, 129, 8),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def compute_capability(device: Any) -> float:
    """That of an NVIDIA GPU, such as 7.5 for a T4. 0 for any other device."""
    try:
        return float(device.compute_capability)
    except (AttributeError, TypeError, ValueError):  # AMD's is a name, such as gfx90a
        return 0


def fused_attention(
    architecture: Architecture,
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    mask: AttentionMask,
) -> jax.Array:
    """softmax(q.k / sqrt(d)) v over the visible keys. All are [B, T, H, d]."""
    attend: Any
    by_row: tuple[Any, ...]
    if architecture.attention == "cudnn":
        # The mask says everything. Told that all rows are causal, cuDNN also skips blocks.
        attend = _folding_vmap(functools.partial(_cudnn, mask.causal is True))
        by_row = (mask.visible,)
    elif isinstance(mask.causal, bool):
        attend, by_row = functools.partial(_splash, mask.causal, mask.window), (mask.segments,)
    else:
        is_causal = jnp.broadcast_to(mask.causal, len(queries))
        attend, by_row = functools.partial(_splash_mixed, mask.window), (mask.segments, is_causal)
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.axis_names == AXES and mesh.size > 1:  # the compiler cannot split a kernel
        by_head = jax.P(ROWS, None, TENSOR)
        specs = by_head, by_head, by_head, *[jax.P(ROWS)] * len(by_row)
        attend = jax.shard_map(attend, in_specs=specs, out_specs=by_head, check_vma=False)
    return attend(queries, keys, values, *by_row)


def _cudnn(
    causal: bool, queries: jax.Array, keys: jax.Array, values: jax.Array, visible_BTT: jax.Array
) -> jax.Array:
    return jax.nn.dot_product_attention(
        queries, keys, values, mask=visible_BTT[:, None], is_causal=causal, implementation="cudnn"
    )


def _folding_vmap(attend: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """`attend`, which under `vmap` gets the mapped axis as further rows, and so does its gradient.

    JAX's own rule for cuDNN fails on a mask that the heads share. A rule of our own cannot be
    differentiated, so the backward pass runs the kernel again.
    """

    def gradients(g: jax.Array, q: jax.Array, k: jax.Array, v: jax.Array, mask: jax.Array) -> Any:
        return jax.vjp(lambda q, k, v: attend(q, k, v, mask), q, k, v)[1](g)

    forward, backward = _over_rows(attend), _over_rows(gradients)
    folding = jax.custom_vjp(lambda *arrays: forward(*arrays))
    folding.defvjp(
        lambda *arrays: (forward(*arrays), arrays), lambda arrays, g: (*backward(g, *arrays), None)
    )
    return folding


def _over_rows(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function whose arguments and results all start with independent rows."""
    mappable = jax.custom_batching.custom_vmap(lambda *arrays: function(*arrays))

    @mappable.def_vmap
    def rule(size: int, is_mapped: list[bool], *arrays: jax.Array) -> tuple[Any, Any]:
        stacked = (
            x if mapped else jnp.broadcast_to(x, (size, *x.shape))
            for x, mapped in zip(arrays, is_mapped, strict=True)
        )
        results = mappable(*(x.reshape(-1, *x.shape[2:]) for x in stacked))
        results = jax.tree.map(lambda x: x.reshape(size, -1, *x.shape[1:]), results)
        return results, jax.tree.map(lambda _: True, results)

    return mappable


def splash_block(length: int) -> int:
    """The widest that divides a row. Narrow blocks leave the chip waiting for its memory."""
    return next(block for block in _SPLASH_BLOCKS if length % block == 0)


def _splash(
    causal: bool,
    window: int,
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    segments: jax.Array,
) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, width = queries.shape
    mask: Any = (splash.CausalMask if causal else splash.FullMask)((length, length))
    if window:
        mask = splash.LocalMask((length, length), (window, 0 if causal else window), offset=0)
    block = splash_block(length)
    sizes = splash.BlockSizes(
        block_q=block,
        block_kv=block,
        block_kv_compute=block,
        block_q_dkv=block,
        block_kv_dkv=block,
        block_kv_dkv_compute=block,
        block_q_dq=block,
        block_kv_dq=block,
    )
    kernel = splash.make_splash_mha_single_device(
        splash.MultiHeadMask([mask] * heads), block_sizes=sizes
    )
    by_head = (x.swapaxes(1, 2) for x in (queries * width**-0.5, keys, values))
    return jax.vmap(kernel)(*by_head, splash.SegmentIds(segments, segments)).swapaxes(1, 2)


def _splash_mixed(window: int, *arrays: jax.Array) -> jax.Array:
    """Splash's mask is compiled in, so both kinds are computed, and each row takes its own."""
    *arrays_of_splash, is_causal_B = arrays
    causal, masked = (_splash(kind, window, *arrays_of_splash) for kind in (True, False))
    return jnp.where(is_causal_B[:, None, None, None], causal, masked)
