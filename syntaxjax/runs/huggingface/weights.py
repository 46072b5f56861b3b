"""Parameters from and to safetensors."""

import re
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from syntaxjax.errors import UserError, abridged
from syntaxjax.models.architecture import Architecture, Params
from syntaxjax.models.families.base import Family
from syntaxjax.models.networks import network_class
from syntaxjax.models.stock import Names, Tensor
from syntaxjax.runs.huggingface.configs import stock_of
from syntaxjax.storage import hub
from syntaxjax.storage.records import read_json

_FILE = "model.safetensors"
_INPUT, _OUTPUT = Tensor(("body.tokens.embedding",)), Tensor(("output.embedding",))


def _dotted(params: Params) -> dict[str, tuple[str | int, ...]]:
    return {".".join(map(str, path)): path for path in flatten_dict(params)}


def to_tensors(params: Params, names: Names) -> dict[str, np.ndarray]:
    leaves, paths = flatten_dict(params), _dotted(params)
    tensors: dict[str, Any] = {}
    for name, tensor in names.items():
        parts = [np.split(np.asarray(leaves[paths[p]]), tensor.groups, -1) for p in tensor.paths]
        joined = np.concatenate([part for group in zip(*parts, strict=True) for part in group], -1)
        tensors[name] = np.ascontiguousarray(joined.T if tensor.transposed else joined)
    return tensors


def write_weights(folder: Path, params: Params, names: Names, file: str = _FILE) -> None:
    safetensors.numpy.save_file(to_tensors(params, names), folder / file, {"format": "pt"})


def read_weights(
    name: str, family: Family, architecture: Architecture, head: str
) -> tuple[Architecture, Params]:
    """The float32 parameters, and the architecture untied if the file's two tables differ."""
    untied = architecture.replace(tie_embeddings=False)
    stock = stock_of(family, untied, head)
    stored = {
        _current_name(key).removeprefix(stock.prefix): value
        for key, value in _read_all(name).items()
    }
    names = dict(stock.names)
    for file, more in stock.side_files.items():
        stored |= _read_file(name, file)
        names |= more
    found: dict[Tensor, str] = {}  # the first of each tensor's names that the checkpoint has
    for key, tensor in names.items():
        if key.removeprefix(stock.prefix) in stored:
            found.setdefault(tensor, key)
    tensors = {tensor: stored[key.removeprefix(stock.prefix)] for tensor, key in found.items()}
    if _OUTPUT in tensors and not np.array_equal(tensors[_OUTPUT], tensors.get(_INPUT, ())):
        architecture = untied
    if architecture.tie_embeddings:
        names = {key: tensor for key, tensor in names.items() if tensor != _OUTPUT}
        tensors.pop(_OUTPUT, None)

    if missing := [key for key, tensor in names.items() if tensor not in tensors]:
        raise UserError(
            f"{name} lacks the weights {abridged(missing, 4)}. It must be a whole language "
            "model, with its head."
        )
    deeper = stock_of(family, untied.replace(layers=architecture.layers + 1), head).names
    if any(key.removeprefix(stock.prefix) in stored for key in deeper.keys() - stock.names.keys()):
        raise UserError(
            f"{name} has weights for more than the {architecture.layers} layers of its config."
        )
    shapes = network_class(architecture).param_shapes(architecture)
    paths, leaves = _dotted(shapes), flatten_dict(shapes)
    for tensor, value in tensors.items():
        *rows, _ = leaves[paths[tensor.paths[0]]].shape
        ends = np.cumsum([leaves[paths[path]].shape[-1] for path in tensor.paths]).tolist()
        wanted = (*rows, ends[-1])[:: -1 if tensor.transposed else 1]
        if value.shape != wanted:
            raise UserError(
                f"{found[tensor]} in {name} has shape {value.shape}, but its config implies "
                f"{wanted}."
            )
        value = np.asarray(value.T if tensor.transposed else value, np.float32)
        by_group = value.reshape(*rows, tensor.groups, -1)
        parts = np.split(by_group, [end // tensor.groups for end in ends[:-1]], axis=-1)
        parts = [part.reshape(*rows, -1) for part in parts]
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
