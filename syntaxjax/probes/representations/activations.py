"""Hidden states and attention maps, for analyses of your own."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from syntaxjax.corpus.readers.frames import Sentences, sentence_list
from syntaxjax.errors import UserError
from syntaxjax.inference.batches import map_rows
from syntaxjax.inference.scoring import (
    count_past_training,
    encode_whole,
    warn_of_untrained_positions,
)
from syntaxjax.models.architecture import Architecture, Params
from syntaxjax.models.layers.transformer import Rows
from syntaxjax.models.networks import bind
from syntaxjax.runs.loading import ModelLike, load_model


def activations(
    model: ModelLike, sentences: Sentences, *, attention: bool = False, logits: bool = False
) -> list[dict[str, Any]]:
    """For each sentence: `ids` and `tokens` [T], with the start and end tokens, and NumPy arrays.

    `hidden_states` is [layers + 1, T, D]: the embeddings, then each block's output, before any
    final LayerNorm. On request, `attention` is [layers, heads, T, T] and `logits` is [T, V].

    Args:
        model: A run, `RUN/checkpoints/STEP`, or a Hugging Face name or folder.
        sentences: A list, a Series or a DataFrame.
        attention: Whether to give the attention weights.
        logits: Whether to give the logits.
    """
    sentences = sentence_list(sentences)
    model = load_model(model)
    if logits and model.objective.writes_text:
        raise UserError("Of a T5, activations reads the encoder, which has no logits.")
    sequences = encode_whole(model, sentences, [f"Sentence {n + 1}" for n in range(len(sentences))])
    warn_of_untrained_positions(model, count_past_training(model, sequences))
    found: list[dict[str, Any]] = [
        {"ids": ids, "tokens": list(map(model.tokenizer.piece, ids))}
        for ids in (sequence.tokens.tolist() for sequence in sequences)
    ]
    rows = ((entry, {"tokens": entry["ids"]}) for entry in found)
    for entry, arrays in map_rows(_forward, model, rows, attention, logits):
        length = len(entry["ids"])
        entry["hidden_states"] = arrays["hidden_states"][:, :length].copy()
        if attention:
            entry["attention"] = arrays["attention"][:, :, :length, :length].copy()
        if logits:
            entry["logits"] = arrays["logits"][:length].copy()
    return found


@functools.partial(jax.jit, static_argnums=(0, 3, 4))
def _forward(
    architecture: Architecture, params: Params, rows: Rows, attention: bool, logits: bool
) -> dict[str, jax.Array]:
    network = bind(architecture, params)
    outputs = network.body(rows, observe=(lambda heads: heads.weights) if attention else None)
    arrays = {"hidden_states": jnp.stack(outputs.layers, 1)}
    if attention:
        arrays["attention"] = jnp.stack(outputs.observed, 1)
    if logits:
        arrays["logits"] = network.logits(outputs.final)
    return arrays
