"""Devices to compile for, which need not exist here."""

import importlib.util
import math
import os
import re
from typing import Any, NamedTuple

import jax

from syntaxjax.errors import UserError

#: The GiB of one chip that a program may use. The runtime keeps some of the advertised size.
_TPU_MEMORY = {"v4": 30.75, "v5e": 15.75, "v5p": 95, "v6e": 31.25}
_TWO_CORES = ("v4", "v5p")  # which train as one device
# Without these, libtpu asks the cloud's metadata server what machine it is on.
_OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_LOG_DIR": "disabled",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_WORKER_HOSTNAMES": "localhost",
}


class Topology(NamedTuple):
    devices: list[Any]
    memory_bytes: int  # of one device


def find_topology(name: str) -> Topology:
    """A TPU slice such as `v5e:2x4`, or `cpu:N`: N simulated devices that share this machine."""
    match = re.fullmatch(r"(\w+):([1-9]\d*(?:x[1-9]\d*){0,2})", name.lower())
    if not match or match[1] not in (*_TPU_MEMORY, "cpu"):
        raise UserError(
            f"There is no topology {name!r}. Name a TPU ({', '.join(_TPU_MEMORY)}) and its chips, "
            "such as v5e:2x4 or v5p:2x2x1; or cpu:8."
        )
    chips = math.prod(map(int, match[2].split("x")))
    if match[1] == "cpu":
        return _simulated(chips)
    if importlib.util.find_spec("libtpu") is None:
        raise UserError(
            "Compiling for a TPU needs its compiler, libtpu, which runs on any x86 Linux machine. "
            "Install it with: pip install 'syntaxjax[tpu]'"
        )
    from jax.experimental import topologies

    added = {name: value for name, value in _OFFLINE.items() if name not in os.environ}
    os.environ.update(added)
    options = {"chip_config_name": "megacore"} if match[1] in _TWO_CORES else {}
    try:
        devices = topologies.get_topology_desc(match[0], "tpu", **options).devices
    except (RuntimeError, ValueError) as error:
        raise UserError(f"libtpu has no topology {name}: {str(error).splitlines()[0]}") from None
    finally:
        for variable in added:
            del os.environ[variable]
    if len(devices) != chips:
        raise UserError(
            f"libtpu gives {name} {len(devices)} devices, where {chips} chips were expected."
        )
    return Topology(devices, int(_TPU_MEMORY[match[1]] * 2**30))


def _simulated(count: int) -> Topology:
    try:
        if count > jax.config.values["jax_num_cpu_devices"]:
            jax.config.update("jax_num_cpu_devices", count)
    except RuntimeError:  # JAX has started, so its number of devices is fixed
        if count > len(jax.devices("cpu")):
            raise UserError(f"cpu:{count} needs a process that has not yet used JAX.") from None
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return Topology(jax.devices("cpu")[:count], memory // count)
