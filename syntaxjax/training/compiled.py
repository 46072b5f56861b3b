"""Keeping compiled programs, in memory and on disk, for other seeds, arms and commands."""

import functools
import gc
import hashlib
import logging
import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from syntaxjax.storage.paths import cache_folder

log = logging.getLogger(__name__)

_MOST_BYTES = 2**30  # past this, the programs that were used longest ago are removed
_LEAST_SECONDS = 0.1  # a program that compiles faster is not worth a file
_MOST_MAPPINGS = 25_000  # Linux allows a process 65,530, and XLA crashes it past that
_MOST_IN_MEMORY = 16

_in_memory: dict[Hashable, jax.stages.Compiled] = {}  # the one that was used last is last


def keep_compilations() -> None:
    """Turns on JAX's persistent cache, unless the user has set it up or turned it off.

    Several hosts need a folder that they share, since process 0 alone writes it.
    """
    settings = jax.config.values
    is_set = settings["jax_compilation_cache_dir"] is not None
    if is_set or not settings["jax_enable_compilation_cache"] or jax.distributed.is_initialized():
        return
    folder = cache_folder("compiled")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:  # a cluster's home folder may be read-only
        log.info("Compiled programs are not kept: %s", error)
        return
    compilation_cache.reset_cache()
    compilation_cache.set_cache_dir(str(folder))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", _LEAST_SECONDS)
    if settings["jax_compilation_cache_max_size"] < 0:
        jax.config.update("jax_compilation_cache_max_size", _MOST_BYTES)


def program_id(lowered: jax.stages.Lowered) -> Hashable:
    """Equal for programs that compute the same function of the same inputs.

    They must be jitted with `keep_unused`. Otherwise the text does not say which inputs it reads.
    """
    text = lowered.as_text()
    if re.search(r"custom_call @\w*callback|stablehlo\.send", text):
        return object()  # it calls Python, and the text does not say which function
    return hashlib.sha256(text.encode()).digest(), lowered.in_tree, lowered.out_tree


def compile_once(traced: jax.stages.Traced, mesh: jax.sharding.Mesh) -> jax.stages.Compiled:
    """JAX would load it from the disk for every run, since each traces functions of its own."""
    lowered = traced.lower()
    key = program_id(lowered), mesh
    _in_memory[key] = compiled = _in_memory.pop(key, None) or lowered.compile()
    if len(_in_memory) > _MOST_IN_MEMORY:
        del _in_memory[next(iter(_in_memory))]
    return compiled


@functools.lru_cache(maxsize=_MOST_IN_MEMORY)
def shared_traces(key: Hashable) -> dict[Hashable, Any]:
    """One dictionary for all who ask with this key. Tracing a step takes seconds of Python."""
    return {}


def make_room_for_programs() -> None:
    """Forgets the programs in memory if there are many. Each CPU kernel takes memory mappings."""
    mappings = Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") > _MOST_MAPPINGS:
        _in_memory.clear()
        jax.clear_caches()
        gc.collect()
