"""BERT (Devlin et al., 2019). With `model.pre_norm` it is Megatron's BERT."""

from typing import ClassVar, NamedTuple

from syntaxjax.models.architecture import Architecture
from syntaxjax.models.families.base import Family
from syntaxjax.models.networks import MaskedLM
from syntaxjax.models.stock import (
    USUAL_KEYS,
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
    **USUAL_KEYS,
    "max_positions": ("max_position_embeddings", 512),
    "activation": ("hidden_act", "gelu"),
    "norm_epsilon": ("layer_norm_eps", 1e-12),
    "token_types": ("type_vocab_size", 2),
    "tie_embeddings": ("tie_word_embeddings", True),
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
        if head == "masked":
            suffix, head_names = "ForMaskedLM", self.head_names(architecture)
        elif head == "causal":
            suffix = "LMHeadModel" if variant.model_type == "bert" else "ForCausalLM"
            head_names = self.head_names(architecture)
        elif head == "classifier":
            suffix, head_names = "ForSequenceClassification", self.classifier_names()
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
        names = prefixed(variant.weight_prefix, _body_names(architecture, variant)) | head_names
        return Stock(variant.class_prefix + suffix, config, names, variant.weight_prefix)

    def head_names(self, architecture: Architecture) -> Names:
        names = linear_names("cls.predictions.transform.dense", "head_dense")
        names |= norm_names("cls.predictions.transform.LayerNorm", "head_norm")
        return names | output_names("cls.predictions", architecture)

    def classifier_names(self) -> Names:
        return linear_names("bert.pooler.dense", "pooler") | linear_names("classifier", "scores")


def output_names(head: str, architecture: Architecture) -> Names:
    """The bias has two names, and an untied model reads the decoder's."""
    bias = Tensor(("output_bias",))
    if architecture.tie_embeddings:
        return {f"{head}.bias": bias}
    names = table_names(f"{head}.decoder", "output")
    return names | {f"{head}.decoder.bias": bias, f"{head}.bias": bias}


def _body_names(architecture: Architecture, variant: Variant) -> Names:
    names = table_names("embeddings.word_embeddings", "body.tokens")
    names |= table_names("embeddings.position_embeddings", "body.positions")
    names |= table_names("embeddings.token_type_embeddings", "body.token_types")
    if architecture.embedding_norm:
        names |= norm_names("embeddings.LayerNorm", "body.embedding_norm")
    if architecture.pre_norm:
        names |= norm_names(variant.final_norm, "body.final_norm")
    for layer in range(architecture.layers):
        theirs, ours = f"encoder.layer.{layer}", f"body.blocks.{layer}"
        for projection in ("query", "key", "value"):
            names |= linear_names(f"{theirs}.attention.self.{projection}", f"{ours}.{projection}")
        names |= linear_names(f"{theirs}.attention.output.dense", f"{ours}.attention_out")
        names |= linear_names(f"{theirs}.intermediate.dense", f"{ours}.feedforward_in")
        names |= linear_names(f"{theirs}.output.dense", f"{ours}.feedforward_out")
        names |= norm_names(f"{theirs}.{variant.attention_norm}", f"{ours}.attention_norm")
        names |= norm_names(f"{theirs}.{variant.feedforward_norm}", f"{ours}.feedforward_norm")
    return names
