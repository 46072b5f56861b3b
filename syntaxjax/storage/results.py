"""The files of a store of results, and what identifies a result in it.

`results.jsonl` has one line for each result, and is only added to. A run also has `request.json`,
which says which of those results its last report showed.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, NotRequired, TypedDict

from syntaxjax.storage.records import digest_of

RESULTS = "results.jsonl"
REQUEST, REQUEST_VERSION = "request.json", 4
#: The name in `Inputs.data` of token counts that a probe reads, but not for its headline.
OPTIONAL_COUNTS = "optional_counts"
#: Before a dataset's fingerprint, these stand in `Inputs.data` for all of a run's dataset, and for
#: its held-out part or counts while it cannot be read to hash those.
WHOLE_DATASET, PART_OF_DATASET = "all of the dataset ", "of the dataset "


class Inputs(NamedTuple):
    """What a result is a result of. It is reused only if all four match."""

    weights: str | None  # a hash; None if they are unknown
    data: Mapping[str, str]  # by kind, a hash of the contents, so that a file may move
    probe: str
    settings: Mapping[str, Any]

    @property
    def series(self) -> str:
        """Equal for headlines that were measured alike, on any weights. Only those are compared."""
        data = {kind: digest for kind, digest in self.data.items() if kind != OPTIONAL_COUNTS}
        return digest_of([data, self.probe, self.settings])


#: By probe, further arguments of its `measure`.
ProbeArguments = Mapping[str, Mapping[str, Any]]


class StoredPairs(TypedDict):
    """Where minimal pairs are, and how they are read."""

    pairs: list[str]
    order: str | None
    columns: list[str]


class StoredRequest(StoredPairs):
    """Which probes a study or report measures, on which data."""

    limit: int
    pairs_hash: str | None
    probes: list[str]
    files: list[tuple[str, str]]  # a probe's name and a path
    only_named: NotRequired[bool]  # whether the probes of every study are left out
    tuning_pairs: NotRequired[str]  # the keys of the pairs that a search has read, between spaces
    tuning_files: NotRequired[list[str]]  # the hashes of its items in a probe's own files


class LastMeasured(TypedDict):
    """The content of `request.json`. It lets a report do without weights, data and code."""

    format_version: int
    step: int
    request: StoredRequest
    series: dict[str, str]  # by probe, that of its result at this step
    outdated: list[str]  # the series of the curves that are of other data than the request's
    dataset: dict[str, str]  # hashes of the parts of the run's dataset, if it could be read
