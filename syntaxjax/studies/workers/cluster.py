"""A study's runs on the workers of a Dask cluster."""

import contextlib
import importlib.util
import logging
from collections.abc import Sequence
from typing import Any

from syntaxjax.errors import UserError
from syntaxjax.studies.job import Failure, Job
from syntaxjax.studies.workers.errands import do_errand, errands_of, follow

log = logging.getLogger(__name__)


def require_dask(scheduler: Any) -> None:
    if not importlib.util.find_spec("distributed"):
        raise UserError("--scheduler needs Dask. Install it: pip install 'dask[distributed]'")
    if not (isinstance(scheduler, str) or hasattr(scheduler, "get_executor")):
        raise UserError("scheduler must be an address or a Dask client, such as Client(cluster).")


def on_cluster(scheduler: Any, jobs: Sequence[Job]) -> list[Failure]:
    """If a worker dies, Dask gives its run to another, which resumes from the last checkpoint."""
    with contextlib.ExitStack() as stack:
        client = (
            stack.enter_context(_connect(scheduler)) if isinstance(scheduler, str) else scheduler
        )
        if not client.nthreads():
            log.info("The scheduler has no workers yet. The runs wait for some.")
        executor = client.get_executor(pure=False)
        stack.callback(executor.shutdown, wait=False)  # after Ctrl-C, no further run starts
        errands = zip(errands_of(jobs), jobs, strict=True)
        return follow({executor.submit(do_errand, *errand): job for errand, job in errands})


def _connect(address: str) -> Any:
    import distributed

    try:
        return distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UserError(
            f"No Dask scheduler answers at {address!r} ({error}). Start one with `dask scheduler`, "
            "and name the address that it prints."
        ) from None
