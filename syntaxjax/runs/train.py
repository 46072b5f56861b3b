"""Pre-training: a config and a folder in, a trained model out."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import jax
from ml_collections import ConfigDict

from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.errors import UserError
from syntaxjax.losses.base import LOSS_PARAMS
from syntaxjax.losses.function import ExtraLoss, FunctionLoss
from syntaxjax.models.architecture import Params
from syntaxjax.runs import budget, settings
from syntaxjax.runs.loading import Model, load_model, model_of_run, stored_weights_id, weights_id
from syntaxjax.runs.plateau import plateau_warning
from syntaxjax.runs.resuming import branch_point, new_record, start_run
from syntaxjax.runs.setup import Assembly, adopt_shape, assemble
from syntaxjax.storage.locks import exclusive
from syntaxjax.storage.paths import PathLike, location
from syntaxjax.storage.records import digest_of, read_records
from syntaxjax.training import hosts
from syntaxjax.training.compiled import keep_compilations
from syntaxjax.training.held_out import held_out_loss
from syntaxjax.training.loop import Monitor, Plan, fit
from syntaxjax.training.memory import advice_if_out_of_memory
from syntaxjax.training.mesh import Mesh, first_devices
from syntaxjax.training.metrics_log import METRICS

log = logging.getLogger(__name__)


class Prepared(NamedTuple):
    """A run that is ready to start."""

    assembly: Assembly
    dataset: Dataset
    pretrained: Model | None
    record: dict[str, Any]


def prepare_run(config: ConfigDict, extra_loss: ExtraLoss | None = None) -> Prepared:
    """Resolves a validated config in place. It writes nothing, and compiles no update."""
    dataset = Dataset(config.data.path)
    config.data.path = str(dataset.path)
    mesh = Mesh(first_devices(config.train.devices), **config.mesh)
    pretrained = _load_pretrained(config, dataset) if config.model.pretrained else None
    shape = pretrained.architecture if pretrained else None
    assembly = assemble(config, dataset, mesh, shape, extra_loss)
    of_losses = assembly.program.state_shapes.params.get(LOSS_PARAMS, {})
    facts: dict[str, Any] = assembly.setup.facts | {
        "components": assembly.components.records(),
        "extra_loss": FunctionLoss(extra_loss).function_name if extra_loss else None,
        "loss_shapes": jax.tree.map(lambda leaf: str(leaf.shape), of_losses),
        "origins": _origins(config, pretrained),
        "word_checkpoints": budget.word_checkpoints(config, assembly.setup.turns[0].task),
    }
    at_the_end = assembly.setup.turns[0].task.progress(config.train.steps)
    if "length_limit" in at_the_end:
        facts["trained_length"] = min(facts["trained_length"], at_the_end["length_limit"])
    if pretrained:
        facts["trained_length"] = max(facts["trained_length"], pretrained.trained_length)
    record = new_record(config, assembly.architecture, dataset, facts)
    return Prepared(assembly, dataset, pretrained, record)


def pretrain(
    config: ConfigDict,
    workdir: PathLike,
    extra_loss: ExtraLoss | None = None,
    probe: Callable[[Model], Iterable[dict[str, Any]]] | None = None,
) -> Model:
    """Trains by a validated config, which it resolves in place. `probe` gives lines for the log."""
    keep_compilations()
    with contextlib.ExitStack() as held:
        with hosts.together():
            path = location(workdir)
            prepared = prepare_run(config, extra_loss)
            if hosts.is_primary():
                held.enter_context(exclusive(path))
        assembly, dataset, _, record = prepared
        program, steps = assembly.program, config.train.steps
        task, mesh = program.turns[0].task, program.mesh
        run = start_run(path, record, dataset, assembly.tokenizer)
        log.info(
            "%s parameters in %s on %s; %d steps are %.2f epochs of %s%s tokens.",
            *(f"{program.parameters:,}", assembly.architecture.dtype, mesh),
            *(steps, task.progress(steps)["epochs"], f"{dataset.train.counts['tokens']:,}"),
            " synthetic" if dataset.manifest["synthetic"] else "",
        )

        def model_at(step: int, params: Params) -> Model:
            model = model_of_run(run, step, mesh.whole(params), task.progress(step))
            return dataclasses.replace(model, devices=tuple(mesh.grid.local_devices))

        monitors = []
        if assembly.setup.held_out:
            when = settings.scheduled_steps(steps, config.eval.every)
            monitors.append(Monitor(when, held_out_loss(program, assembly.setup.held_out)))
        else:
            log.warning("The dataset has no held-out text, so there will be no held-out loss.")
        if probe:
            when = settings.scheduled_steps(steps, config.probes.every, config.probes.per_decade)
            monitors.append(Monitor(when, lambda step, params: probe(model_at(step, params))))
        with advice_if_out_of_memory():
            params = fit(program, _plan(config, prepared, path), path, monitors)
        if warning := plateau_warning(run, read_records(path / METRICS)):
            log.warning("%s", warning)
        return model_at(steps, params)


def _plan(config: ConfigDict, prepared: Prepared, path: Path) -> Plan:
    program, saving = prepared.assembly.program, config.checkpoint
    saves = settings.scheduled_steps(config.train.steps, saving.every, saving.per_decade)
    weights = prepared.pretrained.params if prepared.pretrained else {}
    return Plan(
        steps=config.train.steps,
        log_every=config.train.log_every,
        checkpoint_steps=saves
        | {*saving.keep_state, *prepared.record["word_checkpoints"].values()},
        keep_state=saving.keep_state,
        pretrained={name: weights[name] for name in weights if name in program.state_shapes.params},
        updates_per_call=settings.updates_per_call(config, program.parameters, program.mesh),
        profile=config.train.profile,
        watches_again=True,
        wandb=_wandb_options(config, path) if config.wandb.project else None,
    )


def _wandb_options(config: ConfigDict, path: Path) -> dict[str, Any]:
    """A study's runs are called ARM/seed_N, and are grouped by their arm."""
    is_in_arm = path.name == f"seed_{config.seed}"
    return {
        "project": config.wandb.project,
        "entity": config.wandb.entity or None,
        "mode": "offline" if config.wandb.offline else None,
        "name": f"{path.parent.name}/{path.name}" if is_in_arm else path.name,
        "group": path.parent.name if is_in_arm else None,
        "config": config.to_dict(),
    }


def _origins(config: ConfigDict, pretrained: Model | None) -> dict[str, dict[str, Any]]:
    """The weights that the run starts from."""
    origins: dict[str, dict[str, Any]] = {}
    if pretrained:
        lineage = name = config.model.pretrained
        if parent := pretrained.run:  # so that seeds that each have their own parent form one arm
            lineage = (
                f"step {pretrained.step} of {digest_of([parent.identity.settings, parent.history])}"
            )
        weights: str | None = weights_id(pretrained)
        origins["model.pretrained"] = {"name": name, "weights": weights, "lineage": lineage}
    if config.train.branch_from and (found := branch_point(config.train.branch_from)):
        parent, step = found
        weights = stored_weights_id(parent, step) if step in parent.steps else None
        origins["train.branch_from"] = {"name": f"{parent.path}, step {step}", "weights": weights}
    return origins


def _load_pretrained(config: ConfigDict, dataset: Dataset) -> Model:
    name = config.model.pretrained
    model = load_model(name, components=config.components)
    adopt_shape(config, model.architecture, model.objective.name)
    if model.tokenizer.fingerprint != model.objective.tokenizer(dataset.tokenizer).fingerprint:
        raise UserError(
            f"{dataset.path} was made with another tokenizer than {name}'s. Prepare the text "
            f"with --tokenizer {name}."
        )
    log.info("Starting from %s, whose shape replaces the config's.", name)
    return model
