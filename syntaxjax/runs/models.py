"""A model is a model: one of our runs, one checkpoint of it, or a Hugging Face name or folder."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax

from syntaxjax.corpus import hub
from syntaxjax.corpus.dataset import is_dataset
from syntaxjax.corpus.tokenizer import Tokenizer, load_tokenizer
from syntaxjax.errors import UserError
from syntaxjax.layers.architecture import Architecture
from syntaxjax.layers.transformer import LanguageModel, Params
from syntaxjax.mlm.model import MaskedLM
from syntaxjax.remote import is_remote
from syntaxjax.runs.folder import Run, find_run
from syntaxjax.runs.huggingface import configs, weights
from syntaxjax.seq2seq.architecture import T5Architecture
from syntaxjax.seq2seq.model import T5
from syntaxjax.storage import PathLike, read_json
from syntaxjax.training import checkpoints


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A language model ready to be probed: float32, and without dropout."""

    name: str
    architecture: Architecture
    params: Params = dataclasses.field(repr=False)
    tokenizer: Tokenizer = dataclasses.field(repr=False)
    trained_length: int  # positions past this have embeddings that were never trained
    step: int | None = None
    run: Run | None = dataclasses.field(default=None, repr=False)
    progress: Mapping[str, float] = dataclasses.field(default_factory=dict, repr=False)
    step_facts: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    devices: tuple[Any, ...] = dataclasses.field(default=(), repr=False)  # for probes; () is all

    @property
    def t5(self) -> T5Architecture:
        """The architecture, for what only a T5 can do."""
        if not isinstance(self.architecture, T5Architecture):
            raise UserError(f"This needs a T5, and {self.name} is a {self.architecture.family}.")
        return self.architecture


ModelLike = Model | PathLike


def network_of(architecture: Architecture) -> type[LanguageModel]:
    return T5 if architecture.seq2seq else LanguageModel if architecture.causal else MaskedLM


def load_model(model: ModelLike) -> Model:
    """Opens `RUN` (its last checkpoint), `RUN/checkpoints/STEP`, or a Hugging Face name or folder.

    `NAME@REVISION` picks a branch of a Hugging Face repository. A `Model` is returned as it is.
    """
    if isinstance(model, Model):
        return model
    name = str(model)
    if found := find_run(name):
        return load_checkpoint(*found)
    if is_dataset(name):
        raise UserError(f"{name} is a dataset, not a model. Name a run's folder.")
    if is_remote(name):
        raise UserError(f"{name} is not a run, or a checkpoint of one.")
    architecture = configs.read_architecture(name)
    architecture, params = weights.read_weights(name, architecture, network_of(architecture))
    tokenizer = load_tokenizer(name)
    if tokenizer.size > architecture.vocab_size:
        raise UserError(
            f"The tokenizer of {name} has {tokenizer.size} tokens, and its model only "
            f"{architecture.vocab_size}. They do not belong together."
        )
    settings = hub.find_file(name, "tokenizer_config.json")
    stated = settings and read_json(settings).get("model_max_length")
    length = int(min(stated or math.inf, architecture.max_positions))
    facts = configs.read_step_facts(name) if architecture.seq2seq else {}
    return Model(name, architecture, jax.device_put(params), tokenizer, length, step_facts=facts)


def load_checkpoint(run: Run, step: int | None = None) -> Model:
    if not run.steps:
        raise UserError(f"{run.path} has no checkpoint yet.")
    step = run.steps[-1] if step is None else step
    if step not in run.steps:
        raise UserError(f"{run.path} has no checkpoint at step {step}, only at {run.steps}.")
    shapes = network_of(run.architecture).param_shapes(run.architecture)
    return model_of_run(run, step, *checkpoints.load_weights(run.path, step, shapes))


def model_of_run(run: Run, step: int, params: Params, progress: Mapping[str, float]) -> Model:
    architecture, tokenizer = run.architecture.for_inference(), load_tokenizer(run.path)
    length, facts = run.record["trained_length"], run.record.get("step", {})
    return Model(str(run.path), architecture, params, tokenizer, length, step, run, progress, facts)


def initial_model(model: Model) -> Model | None:
    """The random weights that this very model started from, if they are known."""
    run = model.run
    if run is None or run.config["model"]["pretrained"]:
        return None
    if model.step == 0:
        return model
    if 0 not in run.steps:
        return None
    return dataclasses.replace(load_checkpoint(run, 0), trained_length=model.trained_length)


def untrained_model(model: Model) -> Model:
    """The control of most probes: the model's own first weights, or else a fresh draw."""
    if initial := initial_model(model):
        return initial
    draw = jax.jit(network_of(model.architecture).initial_params, static_argnums=0)
    params = draw(model.architecture, jax.random.key(0))
    return dataclasses.replace(model, name=f"{model.name}, untrained", params=params, step=None)
