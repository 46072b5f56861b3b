"""A family: a design of network, and how it describes the transformers class that holds it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from syntaxjax.config.component import Component
from syntaxjax.errors import UserError
from syntaxjax.models.architecture import Architecture
from syntaxjax.models.layers import ACTIVATIONS

#: The key in a config.json for what transformers knows nothing of.
SECTION = "syntaxjax"
#: By `Architecture`'s field: the key in config.json, and its default or None if it must be there.
ConfigKeys = Mapping[str, tuple[str, Any]]
#: The keys that most of transformers' configs share.
USUAL_KEYS: ConfigKeys = {
    "vocab_size": ("vocab_size", None),
    "layers": ("num_hidden_layers", None),
    "width": ("hidden_size", None),
    "heads": ("num_attention_heads", None),
    "feedforward": ("intermediate_size", None),
}


class Tensor(NamedTuple):
    """One tensor of a checkpoint.

    Args:
        paths: The dotted paths of our parameters that it holds, joined along their last axis.
        transposed: Whether it is stored transposed, as PyTorch's linear layers are.
        groups: If the parameters are joined head by head, and not whole, the number of heads.
    """

    paths: tuple[str, ...]
    transposed: bool = False
    groups: int = 1


#: By the tensor's name in the checkpoint.
Names = dict[str, Tensor]
_TABLES = ("tokens", "positions", "token_types", "position_bias", "output")
_PREFIX_TABLES = ("prefix", "relations", "operations")


class Stock(NamedTuple):
    """A transformers class, and where it keeps our parameters.

    Args:
        class_name: Such as `BertForMaskedLM`.
        config: Its config.json, without the class's name and the special tokens' ids.
        names: Its tensors. If several hold the same parameter, the first that a checkpoint has
            is read.
        prefix: The start of the names that a checkpoint of the bare body leaves out.
        side_files: By file, tensors that the class does not read.
        warning: What a user of the export must know. It is logged, and stands in the model card.
        token_keys: Further keys of config.json that hold a special token's id, with its role.
        is_new: Whether transformers 4.51.3, which BabyLM's pipeline pins, lacks the class.
    """

    class_name: str
    config: dict[str, Any]
    names: Names
    prefix: str = ""
    side_files: Mapping[str, Names] = {}
    warning: str = ""
    token_keys: Mapping[str, str] = {}
    is_new: bool = False


@dataclasses.dataclass(frozen=True)
class StockConfig:
    """A model's config.json. A key that is null counts as absent."""

    name: str
    values: Mapping[str, Any]

    def read(self, keys: ConfigKeys) -> dict[str, Any]:
        """By `Architecture`'s field."""
        fields = {name: self.values.get(key, default) for name, (key, default) in keys.items()}
        if missing := [keys[name][0] for name, value in fields.items() if value is None]:
            raise UserError(f"The config.json of {self.name} has no {missing[0]}.")
        if (activation := fields.get("activation", "gelu")) not in ACTIVATIONS:
            raise UserError(
                f"{self.name} uses the activation {activation!r}, which is not supported."
            )
        # In any of transformers' configs, these names overrule the class's own.
        usual = {USUAL_KEYS[name][0]: fields[name] for name in fields.keys() & {"layers", "heads"}}
        self.require(**usual)
        return fields

    def require(self, **options: Any) -> None:
        """Refuses an option that changes the computation, unless it has the value built here."""
        for option, value in options.items():
            if self.values.get(option, value) != value:
                raise UserError(
                    f"{self.name} sets {option} to {self.values[option]!r}, which is not supported."
                )

    def rotary(self, layer_type: str = "") -> "StockConfig":
        """The settings of rotary positions as transformers 5 saves them; empty for version 4."""
        self.require(rope_scaling=None)
        settings = self.values.get("rope_parameters", {})
        rotary = StockConfig(self.name, settings.get(layer_type, {}) if layer_type else settings)
        rotary.require(rope_type="default", type="default")
        return rotary


def stock_values(architecture: Architecture, keys: ConfigKeys) -> dict[str, str | float]:
    """The reverse of `StockConfig.read`."""
    return {key: getattr(architecture, name) for name, (key, _) in keys.items()}


def tensor_names(
    architecture: Architecture,
    layers: Mapping[str, str | Sequence[str]],
    *,
    prefix: str = "",
    blocks: str = "body.blocks",
    transposed: bool = True,
    groups: int = 1,
) -> Names:
    """The tensors of some layers, with the biases that the architecture gives them.

    Args:
        architecture: Layers that it lacks are left out.
        layers: By a layer's name in the checkpoint, its path in our parameters, or those of the
            linear layers that the checkpoint joins. A name with `{}`, for the block's number, is
            that of a layer in every block, and ours is then its path in the block.
        prefix: The start of all those names.
        blocks: The path of those blocks.
        transposed: As in `Tensor`, for linear layers.
        groups: As in `Tensor`, for joined layers.
    """
    is_present = {
        "output": not architecture.tie_embeddings,
        "body.embedding_norm": architecture.embedding_norm,
        "body.final_norm": architecture.pre_norm,
        f"{blocks}.0.attention_norm": architecture.first_norm,
    }
    names: Names = {}
    for pattern, ours in layers.items():
        parts = [ours] if isinstance(ours, str) else ours
        if parts[0].endswith(_TABLES + _PREFIX_TABLES):
            weight, has_bias = "embedding", False
        elif parts[0].endswith("norm"):
            weight, has_bias = "scale", architecture.norm == "layer" and architecture.norm_bias
        else:
            is_qkv = parts[0] in ("query", "key", "value")
            weight, has_bias = "kernel", architecture.bias or (is_qkv and architecture.qkv_bias)
        in_blocks, joins = "{}" in pattern, groups if len(parts) > 1 else 1
        for number in range(architecture.layers if in_blocks else 1):
            theirs = prefix + pattern.format(number)
            paths = [f"{blocks}.{number}.{part}" if in_blocks else part for part in parts]
            if not is_present.get(paths[0], True):
                continue
            weights = tuple(f"{path}.{weight}" for path in paths)
            names[f"{theirs}.weight"] = Tensor(weights, transposed and weight == "kernel", joins)
            if has_bias:
                biases = tuple(f"{path}.bias" for path in paths)
                names[f"{theirs}.bias"] = Tensor(biases, groups=joins)
    return names


def causal_head(architecture: Architecture, head: str, output: str) -> tuple[str, Names] | None:
    """The end of a causal model's class name, and its head's tensors. `output` names its table."""
    if head == "causal":
        return "ForCausalLM", tensor_names(architecture, {output: "output"})
    if head == "classifier":
        scores = Tensor(("scores.kernel",), transposed=True)
        return "ForSequenceClassification", {"score.weight": scores}
    return None


class Family(Component):
    """Subclass it to train a network of your own design, with `model.family` set to its `name`.

    Attributes:
        name: What `model.family` calls it, and the section of its own config keys.
        objective: The objective that it is trained with, unless the config names another.
        pre_norm: The value that `model.pre_norm` must have, if it has only one form.
        usual_vocab_size: What `syntaxjax compile` assumes without a dataset.
        model_types: The values of `model_type` in a config.json that `from_stock` reads.
        example_keys: The config keys that `syntaxjax check` must set to build a small one.
    """

    component_type = "family"
    objective: ClassVar[str] = "causal"
    pre_norm: ClassVar[bool | None] = None
    has_decoder: ClassVar[bool] = False
    usual_vocab_size: ClassVar[int] = 8192
    model_types: ClassVar[tuple[str, ...]] = ()
    example_keys: ClassVar[dict[str, object]] = {}

    def architecture(self, shape: Architecture) -> Architecture:
        """This family's design at the size of `shape`, which has the `model` keys' values."""
        raise UserError(f"The family {self.name} must define architecture(self, shape).")

    def from_stock(self, config: StockConfig) -> Architecture:
        """The architecture that a config.json of one of `model_types` describes."""
        raise UserError(f"The family {self.name} must define from_stock(self, config).")

    def objective_of(self, config: StockConfig) -> str:
        """The objective of the model that a config.json describes."""
        return self.objective

    def to_stock(self, architecture: Architecture, head: str) -> Stock | None:
        """The transformers class for `masked`, `causal`, `seq2seq` or `classifier`, if one fits."""
        return None
