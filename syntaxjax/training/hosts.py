"""Several processes that train one model. With one process, all of this does nothing."""

import contextlib
import signal
import uuid
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils

from syntaxjax.errors import UserError
from syntaxjax.storage.records import digest_of

_MESSAGE_BYTES = 2048
_LOOPBACK = ("localhost:", "127.")


def join(
    coordinator: str | None = None, processes: int | None = None, process_id: int | None = None
) -> None:
    """Joins the processes named, without looking for a cluster."""
    if coordinator is None or processes is None or process_id is None:
        raise UserError("Give --coordinator, --processes and --process_id, or --detect_cluster.")
    if not coordinator.rpartition(":")[2].isdecimal():
        raise UserError(f"--coordinator must be HOST:PORT, not {coordinator}.")
    if not 0 <= process_id < processes:
        raise UserError(f"--process_id counts from 0, so it must be below {processes}.")
    jax.distributed.initialize(
        coordinator,
        processes,
        process_id,
        cluster_detection_method="deactivate",
        # JAX would listen on every interface.
        coordinator_bind_address=coordinator if coordinator.startswith(_LOOPBACK) else None,
    )
    _restore_sigterm()


def join_detected() -> None:
    """Asks Slurm, Open MPI, Kubernetes or a TPU VM's metadata server who the others are."""
    try:
        jax.distributed.initialize()
    except ValueError as error:
        raise UserError(
            f"No cluster was detected ({error}) Give --coordinator, --processes and --process_id."
        ) from None
    _restore_sigterm()


def _restore_sigterm() -> None:
    """JAX's runtime takes it and does not exit, so one sent before the first step would be lost."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def is_primary() -> bool:
    """Whether this is the process that writes the run's record and log."""
    return jax.process_index() == 0


def exchange(text: str) -> list[str]:
    """Each process's text. All of them must call this."""
    if jax.process_count() == 1:
        return [text]
    padded = np.frombuffer(text.encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0"), np.uint8)
    gathered = multihost_utils.process_allgather(padded)
    return [row.tobytes().rstrip(b"\0").decode(errors="ignore") for row in gathered]


def require_same(name: str, value: object) -> None:
    """Each host makes its own rows and compiles its own update, so a difference would pass."""
    if jax.process_count() > 1 and len(set(exchange(digest_of(value)))) > 1:
        raise UserError(f"The hosts differ in their {name}. Start the same command on each.")


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Ends on all processes at once. A mistake on one is raised on all, so none is left waiting."""
    if jax.process_count() == 1:
        yield
        return
    failure = ""
    try:
        yield
    except (UserError, OSError) as error:
        failure = str(error)
    for process, message in enumerate(exchange(failure)):
        if message:
            raise UserError(f"Process {process}: {message}")


def require_shared(folder: Path) -> None:
    """On separate disks, each host would save only its own part of a checkpoint."""
    if jax.process_count() == 1:
        return
    witness = folder / f".{exchange(uuid.uuid4().hex)[0]}.partial"
    with together():
        if is_primary():
            witness.write_text("")
    try:
        with together():
            if not witness.exists():
                raise UserError(
                    f"{folder} is not the folder that process 0 sees. All hosts need one "
                    "--workdir, in a bucket or on a shared file system."
                )
    finally:
        if is_primary():
            witness.unlink()
