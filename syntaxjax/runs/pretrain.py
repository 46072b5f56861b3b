"""Pre-training: config -> task -> trainer."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache
from ml_collections import ConfigDict

from syntaxjax.corpus.dataset import Dataset
from syntaxjax.errors import UserError
from syntaxjax.layers.architecture import CAUSAL_FAMILIES, SEQ2SEQ_FAMILIES, Architecture
from syntaxjax.layers.transformer import Params
from syntaxjax.locks import exclusive
from syntaxjax.remote import cache_folder
from syntaxjax.runs import budget, settings
from syntaxjax.runs.folder import start_run
from syntaxjax.runs.models import Model, load_model, model_of_run, network_of
from syntaxjax.runs.step_setup import step_setup
from syntaxjax.runs.validation import DECAYS_EARLY, decays_early
from syntaxjax.storage import PathLike, location
from syntaxjax.training import hosts
from syntaxjax.training.held_out import held_out_loss
from syntaxjax.training.language_task import ExtraLoss, LanguageTask
from syntaxjax.training.loop import Monitor, Plan, fit
from syntaxjax.training.mesh import Mesh, first_devices

log = logging.getLogger(__name__)


def pretrain(
    config: ConfigDict,
    workdir: PathLike,
    extra_loss: ExtraLoss | None = None,
    probe: Callable[[Model], Iterable[dict[str, Any]]] | None = None,
) -> Model:
    """Trains by a validated config, which it resolves in place. `probe` gives lines for the log."""
    named = getattr(extra_loss, "__name__", "unnamed") if extra_loss else None
    with contextlib.ExitStack() as held:
        with hosts.together():
            path, dataset = location(workdir), Dataset(config.data.path)
            config.data.path = str(dataset.path)
            mesh = Mesh(first_devices(config.train.devices), **config.mesh)
            pretrained = _load_pretrained(config, dataset) if config.model.pretrained else None
            shape = pretrained.architecture if pretrained else None
            setup = set_up(config, dataset, shape, mesh, extra_loss)
            setup = _within_budget(config, setup)
            if hosts.is_primary():
                held.enter_context(exclusive(path))
        _keep_compilations(mesh)
        task, shapes = setup.task, network_of(setup.architecture).param_shapes(setup.architecture)
        steps, by_words = config.train.steps, budget.word_checkpoints(config, task)
        facts: dict[str, Any] = setup.facts | {"extra_loss": named, "word_checkpoints": by_words}
        if pretrained:
            facts["trained_length"] = max(facts["trained_length"], pretrained.trained_length)
        run = start_run(path, config, setup.architecture, dataset, setup.tokenizer, facts)
        parameters = sum(leaf.size for leaf in jax.tree.leaves(shapes))
        log.info(
            "%s parameters in %s on %s; %d steps are %.2f epochs of %s%s tokens.",
            f"{parameters:,}",
            *(setup.architecture.dtype, mesh),
            *(steps, task.progress(steps)["epochs"], f"{dataset.train.counts['tokens']:,}"),
            " synthetic" * dataset.manifest["synthetic"],
        )

        def model_at(step: int, params: Params) -> Model:
            model = model_of_run(run, step, mesh.whole(params), task.progress(step))
            return dataclasses.replace(model, devices=tuple(mesh.grid.local_devices))

        monitors = []
        if setup.held_out:
            when = settings.scheduled_steps(steps, config.eval.every)
            monitors.append(Monitor(when, held_out_loss(task, mesh, setup.held_out)))
        else:
            log.warning("The dataset has no held-out text, so there will be no held-out loss.")
        if probe:
            when = settings.scheduled_steps(steps, config.probes.every, config.probes.per_decade)
            monitors.append(Monitor(when, lambda step, params: probe(model_at(step, params))))

        saves = settings.scheduled_steps(
            steps, config.checkpoint.every, config.checkpoint.per_decade
        )
        weights = pretrained.params if pretrained else {}
        plan = Plan(
            steps=steps,
            seed=config.seed,
            log_every=config.train.log_every,
            checkpoint_steps=saves | {*config.checkpoint.keep_state, *by_words.values()},
            accumulate=setup.parts,
            keep_state=config.checkpoint.keep_state,
            pretrained={name: weights[name] for name in weights if name in shapes},
            alternate=setup.alternate,
            updates_per_call=settings.updates_per_call(config, parameters, mesh),
            profile=config.train.profile,
        )
        return model_at(steps, fit(task, settings.optimizer_of(config), plan, mesh, path, monitors))


def _within_budget(config: ConfigDict, setup: settings.Setup) -> settings.Setup:
    """Sets `train.steps` from a budget, and with it the schedules that are fractions of the run."""
    if not (config.train.words or config.train.epochs):
        return setup
    config.train.steps = budget.budgeted_steps(config, setup.task)
    log.info(
        "The budget in train.words and train.epochs sets train.steps to %d.", config.train.steps
    )
    if decays_early(config):
        raise UserError(DECAYS_EARLY)
    if not isinstance(setup.task, LanguageTask):
        return setup
    return setup._replace(task=dataclasses.replace(setup.task, **settings.losses_of(config)))


def _keep_compilations(mesh: Mesh) -> None:
    """An accelerator's compilation takes minutes, and a resumed run would repeat it.

    Several hosts need a shared cache, since process 0 alone writes it.
    """
    if (
        mesh.platform != "cpu"
        and jax.process_count() == 1
        and jax.config.values["jax_compilation_cache_dir"] is None
    ):
        compilation_cache.reset_cache()
        compilation_cache.set_cache_dir(str(cache_folder("compiled")))


def _config_for(family: str) -> str:
    return (
        "causal" if family in CAUSAL_FAMILIES else "step" if family in SEQ2SEQ_FAMILIES else "mlm"
    )


def adopt_shape(config: ConfigDict, pretrained: Architecture) -> None:
    if (kind := _config_for(pretrained.family)) != _config_for(config.model.family):
        name = config.model.pretrained
        raise UserError(f"{name} is not of this config's kind. Use --config={kind}:base.")
    for key in settings.SHAPE_KEYS:
        config.model[key] = getattr(pretrained, key)


def _load_pretrained(config: ConfigDict, dataset: Dataset) -> Model:
    name = config.model.pretrained
    model = load_model(name)
    adopt_shape(config, model.architecture)
    tokenizer = dataset.tokenizer.for_t5() if model.architecture.seq2seq else dataset.tokenizer
    if model.tokenizer.fingerprint != tokenizer.fingerprint:
        raise UserError(
            f"{dataset.path} was made with another tokenizer than {name}'s. Prepare the text "
            f"with --tokenizer {name}."
        )
    log.info("Starting from %s, whose shape replaces the config's.", name)
    return model


def set_up(
    config: ConfigDict,
    dataset: Dataset,
    pretrained: Architecture | None,
    mesh: Mesh,
    extra_loss: ExtraLoss | None = None,
) -> settings.Setup:
    if config.model.family in SEQ2SEQ_FAMILIES:
        return step_setup(config, dataset, pretrained, mesh, extra_loss)
    mesh.require_divisible(config.data.batch_size, config.train.accumulate)
    architecture = settings.architecture_of(config, dataset, pretrained, mesh)
    task = settings.task_of(config, dataset, architecture, mesh.row_shards, extra_loss)
    packing, parts = task.rows.summary(), config.train.accumulate
    _describe(task, packing)
    rows = config.data.batch_size // parts
    batches = functools.partial(task.held_out_batches, config.eval.tokens, rows)
    facts = {"packing": packing, "trained_length": packing["longest_segment"]}
    held_out = batches if dataset.dev.counts["tokens"] else None
    return settings.Setup(architecture, dataset.tokenizer, task, parts, facts, held_out)


def _describe(task: LanguageTask, packing: dict[str, float]) -> None:
    counts = task.dataset.train.counts
    log.info("Packed rows have %.1f%% padding.", 100 * packing["padding"])
    if packing["sentences_split"]:
        log.info(
            "%d of %d sentences are longer than a row and were split, which loses %d of %d arcs.",
            *(
                packing["sentences_split"],
                counts["sentences"],
                packing["arcs_lost"],
                counts["arcs"],
            ),
        )
    if task.smoothing.kind == "syntactic" and counts["tagged_tokens"] < counts["tokens"]:
        share = 100 * counts["tagged_tokens"] / counts["tokens"]
        log.info("%.1f%% of the tokens are tagged; smoothing takes its counts from those.", share)
    if task.penalty.weight.is_ever_on and counts["sentences_with_trees"] < counts["sentences"]:
        share = 100 * counts["sentences_with_trees"] / counts["sentences"]
        log.info("%.1f%% of the sentences have trees; the rest add 0 to the penalty.", share)
