"""A published model's config.json and tokenizer_config.json, with their keys' types checked."""

from collections.abc import Collection, Mapping
from typing import Any

from syntaxjax.errors import UserError
from syntaxjax.storage import hub

#: Each kind of value in words, its types, and the keys of that kind that syntaxjax reads.
_KINDS: list[tuple[str, tuple[type, ...], str]] = [
    (
        "a whole number",
        (int,),
        "vocab_size type_vocab_size hidden_size intermediate_size num_hidden_layers head_dim "
        "num_attention_heads num_key_value_heads max_position_embeddings n_embd n_head n_inner "
        "n_layer n_positions dim hidden_dim n_heads n_layers d_model d_ff d_kv num_heads "
        "num_layers num_decoder_layers relative_attention_max_distance local_attention "
        "relative_attention_num_buckets global_attn_every_n_layers pad_token_id bos_token_id",
    ),
    ("a whole number, or a list of them", (int, list), "eos_token_id"),
    (
        "a number",
        (int, float),
        "layer_norm_eps layer_norm_epsilon norm_eps rms_norm_eps rope_theta global_rope_theta "
        "local_rope_theta rotary_emb_base rotary_pct partial_rotary_factor model_max_length",
    ),
    (
        "true or false",
        (bool, int),
        "tie_word_embeddings is_decoder attention_bias scale_attn_weights use_parallel_residual "
        "scale_attn_by_inverse_layer_idx scale_decoder_outputs do_lower_case add_prefix_space",
    ),
    (
        "a string",
        (str,),
        "model_type activation activation_function hidden_act hidden_activation dense_act_fn "
        "classifier_activation tokenizer_class",
    ),
    ("a list", (list,), "layer_types"),
    (
        "an object",
        (dict,),
        "rope_parameters full_attention sliding_attention added_tokens_decoder syntaxjax",
    ),
]


def read_settings(name: str, filename: str, only: Collection[str] = ()) -> dict[str, Any]:
    """The whole file, or `only` some keys of it. Empty if the model has no such file."""
    values = hub.read_optional_json(name, filename)
    if not isinstance(values, dict):
        raise UserError(f"The {filename} of {name} is not a JSON object.")
    if only:
        values = {key: values[key] for key in only if key in values}
    _require_types(values, f"the {filename} of {name}")
    return values


def _require_types(values: Mapping[str, Any], file: str) -> None:
    for kind, types, keys in _KINDS:
        for key in keys.split():
            if (value := values.get(key)) is not None and type(value) not in types:
                raise UserError(f"In {file}, {key} is {value!r:.40}, but must be {kind}.")
    for key in ("rope_parameters", "full_attention", "sliding_attention"):
        if values.get(key):
            _require_types(values[key], file)
