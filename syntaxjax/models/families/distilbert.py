"""DistilBERT (Sanh et al., 2019)."""

from typing import Any, ClassVar

from syntaxjax.errors import UserError
from syntaxjax.models.architecture import Architecture
from syntaxjax.models.families.base import (
    Family,
    Stock,
    StockConfig,
    Tensor,
    stock_values,
    tensor_names,
)
from syntaxjax.models.networks import MaskedLM

_KEYS = {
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
_BODY = {
    "distilbert.embeddings.word_embeddings": "body.tokens",
    "distilbert.embeddings.position_embeddings": "body.positions",
    "distilbert.embeddings.LayerNorm": "body.embedding_norm",
    "distilbert.transformer.layer.{}.attention.q_lin": "query",
    "distilbert.transformer.layer.{}.attention.k_lin": "key",
    "distilbert.transformer.layer.{}.attention.v_lin": "value",
    "distilbert.transformer.layer.{}.attention.out_lin": "attention_out",
    "distilbert.transformer.layer.{}.sa_layer_norm": "attention_norm",
    "distilbert.transformer.layer.{}.ffn.lin1": "feedforward_in",
    "distilbert.transformer.layer.{}.ffn.lin2": "feedforward_out",
    "distilbert.transformer.layer.{}.output_layer_norm": "feedforward_norm",
}
_HEAD = {
    "vocab_transform": "head_dense",
    "vocab_layer_norm": "head_norm",
    "vocab_projector": "output",
}
_CLASSIFIER = {"pre_classifier": "pooler", "classifier": "scores"}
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
            suffix, names = "ForMaskedLM", tensor_names(architecture, _HEAD | _BODY)
            names["vocab_projector.bias"] = Tensor(("output_bias",))
        elif head == "classifier":
            suffix = "ForSequenceClassification"
            names = tensor_names(architecture, _CLASSIFIER | _BODY)
        else:
            return None
        config = stock_values(architecture, _KEYS) | {
            "model_type": "distilbert",
            "dropout": architecture.dropout,
            "attention_dropout": architecture.attention_dropout,
        }
        return Stock("DistilBert" + suffix, config, names, prefix="distilbert.")
