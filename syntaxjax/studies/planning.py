"""From a design to its jobs. All that is checked here is checked before any run is trained."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from syntaxjax.config.catalogue import Catalogue, as_references
from syntaxjax.config.keys import Config
from syntaxjax.config.loading import override
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.errors import UserError, require_choice
from syntaxjax.evaluation.final import free_arguments
from syntaxjax.evaluation.measures import Measure
from syntaxjax.evaluation.request import Request, files_by_probe, probe_names, trackable
from syntaxjax.probes.base import Probe
from syntaxjax.runs.record import Components
from syntaxjax.runs.validation import validate
from syntaxjax.storage.results import ProbeArguments
from syntaxjax.storage.study_folder import Trial
from syntaxjax.studies.design import Design
from syntaxjax.studies.job import Job, settings_digest

log = logging.getLogger(__name__)

#: For the curve of a primary measure that the design sets no curve for.
_CURVE_PAIRS = 20


def trials_of(
    design: Design, arms: Sequence[str], folder: Path, earlier: Sequence[Trial] = ()
) -> list[Trial]:
    """Seed by seed, so that a study cut short has whole comparisons."""
    trained_as = {trial.arm: trial.trained_as for trial in earlier if trial.run.is_dir()}
    for arm in design.arms:
        twin = next(other for other in design.arms if design.keys_of(other) == design.keys_of(arm))
        # A search may choose other values for each.
        if not design.search and design.arguments_of(twin) != design.arguments_of(arm):
            owner = trained_as.get(twin) or twin
            trained_as.setdefault(arm, "" if owner == arm else owner)
    return [
        Trial(folder, arm, seed, trained_as.get(arm, "")) for seed in design.seeds for arm in arms
    ]


def jobs_of(
    design: Design,
    trials: Sequence[Trial],
    request: Request,
    tasks: Mapping[str, dict[str, Any]] | None = None,
) -> list[Job]:
    """`tasks` has the arguments of each task of fine-tuning."""
    primary, jobs = Measure.of(design.primary) if design.primary else None, []
    for trial in trials:
        config = _with_curves(design, trial, request)
        frozen, arguments = validate(config), design.arguments_of(trial.arm)
        _check_arguments(arguments, frozen, request)
        if primary:
            _check_primary(primary, frozen)
        for measure in map(Measure.of, filter(None, [primary, *design.measures])):
            _check_late_mean(measure, frozen, request, arguments)
        jobs.append(Job(trial, config, request, tasks or {}, (), arguments))
    components = as_references([file for job in jobs for file in job.config.components])
    return [dataclasses.replace(job, components=components) for job in jobs]


def twins(jobs: Sequence[Job]) -> list[tuple[str, str]]:
    """The pairs of arms that would be trained and measured alike."""
    first_arm, pairs = dict[str, str](), []
    for job in jobs:
        identity = f"{settings_digest(job.config)} {job.trial.seed} {job.arguments}"
        if (twin := first_arm.setdefault(identity, job.trial.arm)) != job.trial.arm:
            pairs.append((twin, job.trial.arm))
    return list(dict.fromkeys(pairs))


def _with_curves(design: Design, trial: Trial, request: Request) -> ConfigDict:
    """The trial's config, in which the probes that run in training read the study's data."""
    config, keys = design.config_of(trial.arm, trial.seed), design.keys_of(trial.arm)
    catalogue = Catalogue(config.components)
    probes = trackable(catalogue)
    if design.primary and "probes.names" not in keys:
        defaults = _curves_with_primary(Measure.of(design.primary), config, request, probes)
        override(config, {key: value for key, value in defaults.items() if key not in keys})
    names = probe_names(config.probes.names)
    for name in names:
        require_choice("A probe", name, ["all", *probes])

    if not (config.probes.pairs or request.pair_paths):
        names = [name for name in names if name == "all" or "pairs" not in probes[name].needs]
        override(config, {"probes.names": ",".join(names)})
    if names and request.pair_paths and not config.probes.pairs:
        override(config, _pair_keys(request))
    if names and request.tuning_pairs:
        override(config, {"probes.pairs_without": trial.study})
    if files := {name: path for name, path in request.files.items() if name in names}:
        files |= files_by_probe(config.probes.files, catalogue)
        override(config, {"probes.files": ",".join(map("=".join, files.items()))})
    return config


def _curves_with_primary(
    primary: Measure, config: ConfigDict, request: Request, probes: Mapping[str, Probe]
) -> dict[str, Any]:
    """The primary measure has a curve. Of the config's own, those of named probes stay."""
    names = [name for name in probe_names(config.probes.names) if name in request.probes]
    names += [primary.probe] if primary.probe and primary.probe not in names else []
    keys: dict[str, Any] = {"probes.names": ",".join(names)}
    if primary.probe and not config.probes.names:
        keys["probes.every"] = config.eval.every
        if "pairs" in probes[primary.probe].needs:
            keys["probes.pairs_limit"] = min(request.limit or _CURVE_PAIRS, _CURVE_PAIRS)
    return keys


def _pair_keys(request: Request) -> dict[str, str]:
    if len(request.pair_paths) > 1:
        raise UserError("A study takes one --pairs: a file, a folder or a quoted pattern.")
    return {
        "probes.pairs": request.pair_paths[0],
        "probes.pairs_order": request.order or "",
        "probes.pairs_columns": ",".join(request.columns),
    }


def _check_arguments(arguments: ProbeArguments, config: Config, request: Request) -> None:
    probes = trackable(config.catalogue)
    for name, given in arguments.items():
        require_choice("A probe in probe_arguments", name, probes)
        if name not in request.probes and (request.only_named or not probes[name].in_every_study):
            raise UserError(f"probe_arguments has {name}, which is not measured. Add it to probes.")
        for argument in given:
            require_choice(f"An argument for {name}", argument, free_arguments(probes[name]))
        if scoring := given.get("scoring"):
            objective = Components.of(config.values).objective
            subject = f"The scoring of a model trained by {objective.name}"
            require_choice(subject, scoring, objective.scorings)


def _check_primary(measure: Measure, config: Config) -> None:
    """Whether it will have a value on a run of this config."""
    objective, dataset = Components.of(config.values).objective, Dataset(config.data.path)
    probe = config.catalogue.find(Probe, measure.probe)() if measure.probe else None
    if probe and not probe.suits(config.values, objective.writes_text):
        raise UserError(
            f"The measure {measure.name} does not suit a model trained by {objective.name}. Name "
            "another measure."
        )
    needs, held_out = needs_of(measure, config.catalogue), dataset.dev.counts
    lacks_text = "text" in needs and not held_out["tokens"] and not objective.writes_text
    if lacks_text or ("treebank" in needs and not held_out["arcs"]):
        raise UserError(
            f"The measure {measure.name} needs held-out {'text' if lacks_text else 'trees'}, and "
            f"{dataset.path} has none. Prepare the dataset with some, or name another measure."
        )


def _check_late_mean(
    measure: Measure, config: Config, request: Request, arguments: ProbeArguments
) -> None:
    """Whether its curve will have the points that it is a mean of."""
    if measure.last == 1:
        return
    dataclasses.replace(measure, only=()).checked(config.catalogue, request, configs=[config])
    every, saved = config.probes.every, config.checkpoint.every
    if measure.probe in arguments and (config.probes.per_decade or not saved or every % saved):
        raise UserError(
            f"An arm sets arguments of {measure.probe}, so its curve is measured on its saved "
            f"weights. For a mean over the last {measure.last} points, set checkpoint.every to "
            f"probes.every ({every}), and probes.per_decade to 0."
        )


def needs_of(measure: Measure, catalogue: Catalogue) -> Sequence[str]:
    """The kinds of data that it reads, as `Probe.needs` names them."""
    if measure.probe:
        return catalogue.find(Probe, measure.probe).needs
    return () if measure.task else ("text",)
