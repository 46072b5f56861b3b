"""One run of a study: whether its folder holds what the design asks for, and completing it."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
from ml_collections import ConfigDict

from syntaxjax.config.catalogue import References
from syntaxjax.config.component import Role
from syntaxjax.config.keys import Config, DataKeys
from syntaxjax.config.loading import flat_config
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.errors import Diverged, UserError
from syntaxjax.evaluation.final import MeasuredRun, measure_run
from syntaxjax.evaluation.measures import Measure
from syntaxjax.evaluation.request import Request, storable_pairs
from syntaxjax.finetuning.classification import finetune
from syntaxjax.finetuning.seq2seq import finetune_seq2seq
from syntaxjax.objectives.mixture import Mixture
from syntaxjax.pretraining import train
from syntaxjax.runs.loading import Model, load_checkpoint
from syntaxjax.runs.record import ORIGIN_KEYS, Components, Identity, RunRecord
from syntaxjax.runs.resuming import changes_from, has_trained
from syntaxjax.runs.run import RECORD, Run
from syntaxjax.runs.setup import quiet, set_up_run
from syntaxjax.runs.train import new_record
from syntaxjax.storage.folders import Busy
from syntaxjax.storage.records import digest_of, plain, read_records
from syntaxjax.storage.results import ProbeArguments, StoredPairs
from syntaxjax.storage.study_folder import (
    Study,
    Trial,
    TrialNote,
    TunedScore,
    read_study,
    tuning_folder,
)
from syntaxjax.training.compiled import make_room_for_programs
from syntaxjax.training.logs import METRICS

log = logging.getLogger(__name__)

#: The run, and its error.
Failure = dict[str, str]
#: Keys that name other folders. What is in those may change while the config stays the same.
_POINTERS = (*ORIGIN_KEYS, "step.denoising_path")


class Scoring(NamedTuple):
    """What a search's run is scored by."""

    measure: Measure
    digest: str  # equal for scores of the same measure, tuning items and arguments

    def note_of(self, measured: MeasuredRun) -> TrialNote:
        if why := measured.missing.get(self.measure.probe):
            raise UserError(why)
        score = plain(self.measure.value(measured))
        return {"status": "finished", "score": score, "scored_on": self.digest}


@dataclasses.dataclass(frozen=True)
class Job:
    trial: Trial
    config: ConfigDict
    request: Request
    tasks: Mapping[str, dict[str, Any]]  # by task, the arguments of `finetune`
    components: References
    arguments: ProbeArguments = dataclasses.field(default_factory=dict)
    scoring: Scoring | None = None

    def attempt(self, is_trained: bool = False) -> Failure | None:
        """`is_trained` says that a stack has just trained the run."""
        try:
            self._complete(is_trained)
        except Exception as error:  # one arm must not cost the others their night
            return self.failure(error)
        return None

    def fraction_trained(self) -> float:
        """Read from the run's log, which shows how far its worker has got on any machine."""
        try:
            last = [line for line in read_records(self.trial.run / METRICS) if "loss" in line][-1]
        except (OSError, UserError, IndexError):  # it has not started
            return 0
        train = self.config.train
        budgets = {"words_seen": train.words, "epochs": train.epochs}
        budgets = {key: size for key, size in budgets.items() if size} or {"step": train.steps}
        return min(1, max(last.get(key, 0) / size for key, size in budgets.items()))

    def _complete(self, is_trained: bool) -> None:
        """Each part reuses what is stored, so a finished trial costs little."""
        make_room_for_programs()
        trial, config = self.trial, self.config
        note, run = trial.outcome(), stored_run(trial, self.components)
        if run and has_finished(trial):
            needs_training = bool(run.steps) and run.values["eval.tokens"] != config.eval.tokens
        else:
            note, needs_training = {"status": "unfinished"}, not is_trained
            trial.record(note)
        if needs_training or not run:
            train(config, trial.run)
            run = Run.open(trial.run, self.components)

        # The runs of its own seed are likeliest to hold its controls.
        others = sorted(read_study(trial.study).trials, key=lambda other: other.seed != trial.seed)
        curve_pairs = self._curve_pairs()
        paths = [other.run for other in others]
        measured = measure_run(run, self.request, paths, curve_pairs, self.arguments)
        tuned = note.get("tuned", {})
        if self.tasks and run.steps:
            model = load_checkpoint(run)
            tuned |= {task: self._tuned(model, run.steps[-1], task) for task in self.tasks}
        note = self.scoring.note_of(measured) if self.scoring else {"status": "finished"}
        note["digest"], note["tuned"] = match_digest(config, run), tuned
        note["curve_pairs"], note["probe_arguments"] = curve_pairs, self.arguments
        trial.record(note)

    def _curve_pairs(self) -> StoredPairs | None:
        """Those that the design names for its curves, unless they are the study's."""
        keys = self.config.probes
        if not (keys.names and keys.pairs) or keys.pairs in self.request.pair_paths:
            return None
        order, columns = keys.pairs_order or None, keys.pairs_columns
        pairs = storable_pairs(Request(pairs=keys.pairs, order=order, columns=columns))
        return None if pairs["pairs"][0] in self.request.pair_paths else pairs

    def _tuned(self, model: Model, step: int, task: str) -> TunedScore:
        tune: Any = finetune_seq2seq if model.objective.writes_text else finetune
        out, options = tuning_folder(self.trial.run, step, task), self.tasks[task]
        result = tune(model, out=out, seeds=[self.trial.seed], **options)
        # An arm's own prefix and frozen weights are part of what is compared; the rest must agree.
        settings = {key: value for key, value in options.items() if not isinstance(value, Path)}
        series = digest_of([result["data_hash"], settings])
        return {
            "metric": result.get("metric", "score"),
            "score": result["score"],
            "series": series,
            "jackknife": result.get("jackknife", []),
        }

    def failure(self, error: BaseException) -> Failure:
        """Says and records that it failed."""
        is_expected = isinstance(error, UserError | OSError)
        message = str(error) if is_expected else f"{type(error).__name__}: {error}"
        log.error("%s failed: %s", self.trial, message, exc_info=None if is_expected else error)
        # A busy run's outcome is its other writer's to record. A finished one keeps its results.
        if not isinstance(error, Busy) and self.trial.outcome()["status"] != "finished":
            diverged = isinstance(error, Diverged)
            self.trial.record({"status": "failed", "error": message, "diverged": diverged})
        return {"run": str(self.trial), "error": message}


def stored_run(trial: Trial, components: References = ()) -> Run | None:
    return Run.open(trial.run, components) if (trial.run / RECORD).is_file() else None


def trained_arms(study: Study) -> list[str]:
    """Those that have results, if only of a part of a run."""
    arms: list[str] = []
    for trial in study.trials:
        if trial.arm not in arms and (run := stored_run(trial)) and has_trained(run):
            arms.append(trial.arm)
    return arms


def has_finished(trial: Trial) -> bool:
    """A finished run may have had its weights removed. Any other note is of a removed run."""
    run = stored_run(trial)
    if run is None or trial.outcome()["status"] != "finished":
        return False
    return run.steps[-1:] in ([], [run.values["train.steps"]])


def settings_digest(config: ConfigDict) -> str:
    """Of what decides what a run learns. Defaults are left out, so a new key changes nothing."""
    values = flat_config(config)
    mixture = Mixture(DataKeys.from_config(values), Dataset(config.data.path))
    datasets = {"dataset": mixture.main.manifest["fingerprint"], **mixture.digests}
    identity = Identity.of_parts(values, Components.of(values).records(), datasets, origins={})
    return digest_of([identity.settings, config.train.branch_from])


def match_digest(config: ConfigDict, run: Run) -> str:
    """Noted once a run is found to be a config's, to spare the next command the whole check."""
    return digest_of([settings_digest(config), run.identity.settings])


def may_conflict(trial: Trial, config: ConfigDict) -> bool:
    """Whether the trial's folder holds training that is not yet known to be this config's."""
    run = stored_run(trial)
    if run is None or not has_trained(run):
        return False
    is_noted = trial.outcome().get("digest") == match_digest(config, run)
    return not is_noted or any(flat_config(config)[key] for key in _POINTERS)


def conflict(trial: Trial, config: ConfigDict) -> str | None:
    """Why the run in the trial's folder is not this config's, if it is not. This starts JAX."""
    run = Run.open(trial.run)
    record = _record_of(Config.of(flat_config(config)), run)
    changes = changes_from(run, record, (Role.FIXED, Role.BRANCH))
    # Going on for more steps would follow another schedule than the arms that start afresh.
    before, now = run.values["train.steps"], record["config"]["train"]["steps"]
    if before != now:
        changes.append(f"train.steps={before} (now {now})")
    if not changes:
        return None
    return (
        f"{run.path} was trained with {', '.join(changes)}. Restore that, give the arm "
        "another name, or use a new --out."
    )


def _record_of(config: Config, run: Run) -> RunRecord:
    """What the config would record if it started now, whatever devices this machine has."""
    anywhere = {
        "train.devices": 1 if jax.process_count() == 1 else 0,
        "mesh.fsdp": 1,
        "mesh.tensor": 1,
        "model.attention": "plain",
    }
    config = config.replace(anywhere)
    with quiet():
        try:
            return new_record(set_up_run(config))
        except UserError:
            if not (run.steps and config.model.pretrained == run.values["model.pretrained"] != ""):
                raise
        # The model that it started from is gone. The run itself has the same shape.
        record = new_record(set_up_run(config.replace({"model.pretrained": str(run.path)})))
    record["config"]["model"]["pretrained"] = run.values["model.pretrained"]
    record["origins"].pop("model.pretrained")
    return record
