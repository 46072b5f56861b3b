"""The arrays of a batch."""

from collections.abc import Mapping
from typing import Any

#: Arrays whose first axis is rows. `segments` is 0 at padding.
Batch = Mapping[str, Any]
