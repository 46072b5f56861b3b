"""GPT-2 (Radford et al., 2019)."""

from syntaxjax.models.architecture import Architecture
from syntaxjax.models.families.base import (
    Family,
    Stock,
    StockConfig,
    causal_head,
    stock_values,
    tensor_names,
)

_KEYS = {
    "vocab_size": ("vocab_size", None),
    "layers": ("n_layer", None),
    "width": ("n_embd", None),
    "heads": ("n_head", None),
    "feedforward": ("n_inner", 0),
    "max_positions": ("n_positions", 1024),
    "activation": ("activation_function", "gelu_new"),
    "norm_epsilon": ("layer_norm_epsilon", 1e-5),
    "tie_embeddings": ("tie_word_embeddings", True),
    "scale_scores": ("scale_attn_weights", True),
    "scale_by_depth": ("scale_attn_by_inverse_layer_idx", False),
}
_BODY = {
    "transformer.wte": "body.tokens",
    "transformer.wpe": "body.positions",
    "transformer.h.{}.ln_1": "attention_norm",
    "transformer.h.{}.attn.c_attn": ("query", "key", "value"),
    "transformer.h.{}.attn.c_proj": "attention_out",
    "transformer.h.{}.ln_2": "feedforward_norm",
    "transformer.h.{}.mlp.c_fc": "feedforward_in",
    "transformer.h.{}.mlp.c_proj": "feedforward_out",
    "transformer.ln_f": "body.final_norm",
}


class Gpt2(Family):
    """Learned positions, a norm before each sublayer, and no head but the output table."""

    name = "gpt2"
    objective = "causal"
    pre_norm = True
    usual_vocab_size = 50_257
    model_types = ("gpt2",)

    def architecture(self, shape: Architecture) -> Architecture:
        return shape.replace(activation="gelu_new", initialisation="by_depth")

    def from_stock(self, config: StockConfig) -> Architecture:
        values = config.read({**_KEYS, "padding_id": ("pad_token_id", 0)})
        values["feedforward"] = values["feedforward"] or 4 * values["width"]
        return self.architecture(Architecture(self.name, pre_norm=True, **values)).replace(**values)

    def to_stock(self, architecture: Architecture, head: str) -> Stock | None:
        if not (stock_head := causal_head(architecture, head, "lm_head")):
            return None
        suffix, head_names = stock_head
        class_name = "GPT2" + suffix.replace("ForCausalLM", "LMHeadModel")
        names = tensor_names(architecture, _BODY, transposed=False) | head_names
        config = stock_values(architecture, _KEYS) | {
            "model_type": "gpt2",
            "resid_pdrop": architecture.dropout,
            "embd_pdrop": architecture.dropout,
            "attn_pdrop": architecture.attention_dropout,
        }
        return Stock(class_name, config, names, prefix="transformer.")
