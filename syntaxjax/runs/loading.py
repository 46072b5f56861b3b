"""A model is a model: one of our runs, one checkpoint of it, or a Hugging Face name or folder."""

import dataclasses
import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from syntaxjax.config.catalogue import Catalogue, References
from syntaxjax.config.source_hash import source_hash
from syntaxjax.corpus.datasets.dataset import is_dataset
from syntaxjax.corpus.derivation.reordering import Reordering
from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer, load_tokenizer
from syntaxjax.errors import UserError
from syntaxjax.losses.base import LOSS_PARAMS
from syntaxjax.models.architecture import Architecture, Params
from syntaxjax.models.edits import Edit, with_edits, without_edits
from syntaxjax.models.encoder_decoder import Seq2SeqArchitecture
from syntaxjax.models.families.base import SECTION, Family, StockConfig
from syntaxjax.models.networks import initial_params, param_shapes
from syntaxjax.objectives.base import BaseObjective
from syntaxjax.runs.huggingface import read_architecture, read_config, read_objective, read_weights
from syntaxjax.runs.run import Run, find_run
from syntaxjax.storage import hub
from syntaxjax.storage.hub_settings import read_settings
from syntaxjax.storage.paths import PathLike, is_remote
from syntaxjax.training import checkpoints
from syntaxjax.training.compiled import keep_compilations

log = logging.getLogger(__name__)


class Intervention(NamedTuple):
    """What a user has done to a model. It can be done again to other weights of the same design."""

    description: str
    identity: object  # all that decides the edit, besides those weights
    has_positions: bool  # whether it is at some positions only
    make_edit: Callable[["Model"], Edit]


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A language model ready to be probed: float32, and without dropout.

    `load_model`, `train`, `intervene` and `ablate` return one.

    Attributes:
        name: Its run's folder, or its Hugging Face name; and then any interventions.
        step: The number of updates that it has had, if it is from a run.
        params: The network's parameters, as nested dictionaries of arrays. An intervened model's
            edits lie among them, under `edits`.
        architecture: Its size and design.
        loss_params: By name, the parameters of the losses that its run was trained with.
        reordering: How `derive` had reordered the words that it was trained on, if it had.
    """

    name: str
    architecture: Architecture
    family: Family = dataclasses.field(repr=False)
    objective: BaseObjective = dataclasses.field(repr=False)
    params: Params = dataclasses.field(repr=False)
    tokenizer: Tokenizer = dataclasses.field(repr=False)
    trained_length: int  # positions past this have embeddings that were never trained
    step: int | None = None
    run: Run | None = dataclasses.field(default=None, repr=False)
    progress: Mapping[str, float] = dataclasses.field(default_factory=dict, repr=False)
    step_facts: Mapping[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    devices: tuple[Any, ...] = dataclasses.field(default=(), repr=False)  # for probes; () is all
    unsaved_loss_params: Params | None = dataclasses.field(default=None, repr=False)
    interventions: tuple[Intervention, ...] = dataclasses.field(default=(), repr=False)
    reordering: Reordering | None = dataclasses.field(default=None, repr=False)

    @property
    def unedited_name(self) -> str:
        return self.name.removesuffix(name_suffix(self.interventions))

    def require_unedited(self, reason: str) -> None:
        if self.interventions:
            raise UserError(
                f"The model {self.name} has an intervention, and {reason}. Pass the model as it "
                "was before."
            )

    def require_all_positions(self, reason: str) -> None:
        """For an input that does not start where its text does, so that positions are shifted."""
        if any(intervention.has_positions for intervention in self.interventions):
            raise UserError(
                f"The model {self.name} is edited at chosen positions, but {reason}, so the edit "
                "would fall on other tokens. Edit all positions, or change the data or the setting."
            )

    @property
    def loss_params(self) -> Params:
        if self.unsaved_loss_params is not None:
            return self.unsaved_loss_params
        if self.run is None or self.step is None:
            return {}
        return checkpoints.load_loss_params(self.run.path, self.step)

    @property
    def t5(self) -> Seq2SeqArchitecture:
        """The architecture, for what only a model with a decoder can do."""
        if not isinstance(self.architecture, Seq2SeqArchitecture):
            raise UserError(f"This needs a T5, and {self.name} is a {self.architecture.family}.")
        return self.architecture


ModelLike = Model | PathLike


def with_interventions(model: Model, interventions: Iterable[Intervention]) -> Model:
    """Each edit is made for the model with the earlier ones, and is applied after them."""
    for intervention in interventions:
        model = dataclasses.replace(
            model,
            name=model.name + name_suffix([intervention]),
            params=with_edits(model.params, intervention.make_edit(model)),
            interventions=(*model.interventions, intervention),
        )
    return model


def name_suffix(interventions: Sequence[Intervention]) -> str:
    return "".join(f" [{intervention.description}]" for intervention in interventions)


def interventions_id(interventions: Sequence[Intervention]) -> str:
    """What a stored result knows them by."""
    return source_hash([intervention.identity for intervention in interventions])


def load_model(model: ModelLike, *, components: References = ()) -> Model:
    """Opens one of our runs, one checkpoint of it, or a published model.

    Args:
        model: `RUN` for its last checkpoint, `RUN/checkpoints/STEP`, or a Hugging Face name or
            folder. `NAME@REVISION` picks a branch. A `Model` is returned as it is.
        components: The file of a family or objective of your own that the model needs, if this
            program has not defined it. A loss's code is never needed.
    """
    if isinstance(model, Model):
        return model
    name = str(model)
    if run_and_step := find_run(name, components):
        loaded = load_checkpoint(*run_and_step)
    elif is_dataset(name):
        raise UserError(f"{name} is a dataset, not a model. Name a run's folder.")
    elif is_remote(name):
        raise UserError(f"{name} is not a run, or a checkpoint of one.")
    else:
        loaded = _load_published(name, Catalogue(components))
    if loaded.reordering:
        log.info(
            "%s was trained on reordered words (%s). Minimal pairs and held-out text are reordered "
            "for it. Any other text is read as it is written.",
            name,
            loaded.reordering,
        )
    return loaded


def require_model(model: ModelLike, components: References = ()) -> None:
    """Finds a wrong name or an unknown architecture, without reading any weights."""
    if not (isinstance(model, Model) or find_run(str(model), components)):
        read_architecture(read_config(str(model)), Catalogue(components))


def _load_published(name: str, catalogue: Catalogue) -> Model:
    keep_compilations()
    config = read_config(name)
    family, architecture = read_architecture(config, catalogue)
    objective, head = read_objective(config, family, catalogue)
    architecture, params = read_weights(name, family, architecture, head)
    tokenizer = _published_tokenizer(config, objective)
    if tokenizer.size > architecture.vocab_size:
        raise UserError(
            f"The tokenizer of {name} has {tokenizer.size} tokens, and its model only "
            f"{architecture.vocab_size}. They do not belong together."
        )
    stated = read_settings(name, "tokenizer_config.json").get("model_max_length")
    order = config.values.get(SECTION, {}).get("reordering")
    return Model(
        name=name,
        architecture=architecture,
        family=family,
        objective=objective,
        params=jax.device_put(params),
        tokenizer=tokenizer,
        trained_length=int(min(stated or math.inf, architecture.max_positions)),
        step_facts=config.values.get(SECTION, {}).get("step", {}),
        reordering=Reordering.named(order.get("kind"), order.get("seed", 0)) if order else None,
    )


def _published_tokenizer(config: StockConfig, objective: BaseObjective) -> Tokenizer:
    """Our exports record theirs. That record is void once a model has been resized."""
    name, tokenizer = config.name, load_tokenizer(config.name)
    recorded = config.values.get(SECTION, {}).get("tokenizer", {})
    if recorded and recorded["vocab_size"] == config.values.get("vocab_size"):
        file = hub.find_file(name, "tokenizer.json")
        if not tokenizer.has_fingerprint(recorded["fingerprint"], file):
            raise UserError(
                f"The tokenizer in {name} is not the one that the model was exported with. Put "
                f'that back or, if the change is meant, remove "tokenizer" from "{SECTION}" in '
                "its config.json."
            )
    return tokenizer if objective.ends_text else tokenizer.for_causal()


def load_checkpoint(run: Run, step: int | None = None) -> Model:
    keep_compilations()
    if not run.steps:
        raise UserError(f"{run.path} has no checkpoint yet.")
    step = run.steps[-1] if step is None else step
    if step not in run.steps:
        raise UserError(f"{run.path} has no checkpoint at step {step}, only at {run.steps}.")
    shapes = param_shapes(run.architecture)
    return model_of_run(run, step, *checkpoints.load_weights(run.path, step, shapes))


def model_of_run(run: Run, step: int, params: Params, progress: Mapping[str, float]) -> Model:
    length = run.record["trained_length"]
    if not run.values["model.pretrained"]:  # in the short epochs, later positions are untrained
        length = int(min(length, progress.get("length_limit", length)))
    return Model(
        name=str(run.path),
        architecture=run.architecture.for_inference(),
        family=run.family,
        objective=run.objective,
        params={name: tree for name, tree in params.items() if name != LOSS_PARAMS},
        tokenizer=run.tokenizer,
        trained_length=length,
        step=step,
        run=run,
        progress=progress,
        step_facts=run.record.get("step", {}),
        unsaved_loss_params=params.get(LOSS_PARAMS),
        reordering=run.reordering,
    )


def weights_id(model: Model) -> str:
    """What a stored result knows its weights by."""
    return f"{int(checkpoints.checksum(without_edits(model.params))):08x}"


def stored_weights_id(run: Run, step: int) -> str:
    """The same for a checkpoint, without reading its weights if that can be helped."""
    stored = checkpoints.stored_checksum(run.path, step)
    return weights_id(load_checkpoint(run, step)) if stored is None else f"{stored:08x}"


def initial_model(model: Model) -> Model | None:
    """The random weights that this very model started from, if they are known."""
    run = model.run
    if run is None or run.config.model.pretrained:
        return None
    if model.step == 0:
        return model
    if 0 not in run.steps:
        return None
    return dataclasses.replace(load_checkpoint(run, 0), trained_length=model.trained_length)


def untrained_model(model: Model) -> Model:
    """The control of most probes: the model's own first weights, or else a fresh draw.

    It has the model's interventions too.
    """
    untrained = initial_model(model)
    if untrained is model:
        return model
    if untrained is None:
        params = jax.jit(initial_params, static_argnums=0)(model.architecture, jax.random.key(0))
        name = f"{model.unedited_name}, untrained"
        untrained = dataclasses.replace(
            model, name=name, params=params, step=None, interventions=()
        )
    return with_interventions(untrained, model.interventions)
