"""RoBERTa (Liu et al., 2019) and XLM-R."""

from typing import ClassVar

from syntaxjax.models.architecture import Architecture
from syntaxjax.models.families.bert import Bert, Variant
from syntaxjax.models.networks import MaskedLM


class RobertaLM(MaskedLM):
    def head_activation(self) -> str:
        return "gelu"  # whatever the blocks use


class Roberta(Bert):
    """BERT, with positions counted from just after the padding token's id."""

    name = "roberta"
    usual_vocab_size = 8192
    model_types = ("roberta", "roberta-prelayernorm", "xlm-roberta")
    usual_padding_id = 1
    post_norm_variant = Variant("roberta", "Roberta", "roberta.")
    pre_norm_variant = Variant(
        "roberta-prelayernorm",
        "RobertaPreLayerNorm",
        "roberta_prelayernorm.",
        attention_norm="attention.LayerNorm",
        feedforward_norm="intermediate.LayerNorm",
        final_norm="LayerNorm",
    )
    head_prefix = "lm_head."
    head_layers: ClassVar = {"dense": "head_dense", "layer_norm": "head_norm"}
    classifier_layers: ClassVar = {"classifier.dense": "pooler", "classifier.out_proj": "scores"}

    def architecture(self, shape: Architecture) -> Architecture:
        return shape.replace(
            network=RobertaLM,
            token_types=2,
            embedding_norm=True,
            position_offset=shape.padding_id + 1,
        )
