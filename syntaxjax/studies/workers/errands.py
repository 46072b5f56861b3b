"""Sending runs to other processes, and following them from here."""

import contextlib
import dataclasses
import logging
import queue
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent import futures
from logging.handlers import QueueHandler
from typing import NamedTuple

from tqdm.auto import tqdm

from syntaxjax.config import pickling
from syntaxjax.errors import UserError
from syntaxjax.storage.records import read_records
from syntaxjax.studies.job import Failure, Job
from syntaxjax.training.metrics_log import METRICS

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOOKS = 5
_one_at_a_time = threading.Lock()  # a Dask worker may have several threads


class Outcome(NamedTuple):
    failure: Failure | None
    warnings: list[tuple[int, str]]  # each with its level


def errands_of(jobs: Sequence[Job]) -> list[tuple[Job, bytes]]:
    """The arguments of `do_errand` for each."""
    code = pickling.pack(jobs[0].components) if jobs else b""
    # A copy of the request leaves behind the pairs that it has read.
    return [(dataclasses.replace(j, request=dataclasses.replace(j.request)), code) for j in jobs]


def do_errand(job: Job, code: bytes) -> Outcome:
    """What a worker runs."""
    with _one_at_a_time, pickling.unpacked(code), _collected_warnings() as records:
        if job.trial.study.exists():
            failure = job.attempt()
        else:  # it would train on its own disk, and the study would never see the run
            error = f"A worker cannot see {job.trial.study}. Use a shared folder, or a bucket."
            failure = {"run": str(job.trial), "error": error}
            log.error("%s", error)
    said = [records.get() for _ in range(records.qsize())]
    return Outcome(failure, [(record.levelno, record.getMessage()) for record in said])


@contextlib.contextmanager
def _collected_warnings() -> Iterator[queue.Queue[logging.LogRecord]]:
    records = queue.Queue[logging.LogRecord]()
    package, handler = logging.getLogger("syntaxjax"), QueueHandler(records)
    handler.setLevel(logging.WARNING)
    package.addHandler(handler)
    try:
        yield records
    finally:
        package.removeHandler(handler)


def follow(errands: Mapping[futures.Future[Outcome], Job]) -> list[Failure]:
    """Shows one bar for all the runs until they end, and returns the failures in their order."""
    waiting, failed = set(errands), dict[futures.Future[Outcome], Failure | None]()
    bar = tqdm(
        desc="Study",
        total=len(errands),
        bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}",
        mininterval=1 if sys.stderr.isatty() else 60,  # a log file keeps every redraw
        miniters=0,
    )
    with bar:
        while waiting:
            ended, waiting = futures.wait(waiting, _SECONDS_BETWEEN_LOOKS, futures.FIRST_COMPLETED)
            with tqdm.external_write_mode(sys.stderr):
                failed |= {future: _ending(future, errands[future]) for future in ended}
            trained = sum(_share_trained(errands[future]) for future in waiting)
            bar.set_postfix_str(f"{len(failed)} of {len(errands)} runs have ended", refresh=False)
            bar.update(min(len(failed) + trained, len(errands)) - bar.n)
    return [failure for future in errands if (failure := failed[future])]


def _ending(future: futures.Future[Outcome], job: Job) -> Failure | None:
    try:
        failure, warnings = future.result()
    except Exception as error:  # the worker died, or could not start on it
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        return job.failure(UserError(f"Its worker ended, as it does without memory ({cause})"))
    for level, message in warnings:
        log.log(level, "%s", message)
    if not failure:
        log.info("Finished %s.", job.trial)
    return failure


def _share_trained(job: Job) -> float:
    """By the run's own log, which is as far as its worker has got on any machine."""
    try:
        last = [line for line in read_records(job.trial.run / METRICS) if "loss" in line][-1]
    except (OSError, UserError, IndexError):  # it has not started
        return 0
    train = job.config.train
    budgets = {"words_seen": train.words, "epochs": train.epochs}
    budgets = {key: most for key, most in budgets.items() if most} or {"step": train.steps}
    return min(1, max(last.get(key, 0) / most for key, most in budgets.items()))
