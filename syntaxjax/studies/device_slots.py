"""Dividing this machine's cores and accelerators between processes."""

import os
import signal
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

import jax
import loky
from jax._src import xla_bridge

from syntaxjax.errors import UserError

# As the `syntaxjax` command sets glibc up; docs/speed.md says why.
_KEEP_FREED_MEMORY = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
}
_FIRST_TPU_PORT = 8476


class DeviceSlot(NamedTuple):
    """One process's cores, and the variables that show it only its own accelerator."""

    cores: list[int]
    environment: dict[str, str]

    def start_process(self) -> loky.ProcessPoolExecutor:
        return loky.ProcessPoolExecutor(
            1, initializer=_set_up_process, initargs=(self.cores, os.getpid()), env=self.environment
        )


def slots_of_this_machine(count: int) -> tuple[str, list[DeviceSlot]]:
    """With the platform of their devices."""
    # Asked in another process, since one that has looked at an accelerator holds on to it.
    with loky.ProcessPoolExecutor(1) as process:
        platform, devices = process.submit(_devices).result()
    has_affinity = hasattr(os, "sched_getaffinity")  # macOS has none
    cores = sorted(os.sched_getaffinity(0)) if has_affinity else list(range(os.cpu_count() or 1))
    return platform, divide(count, cores, platform, devices)


def require_free_chips(platform: str) -> None:
    """A user's file or program may have started JAX here, where a study itself never does."""
    if platform == "tpu" and xla_bridge.backends_are_initialized():
        raise UserError(
            "This process has used JAX, so it holds the TPU that --parallel gives to its workers. "
            "Start the study in a new process, and make arrays at the top of your files with NumPy."
        )


def divide(count: int, cores: list[int], platform: str, devices: int) -> list[DeviceSlot]:
    """Each slot has as many cores as the others, and one accelerator if there are any."""
    most = len(cores) if platform == "cpu" else min(devices, len(cores))
    if count > most:
        what = "cores" if most == len(cores) else f"{platform.upper()}s"
        raise UserError(f"--parallel {count} needs {count} {what}, and there are {most}. Lower it.")
    size = len(cores) // count
    threads = {"OMP_NUM_THREADS": str(size), "OPENBLAS_NUM_THREADS": str(size)}
    slots = []
    for number in range(count):
        variables = _KEEP_FREED_MEMORY if platform == "cpu" else _only_device(platform, number)
        slots.append(DeviceSlot(cores[number * size : (number + 1) * size], threads | variables))
    return slots


def _only_device(platform: str, number: int) -> dict[str, str]:
    variable = "TPU_VISIBLE_CHIPS" if platform == "tpu" else "CUDA_VISIBLE_DEVICES"
    allowed = os.environ.get(variable)  # a scheduler may have given this job only some
    environment = {variable: allowed.split(",")[number] if allowed else str(number)}
    if platform == "tpu":
        port = _FIRST_TPU_PORT + number
        environment["TPU_CHIPS_PER_PROCESS_BOUNDS"] = environment["TPU_PROCESS_BOUNDS"] = "1,1,1"
        environment["TPU_PROCESS_PORT"] = str(port)
        environment["TPU_PROCESS_ADDRESSES"] = f"localhost:{port}"
    return environment


def _devices() -> tuple[str, int]:
    """The platform, and its number of chips. An old TPU's chip is two devices at one place."""
    places = {tuple(getattr(device, "coords", [device.id])) for device in jax.local_devices()}
    return jax.default_backend(), len(places)


def _set_up_process(cores: list[int], parent: int) -> None:
    """Runs first in a new process, before JAX starts its threads."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cores)
    sys.stderr = Path(os.devnull).open("w")  # noqa: SIM115 (the study shows the progress)

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        while True:  # a run that is training saves first
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
