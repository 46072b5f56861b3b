"""RoBERTa (Liu et al., 2019) and XLM-R."""

from syntaxjax.models.architecture import Architecture
from syntaxjax.models.families.bert import Bert, Variant, output_names
from syntaxjax.models.networks import MaskedLM
from syntaxjax.models.stock import Names, linear_names, norm_names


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
        "attention.LayerNorm",
        "intermediate.LayerNorm",
        "LayerNorm",
    )

    def architecture(self, shape: Architecture) -> Architecture:
        return shape.replace(
            network=RobertaLM,
            token_types=2,
            embedding_norm=True,
            position_offset=shape.padding_id + 1,
        )

    def head_names(self, architecture: Architecture) -> Names:
        names = linear_names("lm_head.dense", "head_dense")
        names |= norm_names("lm_head.layer_norm", "head_norm")
        return names | output_names("lm_head", architecture)

    def classifier_names(self) -> Names:
        pooler = linear_names("classifier.dense", "pooler")
        return pooler | linear_names("classifier.out_proj", "scores")
