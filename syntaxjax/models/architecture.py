"""The description of a transformer, from which its network is built."""

import dataclasses
from typing import Any, Self

from syntaxjax.errors import UserError, require_choice

#: A network's or a loss's parameters: arrays in nested dictionaries.
Params = dict[str, Any]
#: Stored results hold a digest of the record, so it has these only if they are not at the default.
_LATER_FIELDS = ("scale_by_depth", "microbatches", "on_cpu")


@dataclasses.dataclass(frozen=True)
class Architecture:
    """A family gets one with the `model` keys' values, and returns it with its design filled in.

    Args:
        family: The family's name.
        vocab_size: The number of tokens.
        layers: The number of blocks.
        width: Of the hidden states.
        heads: Query heads in each block.
        feedforward: Hidden units in each feed-forward layer.
        max_positions: The longest input.
        pre_norm: Whether a norm comes before each sublayer, and not after it.
        tie_embeddings: Whether one table serves for input and output.
        activation: `gelu`, `gelu_new`, `relu` or `silu`.
        norm_epsilon: Added to each norm's variance.
        token_types: Rows of BERT's table of segment embeddings; 0 for no table.
        padding_id: The padding token.
        end_id: The end token.
        positions: `learned` embeddings, a `relative` bias on the scores, or `rotary`.
        position_offset: The row of the learned table that position 0 uses.
        position_buckets: The distances that a relative bias tells apart.
        position_distance: The distance from which a relative bias is the same.
        rotary_base: Pair i of a head's d rotated dimensions turns by position * base^(-2i / d).
        rotary_share: The share of each head's dimensions that is rotated.
        local_window: If not 0, some blocks see only this many tokens on either side.
        global_every: With a local window, blocks 0, n, 2n, ... still see everything.
        local_rotary_base: The rotary base of the other blocks.
        key_value_heads: Each serves that many neighbouring query heads; 0 is one for each.
        head_width: 0 is width / heads.
        scale_scores: Whether attention scores are divided by the root of the head width.
        scale_by_depth: Whether those of block n, from 1, are also divided by n.
        qk_norm: Whether each head's queries and keys are normed, before any rotation.
        norm: `layer` or `rms`.
        norm_bias: Whether LayerNorm adds a bias.
        embedding_norm: Whether the embeddings are normed.
        first_norm: False leaves out the first block's norm before attention.
        parallel_residual: Whether the feed-forward layer reads the block's own input.
        bias: Whether linear layers add a bias.
        qkv_bias: Whether queries, keys and values add one even if other layers do not.
        gated: Whether the feed-forward activation is multiplied by a second projection.
        feedforward_dropout: Whether dropout also acts on the feed-forward units.
        initialisation: Weights are normal. Their deviation is 0.02 if `fixed`; that over
            sqrt(2 layers) for each sublayer's output if `by_depth`; 1 / sqrt(inputs) if `fan_in`.
        pooler_activation: Of the dense layer under an encoder's classifier.
        pooler_norm: Whether a norm follows that layer.
        network: The class of the network; by default `LanguageModel`.
        dropout: This and the rest change how the network runs, and none of its weights.
        attention_dropout: The dropout rate on attention weights.
        dtype: Of the computation. `bfloat16_products` is float32, but for what linear layers
            multiply.
        remat: Whether blocks are recomputed in the backward pass.
        microbatches: The parts in which a train step runs a batch, with the same dropout masks.
        attention: `plain`, or a fused kernel: `cudnn` or `splash`.
        vocab_multiple: Logits are padded to a multiple of it. The padding gets no probability.
        custom_gradients: Whether to use faster gradients that rule out forward-mode derivatives.
        on_cpu: Whether to use the barriers and matmuls that are tuned for XLA's CPU compiler.
    """

    family: str
    vocab_size: int
    layers: int
    width: int
    heads: int
    feedforward: int
    max_positions: int
    pre_norm: bool
    _: dataclasses.KW_ONLY
    tie_embeddings: bool = True
    activation: str = "gelu"
    norm_epsilon: float = 1e-5
    token_types: int = 0
    padding_id: int = 0
    end_id: int = 0
    positions: str = "learned"
    position_offset: int = 0
    position_buckets: int = 32
    position_distance: int = 128
    rotary_base: float = 10_000.0
    rotary_share: float = 1.0
    local_window: int = 0
    global_every: int = 1
    local_rotary_base: float = 10_000.0
    key_value_heads: int = 0
    head_width: int = 0
    scale_scores: bool = True
    scale_by_depth: bool = False
    qk_norm: bool = False
    norm: str = "layer"
    norm_bias: bool = True
    embedding_norm: bool = False
    first_norm: bool = True
    parallel_residual: bool = False
    bias: bool = True
    qkv_bias: bool = False
    gated: bool = False
    feedforward_dropout: bool = False
    initialisation: str = "fixed"
    pooler_activation: str = "tanh"
    pooler_norm: bool = False
    network: type | None = None
    dropout: float = 0.0
    attention_dropout: float = 0.0
    dtype: str = "float32"
    remat: bool = False
    microbatches: int = 1
    attention: str = "plain"
    vocab_multiple: int = 1
    custom_gradients: bool = True
    on_cpu: bool = True

    def __post_init__(self) -> None:
        require_choice("positions", self.positions, ("learned", "relative", "rotary"))
        require_choice("norm", self.norm, ("layer", "rms"))
        require_choice("initialisation", self.initialisation, ("fixed", "by_depth", "fan_in"))
        if self.key_value_heads and self.heads % self.key_value_heads:
            raise UserError(
                f"{self.key_value_heads} key-value heads do not divide the {self.heads} heads."
            )
        if self.positions == "rotary" and int(self.head_size * self.rotary_share) % 2:
            raise UserError(
                f"Rotary positions turn pairs of dimensions, but {self.rotary_share:.0%} of a head "
                f"of width {self.head_size} is an odd number. Change model.width or model.heads."
            )

    def replace(self, **changes: Any) -> Self:
        return dataclasses.replace(self, **changes)

    @property
    def array_dtype(self) -> str:
        """Of the arrays that pass between layers."""
        return "float32" if self.dtype == "bfloat16_products" else self.dtype

    @property
    def precision(self) -> str | None:
        """Of matmuls. By default a TPU rounds float32 operands to bfloat16, and a GPU to TF32."""
        return "highest" if self.dtype == "float32" and not self.on_cpu else None

    @property
    def head_size(self) -> int:
        return self.head_width or self.width // self.heads

    def is_local(self, block: int) -> bool:
        return bool(self.local_window and block % self.global_every)

    @property
    def vocab_padding(self) -> int:
        return -self.vocab_size % self.vocab_multiple

    def for_inference(self) -> Self:
        exact = self.replace(dropout=0.0, attention_dropout=0.0, dtype="float32", on_cpu=True)
        return exact.replace(remat=False, microbatches=1, attention="plain", vocab_multiple=1)

    def as_record(self) -> dict[str, Any]:
        """All but the network's class, which is code."""
        record = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        usual = [name for name in _LATER_FIELDS if record[name] == getattr(Architecture, name)]
        return {name: value for name, value in record.items() if name not in ("network", *usual)}
