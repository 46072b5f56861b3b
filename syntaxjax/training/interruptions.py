"""When a run must save outside its schedule: on a signal to stop, and by the clock."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax

from syntaxjax.training import hosts
from syntaxjax.training.mesh import Mesh


@contextlib.contextmanager
def stop_requests(mesh: Mesh) -> Iterator[Callable[[], bool]]:
    """Gives a function to call once a step: whether SIGTERM or Ctrl-C has reached any process.

    A second Ctrl-C acts as it usually does. A second SIGTERM does not, since a scheduler and a
    wrapper script may each send one.
    """
    requested = threading.Event()
    on_main = threading.current_thread() is threading.main_thread()
    usual = {
        number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if on_main
    }

    def request(*_: object) -> None:
        requested.set()
        signal.signal(signal.SIGINT, usual[signal.SIGINT])

    for number in usual:
        signal.signal(number, request)
    try:
        yield _on_any_host(mesh, requested.is_set)
    except Exception:
        if requested.is_set() and jax.process_count() == 1:  # the signal may have caused it
            raise KeyboardInterrupt from None
        raise
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)


def timer(mesh: Mesh, minutes: float) -> Callable[[], bool]:
    """Gives a function to call once a step. Every `minutes` it is true once, on all hosts alike."""
    last = time.monotonic()

    def is_due() -> bool:
        nonlocal last
        if not (minutes and hosts.is_primary()) or time.monotonic() - last < 60 * minutes:
            return False
        last = time.monotonic()
        return True

    return _on_any_host(mesh, is_due)


def _on_any_host(mesh: Mesh, is_true_here: Callable[[], bool]) -> Callable[[], bool]:
    """Several hosts get the answer of the step before, so that the devices always have work."""
    answer: Any = False

    def was_true_anywhere() -> bool:
        nonlocal answer
        earlier, answer = answer, mesh.on_any_host(is_true_here())
        return bool(earlier)

    return is_true_here if jax.process_count() == 1 else was_true_anywhere
