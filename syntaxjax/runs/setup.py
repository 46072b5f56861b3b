"""From a config to all that a run is trained with. Nothing here writes a file or compiles."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from syntaxjax.config.keys import Config, KeyValues
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.corpus.packing.false_syntax import false_pos_counts
from syntaxjax.corpus.tokenizers.tokenizer import Tokenizer
from syntaxjax.errors import UserError
from syntaxjax.losses.base import Loss, LossContext
from syntaxjax.losses.combined import Losses
from syntaxjax.models.architecture import Architecture
from syntaxjax.models.families.base import Family
from syntaxjax.models.fused_attention import KERNELS, obstacle
from syntaxjax.objectives.base import TrainingTasks
from syntaxjax.objectives.mixture import Mixture
from syntaxjax.runs.loading import Model, load_model
from syntaxjax.runs.record import Components
from syntaxjax.runs.resuming import continued_run
from syntaxjax.runs.run import Run
from syntaxjax.runs.validation import (
    check_against_length,
    check_mixture,
    require_annotation,
    require_false_syntax_is_read,
)
from syntaxjax.storage.paths import PathLike
from syntaxjax.training.devices import for_devices, usual_updates_per_call
from syntaxjax.training.mesh import Mesh, first_devices
from syntaxjax.training.optimizer import optimizer_of
from syntaxjax.training.trainer import AlternatingTrainer, Trainer

log = logging.getLogger(__name__)

#: The `model` keys that a pretrained model decides.
_SHAPE_KEYS = (
    "family",
    "layers",
    "width",
    "heads",
    "feedforward",
    "max_positions",
    "pre_norm",
    "tie_embeddings",
    "norm_epsilon",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingSetup:
    config: Config  # resolved: it has the model's shape as built, and the steps that a budget sets
    components: Components
    mixture: Mixture
    tokenizer: Tokenizer  # the model's
    architecture: Architecture
    tasks: TrainingTasks
    trainer: Trainer
    pretrained: Model | None = None

    @property
    def dataset(self) -> Dataset:
        """That of `data.path`."""
        return self.mixture.main


def set_up_run(
    config: Config, further_losses: Sequence[Loss] = (), workdir: PathLike | None = None
) -> TrainingSetup:
    """On this machine's devices, with the weights of any `model.pretrained`.

    A run that goes on in `workdir`, or a branch, keeps its precision on any hardware.
    """
    earlier, dtype = continued_run(config, workdir), config.model.dtype
    if earlier and dtype == "auto":
        dtype = earlier.record["architecture"]["dtype"]
    dataset, devices = Dataset(config.data.path), first_devices(config.train.devices)
    name = config.model.pretrained
    if not name:
        return set_up(config, dataset, devices, None, further_losses, dtype)
    model = load_model(name, components=config.components)
    config = with_pretrained_shape(config, model.architecture, model.objective.name)
    tokenizer, given = model.tokenizer, dataset.tokenizer
    if model.objective.writes_text:  # it adds sentinels
        given = model.objective.tokenizer(given)
    if not tokenizer.encodes_like(given):
        raise UserError(
            f"{dataset.path} was made with another tokenizer than {name}'s. Prepare the text "
            f"with `prepare --tokenizer {name}`."
        )
    if earlier and earlier.tokenizer.encodes_like(tokenizer):
        tokenizer = earlier.tokenizer  # texts stay between the special tokens that they had
    log.info("Starting from %s, whose shape replaces the config's.", name)
    setup = set_up(config, dataset, devices, model.architecture, further_losses, dtype, tokenizer)
    return dataclasses.replace(setup, pretrained=model)


def set_up(
    config: Config,
    dataset: Dataset,
    devices: Sequence[Any],
    shape: Architecture | None = None,
    further_losses: Sequence[Loss] = (),
    dtype: str | None = None,
    pretrained_tokenizer: Tokenizer | None = None,
) -> TrainingSetup:
    """`shape` and `dtype` replace what the `model` keys give. The config has no `further_losses`.

    What the config leaves to the devices is not yet chosen: `fit_to_devices` does that.
    """
    mesh = Mesh(devices, fsdp=config.mesh.fsdp, tensor=config.mesh.tensor)
    components = Components.of(config.values)
    family, objective = components.family, components.objective
    components = dataclasses.replace(components, losses=[*components.losses, *further_losses])

    objective.pretrained_tokenizer = pretrained_tokenizer
    tokenizer = objective.tokenizer(dataset.tokenizer)
    if shape is None:
        of_keys = Architecture(
            **{key: getattr(config.model, key) for key in _SHAPE_KEYS},
            vocab_size=tokenizer.size,
            padding_id=tokenizer.padding_id,
            end_id=tokenizer.special("end"),
        )
        shape = family.architecture(of_keys)  # it fills in its own design
    architecture = _as_run(
        config, objective.adapt(shape, dataset), mesh, dtype or config.model.dtype
    )
    mixture = Mixture(config.data, dataset)
    tags, relations = mixture.labels("word_tag"), mixture.labels("word_relation")
    context = _loss_context(config, architecture, dataset, tags, relations)
    losses = Losses(components.losses, context)
    for loss in components.losses:
        require_annotation(loss, objective, dataset)
    if not further_losses:  # a plain function does not say what it reads
        require_false_syntax_is_read(config.data.false_syntax, components.losses)
    with_a_count = config.replace({"train.accumulate": config.train.accumulate or 1})
    tasks = objective.tasks(with_a_count, mixture, architecture, losses, mesh)
    check_mixture(mixture, components.losses, tasks.steps)

    resolved = {"data.path": str(dataset.path), "train.steps": tasks.steps}
    config = config.replace({**resolved, **_family_keys_as_built(config, family, shape)})
    if config.train.words or config.train.epochs:
        log.info("The budget in train.words and train.epochs sets train.steps to %d.", tasks.steps)
        check_against_length(config)
    return TrainingSetup(
        config=config,
        components=components,
        mixture=mixture,
        tokenizer=tokenizer,
        architecture=architecture,
        tasks=tasks,
        trainer=_trainer(config, tasks, losses, mesh),
    )


def with_pretrained_shape(config: Config, shape: Architecture, trained_with: str) -> Config:
    """`trained_with` names the pretrained model's objective."""
    name, objective = config.model.pretrained, Components.of(config.values).objective
    family = config.catalogue.find(Family, shape.family, "model.family")
    changes = {f"model.{key}": getattr(shape, key) for key in _SHAPE_KEYS}
    if config.values["objective"]:
        if family.has_decoder != objective.writes_text:
            raise UserError(f"{name} cannot be trained with {objective.name}.")
    elif trained_with != objective.name:
        raise UserError(
            f"{name} was trained with the objective {trained_with}. Use the config "
            "continued:causal, continued:masked or continued:t5, or set the key objective."
        )
    elif family.objective != objective.name:
        changes["objective"] = objective.name
    return config.replace(changes)


def _family_keys_as_built(config: Config, family: Family, shape: Architecture) -> KeyValues:
    """So that the run's record has what a default or a pretrained model came to."""
    return {
        field.key: None if getattr(shape, name) is None else field.type(getattr(shape, name))
        for name, field in family.fields().items()
        if hasattr(shape, name) and (field.key.startswith("model.") or config.model.pretrained)
    }


def _as_run(config: Config, shape: Architecture, mesh: Mesh, dtype: str) -> Architecture:
    """With the settings that change how a network runs, and none of its weights."""
    keys, length = config.model, config.data.sequence_length
    if length > shape.max_positions:
        raise UserError(
            f"data.sequence_length is {length}, and the model has {shape.max_positions} "
            "positions. Lower it, or raise model.max_positions."
        )
    mesh.require_splits(shape.width, shape.key_value_heads or shape.heads, shape.feedforward)
    attention_dropout = keys.dropout if keys.attention_dropout is None else keys.attention_dropout
    architecture = for_devices(shape, mesh, dtype, keys.vocab_multiple).replace(
        dropout=keys.dropout,
        attention_dropout=attention_dropout,
        remat=bool(keys.remat),
        microbatches=1,
        attention="plain",
    )
    if keys.attention != "fused":
        return architecture
    if reason := obstacle(architecture, length, mesh.device, mesh.platform):
        raise UserError(f"model.attention cannot be fused: {reason}.")
    return architecture.replace(attention=KERNELS[mesh.platform])


def losses_of(run: Run) -> Losses:
    """Those of a stored run. It needs the run's dataset, and the code of a user's losses."""
    records = [record for record in run.record["components"] if record["type"] == "loss"]
    losses = [run.component(Loss, record) for record in records]
    dataset = run.dataset()
    if mixture := run.record.get("mixture"):
        tags, relations = tuple(mixture["tags"]), tuple(mixture["relations"])
    else:
        tags = dataset.training_labels("word_tag")
        relations = dataset.training_labels("word_relation")
    return Losses(losses, _loss_context(run.config, run.architecture, dataset, tags, relations))


def _loss_context(
    config: Config,
    architecture: Architecture,
    dataset: Dataset,
    tags: tuple[str, ...],
    relations: tuple[str, ...],
) -> LossContext:
    pos_counts = false_pos_counts(dataset.pos_counts, config.data.false_syntax, config.seed)
    counts = dataset.train.counts
    share_with_brackets = counts["sentences_with_brackets"] / max(1, counts["sentences"])
    return LossContext(architecture, tags, relations, pos_counts, share_with_brackets)


def _trainer(config: Config, tasks: TrainingTasks, losses: Losses, mesh: Mesh) -> Trainer:
    tokens = config.data.batch_size * config.data.sequence_length
    updates = config.train.updates_per_call or usual_updates_per_call(tasks.main, tokens, mesh)
    trainer = Trainer(
        task=tasks.main,
        optimizer=optimizer_of(config.optimizer, config.train.steps),
        seed=config.seed,
        mesh=mesh,
        loss_schedule=functools.partial(losses.schedule, config.train.steps),
        updates_per_call=min(updates, config.train.log_every),
    )
    if tasks.alternate:
        return AlternatingTrainer(**vars(trainer), alternate=tasks.alternate)
    return trainer


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """For a run that is only being tried: what is said of it would be taken for the real one's."""
    package = logging.getLogger("syntaxjax")
    level = package.level
    package.setLevel(logging.ERROR)
    try:
        yield
    finally:
        package.setLevel(level)
