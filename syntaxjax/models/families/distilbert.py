"""DistilBERT (Sanh et al., 2019)."""

from typing import Any, ClassVar

from syntaxjax.errors import UserError
from syntaxjax.models.architecture import Architecture
from syntaxjax.models.families.base import Family
from syntaxjax.models.networks import MaskedLM
from syntaxjax.models.stock import (
    ConfigKeys,
    Names,
    Stock,
    StockConfig,
    Tensor,
    linear_names,
    norm_names,
    prefixed,
    stock_values,
    table_names,
)

_KEYS: ConfigKeys = {
    "vocab_size": ("vocab_size", None),
    "layers": ("n_layers", None),
    "width": ("dim", None),
    "heads": ("n_heads", None),
    "feedforward": ("hidden_dim", None),
    "max_positions": ("max_position_embeddings", 512),
    "activation": ("activation", "gelu"),
    "tie_embeddings": ("tie_word_embeddings", True),
    "padding_id": ("pad_token_id", 0),
}
_PREFIX = "distilbert."
_PROJECTIONS = {
    "attention.q_lin": "query",
    "attention.k_lin": "key",
    "attention.v_lin": "value",
    "attention.out_lin": "attention_out",
    "ffn.lin1": "feedforward_in",
    "ffn.lin2": "feedforward_out",
}
_EPSILON = 1e-12  # its class has no other


class DistilBert(Family):
    """BERT without token types, and with a ReLU under its classifier."""

    name = "distilbert"
    objective = "mlm"
    pre_norm = False
    usual_vocab_size = 30_522
    model_types = ("distilbert",)
    example_keys: ClassVar = {"model.pre_norm": False, "model.norm_epsilon": _EPSILON}

    def check(self, config: Any) -> None:
        if config.model.norm_epsilon != _EPSILON and not config.model.pretrained:
            raise UserError(
                f"DistilBERT's norms have one epsilon. Set model.norm_epsilon to {_EPSILON}."
            )

    def architecture(self, shape: Architecture) -> Architecture:
        return shape.replace(network=MaskedLM, embedding_norm=True, pooler_activation="relu")

    def from_stock(self, config: StockConfig) -> Architecture:
        config.require(sinusoidal_pos_embds=False)
        values = config.read(_KEYS)
        return self.architecture(
            Architecture(self.name, pre_norm=False, norm_epsilon=_EPSILON, **values)
        )

    def to_stock(self, architecture: Architecture, head: str) -> Stock | None:
        if head == "masked":
            suffix, names = "ForMaskedLM", linear_names("vocab_transform", "head_dense")
            names |= norm_names("vocab_layer_norm", "head_norm")
            names["vocab_projector.bias"] = Tensor(("output_bias",))
            if not architecture.tie_embeddings:
                names |= table_names("vocab_projector", "output")
        elif head == "classifier":
            suffix, names = "ForSequenceClassification", linear_names("pre_classifier", "pooler")
            names |= linear_names("classifier", "scores")
        else:
            return None
        config = stock_values(architecture, _KEYS) | {
            "model_type": "distilbert",
            "dropout": architecture.dropout,
            "attention_dropout": architecture.attention_dropout,
        }
        names |= prefixed(_PREFIX, _body_names(architecture))
        return Stock("DistilBert" + suffix, config, names, _PREFIX)


def _body_names(architecture: Architecture) -> Names:
    names = table_names("embeddings.word_embeddings", "body.tokens")
    names |= table_names("embeddings.position_embeddings", "body.positions")
    names |= norm_names("embeddings.LayerNorm", "body.embedding_norm")
    for layer in range(architecture.layers):
        theirs, ours = f"transformer.layer.{layer}", f"body.blocks.{layer}"
        for name, part in _PROJECTIONS.items():
            names |= linear_names(f"{theirs}.{name}", f"{ours}.{part}")
        names |= norm_names(f"{theirs}.sa_layer_norm", f"{ours}.attention_norm")
        names |= norm_names(f"{theirs}.output_layer_norm", f"{ours}.feedforward_norm")
    return names
