"""What one command does in a study's folder: the search, and then the runs that are reported."""

import functools
import logging
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from syntaxjax.config.catalogue import Catalogue
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.errors import UserError
from syntaxjax.evaluation.measures import Measure
from syntaxjax.evaluation.request import Request
from syntaxjax.probes.results import Result
from syntaxjax.storage.study_folder import MeasureRecord, Study, Trial, read_study, write_study
from syntaxjax.studies.design import Design
from syntaxjax.studies.forecast import forecast
from syntaxjax.studies.job import Failure, Job, conflict, may_conflict, stored_run, trained_arms
from syntaxjax.studies.parents import require_parents
from syntaxjax.studies.planning import jobs_of, trials_of, twins
from syntaxjax.studies.search import StudySearch, what_it_measures
from syntaxjax.studies.workers import Workers

log = logging.getLogger(__name__)


class Work:
    """Making one checks every run's config, and writes nothing.

    Args:
        design: With its measures checked.
        arms: Those of the design that this command trains.
        folder: The study's.
        request: What the runs are measured on.
        catalogue: The probes that there are.
        tasks: The arguments of each task of fine-tuning.
    """

    def __init__(
        self,
        design: Design,
        arms: Sequence[str],
        folder: Path,
        request: Request,
        catalogue: Catalogue,
        tasks: Mapping[str, dict[str, Any]],
    ) -> None:
        self._design, self._arms, self._folder, self._tasks = design, arms, folder, tasks
        self._earlier = earlier = read_study(folder)
        if earlier.searches and not design.search:
            raise UserError(
                f"The arms in {folder} were tuned by a search, and this design has none. Restore "
                "its search, or use a new --out."
            )
        self._search = None
        if design.search:
            self._search = StudySearch(design, arms, request, catalogue, folder)
        self._request = self._search.request if self._search else request
        self._trials = trials_of(design, arms, folder, earlier.trials)
        self.jobs = self._jobs_of(self._trials)
        left_out = [arm for arm in design.arms if arm not in arms]
        require_parents(self.jobs, trials_of(design, left_out, folder))
        for first, second in twins(self.jobs) if not self._search else ():
            log.warning("The arms %s and %s have the same settings.", first, second)

    def _jobs_of(self, trials: Sequence[Trial]) -> list[Job]:
        design = self._search.design() if self._search else self._design
        return jobs_of(design, trials, self._request, self._tasks)

    def _search_jobs(self, arms: Collection[str]) -> list[Job]:
        return self._search.jobs(arms) if self._search else []

    def conflicts(self, workers: Workers) -> list[Failure]:
        """The stored runs of these arms, with any seed, that were trained with other settings."""
        stored = self._earlier.trials
        other_seeds = [x for x in stored if x.arm in self._arms and x not in self._trials]
        refused = []
        for job in (*self._search_jobs(self._arms), *self.jobs, *self._jobs_of(other_seeds)):
            question = functools.partial(conflict, job.trial, job.config)
            if may_conflict(job.trial, job.config) and (
                why := workers.ask(job.components, question)
            ):
                refused.append({"run": str(job.trial), "error": why})
        return refused

    def save(self) -> None:
        """Adds this command's runs to the study's record."""
        design, earlier = self._design, self._earlier
        primary = Measure.of(design.primary).as_record() if design.primary else None
        record = Study(
            question=design.question or earlier.question,
            trials=self._all_trials(),
            request=self._request.as_record(),
            labels={**earlier.labels, **design.labels},
            primary=primary,
            planned_primary=self._planned(primary),
            measures=[Measure.of(measure).as_record() for measure in design.measures],
        )
        write_study(self._folder, record)
        if self._search:
            self._search.save()

        # A dataset that has moved is known by its fingerprint.
        searched = self._search_jobs(self._arms)
        datasets = list(map(Dataset, {job.config.data.path for job in (*searched, *self.jobs)}))
        for run in filter(None, map(stored_run, [*earlier.trials, *(x.trial for x in searched)])):
            for dataset in datasets:
                run.point_to(dataset)

    def _all_trials(self) -> list[Trial]:
        """One arm alone is no comparison, so it becomes the baseline only if it is the design's."""
        stored, usual_baseline = self._earlier.trials, next(iter(self._design.arms))
        is_new_baseline = usual_baseline in {*self._arms} - {trial.arm for trial in stored}
        is_first = len(self._arms) > 1 or is_new_baseline
        in_order = [*self._trials, *stored] if is_first else [*stored, *self._trials]
        current = {trial: trial for trial in self._trials}  # it may share another run by now
        return [current.get(trial, trial) for trial in dict.fromkeys(in_order)]

    def _planned(self, primary: MeasureRecord | None) -> MeasureRecord | None:
        """The primary measure as it was declared before the first result."""
        planned = self._earlier.planned_primary
        if what_it_measures(planned) == what_it_measures(primary):
            return primary
        if not trained_arms(self._earlier):
            return primary
        log.warning(
            "The study had results before its primary measure was %s, and its report says so.",
            "changed" if planned else "declared",
        )
        return planned

    def do(self, workers: Workers, stack: int | None, shard: tuple[int, int]) -> Result:
        """Returns how many of the reported runs have `finished`, and the runs that `failed`."""
        if self._search and shard[1] > 1:
            self._search.require_separate_arms()
        jobs, failed = self._jobs_of_shard(*shard), []
        arms = {job.trial.arm for job in jobs}
        searched = self._search_jobs(arms)
        with forecast([*searched, *jobs], "The study" if shard[1] == 1 else "This shard"):
            if search := self._search:
                failed = search.choose(arms, workers.do(searched, stack))
                jobs = self._jobs_of([x.trial for x in jobs if search.has_chosen(x.trial.arm)])
            failed_runs = workers.do(jobs, stack)
        finished = len(jobs) - len(failed_runs)
        return {"study": str(self._folder), "finished": finished, "failed": failed + failed_runs}

    def _jobs_of_shard(self, index: int, count: int) -> list[Job]:
        """Every Nth run. With a search it is every Nth arm, so that no shard waits for another."""

        def unit(job: Job) -> str | Path:
            return self._design.true_arm(job.trial.arm) if self._search else job.trial.run

        mine = list(dict.fromkeys(map(unit, self.jobs)))[index::count]
        return [job for job in self.jobs if unit(job) in mine]
