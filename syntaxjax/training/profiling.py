"""A profiler's trace of some of a run's steps."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from syntaxjax.storage.paths import staged

log = logging.getLogger(__name__)


@contextlib.contextmanager
def profile_window(run: Path, window: tuple[int, ...]) -> Iterator[Callable[[int, Any], None]]:
    """Gives a function to call before each dispatch, with the finished steps and the state.

    The updates after step `window[0]`, up to step `window[1]`, are traced into RUN/profile.
    """
    with contextlib.ExitStack() as trace:

        def profile_from(step: int, pending: Any) -> None:
            if step not in window:
                return
            jax.block_until_ready(pending)
            if step == window[0]:
                trace.callback(log.info, "The profile is in %s.", run / "profile")
                trace.enter_context(
                    jax.profiler.trace(trace.enter_context(staged(run / "profile")))
                )
            else:
                trace.close()

        yield profile_from
