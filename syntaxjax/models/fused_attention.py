"""Attention by an accelerator's own kernel, which never stores the weights.

Shape letters: B rows, T tokens, H heads, d head width.
"""

import functools
from typing import Any

import jax

from syntaxjax.errors import UserError
from syntaxjax.models.architecture import Architecture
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
        "model.attention_dropout is not 0": architecture.attention_dropout > 0,
        f"data.sequence_length is not a multiple of {multiple}": length % multiple,
        "cuDNN needs an NVIDIA GPU from Ampere on": on_gpu and not _is_ampere_or_later(device),
        "cuDNN needs bfloat16": on_gpu and architecture.dtype != "bfloat16",
        "cuDNN needs a head width of 8, 16, ... 128": on_gpu and head_width not in range(8, 129, 8),
    }
    return next((reason for reason, holds in reasons.items() if holds), None)


def _is_ampere_or_later(gpu: Any) -> bool:
    return float(getattr(gpu, "compute_capability", 0) or 0) >= 8 and "NVIDIA" in gpu.device_kind


def fused_attention(
    architecture: Architecture,
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    segments_BT: jax.Array,
    causal: bool | jax.Array,
) -> jax.Array:
    """softmax(q.k / sqrt(d)) v within each segment. All are [B, T, H, d]."""
    if not isinstance(causal, bool):
        raise UserError("model.attention cannot be fused: only some of the rows are causal.")
    kernel = {"cudnn": _cudnn, "splash": _splash}[architecture.attention]
    attend: Any = functools.partial(kernel, causal)
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.axis_names == AXES and mesh.size > 1:  # the compiler cannot split a kernel
        by_head = jax.P(ROWS, None, TENSOR)
        specs = by_head, by_head, by_head, jax.P(ROWS)
        attend = jax.shard_map(attend, in_specs=specs, out_specs=by_head, check_vma=False)
    return attend(queries, keys, values, segments_BT)


def _cudnn(
    causal: bool, queries: jax.Array, keys: jax.Array, values: jax.Array, segments: jax.Array
) -> jax.Array:
    mask = (segments[:, :, None] == segments[:, None, :])[:, None]
    return jax.nn.dot_product_attention(
        queries, keys, values, mask=mask, is_causal=causal, implementation="cudnn"
    )


def splash_block(length: int) -> int:
    """The widest that divides a row. Narrow blocks leave the chip waiting for its memory."""
    return next(block for block in _SPLASH_BLOCKS if length % block == 0)


def _splash(
    causal: bool, queries: jax.Array, keys: jax.Array, values: jax.Array, segments: jax.Array
) -> jax.Array:
    from jax.experimental.pallas.ops.tpu import splash_attention as splash

    _, length, heads, width = queries.shape
    mask = (splash.CausalMask if causal else splash.FullMask)((length, length))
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
