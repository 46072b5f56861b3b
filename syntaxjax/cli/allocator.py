"""Keeping freed memory, so that a CPU's updates do not fault their pages in again and again."""

import ctypes
import importlib.util
import os
import platform

_TRIM_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -4, -8  # glibc's numbers for `mallopt`


def keep_freed_memory() -> None:
    """XLA allocates an update's temporary arrays as one block, which glibc maps anew each time.

    Only the main arena can hold so large a block, so this must run before any thread starts. One
    arena would slow an accelerator's many compiling threads, for no gain.
    """
    has_plugin = any(map(importlib.util.find_spec, ("libtpu", "jax_plugins")))
    on_cpu = os.environ.get("JAX_PLATFORMS") == "cpu" or not has_plugin
    if on_cpu and platform.libc_ver()[0] == "glibc":
        for option, value in ((_ARENA_MAX, 1), (_MMAP_MAX, 0), (_TRIM_THRESHOLD, -1)):
            ctypes.CDLL(None).mallopt(option, value)
