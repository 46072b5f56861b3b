"""Llama (Touvron et al., 2023), whose class SmolLM2 shares; and Qwen2 and Qwen3.

EuroBERT's class holds the same weights, and reads in both directions.
"""

from typing import ClassVar

from syntaxjax.config.component import field
from syntaxjax.models.architecture import Architecture
from syntaxjax.models.families.base import (
    USUAL_KEYS,
    Family,
    Stock,
    StockConfig,
    causal_head,
    stock_values,
    tensor_names,
)

_KEYS = {
    **USUAL_KEYS,
    "max_positions": ("max_position_embeddings", 2048),
    "activation": ("hidden_act", "silu"),
    "norm_epsilon": ("rms_norm_eps", 1e-6),
    "tie_embeddings": ("tie_word_embeddings", False),
}
_BODY = {
    "model.embed_tokens": "body.tokens",
    "model.layers.{}.input_layernorm": "attention_norm",
    "model.layers.{}.self_attn.q_proj": "query",
    "model.layers.{}.self_attn.k_proj": "key",
    "model.layers.{}.self_attn.v_proj": "value",
    "model.layers.{}.self_attn.o_proj": "attention_out",
    "model.layers.{}.post_attention_layernorm": "feedforward_norm",
    "model.layers.{}.mlp.gate_proj": "feedforward_in",
    "model.layers.{}.mlp.up_proj": "feedforward_gate",
    "model.layers.{}.mlp.down_proj": "feedforward_out",
    "model.norm": "body.final_norm",
}
_QK_NORMS = {
    "model.layers.{}.self_attn.q_norm": "query_norm",
    "model.layers.{}.self_attn.k_norm": "key_norm",
}
_MASKED_TYPE = "eurobert"


class Llama(Family):
    """Rotary positions, RMSNorm, a gated feed-forward layer, and no biases."""

    name = "llama"
    objective = "causal"
    pre_norm = True
    usual_vocab_size = 49_152
    model_types: ClassVar[tuple[str, ...]] = ("llama", _MASKED_TYPE)
    class_prefix: ClassVar[str] = "Llama"
    #: What transformers assumes where a config.json is silent; 0 follows from the other sizes.
    usual_sizes: ClassVar[tuple[int, int]] = 0, 0  # key-value heads, head width

    key_value_heads: int = field(
        0,
        "Heads that hold keys and values, which the query heads share; 0 is model.heads.",
        at_least=0,
        key="model.key_value_heads",
    )
    rotary_base: float = field(
        10_000.0, "The base of rotary positions' wavelengths.", above=0, key="model.rotary_base"
    )

    def architecture(self, shape: Architecture) -> Architecture:
        return shape.replace(
            positions="rotary",
            rotary_base=self.rotary_base,
            key_value_heads=self.key_value_heads,
            norm="rms",
            bias=False,
            gated=True,
            activation="silu",
        )

    def from_stock(self, config: StockConfig) -> Architecture:
        config.require(attention_bias=False, mlp_bias=False, use_sliding_window=False)
        config.require(rope_interleaved=False, partial_rotary_factor=1)
        is_masked = config.values["model_type"] == _MASKED_TYPE
        config.require(is_causal=not is_masked)
        sizes = {
            "norm_epsilon": ("rms_norm_eps", 1e-5 if is_masked else 1e-6),
            "key_value_heads": ("num_key_value_heads", self.usual_sizes[0]),
            "head_width": ("head_dim", self.usual_sizes[1]),
        }
        values, rotary = config.read({**_KEYS, **sizes}), config.rotary()
        config.require(layer_types=["full_attention"] * values["layers"])
        rotary.require(partial_rotary_factor=1)
        base = rotary.values.get("rope_theta", config.values.get("rope_theta", 10_000))
        shape = Architecture(self.name, pre_norm=True, **values)
        return self.architecture(shape).replace(**values, rotary_base=float(base))

    def objective_of(self, config: StockConfig) -> str:
        return "mlm" if config.values["model_type"] == _MASKED_TYPE else self.objective

    def to_stock(self, architecture: Architecture, head: str) -> Stock | None:
        if head == "masked" and _MASKED_TYPE in self.model_types:
            causal = self.to_stock(architecture, "causal")
            assert causal
            return causal._replace(
                class_name="EuroBertForMaskedLM",
                config=causal.config | {"model_type": _MASKED_TYPE},
                token_keys={"mask_token_id": "mask"},
                is_new=True,
            )
        if not (stock_head := causal_head(architecture, head, "lm_head")):
            return None
        suffix, head_names = stock_head
        config = stock_values(architecture, _KEYS) | {
            "model_type": self.model_types[0],
            "num_key_value_heads": architecture.key_value_heads or architecture.heads,
            "head_dim": architecture.head_size,
            "rope_theta": architecture.rotary_base,  # which transformers 4 and 5 both read
            "attention_dropout": architecture.attention_dropout,
        }
        layers = _BODY | _QK_NORMS if architecture.qk_norm else _BODY
        names = tensor_names(architecture, layers) | head_names
        return Stock(self.class_prefix + suffix, config, names, prefix="model.")


class Qwen2(Llama):
    """Llama, with a bias on queries, keys and values."""

    name = "qwen2"
    usual_vocab_size = 151_936
    model_types = ("qwen2",)
    class_prefix = "Qwen2"
    usual_sizes = 32, 0

    def architecture(self, shape: Architecture) -> Architecture:
        return super().architecture(shape).replace(qkv_bias=True)

    def to_stock(self, architecture: Architecture, head: str) -> Stock | None:
        stock = super().to_stock(architecture, head)
        return stock and stock._replace(
            warning="For a qwen2 model, `AutoTokenizer` in transformers 5 always splits text by "
            "Qwen's rules. Unless this is Qwen's tokenizer, load it with `PreTrainedTokenizerFast`."
        )


class Qwen3(Llama):
    """Llama, with RMSNorm on each head's queries and keys."""

    name = "qwen3"
    usual_vocab_size = 151_936
    model_types = ("qwen3",)
    class_prefix = "Qwen3"
    usual_sizes = 32, 128

    def architecture(self, shape: Architecture) -> Architecture:
        return super().architecture(shape).replace(qk_norm=True)
