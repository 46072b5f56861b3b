"""Measures syntaxjax beside PyTorch, on whatever device JAX finds. Run nothing else meanwhile."""

import argparse
import functools
import logging
import os
import pprint
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

# PyTorch shares the GPU, so JAX must not take most of its memory at the start.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

from syntaxjax.cli.main import keep_freed_memory

keep_freed_memory()  # as the command does; PyTorch gets it too

from benchmarks import commands, host, inference, machine, training
from benchmarks.timing import Measurement
from syntaxjax.storage.records import write_json

log = logging.getLogger("benchmarks")


def measurements(flags: argparse.Namespace, folder: Path) -> dict[str, Callable[[], Any]]:
    """By name. Those that the device or the flags do not allow are left out."""
    data, rounds = flags.dataset, flags.rounds
    by_name: dict[str, Callable[[], Any]] = {}
    if machine.peer_device() == "cuda":  # a second process cannot share a TPU
        by_name["ten_epochs"] = lambda: host.ten_epochs(data, folder)
    by_name |= {
        name: functools.partial(training.measure, work, data, rounds, flags.torch_compile)
        for name, work in training.works().items()
        if work.on_cpu or not machine.on_cpu()
    }
    if flags.blimp:
        by_name["eight_runs"] = lambda: commands.eight_runs(data, flags.blimp, folder, rounds)
    by_name["laptop"] = lambda: training.laptop_recipe(data, rounds)
    by_name["first_step"] = lambda: commands.first_step(data, folder, rounds)
    by_name["two_at_once"] = lambda: commands.two_at_once(data, folder, rounds)
    by_name["pipeline"] = lambda: host.pipeline(data, rounds)
    by_name["start_up"] = lambda: host.start_up(rounds)
    by_name["prepare"] = lambda: host.preparing(data, folder, min(rounds, 2))
    for module in (host, commands, training, inference):
        if hasattr(module, "rows"):
            by_name |= module.rows(flags, folder)
    return by_name


def show(name: str, result: Measurement) -> None:
    print(
        f"\n{name}" + (f", in {result['unit']}: median (least to most)" if "unit" in result else "")
    )
    for label, row in (result.get("contenders", {}) | result.get("ratios", {})).items():
        figures = "{median:,.2f} ({least:,.2f} to {most:,.2f})".format(**row)
        shown = row.keys() - {"median", "least", "most", "rates"}
        facts = "; ".join(f"{key} {row[key]:,.2f}" for key in sorted(shown) if row[key] is not None)
        print(f"  {label:<60}{figures:<40}{facts}")
    for key in result.keys() - {"unit", "contenders", "ratios"}:
        print(f"  {key}: {pprint.pformat(result[key], width=120, sort_dicts=False)}")
    sys.stdout.flush()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--dataset", required=True, help="prepared, with tags and trees")
    parser.add_argument("--blimp", help="BLiMP's data folder, for scoring and decoding")
    parser.add_argument("--bert", help="such as bert-base-uncased, to score with it too")
    parser.add_argument("--t5", help="such as google-t5/t5-small, to decode with")
    parser.add_argument("--torch_compile", action="store_true", help="add torch.compile's rows")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="these measurements alone")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--out", type=Path, help="a new JSON file for every figure")
    flags = parser.parse_args()
    if flags.rounds < 1 or (flags.out and flags.out.exists()):
        parser.error("--rounds must be at least 1, and --out a new file")
    log.setLevel(logging.INFO)
    log.addHandler(logging.StreamHandler())
    log.propagate = False
    with tempfile.TemporaryDirectory() as scratch:
        available = measurements(flags, Path(scratch))
        if unknown := set(flags.only or ()) - available.keys():
            parser.error(f"no {unknown.pop()} here; these flags allow {', '.join(available)}")
        results = {"machine": machine.describe()}
        print(results["machine"])
        for name in flags.only or available:
            results[name] = available[name]()
            show(name, results[name])
            if flags.out:
                write_json(flags.out, results)


if __name__ == "__main__":
    main()
