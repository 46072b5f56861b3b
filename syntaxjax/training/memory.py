"""How much of one device's memory a program needs, by the compiler, and how much it may have."""

import math
import os
import re
from typing import Any

import jax

from syntaxjax.errors import UserError
from syntaxjax.training import hosts
from syntaxjax.training.mesh import Mesh

GIB = 2**30
#: The rest is for prefetched batches, copies of the weights, the held-out loss and probes.
_SHARE_FOR_THE_STEP = 0.85
# The second counts temporary arrays alone, so the whole program needs still more.
_MEMORY_NEEDED = re.compile(r"(?:Used |HLO temporaries \()([\d.]+)([KMGT])\b")


def device_bytes(mesh: Mesh) -> int:
    """What JAX may allocate on one device. A CPU's devices share the machine's memory."""
    devices = mesh.grid.local_devices
    limits = [(device.memory_stats() or {}).get("bytes_limit") for device in devices]
    of_machine = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return min(limit or of_machine // len(devices) for limit in limits)


def step_budget(mesh: Mesh, device_memory: float = 0) -> int:
    """The bytes that a train step may use on each device. All processes must call this.

    `device_memory` is in GiB, as `train.device_memory` is. 0 asks the devices.
    """
    available = round(device_memory * GIB) or device_bytes(mesh)
    return int(_SHARE_FOR_THE_STEP * min(map(int, hosts.exchange(str(available)))))


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a device's memory ran out. JAX says so in several types of error.

    TensorStore uses the same word for a full disk or a busy bucket, and adds the system's code.
    """
    # An error under a user's own code arrives as the cause of a `UserError`.
    text = str(error.__cause__ if isinstance(error, UserError) else error)
    return "RESOURCE_EXHAUSTED" in text and not re.search("os_error_code|http_response_code", text)


def needed_bytes(lowered: jax.stages.Lowered) -> float:
    """Compiles it, and gives its peak on one device. Infinite if the compiler refuses it."""
    try:
        return peak_bytes(lowered.compile())
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return math.inf


def peak_bytes(compiled: Any) -> int:
    """On one device. Not every backend counts temporary arrays in its own peak."""
    used = compiled.memory_analysis()
    live = used.argument_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
    return max(used.peak_memory_in_bytes, live + used.temp_size_in_bytes)


def bytes_in_refusal(message: str) -> int | None:
    """The TPU compiler refuses a program that is too large, and says what it would have used."""
    needed = _MEMORY_NEEDED.search(message)
    return round(float(needed[1]) * 1024 ** (1 + "KMGT".index(needed[2]))) if needed else None
