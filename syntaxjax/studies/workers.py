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
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple, TypeVar

import jax
import loky
from tqdm.auto import tqdm

from syntaxjax.config.catalogue import References
from syntaxjax.config.pickling import pickle_components, unpickled_components
from syntaxjax.config.user_code import explained
from syntaxjax.errors import UserError, require_positive
from syntaxjax.storage.study_folder import Trial, read_study
from syntaxjax.studies.device_slots import DeviceSlot, require_free_chips, slots_of_this_machine
from syntaxjax.studies.job import Failure, Job, has_finished
from syntaxjax.studies.parents import unfinished_parent, waves
from syntaxjax.studies.stacks import alike_jobs, attempt_together, divide, usual_size

log = logging.getLogger(__name__)

_POLL_SECONDS = 5
_one_job_at_a_time = threading.Lock()  # a Dask worker may have several threads

Answer = TypeVar("Answer")


class Workers:
    """This process alone."""

    def count(self) -> int:
        return 1

    def platform(self) -> str:
        return self.ask((), jax.default_backend)

    def ask(self, components: References, question: Callable[[], Answer]) -> Answer:
        """For whatever starts JAX. A TPU's chip belongs to the first process that does."""
        return question()

    def do(self, jobs: Sequence[Job], stack: int | None) -> list[Failure]:
        """Returns the failures, in the order of the jobs."""
        outcomes: dict[Trial, Failure | None] = {}
        for wave in waves(jobs):
            trials = read_study(wave[0].trial.study).trials
            for job in wave:
                if error := unfinished_parent(job, trials):
                    outcomes[job.trial] = job.failure(error)
            if ready := [job for job in wave if job.trial not in outcomes]:
                outcomes |= self._do_wave(ready, stack)
        return [failure for job in jobs if (failure := outcomes[job.trial])]

    def _do_wave(self, jobs: Sequence[Job], stack: int | None) -> dict[Trial, Failure | None]:
        groups = alike_jobs(jobs)
        is_stackable = any(len(group) > 1 for group in groups)
        # A CPU's cores are as busy with one run as with a stack.
        if not is_stackable or stack == 1 or (stack is None and self.platform() == "cpu"):
            parts: Sequence[Sequence[Job]] = [[job] for job in jobs]
        else:
            parts = divide(groups, stack, self.count(), self._part_size)
        trials = [job.trial for part in parts for job in part]
        return dict(zip(trials, self._attempt(parts, stack), strict=True))

    def _part_size(self, jobs: Sequence[Job]) -> int:
        return len(jobs)

    def _attempt(self, parts: Sequence[Sequence[Job]], stack: int | None) -> list[Failure | None]:
        outcomes: list[Failure | None] = []
        for part in parts:
            first, last, total = len(outcomes) + 1, len(outcomes) + len(part), sum(map(len, parts))
            numbers = f"Run {first}" if first == last else f"Runs {first} to {last}"
            log.info("%s of %d: %s.", numbers, total, "; ".join(str(job.trial) for job in part))
            outcomes += attempt_together(part, stack)
        return outcomes


class _OtherProcesses(Workers):
    """Each does one part after another, so it compiles what they share only once."""

    def submit(self, function: Callable[..., Answer], *arguments: Any) -> futures.Future[Answer]:
        raise NotImplementedError

    def ask(self, components: References, question: Callable[[], Answer]) -> Answer:
        return self.submit(_answer_on_worker, question, pickle_components(components)).result()

    def _part_size(self, jobs: Sequence[Job]) -> int:
        """One stack, so that no run waits at a busy worker while another worker is free."""
        question = functools.partial(usual_size, jobs[0].config, len(jobs))
        try:
            return self.ask(jobs[0].components, question) if len(jobs) > 1 else 1
        except Exception:  # the worker died; alone, the run will fail of it and say why
            return 1

    def _attempt(self, parts: Sequence[Sequence[Job]], stack: int | None) -> list[Failure | None]:
        components = pickle_components(parts[0][0].components) if parts else b""
        submitted = {}
        for part in parts:
            # A copy of the request leaves behind the pairs that it has read.
            light = [dataclasses.replace(j, request=dataclasses.replace(j.request)) for j in part]
            submitted[self.submit(_run_on_worker, light, stack, components)] = part
        return _wait_for(submitted)


class _LocalProcesses(_OtherProcesses):
    def __init__(self, platform: str, slots: Sequence[DeviceSlot]) -> None:
        self._platform, self._slots = platform, slots
        self._threads = futures.ThreadPoolExecutor(len(slots))
        self._idle = queue.LifoQueue[tuple[DeviceSlot, loky.ProcessPoolExecutor]]()

    @contextlib.contextmanager
    def started(self) -> Iterator[Workers]:
        for slot in self._slots:
            self._idle.put((slot, slot.start_process()))
        try:
            with warnings.catch_warnings():
                # Compiled programs pile up in a process. loky replaces it between two jobs.
                warnings.filterwarnings("ignore", "A worker .* memory leak", module="loky")
                yield self
        finally:
            self._threads.shutdown(cancel_futures=True)  # after Ctrl-C, the runs save meanwhile
            while not self._idle.empty():
                _, process = self._idle.get()
                process.shutdown()

    def count(self) -> int:
        return len(self._slots)

    def platform(self) -> str:
        return self._platform

    def submit(self, function: Callable[..., Answer], *arguments: Any) -> futures.Future[Answer]:
        require_free_chips(self._platform)

        def run_in_idle_slot() -> Answer:
            slot, process = self._idle.get()
            try:
                return process.submit(function, *arguments).result()
            except loky.BrokenProcessPool:
                process = slot.start_process()  # the later jobs may well fit in memory
                raise
            finally:
                self._idle.put((slot, process))

        return self._threads.submit(run_in_idle_slot)


class _Cluster(_OtherProcesses):
    """If a worker dies, Dask gives its jobs to another, which resumes from the last checkpoints."""

    def __init__(self, client: Any) -> None:
        self._client, self.executor = client, client.get_executor(pure=False)

    def count(self) -> int:
        """A cluster such as dask-jobqueue's also knows the workers that are still in a queue."""
        planned = getattr(self._client.cluster, "plan", ())
        return max(1, len(planned), len(self._client.nthreads()))

    def submit(self, function: Callable[..., Answer], *arguments: Any) -> futures.Future[Answer]:
        return self.executor.submit(function, *arguments)


def chosen_workers(parallel: int, scheduler: Any) -> contextlib.AbstractContextManager[Workers]:
    """What this machine cannot do is refused here, before a study has written anything."""
    require_positive(parallel=parallel)
    if scheduler is None and parallel == 1:
        return contextlib.nullcontext(Workers())
    if scheduler is None:
        return _LocalProcesses(*slots_of_this_machine(parallel)).started()
    if parallel > 1:
        raise UserError("With --scheduler, each worker does one job at a time. Drop --parallel.")
    if not importlib.util.find_spec("distributed"):
        raise UserError("--scheduler needs Dask. Install it: pip install 'dask[distributed]'")
    if not (isinstance(scheduler, str) or hasattr(scheduler, "get_executor")):
        raise UserError("scheduler must be an address or a Dask client, such as Client(cluster).")
    return _cluster(scheduler)


@contextlib.contextmanager
def _cluster(scheduler: Any) -> Iterator[Workers]:
    is_address = isinstance(scheduler, str)
    with _connect(scheduler) if is_address else contextlib.nullcontext(scheduler) as client:
        if not client.nthreads():
            log.info("The scheduler has no workers yet. The runs wait for some.")
        cluster = _Cluster(client)
        try:
            yield cluster
        finally:
            cluster.executor.shutdown(wait=False)  # after Ctrl-C, no further job starts


def _connect(address: str) -> Any:
    import distributed

    try:
        return distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UserError(
            f"No Dask scheduler answers at {address!r} ({error}). Start one with `dask scheduler`, "
            "and name the address that it prints."
        ) from None


def _answer_on_worker(question: Callable[[], Answer], components: bytes) -> Answer:
    with _one_job_at_a_time, unpickled_components(components), explained():
        return question()


class _PartResult(NamedTuple):
    outcomes: list[Failure | None]
    warnings: list[tuple[int, str]]  # the level and message of each


def _run_on_worker(jobs: Sequence[Job], stack: int | None, components: bytes) -> _PartResult:
    """The warnings go back with the result, since nobody watches a worker's log."""
    package_log, collector = logging.getLogger("syntaxjax"), BufferingHandler(sys.maxsize)
    collector.setLevel(logging.WARNING)
    with _one_job_at_a_time, unpickled_components(components):
        if not (folder := jobs[0].trial.study).exists():  # it would train unseen, on its own disk
            error = f"A worker cannot see {folder}. Use a shared folder, or a bucket."
            outcomes: list[Failure | None] = [{"run": str(j.trial), "error": error} for j in jobs]
            return _PartResult(outcomes, [(logging.ERROR, error)])
        package_log.addHandler(collector)
        try:
            outcomes = attempt_together(jobs, stack)
        finally:
            package_log.removeHandler(collector)
    logged = [(line.levelno, collector.format(line)) for line in collector.buffer]
    return _PartResult(outcomes, logged)


def _wait_for(parts: Mapping[futures.Future[_PartResult], Sequence[Job]]) -> list[Failure | None]:
    """Shows one bar for all the jobs until they end, and returns their outcomes in order."""
    pending, total = set(parts), sum(map(len, parts.values()))
    outcomes: dict[futures.Future[_PartResult], list[Failure | None]] = {}
    with tqdm(
        desc="Study",
        total=total,
        bar_format="{l_bar}{bar}| {elapsed}<{remaining}{postfix}",
        mininterval=1 if sys.stderr.isatty() else 60,  # a log file keeps every redraw
        miniters=0,
    ) as bar:
        while pending:
            done, pending = futures.wait(pending, _POLL_SECONDS, futures.FIRST_COMPLETED)
            with tqdm.external_write_mode(sys.stderr):
                for future in done:
                    outcomes[future] = _log_result(future, parts[future])
            ended = sum(map(len, outcomes.values()))
            trained = sum(job.fraction_trained() for future in pending for job in parts[future])
            bar.set_postfix_str(f"{ended} of {total} runs have ended", refresh=False)
            bar.update(min(ended + trained, total) - bar.n)
    return [outcome for future in parts for outcome in outcomes[future]]


def _log_result(future: futures.Future[_PartResult], jobs: Sequence[Job]) -> list[Failure | None]:
    try:
        result = future.result()
    except Exception as error:  # the worker died, or could not start on the jobs
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        ended = UserError(f"Its worker ended, as it does without memory ({cause})")
        # A job that had finished before would have been in a part of its own.
        done = [len(jobs) > 1 and has_finished(job.trial) for job in jobs]
        return [None if ok else job.failure(ended) for job, ok in zip(jobs, done, strict=True)]
    for level, message in result.warnings:
        log.log(level, "%s", message)
    for job, failure in zip(jobs, result.outcomes, strict=True):
        if not failure:
            log.info("Finished %s.", job.trial)
    return result.outcomes
