"""Contenders that take turns, so that a change in the machine's speed reaches all of them."""

import dataclasses
import logging
import resource
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

log = logging.getLogger("benchmarks")


class Spread(TypedDict):
    median: float
    least: float
    most: float


class Facts(TypedDict, total=False):
    """What a contender can say of itself."""

    peak_bytes: int | None
    flops_per_token: float
    batch_size: int
    words: int


class Timings(Spread, Facts, total=False):
    rates: list[float]  # of each round
    first_round_seconds: float
    share_of_matmul_rate: float


class Measurement(TypedDict, total=False):
    """What a benchmark returns. Each has only some of the fields."""

    unit: str
    contenders: dict[str, Timings]
    ratios: dict[str, Spread]
    seconds: float
    settings: dict[str, str | float]
    matmul_flops_per_second: dict[str, float]
    padding: float
    sentences: int
    largest_difference: float
    outputs_that_differ: int
    cores_busy: dict[int, list[float]]


@dataclasses.dataclass
class Contender:
    round: Callable[[], float]  # does a share of the work, and returns its rate or its time
    facts: Callable[[], Facts] = Facts  # asked for after the last round


def timed(work: Callable[[], Any], items: int) -> Callable[[], float]:
    """`work` must not return before the device has finished."""

    def rate() -> float:
        start = time.perf_counter()
        work()
        return items / (time.perf_counter() - start)

    return rate


def race(
    contenders: Mapping[str, Contender], rounds: int, warms_up: bool = True
) -> dict[str, Timings]:
    """A round that compiles and warms up comes first. It is reported apart, and is in no rate."""
    results: dict[str, Timings] = {name: {"rates": []} for name in contenders}
    for number in range(0 if warms_up else 1, rounds + 1):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            start = time.perf_counter()
            rate = contenders[name].round()
            log.info("Round %d, %s: %.1f", number, name, rate)
            if number:
                results[name]["rates"].append(rate)
            else:
                results[name]["first_round_seconds"] = time.perf_counter() - start
    for name, result in results.items():
        result |= spread(result["rates"]) | contenders[name].facts()
    return results


def spread(values: list[float]) -> Spread:
    return {"median": statistics.median(values), "least": min(values), "most": max(values)}


def ratio(results: Mapping[str, Timings], ours: str, other: str) -> Spread:
    """Of the two rates within each round."""
    pairs = zip(results[ours]["rates"], results[other]["rates"], strict=True)
    return spread([mine / theirs for mine, theirs in pairs])


def children_cpu_seconds() -> float:
    """Of all the child processes that have ended so far."""
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
