"""Requests to save and stop: SIGTERM, as at a pre-emption, and Ctrl-C."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax

from syntaxjax.training.mesh import Mesh


@contextlib.contextmanager
def stop_requests(mesh: Mesh) -> Iterator[Callable[[], bool]]:
    """Gives a question to ask once a step, which all processes answer alike.

    A second Ctrl-C acts as it usually does. A second SIGTERM does not, since a scheduler and a
    wrapper script may each send one.
    """
    requested = threading.Event()
    on_main = threading.current_thread() is threading.main_thread()
    usual = {
        number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM) if on_main
    }
    answer: Any = False

    def request(*_: object) -> None:
        requested.set()
        signal.signal(signal.SIGINT, usual[signal.SIGINT])

    def is_requested_anywhere() -> bool:
        """As of the step before, so that the devices always have work queued."""
        nonlocal answer
        earlier, answer = answer, mesh.on_any_host(requested.is_set())
        return bool(earlier)

    for number in usual:
        signal.signal(number, request)
    try:
        yield requested.is_set if jax.process_count() == 1 else is_requested_anywhere
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
