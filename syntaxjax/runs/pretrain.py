"""Pre-training: config -> task -> trainer."""

import functools
import logging
from collections.abc import Callable, Iterable
from typing import Any

import jax
from ml_collections import ConfigDict

from syntaxjax.corpus.dataset import Dataset
from syntaxjax.errors import UserError
from syntaxjax.layers.architecture import CAUSAL_FAMILIES
from syntaxjax.layers.transformer import Params
from syntaxjax.runs import settings
from syntaxjax.runs.folder import start_run
from syntaxjax.runs.models import Model, load_model, model_of_run
from syntaxjax.storage import PathLike, exclusive, local_path
from syntaxjax.training.held_out import held_out_loss
from syntaxjax.training.language_task import ExtraLoss, LanguageTask
from syntaxjax.training.loop import Monitor, Plan, fit
from syntaxjax.training.mesh import DataParallel

log = logging.getLogger(__name__)


def pretrain(
    config: ConfigDict,
    workdir: PathLike,
    extra_loss: ExtraLoss | None = None,
    probe: Callable[[Model], Iterable[dict[str, Any]]] | None = None,
) -> Model:
    """Trains by a validated config, which it resolves in place. `probe` gives lines for the log."""
    path, steps = local_path(workdir), config.train.steps
    dataset = Dataset(config.data.path)
    config.data.path = str(dataset.path)
    mesh = DataParallel(config.train.devices)
    mesh.require_divisible(config.data.batch_size, config.train.accumulate)
    pretrained = _load_pretrained(config, dataset) if config.model.pretrained else None
    architecture = settings.architecture_of(
        config, dataset, pretrained.architecture if pretrained else None
    )
    task = settings.task_of(config, dataset, architecture, mesh.devices, extra_loss)
    packing = task.rows.summary()
    facts = {
        "packing": packing,
        "trained_length": max(
            packing["longest_segment"], pretrained.trained_length if pretrained else 0
        ),
        "extra_loss": getattr(extra_loss, "__name__", "unnamed") if extra_loss else None,
    }

    with exclusive(path):
        run = start_run(path, config, architecture, dataset, facts)
        _describe(task, packing, steps, mesh.devices)

        def model_at(step: int, params: Params) -> Model:
            on_one_device = jax.tree.map(lambda x: x.addressable_data(0), params)
            return model_of_run(run, step, on_one_device, task.progress(step))

        monitors = []
        if dataset.dev.counts["tokens"]:
            rows = config.data.batch_size // config.train.accumulate
            batches = functools.partial(task.held_out_batches, config.eval.tokens, rows)
            when = settings.scheduled_steps(steps, config.eval.every)
            monitors.append(Monitor(when, held_out_loss(task, mesh, batches)))
        else:
            log.warning("The dataset has no held-out text, so there will be no held-out loss.")
        if probe:
            when = settings.scheduled_steps(steps, config.probes.every, config.probes.per_decade)
            monitors.append(Monitor(when, lambda step, params: probe(model_at(step, params))))

        saves = settings.scheduled_steps(
            steps, config.checkpoint.every, config.checkpoint.per_decade
        )
        plan = Plan(
            steps=steps,
            seed=config.seed,
            log_every=config.train.log_every,
            checkpoint_steps=saves | set(config.checkpoint.keep_state),
            accumulate=config.train.accumulate,
            keep_state=config.checkpoint.keep_state,
            pretrained=pretrained.params if pretrained else None,
        )
        return model_at(steps, fit(task, settings.optimizer_of(config), plan, mesh, path, monitors))


def _load_pretrained(config: ConfigDict, dataset: Dataset) -> Model:
    name = config.model.pretrained
    model = load_model(name)
    if model.architecture.causal != (config.model.family in CAUSAL_FAMILIES):
        kind = "causal" if model.architecture.causal else "mlm"
        raise UserError(f"{name} is not of this config's kind. Use --config={kind}:base.")
    if model.tokenizer.fingerprint != dataset.tokenizer.fingerprint:
        raise UserError(
            f"{dataset.path} was made with another tokenizer than {name}'s. Prepare the text "
            f"with --tokenizer {name}."
        )
    for key in settings.SHAPE_KEYS:
        config.model[key] = getattr(model.architecture, key)
    log.info("Starting from %s, whose shape replaces the config's.", name)
    return model


def _describe(task: LanguageTask, packing: dict[str, float], steps: int, devices: int) -> None:
    shapes = task.network.param_shapes(task.architecture)
    counts = task.dataset.train.counts
    log.info(
        "%s parameters in %s on %d x %s; %d steps are %.2f epochs of %s%s tokens, "
        "with %.1f%% padding.",
        f"{sum(leaf.size for leaf in jax.tree.leaves(shapes)):,}",
        task.architecture.dtype,
        devices,
        jax.devices()[0].device_kind,
        steps,
        task.progress(steps)["epochs"],
        f"{counts['tokens']:,}",
        " synthetic" * task.dataset.manifest["synthetic"],
        100 * packing["padding"],
    )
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
