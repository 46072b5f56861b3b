"""Who does a study's jobs: this process, several on this machine, or a Dask cluster."""

import contextlib
import dataclasses
import functools
import importlib.util
import logging
import queue
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from concurrent import futures
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple

import loky
from tqdm.auto import tqdm

from syntaxjax.config.pickling import pickle_components, unpickled_components
from syntaxjax.errors import UserError, require_positive
from syntaxjax.storage.records import read_records
from syntaxjax.studies.device_slots import DeviceSlot, slots_of_this_machine
from syntaxjax.studies.job import Failure, Job
from syntaxjax.training.logs import METRICS

log = logging.getLogger(__name__)

_POLL_SECONDS = 5
_one_job_at_a_time = threading.Lock()  # a Dask worker may have several threads


class _JobResult(NamedTuple):
    failure: Failure | None
    warnings: list[tuple[int, str]]  # the level and message of each


def chosen_workers(parallel: int, scheduler: Any) -> Callable[[Sequence[Job]], list[Failure]]:
    """A function that does jobs and returns their failures.

    What this machine cannot do is refused here, before a study has written anything.
    """
    require_positive(parallel=parallel)
    if scheduler is None and parallel == 1:
        return _run_in_this_process
    if scheduler is None:
        return functools.partial(_run_in_processes, slots_of_this_machine(parallel))
    if parallel > 1:
        raise UserError("With --scheduler, each worker does one run at a time. Drop --parallel.")
    if not importlib.util.find_spec("distributed"):
        raise UserError("--scheduler needs Dask. Install it: pip install 'dask[distributed]'")
    if not (isinstance(scheduler, str) or hasattr(scheduler, "get_executor")):
        raise UserError("scheduler must be an address or a Dask client, such as Client(cluster).")
    return functools.partial(_run_on_cluster, scheduler)


def _run_in_this_process(jobs: Sequence[Job]) -> list[Failure]:
    failures = []
    for number, job in enumerate(jobs, 1):
        log.info("Run %d of %d: %s.", number, len(jobs), job.trial)
        if failure := job.attempt():
            failures.append(failure)
    return failures


def _run_in_processes(slots: Sequence[DeviceSlot], jobs: Sequence[Job]) -> list[Failure]:
    """A process does one job after another, so it compiles what they share only once."""
    idle = queue.Queue[tuple[DeviceSlot, loky.ProcessPoolExecutor]]()
    for slot in slots:
        idle.put((slot, slot.start_process()))

    def run_in_idle_slot(job: Job, components: bytes) -> _JobResult:
        slot, process = idle.get()
        try:
            return process.submit(_run_on_worker, job, components).result()
        except loky.BrokenProcessPool:
            process = slot.start_process()  # the later jobs may well fit in memory
            raise
        finally:
            idle.put((slot, process))

    threads = futures.ThreadPoolExecutor(len(slots))
    try:
        with warnings.catch_warnings():
            # Compiled programs pile up in a process. loky replaces it between jobs, losing nothing.
            warnings.filterwarnings("ignore", "A worker .* memory leak", module="loky")
            return _run_all(threads, run_in_idle_slot, jobs)
    finally:
        threads.shutdown(cancel_futures=True)  # after Ctrl-C, this waits for the runs to save
        while not idle.empty():
            _, process = idle.get()
            process.shutdown()


def _run_on_cluster(scheduler: Any, jobs: Sequence[Job]) -> list[Failure]:
    """If a worker dies, Dask gives its job to another, which resumes from the last checkpoint."""
    is_address = isinstance(scheduler, str)
    with _connect(scheduler) if is_address else contextlib.nullcontext(scheduler) as client:
        if not client.nthreads():
            log.info("The scheduler has no workers yet. The runs wait for some.")
        executor = client.get_executor(pure=False)
        try:
            return _run_all(executor, _run_on_worker, jobs)
        finally:
            executor.shutdown(wait=False)  # after Ctrl-C, no further job starts


def _connect(address: str) -> Any:
    import distributed

    try:
        return distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UserError(
            f"No Dask scheduler answers at {address!r} ({error}). Start one with `dask scheduler`, "
            "and name the address that it prints."
        ) from None


def _run_on_worker(job: Job, components: bytes) -> _JobResult:
    """The warnings go back with the result, since nobody watches a worker's log."""
    package_log, collector = logging.getLogger("syntaxjax"), BufferingHandler(sys.maxsize)
    collector.setLevel(logging.WARNING)
    with _one_job_at_a_time, unpickled_components(components):
        if not job.trial.study.exists():  # it would train on its own disk, unseen by the study
            error = f"A worker cannot see {job.trial.study}. Use a shared folder, or a bucket."
            return _JobResult({"run": str(job.trial), "error": error}, [(logging.ERROR, error)])
        package_log.addHandler(collector)
        try:
            failure = job.attempt()
        finally:
            package_log.removeHandler(collector)
    logged = [(line.levelno, collector.format(line)) for line in collector.buffer]
    return _JobResult(failure, logged)


def _run_all(
    executor: futures.Executor, run: Callable[[Job, bytes], _JobResult], jobs: Sequence[Job]
) -> list[Failure]:
    """Shows one bar for all the jobs until they end, and returns the failures in their order."""
    components = pickle_components(jobs[0].components) if jobs else b""
    submitted = {}
    for job in jobs:
        # A copy of the request leaves behind the pairs that it has read.
        light_job = dataclasses.replace(job, request=dataclasses.replace(job.request))
        submitted[executor.submit(run, light_job, components)] = job
    pending = set(submitted)
    ended: dict[futures.Future[_JobResult], Failure | None] = {}
    with tqdm(
        desc="Study",
        total=len(jobs),
        bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}",
        mininterval=1 if sys.stderr.isatty() else 60,  # a log file keeps every redraw
        miniters=0,
    ) as bar:
        while pending:
            done, pending = futures.wait(pending, _POLL_SECONDS, futures.FIRST_COMPLETED)
            with tqdm.external_write_mode(sys.stderr):
                for future in done:
                    ended[future] = _log_result(future, submitted[future])
            trained = sum(_fraction_trained(submitted[future]) for future in pending)
            bar.set_postfix_str(f"{len(ended)} of {len(jobs)} runs have ended", refresh=False)
            bar.update(min(len(ended) + trained, len(jobs)) - bar.n)
    return [failure for future in submitted if (failure := ended[future])]


def _log_result(future: futures.Future[_JobResult], job: Job) -> Failure | None:
    try:
        result = future.result()
    except Exception as error:  # the worker died, or could not start on the job
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        return job.failure(UserError(f"Its worker ended, as it does without memory ({cause})"))
    for level, message in result.warnings:
        log.log(level, "%s", message)
    if not result.failure:
        log.info("Finished %s.", job.trial)
    return result.failure


def _fraction_trained(job: Job) -> float:
    """Read from the run's log, which shows how far its worker has got on any machine."""
    try:
        last = [line for line in read_records(job.trial.run / METRICS) if "loss" in line][-1]
    except (OSError, UserError, IndexError):  # it has not started
        return 0
    train = job.config.train
    budgets = {"words_seen": train.words, "epochs": train.epochs}
    budgets = {key: budget for key, budget in budgets.items() if budget} or {"step": train.steps}
    return min(1, max(last.get(key, 0) / budget for key, budget in budgets.items()))
