"""Whole commands, each in a new process: the time to a run's first step, and studies."""

import argparse
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from benchmarks.timing import Contender, Measurement, children_cpu_seconds, race, ratio
from syntaxjax.storage.records import read_records

_numbers = itertools.count()
_STACKED_RUNS, _STACK_SECONDS = 16, 10
_LAPTOP_DESIGN = """
def get_study():
    return {"config": "laptop", "arms": {"baseline": {}}}
"""
_DESIGN = """
def get_study():
    arms = {f"alpha_{n}": {"smoothing.alpha": n / 10} for n in (2, 5)}
    return {"arms": arms, "overrides": {"smoothing.kind": "syntactic"}, "limit": 10}
"""


def _new(folder: Path) -> Path:
    return folder / f"folder {next(_numbers)}"


def _start(
    arguments: list[str], keys: Mapping[str, object], cache: Path, cwd: Path
) -> subprocess.Popen[bytes]:
    flags = [f"--config.{key}={value}" for key, value in keys.items()]
    inherited = {key: os.environ[key] for key in os.environ if "JAX_COMPILATION" not in key}
    return subprocess.Popen(
        [sys.executable, "-m", "syntaxjax", *arguments, *flags],
        env=inherited | {"XDG_CACHE_HOME": str(cache)},
        cwd=cwd,  # `python -m` would prefer the checkout that we are in
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )


def _seconds_to_first_step(dataset: Path, folder: Path, cache: Path) -> float:
    run, start = _new(folder), time.perf_counter()
    keys = {"data.path": dataset, "train.log_every": 1, "seed": next(_numbers)}
    log = run / "metrics.jsonl"
    with _start(["train", "--config=mlm:tiny", f"--workdir={run}"], keys, cache, folder) as process:
        while not (log.is_file() and '"loss"' in log.read_text()):
            if process.poll() is not None:
                raise RuntimeError(f"This failed: {process.args}")
            time.sleep(0.02)
        seconds = time.perf_counter() - start
        process.kill()
    return seconds


def _in_seconds(
    sides: Mapping[str, Callable[[], float]], rounds: int, warms_up: bool = True
) -> Measurement:
    """The ratio is the first side's time over the second's."""
    results = race({name: Contender(side) for name, side in sides.items()}, rounds, warms_up)
    first, second, *_ = sides
    ratios = {f"{first} / {second}": ratio(results, first, second)}
    return {"unit": "seconds", "contenders": results, "ratios": ratios}


def first_step(dataset: str, folder: Path, rounds: int) -> Measurement:
    """A command that has run before with another seed, against one with an empty cache."""
    data, kept = Path(dataset).absolute(), _new(folder)
    sides = {
        "repeated": lambda: _seconds_to_first_step(data, folder, cache=kept),
        "empty cache": lambda: _seconds_to_first_step(data, folder, cache=_new(folder)),
    }
    return _in_seconds(sides, rounds)


def _study(dataset: str, folder: Path, steps: int, *flags: str) -> tuple[float, float]:
    """Its seconds on the clock and of CPU time, from an empty cache to the finished report."""
    (design := folder / "design.py").write_text(_DESIGN)
    keys = {"data.path": Path(dataset).absolute(), "train.steps": steps}
    arguments = ["study", f"--design={design}", f"--out={_new(folder)}", *flags]
    before, start = children_cpu_seconds(), time.perf_counter()
    with _start(arguments, keys, _new(folder), folder) as process:
        if process.wait():
            raise RuntimeError(f"This failed: {process.args}")
    return time.perf_counter() - start, children_cpu_seconds() - before


def eight_runs(dataset: str, blimp: str, folder: Path, rounds: int) -> Measurement:
    """CPU time: two values of alpha and four seeds, of 10 steps each, against one such run."""

    def side(*flags: str) -> Callable[[], float]:
        return lambda: _study(dataset, folder, 10, f"--pairs={Path(blimp).absolute()}", *flags)[1]

    sides = {"eight runs": side("--seeds=0,1,2,3"), "one run": side("--seeds=0", "--arms=alpha_2")}
    return _in_seconds(sides, rounds, warms_up=False)


def two_at_once(dataset: str, folder: Path, rounds: int) -> Measurement:
    """Four runs of `mlm:tiny`, of 500 steps each."""
    busy: dict[int, list[float]] = {1: [], 2: []}

    def side(parallel: int) -> Callable[[], float]:
        def seconds() -> float:
            clock, cpu = _study(dataset, folder, 500, "--seeds=0,1", f"--parallel={parallel}")
            busy[parallel].append(cpu / clock)
            return clock

        return seconds

    result = _in_seconds({"one by one": side(1), "--parallel 2": side(2)}, rounds, warms_up=False)
    return result | {"cores_busy": busy}


def _seconds_of_steps(dataset: str, folder: Path, cache: Path, runs: int) -> float:
    """On the clock, for 100 steps of a stack of `laptop` runs, with their batches and logs."""
    (design := folder / "laptop.py").write_text(_LAPTOP_DESIGN)
    # The runs are stopped long before their end, so none is measured.
    keys = {"data.path": Path(dataset).absolute(), "train.steps": 100_000, "train.log_every": 25}
    keys |= {"eval.every": 0, "eval.tokens": 1, "checkpoint.every": 0}
    out, seeds = _new(folder), ",".join(map(str, range(runs)))
    study = ["study", f"--design={design}", f"--out={out}", f"--seeds={seeds}", f"--stack={runs}"]

    def logged_step(seed: int) -> int:
        lines = read_records(out / "baseline" / f"seed_{seed}" / "metrics.jsonl")
        return lines[-1]["step"] if lines else 0

    with _start(study, keys, cache, folder) as process:

        def line_after(step: int) -> tuple[int, float]:
            while (logged := logged_step(0)) <= step:
                if process.poll() is not None:
                    raise RuntimeError(f"This failed: {process.args}")
                time.sleep(0.02)
            return logged, time.perf_counter()

        first, start = line_after(0)
        time.sleep(_STACK_SECONDS)
        last, end = line_after(logged_step(0))
        is_stacked = logged_step(runs - 1) >= first
        process.kill()
    if not is_stacked:
        raise RuntimeError(f"This did not stack its runs: {process.args}")
    return 100 * (end - start) / (last - first)


def stack(dataset: str, folder: Path, rounds: int) -> Measurement:
    """A stack is the faster way to do its runs if the ratio is below their number."""
    cache = _new(folder)

    def side(runs: int) -> Callable[[], float]:
        return lambda: _seconds_of_steps(dataset, folder, cache, runs)

    sides = {f"{_STACKED_RUNS} stacked runs": side(_STACKED_RUNS), "one run": side(1)}
    return _in_seconds(sides, rounds, warms_up=False)


def rows(flags: argparse.Namespace, folder: Path) -> dict[str, Callable[[], Measurement]]:
    data, rounds = flags.dataset, flags.rounds
    by_name: dict[str, Callable[[], Measurement]] = {
        "first_step": lambda: first_step(data, folder, rounds),
        "two_at_once": lambda: two_at_once(data, folder, rounds),
        "stack": lambda: stack(data, folder, rounds),
    }
    if flags.blimp:
        by_name["eight_runs"] = lambda: eight_runs(data, flags.blimp, folder, rounds)
    return by_name
