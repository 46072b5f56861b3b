"""Compiling a run's update ahead of time, to learn whether it fits."""

import contextlib
import functools
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from ml_collections import ConfigDict

from syntaxjax.config.catalogue import Catalogue
from syntaxjax.config.loading import completed
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.corpus.datasets.prepare import prepare
from syntaxjax.corpus.synthetic import write_synthetic
from syntaxjax.errors import UserError, require_positive
from syntaxjax.hardware.topology import find_topology
from syntaxjax.models.architecture import Architecture
from syntaxjax.models.stock import StockConfig
from syntaxjax.runs import settings
from syntaxjax.runs.huggingface.configs import read_architecture, read_config, read_objective
from syntaxjax.runs.run import find_run
from syntaxjax.runs.setup import adopt_shape, assemble, quiet
from syntaxjax.runs.validation import validate
from syntaxjax.training import costs, memory
from syntaxjax.training.mesh import Mesh
from syntaxjax.training.program import Program

log = logging.getLogger(__name__)

# The models that shipped configs start from, so that those compile with no network.
_T5 = {"model_type": "t5", "vocab_size": 32_128, "d_kv": 64}
_T5_SHAPES = {
    "google-t5/t5-small": {"num_layers": 6, "d_model": 512, "num_heads": 8, "d_ff": 2048},
    "google-t5/t5-base": {"num_layers": 12, "d_model": 768, "num_heads": 12, "d_ff": 3072},
}
_MOST_STEPS_SEARCHED = 1_000_000
_STAND_IN_VOCABULARY = 400
_SMALLEST_VOCABULARY = 500  # with T5's sentinels


def compile_update(
    config: ConfigDict, topology: str, *, vocab_size: int | None = None
) -> dict[str, Any]:
    """Compiles what `train` would run on `topology`, and reports its cost. Nothing is trained.

    Args:
        config: From `load_config`. Without `data.path`, synthetic text stands in for the dataset.
        topology: Such as `v5e:2x4`, which needs the `tpu` extra, or `cpu:8`.
        vocab_size: Without a dataset or a pretrained model; by default the family's usual one.
    """
    target = find_topology(topology)
    with planned(config, target.devices, vocab_size) as (program, architecture):
        step = costliest_step(config, program)
        report: dict[str, Any] = {
            "topology": topology,
            "devices": program.mesh.size,
            "mesh": dict(program.mesh.grid.shape),
            "dtype": architecture.dtype,
            "vocab_size": architecture.vocab_size,
            "parameters": program.parameters,
            "flops": program.flops(step),
            "memory_bytes": target.memory_bytes,
        }
        most = settings.updates_per_call(config, program.parameters, program.mesh)
        lowered = program.traced_update(step, most).lower()
    log.info("Compiling for %s.", program.mesh)
    try:
        compiled = lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        if not memory.is_out_of_memory(error):
            raise
        return report | refusal(str(error))
    peak = peak_bytes(compiled)
    report |= {"peak_bytes": peak, "fits": peak <= target.memory_bytes}
    report["state_and_batch_bytes"] = compiled.memory_analysis().argument_size_in_bytes
    found = costs.transfers(compiled.as_text())
    report["collectives"] = {
        kind: {"arrays": len(sizes), "bytes": sum(sizes), "largest_bytes": max(sizes)}
        for kind in sorted({each.kind for each in found})
        for sizes in [[each.bytes for each in found if each.kind == kind]]
    }
    return report


def peak_bytes(compiled: Any) -> int:
    """On one device. Not every backend counts temporary arrays in its own peak."""
    used = compiled.memory_analysis()
    live = used.argument_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
    return max(used.peak_memory_in_bytes, live + used.temp_size_in_bytes)


def refusal(message: str) -> dict[str, Any]:
    """The TPU compiler refuses a program that is too large, and says what it would have used."""
    peak = memory.bytes_needed(message)
    log.warning("It does not fit. %s", memory.ADVICE)
    return {"peak_bytes": peak, "fits": False, "refusal": message.splitlines()[0]}


def costliest_step(config: ConfigDict, program: Program) -> int:
    """The first at which the most losses are on."""
    steps = range(min(config.train.steps, _MOST_STEPS_SEARCHED))
    return max(steps, key=lambda step: len(program.schedule(step)))


@contextlib.contextmanager
def planned(
    config: ConfigDict, devices: list[Any], vocab_size: int | None = None
) -> Iterator[tuple[Program, Architecture]]:
    """The program that `train` would make on these devices, without reading any weights."""
    config = completed(config)
    require_positive(vocab_size=vocab_size)
    if vocab_size and (config.data.path or config.model.pretrained):
        raise UserError(
            "The dataset or the pretrained model decides the vocabulary. Drop its size."
        )
    if vocab_size and vocab_size < _SMALLEST_VOCABULARY:
        raise UserError(f"vocab_size must be at least {_SMALLEST_VOCABULARY}.")
    with tempfile.TemporaryDirectory() as scratch:
        stand_in = not config.data.path
        config.data.path = config.data.path or f"{scratch}/dataset"
        validate(config)
        mesh, shape = Mesh(devices, **config.mesh), _pretrained_shape(config)
        with quiet() if stand_in else contextlib.nullcontext():
            if stand_in:
                text = write_synthetic(Path(scratch), sentences=400, pairs_per_paradigm=0).train
                prepare(text, config.data.path, vocab_size=_STAND_IN_VOCABULARY, workers=1)
            build = functools.partial(assemble, config, Dataset(config.data.path), mesh)
            assembly = build(shape)
            if stand_in and not shape:
                size = vocab_size or assembly.components.family.usual_vocab_size
                assembly = build(assembly.architecture.replace(vocab_size=size))
        yield assembly.program, assembly.architecture


def _pretrained_shape(config: ConfigDict) -> Architecture | None:
    if not (name := config.model.pretrained):
        return None
    if found := find_run(name, config.components):
        shape, objective = found[0].architecture, found[0].objective.name
    else:
        known = name in _T5_SHAPES and StockConfig(name, _T5 | _T5_SHAPES[name])
        stock, catalogue = known or read_config(name), Catalogue(config.components)
        family, shape = read_architecture(stock, catalogue)
        objective = read_objective(stock, family, catalogue)[0].name
    adopt_shape(config, shape, objective)
    return shape
