"""How `train` splits the large configs for two machines' memory, by XLA's CPU compiler.

    python -m benchmarks.memory --dataset data/mine [CONFIG ...]

It only compiles, so it needs little memory itself.
"""

import argparse
import logging
import os
import sys
from unittest import mock

import jax

import syntaxjax
from syntaxjax.hardware.compilation import planned
from syntaxjax.runs import fitting
from syntaxjax.step.even_layout import EvenLayout

#: The largest of each kind.
CONFIGS = (
    "sudden_drops:suppress",
    "babylm:hybrid_strict",
    "causal:base",
    "llama:base",
    "step:base",
)
#: The devices, and the GiB that each offers. JAX takes three quarters of a GPU's 80 GB.
MACHINES = {"v5e-8": (8, 15.75), "gpu": (1, 59.0)}


def choose(name: str, machine: str, dataset: str) -> None:
    """Logs what each split needs. A T5 gets an accelerator's rows, which `dataset` decides."""
    count, memory = MACHINES[machine]
    config = syntaxjax.load_config(name, {"train.device_memory": memory})
    if config.model.family == "t5":
        config.data.path = dataset
    as_on_an_accelerator = mock.patch(
        "syntaxjax.objectives.step.layout_for",
        lambda source, mesh, accumulate: EvenLayout.of(source, mesh.row_shards, accumulate),
    )
    with as_on_an_accelerator, planned(config, jax.devices()[:count]) as setup:
        print(f"{name} on {machine}, with {setup.architecture.vocab_size:,} pieces", flush=True)
        if fitting.fit_in_memory(setup, must_fit=False) is setup:
            print("  It is so small that nothing is compiled.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("configs", nargs="*", default=CONFIGS, metavar="CONFIG")
    parser.add_argument("--dataset", required=True, help="prepared, with trees")
    parser.add_argument("--machine", choices=MACHINES, help="by default both")
    flags = parser.parse_args()
    # Memory is laid out before machine code is made, so worse code changes no figure.
    quickly = "--xla_backend_optimization_level=0"
    if jax.__version_info__ < (0, 11):  # later versions abort on this flag
        quickly += " --xla_cpu_use_fusion_emitters=false"
    os.environ.setdefault("XLA_FLAGS", quickly)
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    logging.basicConfig(stream=sys.stdout, format="  %(message)s", force=True)
    fitting.log.setLevel(logging.INFO)
    for name in flags.configs:
        for machine in [flags.machine] if flags.machine else MACHINES:
            choose(name, machine, flags.dataset)


if __name__ == "__main__":
    main()
