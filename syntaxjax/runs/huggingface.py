"""Reading and writing a Hugging Face model's config.json and safetensors, without PyTorch."""

import re
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy

from syntaxjax.config.catalogue import Catalogue
from syntaxjax.errors import UserError, abridged
from syntaxjax.models.architecture import Architecture, Params
from syntaxjax.models.families.base import SECTION, Family, Stock, StockConfig, Tensor
from syntaxjax.models.networks import dotted, param_shapes
from syntaxjax.objectives.base import BaseObjective
from syntaxjax.storage import hub
from syntaxjax.storage.hub_settings import read_settings
from syntaxjax.storage.records import read_json

_FILE = "model.safetensors"
_INPUT, _OUTPUT = Tensor(("body.tokens.embedding",)), Tensor(("output.embedding",))
#: Further names of a tensor. A checkpoint may hold it under any one of them.
_OTHER_NAMES = {
    "shared.weight": ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight"),
    "embed_out.weight": ("lm_head.weight",),
}


def read_config(name: str) -> StockConfig:
    if hub.find_file(name, "config.json") is None:
        raise UserError(f"{name} is not a run or a Hugging Face model: it has no config.json.")
    values = read_settings(name, "config.json")
    return StockConfig(name, {key: value for key, value in values.items() if value is not None})


def read_architecture(config: StockConfig, catalogue: Catalogue) -> tuple[Family, Architecture]:
    readers = {kind: family for family in catalogue.all(Family) for kind in family.model_types}
    model_type = config.values.get("model_type")
    if model_type not in readers:
        raise UserError(
            f"{config.name} has the architecture {model_type!r}, which is not supported. These "
            f"are: {', '.join(readers)}."
        )
    config.require(
        add_cross_attention=False, pruned_heads={}, quantization_config=None, auto_map=None
    )
    config.require(transformers_weights=_FILE)
    family = readers[model_type]()
    return family, family.from_stock(config)


def read_objective(
    config: StockConfig, family: Family, catalogue: Catalogue
) -> tuple[BaseObjective, str]:
    """The model's objective, and the kind of class that holds its weights."""
    objective = of_class = catalogue.find(BaseObjective, family.objective_of(config))()
    # transformers reads in the direction that this key names, whatever the class.
    config.require(is_causal=None if of_class.writes_text else of_class.causal)
    if recorded := config.values.get(SECTION, {}).get("objective"):
        objective = catalogue.find(BaseObjective, recorded["name"]).from_config(recorded["config"])
    return objective, of_class.stock_head


def stock_of(family: Family, architecture: Architecture, head: str) -> Stock:
    stock = family.to_stock(architecture, head)
    if stock is None:
        raise UserError(
            f"No transformers class holds a {family.name} model with this head"
            f"{f' ({head})' if head else ''}, so it cannot be exported."
        )
    return stock


def write_weights(folder: Path, params: Params, stock: Stock) -> None:
    weights = {dotted(path): np.asarray(x) for path, x in jax.tree.leaves_with_path(params)}
    for file, names in {_FILE: stock.names, **stock.side_files}.items():
        tensors = {name: _join(tensor, weights) for name, tensor in names.items()}
        safetensors.numpy.save_file(tensors, folder / file, {"format": "pt"})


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
    _gather_other_names(name, stored, stock)
    names = dict(stock.names)
    for file, more in stock.side_files.items():
        stored |= _read_file(name, file)
        names |= more
    keys: dict[Tensor, str] = {}  # the first of each tensor's names that the checkpoint has
    for key, tensor in names.items():
        if key.removeprefix(stock.prefix) in stored:
            keys.setdefault(tensor, key)
    tensors = {tensor: stored[key.removeprefix(stock.prefix)] for tensor, key in keys.items()}
    if architecture.tie_embeddings and _OUTPUT in tensors and _INPUT not in tensors:
        tensors[_INPUT], keys[_INPUT] = tensors[_OUTPUT], keys[_OUTPUT]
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

    template = param_shapes(architecture)
    shapes = {dotted(path): leaf.shape for path, leaf in jax.tree.leaves_with_path(template)}
    weights: dict[str, np.ndarray] = {}
    for tensor, value in tensors.items():
        weights |= _split(tensor, value, shapes, f"{keys[tensor]} in {name}")
    if unnamed := sorted(shapes.keys() - weights.keys()):
        raise UserError(f"The to_stock of {family.name} names no tensor for {unnamed[0]}.")
    return architecture, jax.tree.map_with_path(lambda path, _: weights[dotted(path)], template)


def _join(tensor: Tensor, weights: dict[str, np.ndarray]) -> np.ndarray:
    """The tensor's weights side by side, group by group."""
    parts = [weights[path] for path in tensor.paths]
    rows = parts[0].shape[:-1]
    by_group = np.concatenate([part.reshape(*rows, tensor.groups, -1) for part in parts], axis=-1)
    joined = by_group.reshape(*rows, -1)
    return np.ascontiguousarray(joined.T if tensor.transposed else joined)


def _split(
    tensor: Tensor, value: np.ndarray, shapes: dict[str, tuple[int, ...]], label: str
) -> dict[str, np.ndarray]:
    """The reverse of `_join`, in float32."""
    rows = shapes[tensor.paths[0]][:-1]
    ends = np.cumsum([shapes[path][-1] for path in tensor.paths])
    shape = (*rows, int(ends[-1]))
    wanted = shape[::-1] if tensor.transposed else shape
    if value.shape != wanted:
        raise UserError(f"{label} has shape {value.shape}, but its config implies {wanted}.")
    joined = np.asarray(value.T if tensor.transposed else value, np.float32)
    parts = np.split(joined.reshape(*rows, tensor.groups, -1), ends[:-1] // tensor.groups, axis=-1)
    by_path = zip(tensor.paths, parts, strict=True)
    return {path: np.ascontiguousarray(part.reshape(shapes[path])) for path, part in by_path}


def _current_name(key: str) -> str:
    return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", key))


def _gather_other_names(name: str, stored: dict[str, np.ndarray], stock: Stock) -> None:
    for usual in _OTHER_NAMES.keys() & stock.names.keys():
        for other in stored.keys() & _OTHER_NAMES[usual]:
            if not np.array_equal(stored.setdefault(usual, stored[other]), stored[other]):
                raise UserError(f"{other} in {name} differs from {usual}, which is not supported.")


def _read_all(name: str) -> dict[str, np.ndarray]:
    shards = [_FILE]
    if hub.find_file(name, _FILE) is None:
        index = hub.find_file(name, f"{_FILE}.index.json")
        if index is None:
            raise UserError(
                f"{name} has no {_FILE}. Pickled weights are never loaded: open the model in "
                "transformers and call save_pretrained."
            )
        try:
            shards = sorted(set(read_json(index)["weight_map"].values()))
        except (KeyError, TypeError, AttributeError):
            raise UserError(f"{index} is damaged: it has no weight_map.") from None
    return {key: value for shard in shards for key, value in _read_file(name, shard).items()}


def _read_file(name: str, filename: str) -> dict[str, np.ndarray]:
    file = hub.find_file(name, filename)
    if file is None:
        raise UserError(f"{name} lacks {filename}, which holds some of its weights.")
    try:
        return safetensors.numpy.load_file(file)
    except safetensors.SafetensorError as error:
        raise UserError(f"{file} is damaged: {error}.") from None
