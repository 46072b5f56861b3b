"""T5's config.json and weight names, and the file that holds STEP's prefix beside them."""

from collections.abc import Mapping
from typing import Any

from syntaxjax.errors import UserError
from syntaxjax.runs.huggingface.tensors import Names, Tensor, table
from syntaxjax.seq2seq.architecture import T5Architecture

FORMAT_VERSION = 1
#: The key in config.json for what transformers knows nothing of, and the file of its weights.
SECTION, PREFIX_FILE = "syntaxjax", "prefix.safetensors"

# Our field -> (transformers' key, its default or None if the key must be there).
_FIELDS: dict[str, tuple[str, Any]] = {
    "vocab_size": ("vocab_size", None),
    "layers": ("num_layers", None),
    "decoder_layers": ("num_decoder_layers", 0),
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
_FEEDFORWARDS = {"relu": (False, "relu"), "gated-gelu": (True, "gelu_new")}


def read_architecture(name: str, config: Mapping[str, Any]) -> T5Architecture:
    fields = {field: config.get(key, default) for field, (key, default) in _FIELDS.items()}
    if missing := [_FIELDS[field][0] for field, value in fields.items() if value is None]:
        raise UserError(f"The config.json of {name} has no {missing[0]}.")
    feedforward = config.get("feed_forward_proj", "relu")
    if feedforward not in _FEEDFORWARDS:
        raise UserError(f"{name} uses the feed-forward {feedforward!r}, which is not supported.")
    if config.get("decoder_start_token_id", fields["padding_id"]) != fields["padding_id"]:
        raise UserError(f"The decoder of {name} does not start from padding, as T5's does.")
    ours = config.get(SECTION, {})
    if ours.get("format_version", 0) > FORMAT_VERSION:
        raise UserError(f"A newer syntaxjax exported {name}. Upgrade syntaxjax.")
    fields["decoder_layers"] = fields["decoder_layers"] or fields["layers"]
    fields["gated"], fields["activation"] = _FEEDFORWARDS[feedforward]
    # transformers 5 saves every T5 as tied, and says apart whether it scales.
    fields["scale_output"] = config.get("scale_decoder_outputs", fields["tie_embeddings"])
    fields |= {key: ours[key] for key in ("relations", "tuned_prefix") if key in ours}
    return T5Architecture(family="t5", pre_norm=True, **fields)


def config_of(architecture: T5Architecture, facts: Mapping[str, Any]) -> dict[str, Any]:
    ours = {"relations": architecture.relations, "tuned_prefix": architecture.tuned_prefix}
    return {
        "architectures": ["T5ForConditionalGeneration"],
        "model_type": "t5",
        **{key: getattr(architecture, field) for field, (key, _) in _FIELDS.items()},
        "feed_forward_proj": "gated-gelu" if architecture.gated else "relu",
        "scale_decoder_outputs": architecture.scale_output,
        "decoder_start_token_id": architecture.padding_id,
        "is_encoder_decoder": True,
        "dropout_rate": architecture.dropout,
        "dtype": "float32",
        SECTION: {"format_version": FORMAT_VERSION, **ours, "step": facts},
    }


def model_names(architecture: T5Architecture) -> Names:
    attention = {"q": "query", "k": "key", "v": "value", "o": "out"}
    inputs = {"wi_0": "activated", "wi_1": "gated"} if architecture.gated else {"wi": "activated"}
    own = ("SelfAttention", "attention", attention)
    cross = ("EncDecAttention", "cross_attention", attention)
    feedforward = ("DenseReluDense", "feedforward", inputs | {"wo": "out"})
    stacks = [
        ("encoder", "body", architecture.layers, [own, feedforward]),
        ("decoder", "decoder", architecture.decoder_layers, [own, cross, feedforward]),
    ]
    names = table("shared", "body.tokens")
    names |= {} if architecture.tie_embeddings else table("lm_head", "output")
    for stack, our_stack, layers, sublayers in stacks:
        bias = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"
        names |= table(bias, f"{our_stack}.position_bias")
        names[f"{stack}.final_layer_norm.weight"] = Tensor((f"{our_stack}.final_norm.scale",))
        for layer in range(layers):
            for number, (kind, our_kind, projections) in enumerate(sublayers):
                theirs = f"{stack}.block.{layer}.layer.{number}"
                ours = f"{our_stack}.blocks.{layer}.{our_kind}"
                names[f"{theirs}.layer_norm.weight"] = Tensor((f"{ours}.norm.scale",))
                for short, long in projections.items():
                    kernel = Tensor((f"{ours}.{long}.kernel",), transposed=True)
                    names[f"{theirs}.{kind}.{short}.weight"] = kernel
    return names


def prefix_names(architecture: T5Architecture) -> Names:
    names = table("prefix", "prefix") if architecture.tuned_prefix else {}
    for part in ("relations", "operations") if architecture.relations else ():
        names |= table(part, f"rules.{part}")
    return names
