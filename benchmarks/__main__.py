"""Measures syntaxjax beside PyTorch, on whatever device JAX finds. Run nothing else meanwhile."""

import argparse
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

from benchmarks import commands, host, inference, machine, patching, training
from benchmarks.timing import Measurement
from syntaxjax.storage.records import write_json

log = logging.getLogger("benchmarks")


def measurements(flags: argparse.Namespace, folder: Path) -> dict[str, Callable[[], Any]]:
    """By name, from each module's `rows`: those that the device and the flags allow."""
    # Rows with child processes come first, before this process has filled the device's memory.
    modules = host, commands, training, inference, patching
    return {name: row for module in modules for name, row in module.rows(flags, folder).items()}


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
    parser.add_argument("--pythia", help="such as EleutherAI/pythia-70m, to patch")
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
