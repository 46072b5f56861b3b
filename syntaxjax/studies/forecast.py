"""Telling the user how many runs a study has, and how long they will take."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence

from tqdm.auto import tqdm

from syntaxjax.studies.job import Job, has_finished

log = logging.getLogger(__name__)

_POLL_SECONDS, _FIRST_SECONDS, _LATER_SECONDS = 1, 5, 60


@contextlib.contextmanager
def forecast(jobs: Sequence[Job], subject: str) -> Iterator[None]:
    """Counts the runs at once. While they train, a thread reads their logs and gives the time."""
    runs = list({job.trial.run: job for job in reversed(jobs)}.values())
    left = [job for job in runs if not has_finished(job.trial)]
    searched = sum(bool(job.scoring) for job in runs)
    parts = f": {searched} for the search, and {len(runs) - searched} to report" if searched else ""
    ended = f" {len(runs) - len(left)} finished earlier." if len(left) < len(runs) else ""
    log.info("%s has %s%s.%s", subject, _counted(len(runs), "run"), parts, ended)
    if not left:
        yield
        return
    sizes = [
        job.config.train.words or job.config.train.epochs or job.config.train.steps for job in left
    ]

    def share_done() -> float:
        done = sum(size * job.fraction_trained() for size, job in zip(sizes, left, strict=True))
        return done / sum(sizes)

    has_ended = threading.Event()

    def watch() -> None:
        for seconds in estimates(share_done, has_ended.wait):
            with tqdm.external_write_mode(sys.stderr):
                log.info(
                    "At the speed so far, the runs will take about %s more.", in_words(seconds)
                )

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        has_ended.set()
        watcher.join()


def estimates(
    share_done: Callable[[], float],
    ends_within: Callable[[float], bool],
    clock: Callable[[], float] = time.monotonic,
) -> Iterator[float]:
    """The seconds that are left: soon after the first progress, and then ever more seldom.

    The clock starts at that progress, so the first compilation does not count. Later estimates
    include the time spent on measuring. `ends_within` waits, and says whether the work has ended.
    """
    before = share_done()
    while (at_start := share_done()) == before:
        if ends_within(_POLL_SECONDS):
            return
    start, pause = clock(), float(_FIRST_SECONDS)
    while not ends_within(pause):
        done, elapsed = share_done(), clock() - start
        if at_start < done < 1:
            yield (1 - done) * elapsed / (done - at_start)
            pause = max(_LATER_SECONDS, 2 * elapsed)


def in_words(seconds: float) -> str:
    for unit, size in (("day", 86_400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.{1 if seconds < 10 * size else 0}f} {unit}s"
    return _counted(max(1, round(seconds)), "second")


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
