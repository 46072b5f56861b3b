"""Parameters from and to safetensors."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from syntaxjax.corpus import files, hub
from syntaxjax.errors import UserError
from syntaxjax.layers.architecture import Architecture
from syntaxjax.layers.transformer import LanguageModel, Params
from syntaxjax.runs.huggingface import t5
from syntaxjax.runs.huggingface.configs import stock_of
from syntaxjax.runs.huggingface.names import language_model_names, output_layer
from syntaxjax.runs.huggingface.tensors import Names
from syntaxjax.seq2seq.architecture import T5Architecture
from syntaxjax.storage import read_json

_FILE = "model.safetensors"


def _dotted(params: Params) -> dict[str, tuple[str | int, ...]]:
    return {".".join(map(str, path)): path for path in flatten_dict(params)}


def to_tensors(params: Params, names: Names) -> dict[str, np.ndarray]:
    leaves, paths = flatten_dict(params), _dotted(params)
    tensors: dict[str, Any] = {}
    for name, tensor in names.items():
        joined = np.concatenate([leaves[paths[path]] for path in tensor.paths], axis=-1)
        tensors[name] = np.ascontiguousarray(joined.T if tensor.transposed else joined)
    return tensors


def write_weights(folder: Path, params: Params, names: Names, file: str = _FILE) -> None:
    safetensors.numpy.save_file(to_tensors(params, names), folder / file, {"format": "pt"})


def read_weights(
    name: str, architecture: Architecture, network: type[LanguageModel]
) -> tuple[Architecture, Params]:
    """The float32 parameters, and the architecture untied if the file's two tables differ."""
    prefix = "" if architecture.seq2seq else stock_of(architecture).weight_prefix + "."
    stored = {
        _current_name(key).removeprefix(prefix): value for key, value in _read_all(name).items()
    }
    output = output_layer(architecture)
    tables = ("wte.weight", "embeddings.word_embeddings.weight", "shared.weight")
    inputs = next((stored[key] for key in tables if key in stored), None)
    if inputs is not None and not np.array_equal(stored.get(f"{output}.weight", inputs), inputs):
        architecture = dataclasses.replace(architecture, tie_embeddings=False)
    biases = [f"{output}.bias", output.replace("decoder", "bias")]
    if not architecture.causal and (present := [key for key in biases if key in stored]):
        stored |= dict.fromkeys(biases, stored[present[0]])

    names = language_model_names(architecture)
    if isinstance(architecture, T5Architecture) and (prefixes := t5.prefix_names(architecture)):
        stored |= _read_file(name, t5.PREFIX_FILE)
        names |= prefixes
    if missing := [key for key in names if key.removeprefix(prefix) not in stored]:
        raise UserError(
            f"{name} lacks the weights {files.abridged(missing, 4)}. It must be a whole language "
            "model, with its head."
        )
    if any(
        re.match(rf"(h|encoder\.(layer|block))\.{architecture.layers}\.", key) for key in stored
    ):
        raise UserError(
            f"{name} has weights for more than the {architecture.layers} layers of its config."
        )
    shapes = network.param_shapes(architecture)
    paths, leaves = _dotted(shapes), flatten_dict(shapes)
    for key, tensor in names.items():
        value = np.asarray(stored[key.removeprefix(prefix)], np.float32)
        *rows, columns = leaves[paths[tensor.paths[0]]].shape
        wanted = (*rows, columns * len(tensor.paths))[:: -1 if tensor.transposed else 1]
        if value.shape != wanted:
            raise UserError(
                f"{key} in {name} has shape {value.shape}, but its config implies {wanted}."
            )
        parts = np.split(value.T if tensor.transposed else value, len(tensor.paths), axis=-1)
        leaves |= {paths[path]: part for path, part in zip(tensor.paths, parts, strict=True)}
    return architecture, jax.tree.map(np.ascontiguousarray, unflatten_dict(leaves))


def _current_name(key: str) -> str:
    return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", key))


def _read_all(name: str) -> dict[str, np.ndarray]:
    shards = [_FILE]
    if hub.find_file(name, _FILE) is None:
        index = hub.find_file(name, f"{_FILE}.index.json")
        if index is None:
            raise UserError(
                f"{name} has no {_FILE}. Pickled weights are never loaded: open the model in "
                "transformers and call save_pretrained."
            )
        shards = sorted(set(read_json(index)["weight_map"].values()))
    tensors: dict[str, Any] = {}
    for shard in shards:
        tensors |= _read_file(name, shard)
    return tensors


def _read_file(name: str, filename: str) -> dict[str, np.ndarray]:
    file = hub.find_file(name, filename)
    if file is None:
        raise UserError(f"{name} lacks {filename}, which holds some of its weights.")
    try:
        return safetensors.numpy.load_file(file)
    except safetensors.SafetensorError as error:
        raise UserError(f"{file} is damaged: {error}.") from None
