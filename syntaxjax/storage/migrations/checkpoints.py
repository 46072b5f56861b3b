"""Checkpoints of format versions 1 and 2, which have no item `format`.

A T5's blocks kept their weights by sublayer. The training state was nested as Optax nested it then.
"""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

#: The item that every new checkpoint has, and its content.
FORMAT_ITEM, FORMAT = "format", {"version": 3}

#: The named tuples whose fields were not in alphabetical order.
_FIELD_ORDER = ("inner", "average", "v_row", "v_col", "v")
#: Where an optimiser's chain has changed since: LAMB's Adam, and that beside Muon.
_MOVED_IN_CHAIN = {
    r"^1\.(count|mu|nu)\b": r"1.0.0.\1",
    r"^(1\.inner_states\.adam\.inner_state)\.1\.": r"\1.",
}
#: The layers of a T5's block: by the old path, today's. Other families' have not changed.
_T5_LAYERS = {
    "attention.query": "query",
    "attention.key": "key",
    "attention.value": "value",
    "attention.out": "attention_out",
    "attention.norm": "attention_norm",
    "cross_attention.out": "cross_attention.attention_out",
    "cross_attention.norm": "cross_attention_norm",
    "feedforward.activated": "feedforward_in",
    "feedforward.gated": "feedforward_gate",
    "feedforward.out": "feedforward_out",
    "feedforward.norm": "feedforward_norm",
}


def is_current(checkpoint: Path) -> bool:
    return (checkpoint / FORMAT_ITEM).exists()


def leaves_in_first_order(params: Any) -> list[Any]:
    """In the order of version 1, in which stored fine-tuning folders hashed them."""
    if "decoder" not in params:  # not a T5
        return jax.tree.leaves(params)
    old_layers = {new: old for old, new in _T5_LAYERS.items()}
    by_old_path = {}
    for path, array in flatten_dict(params).items():
        layer = ".".join(map(str, path[3:-1]))  # after, say, decoder.blocks.0
        if layer in old_layers:
            path = (*path[:3], *old_layers[layer].split("."), path[-1])
        by_old_path[path] = array
    return jax.tree.leaves(unflatten_dict(by_old_path))


def upgrade_checkpoint(items: Mapping[str, Any], average_decay: float) -> dict[str, np.ndarray]:
    """Today's arrays by dotted path, which starts with the item's name.

    Args:
        items: An old checkpoint's items of arrays, as nested dictionaries and lists.
        average_decay: The run's `optimizer.average_decay`.
    """
    if "state" not in items:
        return _with_new_t5_layers(dict(_by_path(items)))
    state = _with_losses(items)
    arrays = dict(_by_path({"step": state["step"], "params": state["params"]}))

    # A T5 with an alternate task has two optimisers. Every chain but Adafactor's starts with None.
    stored = state["optimizer"]
    is_pair = isinstance(stored, list) and stored[0] is not None and stored[1] is not None
    for number, optimizer in enumerate(stored if is_pair else [stored]):
        if isinstance(optimizer, dict):  # of a pair, the second has the average that counts
            count = optimizer["updates"]
            arrays["ema_state.count"] = count
            # It was stored normalised, and Optax's is not.
            total_weight = np.float32(1 - average_decay ** int(count))
            for path, array in _by_path(optimizer["average"]):
                arrays[f"ema_state.ema.{path}"] = array * total_weight
            optimizer = optimizer["inner"]
        for path, array in _by_path(optimizer):
            for old, new in _MOVED_IN_CHAIN.items():
                path = re.sub(old, new, path)
            arrays[f"opt_state.{number}.{path}" if is_pair else f"opt_state.{path}"] = array

    def item_of(path: str) -> str:
        loss = re.search(r"\.losses\.(\w+)", path)
        return f"loss_{loss[1]}" if loss else "state"

    return _with_new_t5_layers({f"{item_of(path)}.{path}": array for path, array in arrays.items()})


def _with_losses(items: Mapping[str, Any]) -> Any:
    """Each loss's item is a list, with an entry for each tree of parameters in the state."""
    trees = list(_parameter_trees(items["state"]))
    for name in items.keys() - {"state"}:
        for tree, arrays in zip(trees, items[name], strict=True):
            tree.setdefault("losses", {})[name.removeprefix("loss_")] = arrays
    return items["state"]


def _parameter_trees(node: Any) -> Iterator[Any]:
    """In the order in which JAX visited them."""
    if isinstance(node, list):
        for child in node:
            yield from _parameter_trees(child)
    elif isinstance(node, dict) and "body" in node:
        yield node
    elif isinstance(node, dict):
        names = [name for name in _FIELD_ORDER if name in node] or sorted(node)
        yield from _parameter_trees([node[name] for name in names])


def _by_path(node: Any, *path: str) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(node, Mapping | list):
        for name, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _by_path(child, *path, str(name))
    elif node is not None:
        yield ".".join(path), node


def _with_new_t5_layers(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    if not any(".decoder.blocks." in path for path in arrays):  # not a T5
        return arrays
    layer = re.compile(r"(\.(?:body|decoder)\.blocks\.\d+\.)(\w+\.\w+)(?=\.\w+$)")
    return {
        layer.sub(lambda match: match[1] + _T5_LAYERS.get(match[2], match[2]), path): array
        for path, array in arrays.items()
    }
