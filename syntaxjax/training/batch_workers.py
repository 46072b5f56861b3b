"""Processes that make a stack's batches. One thread cannot keep up with an accelerator on many."""

import contextlib
import logging
import multiprocessing
import os
import pickle
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import loky

from syntaxjax.config.pickling import pickle_with_user_code
from syntaxjax.errors import UserError
from syntaxjax.models.batch import HostBatch
from syntaxjax.training.data import Pipeline, batches_of_call

log = logging.getLogger(__name__)

#: A call's steps -> `batches_of_call` of each pipeline.
BatchMaker = Callable[[range], list[HostBatch]]

_MOST_WORKERS = 16
_CORES_FOR_THE_LOOP = 2
_ENVIRONMENT = {
    "JAX_PLATFORMS": "cpu",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e15",  # loky would take the mapped dataset for a leak
}

_pipelines_of_this_worker: list[Pipeline] = []


def usual_workers(platform: str) -> int:
    """None on a CPU, whose cores are busy training. A Dask worker may not start processes."""
    if platform == "cpu" or multiprocessing.current_process().daemon:
        return 0
    spare = min(loky.cpu_count() - _CORES_FOR_THE_LOOP, _MOST_WORKERS)
    return spare if spare > 1 else 0


@contextlib.contextmanager
def batch_maker(pipelines: Sequence[Pipeline], updates: int, workers: int) -> Iterator[BatchMaker]:
    """For calls of `updates` steps. Each worker has some of the pipelines; 0 starts none."""
    workers = min(workers, len(pipelines))
    try:
        shares = [pickle_with_user_code(pipelines[n::workers]) for n in range(workers)]
    except UserError as error:
        log.info("One thread makes all the batches. %s", error)
        shares = []
    if not shares:
        yield lambda steps: [batches_of_call(pipeline, steps, updates) for pipeline in pipelines]
        return

    with contextlib.ExitStack() as held:
        processes = [held.enter_context(_start(share)) for share in shares]

        def make(steps: range) -> list[HostBatch]:
            started = [process.submit(_batches, steps, updates) for process in processes]
            made = [future.result() for future in started]
            return [made[n % workers][n // workers] for n in range(len(pipelines))]

        yield make


def _start(pipelines: bytes) -> loky.ProcessPoolExecutor:
    process = loky.ProcessPoolExecutor(
        1, initializer=_set_up_worker, initargs=(pipelines, os.getpid()), env=_ENVIRONMENT
    )
    process.submit(int)  # so that it starts now, while the step compiles
    return process


def _set_up_worker(pipelines: bytes, parent: int) -> None:
    # A scheduler signals every process, and the loop needs batches until it has saved.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    _pipelines_of_this_worker[:] = pickle.loads(pipelines)


def _batches(steps: range, updates: int) -> list[HostBatch]:
    return [batches_of_call(pipeline, steps, updates) for pipeline in _pipelines_of_this_worker]
