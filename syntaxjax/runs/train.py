"""Pre-training: a setup and a folder in, a trained model out."""

import contextlib
import dataclasses
import importlib.metadata
import itertools
import logging
import math
import platform
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

import syntaxjax
from syntaxjax.config.keys import Config
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.errors import UserError
from syntaxjax.losses.base import LOSS_PARAMS
from syntaxjax.models.architecture import Params
from syntaxjax.objectives.mixture import Mixture
from syntaxjax.runs.fitting import MEMORY_ADVICE, fit_to_devices
from syntaxjax.runs.loading import Model, model_of_run, stored_weights_id, weights_id
from syntaxjax.runs.record import DatasetFacts, Origin, RunRecord, code_hash
from syntaxjax.runs.resuming import branch_point, start_run
from syntaxjax.runs.run import Run, plateau_warning, worsening_warning
from syntaxjax.runs.setup import TrainingSetup
from syntaxjax.storage.folders import exclusive
from syntaxjax.storage.migrations.runs import RUN_VERSION
from syntaxjax.storage.paths import PathLike, location
from syntaxjax.storage.records import digest_of, plain, read_records, write_json
from syntaxjax.training import checkpoints, hosts
from syntaxjax.training.compiled import keep_compilations
from syntaxjax.training.data import Progress, last_step_within
from syntaxjax.training.logs import HELD_OUT_GROUPS, METRICS, LogLine, log_if_new
from syntaxjax.training.loop import Callback, LoopSettings, Training, fit
from syntaxjax.training.memory import is_out_of_memory
from syntaxjax.training.trainer import held_out_loss

log = logging.getLogger(__name__)

#: Measures a model during training, and gives lines for the log.
ProbeCallback = Callable[[Model], Iterable[LogLine]]

_PACKAGES = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "numpy", "tokenizers")
# Ten epochs of a "10M-word" corpus end a little short of 100M words.
_SHORTFALL = 0.01


def pretrain(setup: TrainingSetup, workdir: PathLike, probe: ProbeCallback | None = None) -> Model:
    """Starts the run in `workdir`, or resumes it there."""
    with opened_run(setup, workdir, probe) as (run, training):
        params = fit_alone(training)
        warn_of_poor_loss(run)
        return _model_at(setup, run, setup.config.train.steps, params)


@contextlib.contextmanager
def opened_run(
    setup: TrainingSetup, workdir: PathLike, probe: ProbeCallback | None
) -> Iterator[tuple[Run, Training]]:
    """Locks the folder, writes or checks its record, and gives what the loop needs."""
    keep_compilations()
    setup = _sharing_traces(setup)
    if checkpoints.resumable_step(location(workdir)) != setup.config.train.steps:
        setup = fit_to_devices(setup)
    with contextlib.ExitStack() as held:
        with hosts.together():
            path, record = location(workdir), new_record(setup)
            if hosts.is_primary():
                held.enter_context(exclusive(path))
        run = start_run(path, record, setup.dataset, setup.tokenizer)
        _log_size(setup)

        trainer, weights = setup.trainer, setup.pretrained.params if setup.pretrained else {}
        pretrained = {name: weights[name] for name in weights.keys() & trainer.state_shapes.params}
        yield run, Training(trainer, _loop_settings(setup, run, probe), path, pretrained)


def _sharing_traces(setup: TrainingSetup) -> TrainingSetup:
    """With a trainer that traces nothing again if another seed of the run has trained before it.

    A user's code may read anything, so only its trace shows what it computes.
    """
    if any(map(code_hash, setup.components.used)):
        return setup
    trainer, manifests = setup.trainer, [dataset.manifest for dataset in setup.mixture.datasets]
    data = [[x[name] for name in ("fingerprint", "tags", "relations")] for x in manifests]
    # A T5's rows and a control's counts of false tags depend on the seed.
    shapes = jax.tree.map(np.shape, trainer.batch(0))
    losses = setup.components.losses
    counts = tuple(loss.context.pos_counts.tobytes() for loss in losses if "tags" in loss.needs())
    settings = repr([{**setup.config.values, "seed": None}, data, shapes, jax.config.values])
    shared = dataclasses.replace(trainer, sharing_key=(settings, counts, trainer.mesh.grid))
    return dataclasses.replace(setup, trainer=shared)


def fit_alone(training: Training) -> Params:
    _, settings, path, _ = training
    was_finished = checkpoints.resumable_step(path) == settings.steps
    with _advice_if_out_of_memory():
        params = fit(*training)
        if was_finished:  # the keys of `eval` and `probes` may have changed since
            results = (callback.evaluate(settings.steps, params) for callback in settings.callbacks)
            log_if_new(path, settings.steps, itertools.chain(*results), settings.wandb)
    return params


def warn_of_poor_loss(run: Run, prefix: str = "") -> None:
    lines = read_records(run.path / METRICS)
    if warning := worsening_warning(run, lines) or plateau_warning(run, lines):
        log.warning("%s%s", prefix, warning)


@contextlib.contextmanager
def _advice_if_out_of_memory() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        cause = str(error).splitlines()[0][:300]
        raise UserError(
            f"The run does not fit in a device's memory. {MEMORY_ADVICE} ({cause})"
        ) from None


def _log_size(setup: TrainingSetup) -> None:
    trainer, dataset, steps = setup.trainer, setup.dataset, setup.config.train.steps
    progress = trainer.task.pipeline.progress(steps)
    epochs, synthetic = progress["epochs"], " synthetic" if dataset.manifest["synthetic"] else ""
    log.info(
        f"{trainer.parameter_count:,} parameters in {setup.architecture.dtype} on {trainer.mesh}; "
        f"{steps} steps are {epochs:.2f} epochs of {dataset.train.counts['tokens']:,}{synthetic} "
        "tokens."
    )
    for number, other in enumerate(setup.mixture.datasets[1:], start=1):
        epochs, tokens = progress[f"epochs_{number}"], other.train.counts["tokens"]
        log.info(f"They also read {epochs:.2f} epochs of the {tokens:,} tokens of {other.path}.")


def _model_at(setup: TrainingSetup, run: Run, step: int, params: Params) -> Model:
    mesh, progress = setup.trainer.mesh, setup.trainer.task.pipeline.progress(step)
    model = model_of_run(run, step, mesh.gather(params), progress)
    return dataclasses.replace(model, devices=tuple(mesh.grid.local_devices))


def _loop_settings(setup: TrainingSetup, run: Run, probe: ProbeCallback | None) -> LoopSettings:
    config, steps = setup.config, setup.config.train.steps
    callbacks = []
    if setup.tasks.held_out:
        held_out = held_out_loss(setup.trainer, setup.tasks.held_out)

        def evaluate(step: int, params: Params) -> Iterable[LogLine]:
            line, groups = held_out(params)
            if step == steps and len(groups) and hosts.is_primary():
                record = {"step": step, "totals": groups[:, 0], "counts": groups[:, 1]}
                write_json(run.path / HELD_OUT_GROUPS, record)
            return [{**line, **setup.tasks.unigram_losses()}] if line else []

        callbacks.append(Callback(scheduled_steps(steps, config.eval.every), evaluate))
    else:
        log.warning("The dataset has no held-out text, so there will be no held-out loss.")
    if probe:

        def run_probes(step: int, params: Params) -> Iterable[LogLine]:
            return probe(_model_at(setup, run, step, params))

        when = scheduled_steps(steps, config.probes.every, config.probes.per_decade)
        callbacks.append(Callback(when, run_probes))

    saves = scheduled_steps(steps, config.checkpoint.every, config.checkpoint.per_decade)
    saves |= {*config.checkpoint.keep_state, *run.record["word_checkpoints"].values()}
    return LoopSettings(
        steps=steps,
        log_every=config.train.log_every,
        checkpoint_steps=saves,
        save_minutes=config.checkpoint.minutes,
        keep_state=config.checkpoint.keep_state,
        callbacks=callbacks,
        profile=config.train.profile,
        wandb=config if config.wandb.project else None,
    )


def scheduled_steps(steps: int, every: int, per_decade: int = 0) -> set[int]:
    """0, the last step, multiples of `every`, and `per_decade` steps in each factor of ten."""
    multiples = range(0, steps, every) if every else ()
    powers = range(math.ceil(math.log10(steps) * per_decade))
    return {0, steps, *multiples, *(round(10 ** (power / per_decade)) for power in powers)}


def new_record(setup: TrainingSetup) -> RunRecord:
    config, trainer = setup.config, setup.trainer
    progress = trainer.task.pipeline.progress
    length = setup.tasks.longest_input
    length = int(min(length, progress(config.train.steps).get("length_limit", length)))
    if setup.pretrained:
        length = max(length, setup.pretrained.trained_length)
    loss_params = trainer.state_shapes.params.get(LOSS_PARAMS, {})
    record = {
        "format_version": RUN_VERSION,
        "config": config.as_record(),
        "architecture": setup.architecture.as_record(),
        "dataset": _dataset_facts(setup.dataset),
        "trained_length": length,
        **setup.tasks.facts,
        "components": setup.components.records(),
        "loss_shapes": jax.tree.map(lambda leaf: str(leaf.shape), loss_params),
        "origins": _origins(config, setup.pretrained),
        "word_checkpoints": _word_checkpoints(config, progress),
        "versions": versions(),
        "device": jax.devices()[0].device_kind,
        "earlier_stages": [],
    }
    if setup.mixture.digests:
        record["mixture"] = _mixture_facts(setup.mixture)
    return plain(record)


def _dataset_facts(dataset: Dataset) -> dict[str, Any]:
    manifest = dict(dataset.manifest)
    return {key: manifest[key] for key in DatasetFacts.__annotations__ if key in manifest}


def _mixture_facts(mixture: Mixture) -> dict[str, Any]:
    others = [
        _dataset_facts(dataset) | {"path": str(dataset.path), "sentences_left_out": len(left_out)}
        for dataset, left_out in zip(mixture.datasets[1:], mixture.left_out[1:], strict=True)
    ]
    shares = [(number, float(share)) for number, share in mixture.shares]
    return {
        "others": others,
        "stages": mixture.stages,
        "shares": shares,
        "tags": mixture.labels("word_tag"),
        "relations": mixture.labels("word_relation"),
        "digests": mixture.digests,
    }


def versions() -> dict[str, str]:
    """Of Python, and of the packages that could change a result."""
    packages = {name: importlib.metadata.version(name) for name in _PACKAGES}
    return {"python": platform.python_version(), "syntaxjax": syntaxjax.__version__, **packages}


def _origins(config: Config, pretrained: Model | None) -> dict[str, Origin]:
    """The weights that the run starts from."""
    origins: dict[str, Origin] = {}
    if pretrained:
        lineage = name = config.model.pretrained
        if parent := pretrained.run:  # so that seeds that each have their own parent form one arm
            settings = digest_of([parent.identity.settings, parent.earlier_settings])
            lineage = f"step {pretrained.step} of {settings}"
        origins["model.pretrained"] = Origin(
            name=name, weights=weights_id(pretrained), lineage=lineage
        )
    if config.train.branch_from and (point := branch_point(config.train.branch_from)):
        parent, step = point
        weights = stored_weights_id(parent, step) if step in parent.steps else None
        origins["train.branch_from"] = Origin(name=f"{parent.path}, step {step}", weights=weights)
    return origins


def _word_checkpoints(config: Config, progress: Progress) -> dict[str, int]:
    """For each of `checkpoint.words` that the run reaches, the last step that has seen no more."""
    total = progress(config.train.steps)["words_seen"]
    steps, absent = {}, []
    for words in sorted(config.checkpoint.words):
        step = min(config.train.steps, last_step_within(progress, "words_seen", min(words, total)))
        if words * (1 - _SHORTFALL) <= total and step:
            steps[str(words)] = step
        else:
            absent.append(f"{words:,}")
    if absent:
        log.warning(
            f"The run sees {total:,} words. It has no checkpoint at {'; '.join(absent)}; "
            "`export --by_words` gives a name past the end the last weights."
        )
    return steps
