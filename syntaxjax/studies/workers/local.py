"""A study's runs in several processes of this machine."""

import queue
import warnings
from collections.abc import Sequence
from concurrent import futures

import loky

from syntaxjax.studies.job import Failure, Job
from syntaxjax.studies.workers.errands import Outcome, do_errand, errands_of, follow
from syntaxjax.studies.workers.shares import Share


def on_this_machine(shares: Sequence[Share], jobs: Sequence[Job]) -> list[Failure]:
    """A process does one run after another, so it compiles what they share only once."""
    free = queue.Queue[tuple[Share, loky.ProcessPoolExecutor]]()
    for share in shares:
        free.put((share, share.start_process()))

    def on_a_free_share(job: Job, code: bytes) -> Outcome:
        share, process = free.get()
        try:
            return process.submit(do_errand, job, code).result()
        except loky.BrokenProcessPool:
            process = share.start_process()  # the later runs may well fit
            raise
        finally:
            free.put((share, process))

    threads = futures.ThreadPoolExecutor(len(shares))
    try:
        errands = zip(errands_of(jobs), jobs, strict=True)
        with warnings.catch_warnings():
            # Compiled programs pile up in a process. loky replaces it between runs, losing nothing.
            warnings.filterwarnings("ignore", "A worker .* memory leak", module="loky")
            return follow({threads.submit(on_a_free_share, *each): job for each, job in errands})
    finally:
        threads.shutdown(cancel_futures=True)  # after Ctrl-C, this waits for the runs to save
        while not free.empty():
            free.get()[1].shutdown()
