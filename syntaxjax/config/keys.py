"""The config keys that belong to no component, and `Config`, which holds all keys' values."""

import dataclasses
import functools
import types
from collections.abc import Mapping
from typing import Any, Self

from flax.traverse_util import unflatten_dict

from syntaxjax.config.catalogue import Catalogue
from syntaxjax.config.component import Component, Field, Role, Section, field
from syntaxjax.config.shipped import SHIPPED, shipped_class
from syntaxjax.errors import UserError
from syntaxjax.storage.records import plain


class Keys(Section):
    """A section of a `Config`, whose values cannot be changed."""

    def __setattr__(self, name: str, value: object) -> None:
        raise dataclasses.FrozenInstanceError(f"{self.name}.{name} cannot be changed.")


class TopKeys(Keys):
    name = ""

    seed: int = field(
        0,
        "The seed of the first weights, data order, masks and dropout.",
        at_least=0,
        at_most=4294967295,
    )
    objective: str = field(
        "",
        "What is predicted: `mlm`, `causal`, `hybrid`, `step` or your own. By default, the "
        "family's.",
    )
    components: tuple[str, ...] = field(
        (),
        "Python files or import paths that define losses, probes, families or objectives of your "
        "own. They are executed, and their keys become keys of the config.",
        role=Role.LOCAL,
    )


class DataKeys(Keys):
    name = "data"

    path: str = field("", "A prepared dataset.", role=Role.LOCAL)
    stages: str = field(
        "",
        "Datasets to read in turn before data.path, each until a step: DATASET=STEP, with commas "
        "between.",
    )
    mixture: str = field(
        "",
        "Datasets to mix into data.path, each with its share of the rows: DATASET=SHARE, with "
        "commas between.",
    )
    batch_size: int = field(32, "Rows in one update, over all devices.", above=0)
    sequence_length: int = field(
        64,
        "Tokens in a row. Several examples are packed into one, and cannot see each other.",
        at_least=4,
    )
    context: str = field(
        "sentence",
        "What an example is: a `sentence`, or as much of a `document` as fits.",
        choices=("sentence", "document"),
    )
    short_epochs: int = field(
        0, "In this many first epochs, no example is longer than data.short_length.", at_least=0
    )
    short_length: int = field(
        128, "The longest example in the first data.short_epochs.", at_least=4
    )
    false_syntax: str = field(
        "none",
        "As a control, gives the losses false annotation: `wrong_trees`, `wrong_tags`, or `wrong` "
        "for both. `random_trees`, `permuted_tags`, `random` and `chains` may leave much of it "
        "true.",
        choices=(
            "none",
            *("wrong", "wrong_trees", "wrong_tags"),
            *("random", "random_trees", "permuted_tags", "chains"),
        ),
        role=Role.BRANCH,
    )

    def idle_keys(self) -> dict[str, str]:
        return {} if self.short_epochs else {"short_length": "data.short_epochs is 0"}


class ModelKeys(Keys):
    name = "model"

    family: str = field(
        "roberta",
        "Masked: `bert`, `roberta`, `distilbert`, `modernbert`. Causal: `gpt2`, `gpt_neox`, "
        "`llama`, `qwen2`, `qwen3`. Or `t5`, or your own.",
    )
    pretrained: str = field(
        "", "A run or Hugging Face model to start from. Its shape replaces the config's."
    )
    layers: int = field(2, "The number of blocks.", above=0)
    width: int = field(128, "The width of the hidden states.", above=0)
    heads: int = field(4, "Attention heads in each block.", above=0)
    feedforward: int = field(512, "Hidden units in each feed-forward layer.", above=0)
    max_positions: int = field(
        512, "The longest input. Positions past the longest example stay untrained.", above=0
    )
    pre_norm: bool = field(True, "Whether LayerNorm comes before each sublayer, and not after.")
    tie_embeddings: bool = field(True, "Whether one table serves for input and output.")
    norm_epsilon: float = field(1e-5, "Added to each norm's variance.", above=0)
    dropout: float = field(0.0, "The dropout rate on hidden states.", at_least=0, below=1)
    attention_dropout: float | None = field(
        None,
        "The dropout rate on attention weights; by default model.dropout.",
        at_least=0,
        below=1,
    )
    dtype: str = field(
        "auto",
        "What to compute in. `auto` is bfloat16 on a TPU, or a GPU that has it, and else float32; "
        "a resumed run keeps its own. Weights stay float32. "
        "`bfloat16_products` rounds only what linear layers multiply, for CPUs with AMX.",
        choices=("auto", "float32", "bfloat16", "bfloat16_products"),
    )
    remat: bool | None = field(
        None,
        "Recompute blocks in the backward pass, to save memory; by default, if that is needed.",
        role=Role.LOCAL,
    )
    attention: str = field(
        "auto",
        "`fused` uses an accelerator's attention kernel. `auto` does where one computes the same "
        "function, and passes a check on the device.",
        choices=("auto", "plain", "fused"),
        role=Role.LOCAL,
    )
    vocab_multiple: int = field(
        0,
        "Logits are padded to this times mesh.tensor; 0 is 128 on an accelerator and 1 on a CPU.",
        at_least=0,
        role=Role.LOCAL,
    )


class MeshKeys(Keys):
    name = "mesh"
    usual_role = Role.LOCAL

    fsdp: int = field(1, "Devices that split both the rows and the weights.", above=0)
    tensor: int = field(1, "Devices that split heads, units and the vocabulary.", above=0)


class OptimizerKeys(Keys):
    name = "optimizer"

    kind: str = field(
        "adamw",
        "`muon` leaves embeddings and heads to AdamW. Adafactor is set as STEP sets it.",
        choices=("adamw", "lamb", "muon", "adafactor"),
    )
    learning_rate: float = field(2e-3, "The peak learning rate.", at_least=0, role=Role.BRANCH)
    warmup_fraction: float = field(
        0.05, "The share of the run in which the rate rises.", at_least=0, at_most=1
    )
    warmup_steps: int | None = field(
        None, "Replaces optimizer.warmup_fraction.", at_least=0, is_step=True
    )
    decay: str = field(
        "linear",
        "How the rate falls. `wsd` (warm-up, stable, decay) holds the peak, then falls linearly.",
        choices=("linear", "cosine", "constant", "wsd"),
    )
    cooldown_fraction: float = field(
        0.2, "The share of the run in which `wsd` falls.", above=0, at_most=1
    )
    decay_steps: int | None = field(
        None, "The step at which the rate reaches 0; by default the last.", above=0, is_step=True
    )
    beta1: float = field(0.9, "Adam's decay of the mean gradient.", at_least=0, below=1)
    beta2: float = field(0.999, "Adam's decay of the squared gradient.", at_least=0, below=1)
    epsilon: float = field(1e-8, "Added to Adam's divisor.", above=0)
    weight_decay: float = field(
        0.0, "The weight decay of matrices. Biases and norms have none.", at_least=0
    )
    clip_norm: float = field(1.0, "The largest gradient norm; 0 turns clipping off.", at_least=0)
    momentum: float = field(0.95, "Muon's decay of the mean gradient.", at_least=0, below=1)
    muon_factor: float = field(1.0, "Muon's rate, as a multiple of Adam's.", above=0)
    average_decay: float = field(
        0.0,
        "If not 0, the model is a moving average of the weights, with this decay in each step.",
        at_least=0,
        below=1,
    )

    def idle_keys(self) -> dict[str, str]:
        idle: dict[str, str] = {}
        if self.kind == "adafactor":
            of_adam = ("beta1", "beta2", "epsilon", "weight_decay", "clip_norm")
            idle |= dict.fromkeys(of_adam, "optimizer.kind is adafactor")
        if self.kind != "muon":
            idle |= dict.fromkeys(("momentum", "muon_factor"), "optimizer.kind is not muon")
        if self.decay != "wsd":
            idle["cooldown_fraction"] = "optimizer.decay is not wsd"
        return idle


class TrainKeys(Keys):
    name = "train"
    usual_role = Role.LOCAL

    steps: int = field(5000, "The number of updates.", above=0, role=Role.RESUME)
    words: int = field(
        0, "A budget of words that replaces train.steps; 0 is none.", at_least=0, role=Role.RESUME
    )
    epochs: float = field(
        0.0,
        "A budget of epochs that replaces train.steps; 0 is none.",
        at_least=0,
        role=Role.RESUME,
    )
    log_every: int = field(50, "Steps between two lines of the log.", above=0)
    accumulate: int = field(
        0,
        "Parts to split a batch into, to save memory. 0 is as many as are needed, with the losses "
        "of 1. With a number above 1, dropout draws other masks.",
        at_least=0,
        role=Role.RESUME,
    )
    device_memory: float = field(
        0.0, "The GiB of each device that the run must fit in; 0 asks the device.", at_least=0
    )
    updates_per_call: int = field(
        0,
        "Updates in one dispatch, up to train.log_every. 0 is 1 on a CPU, and else up to 25.",
        at_least=0,
    )
    profile: tuple[int, ...] = field(
        (),
        'Two steps, such as "(100,110)". The updates between them are traced to RUN/profile.',
        is_step=True,
    )
    devices: int = field(0, "How many devices to use; 0 is all.", at_least=0)
    branch_from: str = field("", "RUN/checkpoints/STEP to go on from.", role=Role.FIXED)


class CheckpointKeys(Keys):
    name = "checkpoint"
    usual_role = Role.LOCAL

    every: int = field(
        1000, "Steps between saved weights. The first and last are always saved.", at_least=0
    )
    minutes: float = field(
        10.0,
        "The state to resume from is also saved this often, by the clock; 0 is never.",
        at_least=0,
    )
    per_decade: int = field(0, "Further saves in each factor of ten steps.", at_least=0)
    words: tuple[int, ...] = field((), 'Saves by words seen, such as "(1000000,2000000)".')
    keep_state: tuple[int, ...] = field(
        (),
        'Steps to keep the optimiser\'s state at, for branches, such as "(300,1000)".',
        is_step=True,
    )


class EvalKeys(Keys):
    name = "eval"
    usual_role = Role.LOCAL

    every: int = field(500, "Steps between measurements of the held-out loss.", at_least=0)
    tokens: int = field(
        50_000, "The held-out loss is measured on this many tokens; 0 is all.", at_least=0
    )


class ProbeKeys(Keys):
    name = "probes"
    usual_role = Role.LOCAL

    names: str = field("", "Probes to run during training, with commas; or `all`.")
    every: int = field(0, "Steps between probes. The first and last are always probed.", at_least=0)
    per_decade: int = field(0, "Further probing in each factor of ten steps.", at_least=0)
    limit: int = field(
        200, "How many sentences, and pairs of a paradigm, to probe; 0 is all.", at_least=0
    )
    pairs_limit: int = field(0, "If not 0, it replaces probes.limit for pairs.", at_least=0)
    pairs: str = field("", "The minimal pairs that probes score during training.")
    pairs_order: str = field("", "`good_first` or `bad_first`, for pairs that do not say.")
    pairs_columns: str = field("", "The pairs' good and bad column, with a comma, if unusual.")
    pairs_without: str = field("", "A study. The pairs that its search tuned on are left out.")
    treebank: str = field("", "The trees that probes read; by default the held-out ones.")
    text: str = field("", "The text that probes read; by default the held-out text.")
    counts: str = field("", "A corpus to count tokens in, in place of the training text.")
    files: str = field("", "For probes that read their own: PROBE=PATH, with commas between.")

    def idle_keys(self) -> dict[str, str]:
        return {} if self.names else dict.fromkeys(self.fields(), "probes.names is empty")


class WandbKeys(Keys):
    name = "wandb"
    usual_role = Role.LOCAL

    project: str = field("", "A Weights & Biases project to log to. It needs the extra `wandb`.")
    entity: str = field("", "The project's team or user; by default your own.")
    offline: bool = field(False, "Write to RUN/wandb only, for `wandb sync` to upload later.")

    def idle_keys(self) -> dict[str, str]:
        return {} if self.project else dict.fromkeys(self.fields(), "wandb.project is empty")


SECTIONS = Keys.__subclasses__()
#: By dotted key, such as `train.steps`. Each value has the type that its field declares.
KeyValues = Mapping[str, Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Config:
    """A run's settings, typed and frozen. Users edit a `ConfigDict`, from which it is made."""

    values: KeyValues  # of every key, the components' among them
    seed: int
    components: tuple[str, ...]
    data: DataKeys
    model: ModelKeys
    mesh: MeshKeys
    optimizer: OptimizerKeys
    train: TrainKeys
    checkpoint: CheckpointKeys
    eval: EvalKeys
    probes: ProbeKeys
    wandb: WandbKeys

    @classmethod
    def of(cls, values: KeyValues) -> Self:
        sections: dict[str, Any] = {keys.name: keys.from_config(values) for keys in SECTIONS}
        top = sections.pop(TopKeys.name)
        return cls(types.MappingProxyType(dict(values)), top.seed, top.components, **sections)

    @functools.cached_property
    def catalogue(self) -> Catalogue:
        """The files in the key `components` are executed."""
        return Catalogue(self.components)

    def replace(self, changes: KeyValues) -> Self:
        return self.of({**self.values, **changes})

    def as_record(self) -> dict[str, Any]:
        """Nested by section."""
        return plain(unflatten_dict(dict(self.values), sep="."))


@functools.cache
def all_fields() -> dict[str, Field]:
    """By key: these, and those of the shipped components."""
    sections = list[type[Section]](SECTIONS)
    for component_type in ("family", "objective", "loss"):
        sections += [shipped_class(component_type, name) for name in SHIPPED[component_type]]
    return {field.key: field for section in sections for field in section.fields().values()}


@functools.cache
def default_values() -> KeyValues:
    """Of the shipped keys, as a run's record would hold them."""
    return plain({key: field.default for key, field in all_fields().items()})


def declared_fields(catalogue: Catalogue) -> dict[str, Field]:
    """By key, with those of the user's components."""
    fields = dict(all_fields())
    taken = [*(section.name for section in SECTIONS), *TopKeys.fields()]
    for component in catalogue.of_user(Component):
        if component.fields() and component.name in taken:
            raise UserError(f"A component cannot be called {component.name}, as our keys are.")
        fields |= {field.key: field for field in component.fields().values()}
    return fields
