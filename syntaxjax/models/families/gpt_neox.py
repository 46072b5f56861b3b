"""GPT-NeoX (Black et al., 2022), the design of Pythia."""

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
    "activation": ("hidden_act", "gelu"),
    "norm_epsilon": ("layer_norm_eps", 1e-5),
    "tie_embeddings": ("tie_word_embeddings", False),
    "parallel_residual": ("use_parallel_residual", True),
    "bias": ("attention_bias", True),
    # The names of transformers 4, which version 5 also reads.
    "rotary_base": ("rotary_emb_base", 10_000),
    "rotary_share": ("rotary_pct", 0.25),
}
_BODY = {
    "gpt_neox.embed_in": "body.tokens",
    "gpt_neox.layers.{}.input_layernorm": "attention_norm",
    "gpt_neox.layers.{}.attention.query_key_value": ("query", "key", "value"),
    "gpt_neox.layers.{}.attention.dense": "attention_out",
    "gpt_neox.layers.{}.post_attention_layernorm": "feedforward_norm",
    "gpt_neox.layers.{}.mlp.dense_h_to_4h": "feedforward_in",
    "gpt_neox.layers.{}.mlp.dense_4h_to_h": "feedforward_out",
    "gpt_neox.final_layer_norm": "body.final_norm",
}


class GptNeox(Family):
    """A quarter of each head is rotated, and attention and feed-forward read the same input."""

    name = "gpt_neox"
    objective = "causal"
    pre_norm = True
    usual_vocab_size = 50_304
    model_types = ("gpt_neox",)

    rotary_base: float = field(
        10_000.0, "The base of rotary positions' wavelengths.", above=0, key="model.rotary_base"
    )

    def architecture(self, shape: Architecture) -> Architecture:
        return shape.replace(
            positions="rotary",
            rotary_base=self.rotary_base,
            rotary_share=0.25,
            parallel_residual=True,
            initialisation="by_depth",
        )

    def from_stock(self, config: StockConfig) -> Architecture:
        config.require(attention_bias=True, is_causal=True)
        values, rotary = config.read(_KEYS), config.rotary().values
        values["rotary_base"] = float(rotary.get("rope_theta", values["rotary_base"]))
        values["rotary_share"] = rotary.get("partial_rotary_factor", values["rotary_share"])
        config.require(
            head_dim=values["width"] // values["heads"],
            rope_theta=values["rotary_base"],
            partial_rotary_factor=values["rotary_share"],
        )
        return Architecture(self.name, pre_norm=True, positions="rotary", **values)

    def to_stock(self, architecture: Architecture, head: str) -> Stock | None:
        if not (stock_head := causal_head(architecture, head, "embed_out")):
            return None
        suffix, head_names = stock_head
        config = stock_values(architecture, _KEYS) | {
            "model_type": "gpt_neox",
            "hidden_dropout": architecture.dropout,
            "attention_dropout": architecture.attention_dropout,
        }
        names = tensor_names(architecture, _BODY, groups=architecture.heads) | head_names
        return Stock("GPTNeoX" + suffix, config, names, prefix="gpt_neox.")
