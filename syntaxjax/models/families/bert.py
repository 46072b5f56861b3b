"""BERT (Devlin et al., 2019). With `model.pre_norm` it is Megatron's BERT."""

from typing import ClassVar, NamedTuple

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
    "max_positions": ("max_position_embeddings", 512),
    "activation": ("hidden_act", "gelu"),
    "norm_epsilon": ("layer_norm_eps", 1e-12),
    "token_types": ("type_vocab_size", 2),
    "tie_embeddings": ("tie_word_embeddings", True),
}
_BODY = {
    "embeddings.word_embeddings": "body.tokens",
    "embeddings.position_embeddings": "body.positions",
    "embeddings.token_type_embeddings": "body.token_types",
    "embeddings.LayerNorm": "body.embedding_norm",
    "encoder.layer.{}.attention.self.query": "query",
    "encoder.layer.{}.attention.self.key": "key",
    "encoder.layer.{}.attention.self.value": "value",
    "encoder.layer.{}.attention.output.dense": "attention_out",
    "encoder.layer.{}.intermediate.dense": "feedforward_in",
    "encoder.layer.{}.output.dense": "feedforward_out",
}


class Variant(NamedTuple):
    """A transformers model of BERT's layout."""

    model_type: str
    class_prefix: str
    weight_prefix: str
    attention_norm: str = "attention.output.LayerNorm"
    feedforward_norm: str = "output.LayerNorm"
    final_norm: str = ""


class Bert(Family):
    """An encoder with learned positions, and a dense layer in its head."""

    name = "bert"
    objective = "mlm"
    usual_vocab_size = 30_522
    model_types: ClassVar[tuple[str, ...]] = ("bert", "megatron-bert")
    usual_padding_id: ClassVar[int] = 0
    post_norm_variant: ClassVar[Variant] = Variant("bert", "Bert", "bert.")
    pre_norm_variant: ClassVar[Variant] = Variant(
        "megatron-bert", "MegatronBert", "bert.", "attention.ln", "ln", "encoder.ln"
    )
    head_prefix: ClassVar[str] = "cls.predictions."
    head_layers: ClassVar = {"transform.dense": "head_dense", "transform.LayerNorm": "head_norm"}
    classifier_layers: ClassVar = {"bert.pooler.dense": "pooler", "classifier": "scores"}

    def architecture(self, shape: Architecture) -> Architecture:
        return shape.replace(network=MaskedLM, token_types=2, embedding_norm=not shape.pre_norm)

    def from_stock(self, config: StockConfig) -> Architecture:
        config.require(position_embedding_type="absolute")
        values = config.read({**_KEYS, "padding_id": ("pad_token_id", self.usual_padding_id)})
        pre_norm = config.values["model_type"] == self.pre_norm_variant.model_type
        built = self.architecture(Architecture(self.name, pre_norm=pre_norm, **values))
        values["max_positions"] -= built.position_offset
        return built.replace(**values)

    def objective_of(self, config: StockConfig) -> str:
        return "causal" if config.values.get("is_decoder") else self.objective

    def to_stock(self, architecture: Architecture, head: str) -> Stock | None:
        variant = self.pre_norm_variant if architecture.pre_norm else self.post_norm_variant
        if head in ("masked", "causal"):
            causal_suffix = "LMHeadModel" if variant.model_type == "bert" else "ForCausalLM"
            suffix = causal_suffix if head == "causal" else "ForMaskedLM"
            layers = self.head_layers | {"decoder": "output"}
            names = tensor_names(architecture, layers, prefix=self.head_prefix)
            # The bias has two names, and an untied model reads the decoder's.
            biases = ["bias"] if architecture.tie_embeddings else ["decoder.bias", "bias"]
            names |= {self.head_prefix + name: Tensor(("output_bias",)) for name in biases}
        elif head == "classifier":
            suffix = "ForSequenceClassification"
            names = tensor_names(architecture, self.classifier_layers)
        else:
            return None
        config = stock_values(architecture, _KEYS) | {
            "model_type": variant.model_type,
            "max_position_embeddings": architecture.max_positions + architecture.position_offset,
            "hidden_dropout_prob": architecture.dropout,
            "attention_probs_dropout_prob": architecture.attention_dropout,
            "pad_token_id": architecture.padding_id,
        }
        if head == "causal":
            config["is_decoder"] = True
        norms = {
            "encoder.layer.{}." + variant.attention_norm: "attention_norm",
            "encoder.layer.{}." + variant.feedforward_norm: "feedforward_norm",
            variant.final_norm: "body.final_norm",
        }
        names = tensor_names(architecture, _BODY | norms, prefix=variant.weight_prefix) | names
        return Stock(variant.class_prefix + suffix, config, names, variant.weight_prefix)
