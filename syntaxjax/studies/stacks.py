"""Dividing a study's jobs into stacks, and doing a stack's jobs."""

import collections
import gc
import logging
import math
from collections.abc import Callable, Hashable, Sequence

import jax
from ml_collections import ConfigDict

from syntaxjax.config.keys import Config
from syntaxjax.config.loading import flat_config
from syntaxjax.errors import UserError
from syntaxjax.pretraining import train_stacked
from syntaxjax.runs.record import ORIGIN_KEYS, Components
from syntaxjax.runs.stacking import runs_that_fit
from syntaxjax.studies.job import Failure, Job, has_finished
from syntaxjax.training.compiled import make_room_for_programs
from syntaxjax.training.memory import is_out_of_memory

log = logging.getLogger(__name__)

#: By default. The host holds each run's packed rows, and makes its batches.
_MOST_RUNS = 64
#: Runs that differ in one of these keys, or in a key of these sections, have other programs.
_OF_THE_PROGRAM = (
    "model.",
    "data.batch_size",
    "data.sequence_length",
    "optimizer.kind",
    "train.steps",
    "train.words",
    "train.epochs",
    "train.accumulate",
    "train.devices",
)


def require_stack_size(stack: int | None) -> None:
    if stack is not None and (type(stack) is not int or stack < 1):
        raise UserError(
            f"stack is {stack!r}, but must be a whole number of runs, from 1. Leave it out for as "
            "many as are fastest."
        )


def alike_jobs(jobs: Sequence[Job]) -> list[list[Job]]:
    """Groups that are likely to share a program, with each arm's seeds side by side.

    This reads configs alone, since a process that has workers must not start JAX. Whoever trains
    a group compares the programs themselves.
    """
    groups, arms = collections.defaultdict(list), [job.trial.arm for job in jobs]
    for job in sorted(jobs, key=lambda job: arms.index(job.trial.arm)):
        groups[_likely_program(job)].append(job)
    return list(groups.values())


def _likely_program(job: Job) -> Hashable:
    config = Config.of(flat_config(job.config))
    needs_its_mesh = config.mesh.fsdp * config.mesh.tensor > 1 or jax.distributed.is_initialized()
    if needs_its_mesh or has_finished(job.trial):
        return job.trial
    values = {key: value for key, value in config.values.items() if key.startswith(_OF_THE_PROGRAM)}
    # An origin decides the model's shape or the first step. Each seed may have its own.
    values |= {key: config.values[key].replace(job.trial.run.name, "") for key in ORIGIN_KEYS}
    used = Components.of(config.values).used
    for component in used:  # such as the step at which a loss is released
        values |= {f.key: config.values[f.key] for f in component.fields().values() if f.is_step}
    return repr([[component.name for component in used], sorted(values.items())])


def divide(
    groups: Sequence[Sequence[Job]],
    stack: int | None,
    workers: int,
    part_size: Callable[[Sequence[Job]], int],
) -> list[Sequence[Job]]:
    """Into parts that each go to one worker. Without `stack`, no worker is left without a part.

    `part_size` says how many of some alike jobs one worker should take at a time.
    """
    share = min(_MOST_RUNS, math.ceil(sum(map(len, groups)) / workers))
    parts: list[Sequence[Job]] = []
    for group in groups:
        size = stack or part_size(group[:share])
        parts += [group[start : start + size] for start in range(0, len(group), size)]
    return parts


def attempt_together(jobs: Sequence[Job], stack: int | None) -> list[Failure | None]:
    """Trains `stack` at a time, or as many as fit, and measures each stack before the next."""
    outcomes: list[Failure | None] = []
    while waiting := jobs[len(outcomes) :]:
        size = stack or usual_size(waiting[0].config, len(waiting))
        outcomes += _attempt_stack(waiting[:size])
    return outcomes


def usual_size(config: ConfigDict, waiting: int) -> int:
    """Of the next stack on this process's devices. This starts JAX."""
    try:
        return runs_that_fit(Config.of(flat_config(config)), waiting)
    except Exception:  # alone, the run will fail of it and say why
        return 1


def _attempt_stack(jobs: Sequence[Job]) -> list[Failure | None]:
    if len(jobs) == 1:
        return [jobs[0].attempt()]
    make_room_for_programs()
    gc.collect()  # an earlier stack's error may still hold its arrays on the devices
    try:
        for job in jobs:
            job.trial.record({"status": "unfinished"})
        errors = train_stacked([job.config for job in jobs], [job.trial.run for job in jobs])
    except Exception as error:  # alone, a run either works or is named as the cause
        size = math.ceil(len(jobs) / 2) if is_out_of_memory(error) else 1
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        log.warning(
            "%d runs go on %d at a time, as their stack failed (%s).", len(jobs), size, cause
        )
    else:
        return [
            job.failure(failed) if failed else job.attempt(is_trained=True)
            for job, failed in zip(jobs, errors, strict=True)
        ]
    return attempt_together(jobs, size)  # here, the error no longer holds the stack's arrays
