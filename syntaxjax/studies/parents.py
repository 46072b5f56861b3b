"""Runs that start from other runs of their study, and so must wait for them."""

from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

from syntaxjax.config.loading import flat_config
from syntaxjax.errors import UserError
from syntaxjax.runs.record import ORIGIN_KEYS
from syntaxjax.runs.resuming import has_trained
from syntaxjax.storage.paths import PathLike, is_remote
from syntaxjax.storage.study_folder import Trial
from syntaxjax.studies.job import Job, has_finished, stored_run
from syntaxjax.training.checkpoints import RESUME, WEIGHTS, saved_steps


def waves(jobs: Sequence[Job]) -> Iterator[list[Job]]:
    """Each job is in a later wave than those that it starts from, or whose run it shares."""
    trials, waiting = [job.trial for job in jobs], list(jobs)
    parents = {job.trial: {parent for _, parent, _ in _origins(job, trials)} for job in jobs}
    last_user: dict[Path, Trial] = {}
    for trial in sorted(trials, key=lambda trial: bool(trial.trained_as)):
        if trial.run in last_user:
            parents[trial].add(last_user[trial.run])
        last_user[trial.run] = trial
    while waiting:
        to_come = {job.trial for job in waiting}
        # Jobs that start from each other go last, and are refused there.
        wave = [job for job in waiting if not parents[job.trial] & to_come] or waiting
        yield wave
        to_come -= {job.trial for job in wave}
        waiting = [job for job in waiting if job.trial in to_come]


def unfinished_parent(job: Job, trials: Sequence[Trial]) -> UserError | None:
    """Why the job cannot start yet. `trials` are all the study's, other shards' too."""
    for key, parent, step in _origins(job, trials):
        needed = (WEIGHTS, RESUME) if key == "train.branch_from" else (WEIGHTS,)
        if has_finished(parent) or all(step in saved_steps(parent.run / part) for part in needed):
            continue
        if (run := stored_run(job.trial)) and has_trained(run):  # resuming checks its origin
            continue
        return UserError(
            f"Its {key} is in the run {parent}, which has not finished. Repeat the command once "
            "that run has, or without --shard and --arms."
        )
    return None


def require_parents(jobs: Sequence[Job], left_out: Sequence[Trial]) -> None:
    """`left_out` are the trials of the design's arms that this command does not train."""
    for job in jobs:
        for key, parent, _ in _origins(job, left_out):
            if not stored_run(parent) and not stored_run(job.trial):
                raise UserError(
                    f"The {key} of {job.trial.arm} is in the run {parent}, which has not been "
                    f"trained. Add {parent.arm} to --arms."
                )


def _origins(job: Job, trials: Sequence[Trial]) -> Iterator[tuple[str, Trial, int | None]]:
    """Each key that points into one of the trials, that trial, and the step if it names one."""
    values = flat_config(job.config)
    for key in filter(values.get, ORIGIN_KEYS):
        origin = _real_path(values[key])
        for trial in trials:
            if origin.is_relative_to(_real_path(trial.run)):
                names_step = origin.parent.name in (WEIGHTS, RESUME) and origin.name.isdecimal()
                yield key, trial, int(origin.name) if names_step else None


def _real_path(path: PathLike) -> PurePosixPath:
    """For comparing: one folder may be named through a link, or from the working folder."""
    text = str(path)
    return PurePosixPath(text if is_remote(text) else Path(text).expanduser().resolve())
