"""T5 (Raffel et al., 2020), original and gated."""

from typing import Any, ClassVar

from syntaxjax.config.component import field
from syntaxjax.errors import UserError
from syntaxjax.models.architecture import Architecture
from syntaxjax.models.encoder_decoder import EncoderDecoder, Seq2SeqArchitecture
from syntaxjax.models.families.base import (
    SECTION,
    Family,
    Names,
    Stock,
    StockConfig,
    stock_values,
    tensor_names,
)

#: Of our section in an exported config.json.
FORMAT_VERSION = 1
_PREFIX_FILE = "prefix.safetensors"

_KEYS = {
    "vocab_size": ("vocab_size", None),
    "layers": ("num_layers", None),
    "width": ("d_model", None),
    "heads": ("num_heads", None),
    "head_width": ("d_kv", None),
    "feedforward": ("d_ff", None),
    "max_positions": ("n_positions", 512),
    "norm_epsilon": ("layer_norm_epsilon", 1e-6),
    "tie_embeddings": ("tie_word_embeddings", True),
    "position_buckets": ("relative_attention_num_buckets", 32),
    "position_distance": ("relative_attention_max_distance", 128),
    "padding_id": ("pad_token_id", 0),
    "end_id": ("eos_token_id", 1),
}
_FEEDFORWARDS = {False: "relu", True: "gated-gelu"}
_ATTENTION = {"q": "query", "k": "key", "v": "value", "o": "attention_out"}
_MLP = {"wi": "feedforward_in", "wo": "feedforward_out"}
_GATED_MLP = {"wi_0": "feedforward_in", "wi_1": "feedforward_gate", "wo": "feedforward_out"}


class T5(Family):
    """An encoder and a decoder, with a relative position bias, RMSNorm and no biases."""

    name = "t5"
    objective = "step"
    pre_norm = True
    has_decoder = True
    usual_vocab_size = 32_128
    model_types = ("t5",)
    example_keys: ClassVar = {
        "model.gated": True,  # rounding can flip a ReLU
        "step.objective": "denoise",
        "step.alternate": "none",
        "step.denoising_length": 128,
    }

    decoder_layers: int | None = field(
        None, "T5's decoder blocks; by default model.layers.", above=0, key="model.decoder_layers"
    )
    gated: bool = field(False, "Whether T5's feed-forward is gated, as in v1.1.", key="model.gated")

    def check(self, config: Any) -> None:
        if config.model.attention_dropout not in (None, config.model.dropout):
            raise UserError(
                "T5 has one dropout rate. Set model.dropout, and not model.attention_dropout."
            )

    def architecture(self, shape: Architecture) -> Seq2SeqArchitecture:
        design = shape.replace(
            positions="relative",
            head_width=shape.head_size,
            scale_scores=False,
            norm="rms",
            bias=False,
            gated=self.gated,
            activation="gelu_new" if self.gated else "relu",
            feedforward_dropout=True,
            initialisation="fan_in",
        )
        return Seq2SeqArchitecture(
            **design.as_record(),
            network=EncoderDecoder,
            decoder_layers=self.decoder_layers or shape.layers,
            scale_output=shape.tie_embeddings,
        )

    def from_stock(self, config: StockConfig) -> Architecture:
        values, ours = config.read(_KEYS), config.values.get(SECTION, {})
        if ours.get("format_version", 0) > FORMAT_VERSION:
            raise UserError(f"A newer syntaxjax exported {config.name}. Upgrade syntaxjax.")
        gated = config.values.get("feed_forward_proj") == _FEEDFORWARDS[True]
        config.require(
            feed_forward_proj=_FEEDFORWARDS[gated],
            decoder_start_token_id=values["padding_id"],
            is_gated_act=gated,
            is_decoder=False,
        )
        activation = config.read({"activation": ("dense_act_fn", "gelu_new" if gated else "relu")})
        family = type(self)(gated=gated, decoder_layers=config.values.get("num_decoder_layers"))
        return family.architecture(Architecture(self.name, pre_norm=True, **values)).replace(
            # transformers 5 saves every T5 as tied, and says apart whether it scales.
            scale_output=config.values.get("scale_decoder_outputs", values["tie_embeddings"]),
            activation=activation["activation"],
            relations=ours.get("relations", ()),
            tuned_prefix=ours.get("tuned_prefix", 0),
        )

    def to_stock(self, architecture: Architecture, head: str) -> Stock | None:
        if head != "seq2seq" or not isinstance(architecture, Seq2SeqArchitecture):
            return None
        config = stock_values(architecture, _KEYS) | {
            "model_type": "t5",
            "num_decoder_layers": architecture.decoder_layers,
            "feed_forward_proj": _FEEDFORWARDS[architecture.gated],
            "dense_act_fn": architecture.activation,
            "scale_decoder_outputs": architecture.scale_output,
            "decoder_start_token_id": architecture.padding_id,
            "bos_token_id": None,
            "is_encoder_decoder": True,
            "dropout_rate": architecture.dropout,
            SECTION: {
                "format_version": FORMAT_VERSION,
                "relations": architecture.relations,
                "tuned_prefix": architecture.tuned_prefix,
            },
        }
        names = tensor_names(architecture, {"shared": "body.tokens", "lm_head": "output"})
        names |= _stack_names(architecture, "encoder", "body")
        decoder = architecture.replace(layers=architecture.decoder_layers)
        names |= _stack_names(decoder, "decoder", "decoder")
        tables = {"prefix": "prefix"} if architecture.tuned_prefix else {}
        if architecture.relations:
            tables |= {"relations": "rules.relations", "operations": "rules.operations"}
        side_files = {_PREFIX_FILE: tensor_names(architecture, tables)} if tables else {}
        return Stock("T5ForConditionalGeneration", config, names, side_files=side_files)


def _stack_names(architecture: Architecture, theirs: str, ours: str) -> Names:
    sublayers = [("SelfAttention", _ATTENTION, "attention_norm")]
    if theirs == "decoder":
        cross = {name: f"cross_attention.{path}" for name, path in _ATTENTION.items()}
        sublayers.append(("EncDecAttention", cross, "cross_attention_norm"))
    mlp = _GATED_MLP if architecture.gated else _MLP
    sublayers.append(("DenseReluDense", mlp, "feedforward_norm"))
    layers = {
        "block.0.layer.0.SelfAttention.relative_attention_bias": f"{ours}.position_bias",
        "final_layer_norm": f"{ours}.final_norm",
    }
    for number, (kind, linear_layers, norm) in enumerate(sublayers):
        start = "block.{}.layer." + str(number)
        layers |= {f"{start}.{kind}.{name}": path for name, path in linear_layers.items()}
        layers[f"{start}.layer_norm"] = norm
    return tensor_names(architecture, layers, prefix=f"{theirs}.", blocks=f"{ours}.blocks")
