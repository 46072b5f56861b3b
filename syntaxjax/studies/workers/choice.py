"""From a study's arguments to the function that does its runs."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

from syntaxjax.errors import UserError, require_positive
from syntaxjax.studies.job import Failure, Job
from syntaxjax.studies.workers.cluster import on_cluster, require_dask
from syntaxjax.studies.workers.local import on_this_machine
from syntaxjax.studies.workers.shares import shares_of_this_machine

log = logging.getLogger(__name__)


def chosen_workers(parallel: int, scheduler: Any) -> Callable[[Sequence[Job]], list[Failure]]:
    """Refuses what this machine cannot do, before a study has written anything."""
    require_positive(parallel=parallel)
    if scheduler is not None:
        if parallel > 1:
            raise UserError(
                "With --scheduler, each worker does one run at a time. Drop --parallel."
            )
        require_dask(scheduler)
        return functools.partial(on_cluster, scheduler)
    if parallel > 1:
        return functools.partial(on_this_machine, shares_of_this_machine(parallel))
    return one_by_one


def one_by_one(jobs: Sequence[Job]) -> list[Failure]:
    failed = []
    for number, job in enumerate(jobs, 1):
        log.info("Run %d of %d: %s.", number, len(jobs), job.trial)
        failed.append(job.attempt())
    return list(filter(None, failed))
