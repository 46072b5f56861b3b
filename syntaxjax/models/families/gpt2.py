"""GPT-2 (Radford et al., 2019)."""

from syntaxjax.models.architecture import Architecture
from syntaxjax.models.families.base import Family
from syntaxjax.models.stock import (
    ConfigKeys,
    Names,
    Stock,
    StockConfig,
    causal_head,
    linear_names,
    norm_names,
    prefixed,
    stock_values,
    table_names,
)

_KEYS: ConfigKeys = {
    "vocab_size": ("vocab_size", None),
    "layers": ("n_layer", None),
    "width": ("n_embd", None),
    "heads": ("n_head", None),
    "feedforward": ("n_inner", 0),
    "max_positions": ("n_positions", 1024),
    "activation": ("activation_function", "gelu_new"),
    "norm_epsilon": ("layer_norm_epsilon", 1e-5),
    "tie_embeddings": ("tie_word_embeddings", True),
}
_PREFIX = "transformer."
_PROJECTIONS = {
    "attn.c_attn": ("query", "key", "value"),
    "attn.c_proj": ("attention_out",),
    "mlp.c_fc": ("feedforward_in",),
    "mlp.c_proj": ("feedforward_out",),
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
        config.require(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False)
        values = config.read({**_KEYS, "padding_id": ("pad_token_id", 0)})
        values["feedforward"] = values["feedforward"] or 4 * values["width"]
        return self.architecture(Architecture(self.name, pre_norm=True, **values)).replace(**values)

    def to_stock(self, architecture: Architecture, head: str) -> Stock | None:
        found = causal_head(architecture, head, "lm_head")
        if found is None:
            return None
        class_name = "GPT2" + found[0].replace("ForCausalLM", "LMHeadModel")
        names = prefixed(_PREFIX, _body_names(architecture)) | found[1]
        config = stock_values(architecture, _KEYS) | {
            "model_type": "gpt2",
            "resid_pdrop": architecture.dropout,
            "embd_pdrop": architecture.dropout,
            "attn_pdrop": architecture.attention_dropout,
        }
        return Stock(class_name, config, names, _PREFIX)


def _body_names(architecture: Architecture) -> Names:
    names = table_names("wte", "body.tokens") | table_names("wpe", "body.positions")
    names |= norm_names("ln_f", "body.final_norm")
    for layer in range(architecture.layers):
        theirs, ours = f"h.{layer}", f"body.blocks.{layer}"
        for name, parts in _PROJECTIONS.items():
            paths = [f"{ours}.{part}" for part in parts]
            names |= linear_names(f"{theirs}.{name}", *paths, transposed=False)
        names |= norm_names(f"{theirs}.ln_1", f"{ours}.attention_norm")
        names |= norm_names(f"{theirs}.ln_2", f"{ours}.feedforward_norm")
    return names
