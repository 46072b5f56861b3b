"""Our architectures as transformers' config.json, in both directions."""

from typing import Any, NamedTuple

from syntaxjax.corpus import hub
from syntaxjax.corpus.tokenizer import Tokenizer
from syntaxjax.errors import UserError
from syntaxjax.layers.architecture import Architecture
from syntaxjax.layers.block import ACTIVATIONS
from syntaxjax.runs.huggingface import t5
from syntaxjax.storage import read_json


class Stock(NamedTuple):
    """A transformers model."""

    model_type: str
    class_prefix: str
    weight_prefix: str


#: By (family, pre_norm).
_STOCK = {
    ("bert", False): Stock("bert", "Bert", "bert"),
    ("bert", True): Stock("megatron-bert", "MegatronBert", "bert"),
    ("roberta", False): Stock("roberta", "Roberta", "roberta"),
    ("roberta", True): Stock("roberta-prelayernorm", "RobertaPreLayerNorm", "roberta_prelayernorm"),
    ("gpt2", True): Stock("gpt2", "GPT2", "transformer"),
}
_VARIANTS = {stock.model_type: variant for variant, stock in _STOCK.items()}
_VARIANTS["xlm-roberta"] = _VARIANTS["roberta"]

# Our field -> (transformers' key, its default or None if the key must be there).
_ENCODER_FIELDS: dict[str, tuple[str, Any]] = {
    "vocab_size": ("vocab_size", None),
    "layers": ("num_hidden_layers", None),
    "width": ("hidden_size", None),
    "heads": ("num_attention_heads", None),
    "feedforward": ("intermediate_size", None),
    "max_positions": ("max_position_embeddings", 512),
    "activation": ("hidden_act", "gelu"),
    "norm_epsilon": ("layer_norm_eps", 1e-12),
    "token_types": ("type_vocab_size", 2),
    "tie_embeddings": ("tie_word_embeddings", True),
}
_GPT2_FIELDS: dict[str, tuple[str, Any]] = {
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
# Options that change the computation, with the one value that is built here.
_FIXED_OPTIONS = {
    "position_embedding_type": "absolute",
    "add_cross_attention": False,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "pruned_heads": {},
    "quantization_config": None,
    "auto_map": None,
}


def stock_of(architecture: Architecture) -> Stock:
    return _STOCK[architecture.family, architecture.pre_norm]


def _read_config(name: str) -> dict[str, Any]:
    file = hub.find_file(name, "config.json")
    if file is None:
        raise UserError(f"{name} is not a run or a Hugging Face model: it has no config.json.")
    return {key: value for key, value in read_json(file).items() if value is not None}


def read_step_facts(name: str) -> dict[str, Any]:
    return _read_config(name).get(t5.SECTION, {}).get("step", {})


def read_architecture(name: str) -> Architecture:
    config = _read_config(name)
    model_type = config.get("model_type")
    if model_type not in (*_VARIANTS, "t5"):
        raise UserError(
            f"{name} has the architecture {model_type!r}, which is not supported. These are: "
            f"{', '.join(_VARIANTS)}, t5."
        )
    fixed = _FIXED_OPTIONS | ({} if model_type == "gpt2" else {"is_decoder": False})
    for option, value in fixed.items():
        if config.get(option, value) != value:
            raise UserError(f"{name} sets {option} to {config[option]!r}, which is not supported.")
    if model_type == "t5":
        return t5.read_architecture(name, config)

    family, pre_norm = _VARIANTS[model_type]
    fields = {"padding_id": config.get("pad_token_id", int(family == "roberta"))}
    for field, (key, default) in (_GPT2_FIELDS if family == "gpt2" else _ENCODER_FIELDS).items():
        fields[field] = config.get(key, default)
        if fields[field] is None:
            raise UserError(f"The config.json of {name} has no {key}.")
    if fields["activation"] not in ACTIVATIONS:
        raise UserError(
            f"{name} uses the activation {fields['activation']!r}, which is not supported."
        )
    if family == "gpt2":
        fields |= {"token_types": 0, "feedforward": fields["feedforward"] or 4 * fields["width"]}
    if family == "roberta":
        fields["max_positions"] -= fields["padding_id"] + 1
    return Architecture(family=family, pre_norm=pre_norm, **fields)


def config_of(architecture: Architecture, tokenizer: Tokenizer, head: str) -> dict[str, Any]:
    """`head` ends the class's name: `ForMaskedLM`, say."""
    stock, causal = stock_of(architecture), architecture.causal
    fields = _GPT2_FIELDS if causal else _ENCODER_FIELDS
    config = {key: getattr(architecture, field) for field, (key, _) in fields.items()}
    config[fields["max_positions"][0]] += architecture.position_offset
    hidden = ("resid_pdrop", "embd_pdrop") if causal else ("hidden_dropout_prob",)
    padding = tokenizer.padding_id if tokenizer.has("pad") else None
    return {
        "architectures": [stock.class_prefix + head],
        "model_type": stock.model_type,
        **config,
        **dict.fromkeys(hidden, architecture.dropout),
        "attn_pdrop" if causal else "attention_probs_dropout_prob": architecture.attention_dropout,
        "bos_token_id": tokenizer.special("start"),
        "eos_token_id": tokenizer.special("end"),
        "pad_token_id": padding if causal else architecture.padding_id,
        "dtype": "float32",
    }
