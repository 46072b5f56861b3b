"""Where each of our parameters lies in a transformers checkpoint."""

from syntaxjax.layers.architecture import Architecture
from syntaxjax.runs.huggingface import t5
from syntaxjax.runs.huggingface.configs import stock_of
from syntaxjax.runs.huggingface.tensors import Names, Tensor, table
from syntaxjax.seq2seq.architecture import T5Architecture


def _norm(theirs: str, ours: str) -> Names:
    return {
        f"{theirs}.weight": Tensor((f"{ours}.scale",)),
        f"{theirs}.bias": Tensor((f"{ours}.bias",)),
    }


def _linear(theirs: str, *ours: str, transposed: bool = True) -> Names:
    return {
        f"{theirs}.weight": Tensor(tuple(f"{path}.kernel" for path in ours), transposed),
        f"{theirs}.bias": Tensor(tuple(f"{path}.bias" for path in ours)),
    }


# By model type: the attention's LayerNorm, the feed-forward's, and the final one.
_ENCODER_NORMS = {
    "megatron-bert": ("attention.ln", "ln", "encoder.ln"),
    "roberta-prelayernorm": ("attention.LayerNorm", "intermediate.LayerNorm", "LayerNorm"),
}
_POST_NORMS = ("attention.output.LayerNorm", "output.LayerNorm", "")


def _encoder(architecture: Architecture) -> Names:
    model_type = stock_of(architecture).model_type
    attention_norm, feedforward_norm, final_norm = _ENCODER_NORMS.get(model_type, _POST_NORMS)
    names = table("embeddings.word_embeddings", "body.tokens")
    names |= table("embeddings.position_embeddings", "body.positions")
    names |= table("embeddings.token_type_embeddings", "body.token_types")
    if architecture.embedding_norm:
        names |= _norm("embeddings.LayerNorm", "body.embedding_norm")
    if architecture.pre_norm:
        names |= _norm(final_norm, "body.final_norm")
    for layer in range(architecture.layers):
        theirs, ours = f"encoder.layer.{layer}", f"body.blocks.{layer}"
        for projection in ("query", "key", "value"):
            names |= _linear(f"{theirs}.attention.self.{projection}", f"{ours}.{projection}")
        names |= _linear(f"{theirs}.attention.output.dense", f"{ours}.attention_out")
        names |= _linear(f"{theirs}.intermediate.dense", f"{ours}.feedforward_in")
        names |= _linear(f"{theirs}.output.dense", f"{ours}.feedforward_out")
        names |= _norm(f"{theirs}.{attention_norm}", f"{ours}.attention_norm")
        names |= _norm(f"{theirs}.{feedforward_norm}", f"{ours}.feedforward_norm")
    return names


def _gpt2(architecture: Architecture) -> Names:
    names = table("wte", "body.tokens") | table("wpe", "body.positions")
    names |= _norm("ln_f", "body.final_norm")
    projections = {
        "attn.c_attn": ("query", "key", "value"),
        "attn.c_proj": ("attention_out",),
        "mlp.c_fc": ("feedforward_in",),
        "mlp.c_proj": ("feedforward_out",),
    }
    for layer in range(architecture.layers):
        theirs, ours = f"h.{layer}", f"body.blocks.{layer}"
        for name, parts in projections.items():
            names |= _linear(f"{theirs}.{name}", *(f"{ours}.{p}" for p in parts), transposed=False)
        names |= _norm(f"{theirs}.ln_1", f"{ours}.attention_norm")
        names |= _norm(f"{theirs}.ln_2", f"{ours}.feedforward_norm")
    return names


def _body(architecture: Architecture) -> Names:
    prefix = stock_of(architecture).weight_prefix
    names = _gpt2(architecture) if architecture.causal else _encoder(architecture)
    return {f"{prefix}.{name}": tensor for name, tensor in names.items()}


def output_layer(architecture: Architecture) -> str:
    layers = {"bert": "cls.predictions.decoder", "roberta": "lm_head.decoder"}
    return layers.get(architecture.family, "lm_head")


def language_model_names(architecture: Architecture) -> Names:
    if isinstance(architecture, T5Architecture):
        return t5.model_names(architecture)
    names, output = _body(architecture), output_layer(architecture)
    if architecture.family == "bert":
        names |= _linear("cls.predictions.transform.dense", "head_dense")
        names |= _norm("cls.predictions.transform.LayerNorm", "head_norm")
    elif architecture.family == "roberta":
        names |= _linear("lm_head.dense", "head_dense") | _norm("lm_head.layer_norm", "head_norm")
    if not architecture.tie_embeddings:
        names |= table(output, "output")
    if not architecture.causal:
        # The bias has two names, and an untied model reads the decoder's.
        bias = Tensor(("output_bias",))
        names[output.replace("decoder", "bias")] = bias
        names |= {} if architecture.tie_embeddings else {f"{output}.bias": bias}
    return names


def classifier_names(architecture: Architecture) -> Names:
    if architecture.causal:
        head = {"score.weight": Tensor(("scores.kernel",), transposed=True)}
    elif architecture.family == "bert":
        head = _linear("bert.pooler.dense", "pooler") | _linear("classifier", "scores")
    else:
        head = _linear("classifier.dense", "pooler") | _linear("classifier.out_proj", "scores")
    return _body(architecture) | head
