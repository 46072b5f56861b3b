"""What to make of a device that runs out of memory."""

import contextlib
import re
from collections.abc import Iterator

import jax

from syntaxjax.errors import UserError

ADVICE = "Raise train.accumulate or mesh.fsdp, set model.remat, or use more chips."
# The second counts temporary arrays alone, so the whole program needs still more.
_NEEDED = re.compile(r"(?:Used |HLO temporaries \()([\d.]+)([KMGT])\b")


def is_out_of_memory(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error)


def bytes_needed(message: str) -> int | None:
    """What the TPU compiler says that a program would have used."""
    found = _NEEDED.search(message)
    return round(float(found[1]) * 1024 ** (1 + "KMGT".index(found[2]))) if found else None


@contextlib.contextmanager
def advice_if_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:  # a ValueError, if while running
        if not is_out_of_memory(error):
            raise
        cause = str(error).splitlines()[0][:300]
        raise UserError(f"The run does not fit in a device's memory. {ADVICE} ({cause})") from None
