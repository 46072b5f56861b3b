"""The processes that share the work of `prepare`."""

import gc
import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import joblib

Job = TypeVar("Job")
Result = TypeVar("Result")


def worker_count(asked: int | None, work: int, least_per_worker: int) -> int:
    """By default one for each core, if there is enough work."""
    return asked or min(joblib.cpu_count(), 1 + max(0, work) // least_per_worker)


def in_workers(
    function: Callable[[Job], Result], jobs: Iterable[Job], workers: int
) -> Iterator[Result]:
    """The results in the order of the jobs, only a few of which are read ahead."""
    with joblib.parallel_config("loky", inner_max_num_threads=1):
        parallel = joblib.Parallel(workers, return_as="generator", batch_size=1)
    run = _without_collections if workers == 1 else _on_one_core
    return parallel(joblib.delayed(run)(function, job) for job in jobs)


def _on_one_core(function: Callable[[Job], Result], job: Job) -> Result:
    """The tokenizer's own threads would only compete with the other workers."""
    if multiprocessing.parent_process():  # joblib may fall back on the user's own process
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
    return _without_collections(function, job)


def _without_collections(function: Callable[[Job], Result], job: Job) -> Result:
    """A job makes an object for each word, which Python's collector would scan again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return function(job)
    finally:
        if was_enabled:
            gc.enable()
