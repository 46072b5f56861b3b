"""ModernBERT (Warner et al., 2024), and the decoder of the same design."""

from syntaxjax.config.component import field
from syntaxjax.models.architecture import Architecture
from syntaxjax.models.families.base import (
    USUAL_KEYS,
    Family,
    Stock,
    StockConfig,
    Tensor,
    stock_values,
    tensor_names,
)
from syntaxjax.models.networks import MaskedLM

_KEYS = {
    **USUAL_KEYS,
    "max_positions": ("max_position_embeddings", 8192),
    "activation": ("hidden_activation", "gelu"),
    "pooler_activation": ("classifier_activation", "gelu"),
    "norm_epsilon": ("norm_eps", 1e-5),
    "tie_embeddings": ("tie_word_embeddings", True),
    "padding_id": ("pad_token_id", 50_283),
    # The names of transformers 4, which version 5 also reads.
    "global_every": ("global_attn_every_n_layers", 3),
    "rotary_base": ("global_rope_theta", 160_000.0),
    "local_rotary_base": ("local_rope_theta", 10_000.0),
}
_BODY = {
    "model.embeddings.tok_embeddings": "body.tokens",
    "model.embeddings.norm": "body.embedding_norm",
    "model.layers.{}.attn_norm": "attention_norm",
    "model.layers.{}.attn.Wo": "attention_out",
    "model.layers.{}.mlp_norm": "feedforward_norm",
    "model.layers.{}.mlp.Wi": ("feedforward_in", "feedforward_gate"),
    "model.layers.{}.mlp.Wo": "feedforward_out",
    "model.final_norm": "body.final_norm",
}
_JOINED_QKV = {"model.layers.{}.attn.Wqkv": ("query", "key", "value")}
_DECODER_QKV = {
    "model.layers.{}.attn.q_proj": "query",
    "model.layers.{}.attn.k_proj": "key",
    "model.layers.{}.attn.v_proj": "value",
}
_DECODER = "modernbert-decoder"
_GLOBAL, _LOCAL = "full_attention", "sliding_attention"


class ModernBertLM(MaskedLM):
    def head_activation(self) -> str:
        return self.architecture.pooler_activation


class ModernBert(Family):
    """An encoder with rotary positions and GEGLU, in which most blocks see a window only."""

    name = "modernbert"
    objective = "mlm"
    pre_norm = True
    usual_vocab_size = 50_368
    model_types = ("modernbert", _DECODER)

    local_window: int = field(64, "The tokens on either side that a local block sees.", above=0)
    global_every: int = field(3, "Blocks 0, n, 2n, ... see everything; 1 is all.", above=0)

    def architecture(self, shape: Architecture) -> Architecture:
        return shape.replace(
            network=ModernBertLM,
            positions="rotary",
            rotary_base=160_000.0,
            local_window=self.local_window,
            global_every=self.global_every,
            bias=False,
            norm_bias=False,
            embedding_norm=True,
            first_norm=False,
            gated=True,
            initialisation="by_depth",
            pooler_activation="gelu",
            pooler_norm=True,
        )

    def from_stock(self, config: StockConfig) -> Architecture:
        config.require(attention_bias=False, mlp_bias=False, norm_bias=False)
        is_decoder = config.values["model_type"] == _DECODER
        config.require(classifier_bias=False, decoder_bias=True, is_causal=is_decoder)
        values = config.read(_KEYS)
        for name, layer_type in (("rotary_base", _GLOBAL), ("local_rotary_base", _LOCAL)):
            values[name] = float(config.rotary(layer_type).values.get("rope_theta", values[name]))
        values["local_window"] = config.values.get("local_attention", 128) // 2
        head_width = values["width"] // values["heads"]
        config.require(sliding_window=values["local_window"], head_dim=head_width)
        if is_decoder:  # its window counts the token itself
            values["local_window"] -= 1
        if types := config.values.get("layer_types"):
            values["global_every"] = [*types[1:], _GLOBAL].index(_GLOBAL) + 1
        shape = Architecture(self.name, pre_norm=True, **values)
        built = self.architecture(shape).replace(**values)
        layer_types = [_LOCAL if built.is_local(n) else _GLOBAL for n in range(built.layers)]
        config.require(layer_types=layer_types)
        return built

    def objective_of(self, config: StockConfig) -> str:
        return "causal" if config.values["model_type"] == _DECODER else self.objective

    def to_stock(self, architecture: Architecture, head: str) -> Stock | None:
        is_decoder = head == "causal"
        if head in ("masked", "causal"):
            suffix = "DecoderForCausalLM" if is_decoder else "ForMaskedLM"
            theirs = "lm_head" if is_decoder else "head"
            layers = {f"{theirs}.dense": "head_dense", f"{theirs}.norm": "head_norm"}
            names = tensor_names(architecture, layers | {"decoder": "output"})
            names["decoder.bias"] = Tensor(("output_bias",))
        elif head == "classifier":
            suffix = "ForSequenceClassification"
            layers = {"head.dense": "pooler", "head.norm": "pooler_norm", "classifier": "scores"}
            names = tensor_names(architecture, layers)
            names["classifier.bias"] = Tensor(("scores.bias",))
        else:
            return None
        names |= tensor_names(architecture, _BODY | (_DECODER_QKV if is_decoder else _JOINED_QKV))
        window = architecture.local_window + 1 if is_decoder else architecture.local_window
        config = stock_values(architecture, _KEYS) | {
            "model_type": _DECODER if is_decoder else "modernbert",
            "local_attention": 2 * window,
            "embedding_dropout": architecture.dropout,
            "attention_dropout": architecture.attention_dropout,
            "classifier_pooling": "cls",
        }
        roles = {"cls_token_id": "start", "sep_token_id": "end"}
        class_name = "ModernBert" + suffix
        return Stock(class_name, config, names, "model.", token_keys=roles, is_new=is_decoder)
