"""One run of a study, from training to its last measurements, wherever it is done."""

import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from syntaxjax.config.catalogue import References
from syntaxjax.errors import UserError
from syntaxjax.evaluation.final import measure_run
from syntaxjax.evaluation.request import Request
from syntaxjax.evaluation.store import ResultStore
from syntaxjax.finetuning.classification import finetune
from syntaxjax.finetuning.seq2seq import finetune_seq2seq
from syntaxjax.pretraining import train
from syntaxjax.probes.records import PROBES
from syntaxjax.runs.loading import Model, load_checkpoint
from syntaxjax.runs.run import Run
from syntaxjax.storage.locks import Busy
from syntaxjax.storage.paths import local_path
from syntaxjax.storage.records import digest_of
from syntaxjax.storage.study_folder import Trial, TunedScore, read_study, tuning_folder
from syntaxjax.studies.conflicts import match_digest, stored_run
from syntaxjax.training.compiled import make_room_for_programs

log = logging.getLogger(__name__)

#: The run, and its error.
Failure = dict[str, str]


@dataclasses.dataclass(frozen=True)
class Job:
    trial: Trial
    config: ConfigDict
    request: Request
    tuning: Mapping[str, dict[str, Any]]  # by task, the arguments of `finetune`
    components: References

    def attempt(self) -> Failure | None:
        try:
            self._complete()
        except Exception as error:  # one arm must not cost the others their night
            return self.failure(error)
        return None

    def _complete(self) -> None:
        """Each part reuses what is stored, so a finished trial costs little."""
        make_room_for_programs()
        trial, config = self.trial, self.config
        note, run = trial.outcome(), stored_run(trial, self.components)
        # A finished run may have had its weights removed. Any other note is of a removed run.
        is_finished = note["status"] == "finished"
        if run and is_finished and run.steps[-1:] in ([], [run.values["train.steps"]]):
            needs_training = bool(run.steps) and run.values["eval.tokens"] != config.eval.tokens
        else:
            note, needs_training = {"status": "unfinished"}, True
            trial.record(note)
        if needs_training or not run:
            train(config, trial.run)
            run = Run.open(trial.run, self.components)

        of_curves = config.probes.pairs
        has_own_pairs = bool(of_curves) and not (
            {of_curves, str(local_path(of_curves))} & set(self.request.pair_paths)
        )
        measure_run(run, self.request, ResultStore.of_run(run), self._other_stores(), has_own_pairs)
        tuned = note.get("tuned", {})
        if self.tuning and run.steps:
            model = load_checkpoint(run)
            tuned |= {task: self._tuned(model, run.steps[-1], task) for task in self.tuning}
        digest = match_digest(config, run)
        trial.record(
            {"status": "finished", "digest": digest, "tuned": tuned, "has_own_pairs": has_own_pairs}
        )

    def _other_stores(self) -> list[ResultStore]:
        """Those of its own seed come first, since they are likeliest to hold its controls."""
        others = [trial for trial in read_study(self.trial.study).trials if trial != self.trial]
        others.sort(key=lambda trial: trial.seed != self.trial.seed)
        return [ResultStore(trial.run / PROBES) for trial in others]

    def _tuned(self, model: Model, step: int, task: str) -> TunedScore:
        tune: Any = finetune_seq2seq if model.objective.writes_text else finetune
        out, options = tuning_folder(self.trial.run, step, task), self.tuning[task]
        result = tune(model, out=out, seeds=[self.trial.seed], **options)
        # An arm's own prefix and frozen weights are part of what is compared; the rest must agree.
        settings = {key: value for key, value in options.items() if not isinstance(value, Path)}
        series = digest_of([result["data_hash"], settings])
        return {"metric": result.get("metric", "score"), "score": result["score"], "series": series}

    def failure(self, error: BaseException) -> Failure:
        """Says and records that it failed."""
        is_expected = isinstance(error, UserError | OSError)
        message = str(error) if is_expected else f"{type(error).__name__}: {error}"
        log.error("%s failed: %s", self.trial, message, exc_info=not is_expected)
        # A busy run's outcome is its other writer's to record. A finished one keeps its results.
        if not isinstance(error, Busy) and self.trial.outcome()["status"] != "finished":
            self.trial.record({"status": "failed", "error": message})
        return {"run": str(self.trial), "error": message}
