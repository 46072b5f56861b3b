"""`syntaxjax compile`: what a run's train step costs on devices that need not exist here."""

import collections
import contextlib
import dataclasses
import functools
import importlib.util
import logging
import math
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.extend.core
import numpy as np
from ml_collections import ConfigDict

from syntaxjax.config.keys import Config
from syntaxjax.config.loading import completed, override
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.corpus.datasets.prepare import prepare
from syntaxjax.corpus.synthetic import write_synthetic
from syntaxjax.errors import UserError, require_positive
from syntaxjax.models.architecture import Architecture
from syntaxjax.models.families.base import StockConfig
from syntaxjax.probes.results import Result
from syntaxjax.runs.fitting import MEMORY_ADVICE, choose_attention, costliest_step, fit_in_memory
from syntaxjax.runs.huggingface import read_architecture, read_config, read_objective
from syntaxjax.runs.run import find_run
from syntaxjax.runs.setup import TrainingSetup, quiet, set_up, with_pretrained_shape
from syntaxjax.runs.validation import validate
from syntaxjax.training.compiled import keep_compilations
from syntaxjax.training.memory import GIB, bytes_in_refusal, is_out_of_memory, peak_bytes
from syntaxjax.training.train_step import new_state, train_step
from syntaxjax.training.trainer import Trainer

log = logging.getLogger(__name__)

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
# The models that shipped configs start from, so that those compile with no network.
_T5 = {"model_type": "t5", "vocab_size": 32_128, "d_kv": 64}
_T5_SHAPES = {
    "google-t5/t5-small": {"num_layers": 6, "d_model": 512, "num_heads": 8, "d_ff": 2048},
    "google-t5/t5-base": {"num_layers": 12, "d_model": 768, "num_heads": 12, "d_ff": 3072},
}
_STAND_IN_VOCABULARY = 400
_SMALLEST_VOCABULARY = 500  # with T5's sentinels
_COLLECTIVE = re.compile(
    r" = (.*?) (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)(?:-done)?\("
)
_ARRAY = re.compile(r"\b(pred|[a-z]+\d+)\[([\d,]*)\]")


def compile_update(config: ConfigDict, topology: str, *, vocab_size: int | None = None) -> Result:
    """Compiles what `train` would run on `topology`, and reports its cost. Nothing is trained.

    Args:
        config: From `load_config`. Without `data.path`, synthetic text stands in for the dataset.
        topology: Such as `v5e:2x4` or `v6e:4x4`, which need the `tpu` extra, or `cpu:8`.
        vocab_size: Without a dataset or a pretrained model; by default the family's usual one.
    """
    target = find_topology(topology)
    config = completed(config)
    memory_bytes = round(config.train.device_memory * GIB) or target.memory_bytes
    override(config, {"train.device_memory": memory_bytes / GIB})
    if target.devices[0].platform == "cpu":  # no program can be loaded for a TPU that is not here
        keep_compilations()  # the step that is chosen will have been compiled once already
    with planned(config, target.devices, vocab_size) as as_configured:
        setup = fit_in_memory(choose_attention(as_configured, check=False), must_fit=False)
        trainer, step = setup.trainer, costliest_step(setup)
        report: Result = {
            "topology": topology,
            "devices": trainer.mesh.size,
            "mesh": dict(trainer.mesh.grid.shape),
            "dtype": setup.architecture.dtype,
            "attention": setup.architecture.attention,
            "microbatches": setup.config.train.accumulate or setup.architecture.microbatches,
            "remat": setup.architecture.remat,
            "vocab_size": setup.architecture.vocab_size,
            "parameters": trainer.parameter_count,
            "flops": step_flops(trainer, step),
            "memory_bytes": memory_bytes,
        }
        lowered = trainer.trace(step).lower()
    log.info("Compiling for %s.", trainer.mesh)
    try:
        compiled = lowered.compile()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return report | refusal(str(error))
    peak = peak_bytes(compiled)
    report |= {"peak_bytes": peak, "fits": peak <= memory_bytes}
    report["state_and_batch_bytes"] = compiled.memory_analysis().argument_size_in_bytes
    sizes_by_kind = collections.defaultdict(list)
    for transfer in transfers(compiled.as_text()):
        sizes_by_kind[transfer.kind].append(transfer.bytes)
    report["collectives"] = {
        kind: {"arrays": len(sizes), "bytes": sum(sizes), "largest_bytes": max(sizes)}
        for kind, sizes in sorted(sizes_by_kind.items())
    }
    return report


def refusal(message: str) -> Result:
    log.warning("It does not fit. %s", MEMORY_ADVICE)
    first_line = message.splitlines()[0]
    return {"peak_bytes": bytes_in_refusal(message), "fits": False, "refusal": first_line}


@contextlib.contextmanager
def planned(
    editable: ConfigDict, devices: list[Any], vocab_size: int | None = None
) -> Iterator[TrainingSetup]:
    """What `train` would set up on these devices, without reading any weights."""
    require_positive(vocab_size=vocab_size)
    if vocab_size and (editable.data.path or editable.model.pretrained):
        raise UserError(
            "The dataset or the pretrained model decides the vocabulary. Drop its size."
        )
    if vocab_size and vocab_size < _SMALLEST_VOCABULARY:
        raise UserError(f"vocab_size must be at least {_SMALLEST_VOCABULARY}.")
    with tempfile.TemporaryDirectory() as scratch:
        path = editable.data.path or f"{scratch}/dataset"
        # One batch may hold more than ten epochs of the synthetic text, so it has no budget.
        budget = {} if editable.data.path else {"train.words": 0, "train.epochs": 0.0}
        config, shape = validate(override(completed(editable), {"data.path": path, **budget})), None
        if config.model.pretrained:
            shape, objective = _pretrained_shape(config)
            config = with_pretrained_shape(config, shape, objective)
        if editable.data.path:
            setup = set_up(config, Dataset(path), devices, shape)
        else:
            with quiet():
                text = write_synthetic(Path(scratch), sentences=400, pairs_per_paradigm=0).train
                prepare(text, path, vocab_size=_STAND_IN_VOCABULARY, workers=1)
                setup = set_up(config, Dataset(path), devices, shape)
                if not shape:  # the synthetic text's vocabulary is too small to stand in
                    size = vocab_size or setup.components.family.usual_vocab_size
                    shape = setup.architecture.replace(vocab_size=size)
                    setup = set_up(config, Dataset(path), devices, shape)
        yield setup


def _pretrained_shape(config: Config) -> tuple[Architecture, str]:
    """With the name of the objective that it was trained with."""
    name, catalogue = config.model.pretrained, config.catalogue
    run, _ = find_run(name, config.components) or (None, None)
    if run:
        return run.architecture, run.objective.name
    stock = StockConfig(name, _T5 | _T5_SHAPES[name]) if name in _T5_SHAPES else read_config(name)
    family, architecture = read_architecture(stock, catalogue)
    return architecture, read_objective(stock, family, catalogue)[0].name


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


class Transfer(NamedTuple):
    kind: str
    shape: tuple[int, ...]  # of the result, on one device
    bytes: int


def step_flops(trainer: Trainer, step: int) -> int:
    """Of the matmuls for the first batch, over all devices, with padding and any recomputation."""
    params = jax.eval_shape(trainer.task.initial_params, jax.random.key(0))
    state = jax.eval_shape(functools.partial(new_state, trainer.optimizer), params)
    inputs, total = trainer.inputs(step), 0
    for task in trainer.tasks:
        count, batch = task.pipeline.microbatches, task.pipeline.batch(0)
        first = {name: rows[None, : len(rows) // count] for name, rows in batch.items()}
        filled = np.flatnonzero(batch["segments"].reshape(count, -1).any(axis=1))
        count = int(filled[-1]) + 1  # empty microbatches at the end are not run
        # A kernel's matmuls are hidden in it, and a loop's length is not known here.
        countable = task.architecture.replace(attention="plain", microbatches=1)
        task = dataclasses.replace(task, architecture=countable)
        traced = jax.make_jaxpr(functools.partial(train_step, task, trainer.optimizer))
        total += count * matmul_flops(traced(state, first, inputs).jaxpr)
        inputs = inputs._replace(scheduled={})  # the losses are the main task's
    return total


def matmul_flops(jaxpr: Any) -> int:
    """2 x the multiplications of all matrix products. XLA's own count takes a scan's body once."""
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (contracted, _), _ = equation.params["dimension_numbers"]
            depth = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
            total += 2 * depth * math.prod(equation.outvars[0].aval.shape)
        inner = sum(map(matmul_flops, jax.extend.core.jaxprs_in_params(equation.params)))
        if inner and equation.primitive.name in ("while", "cond"):
            raise ValueError("The cost of this program depends on its data.")
        total += inner * (equation.params["length"] if equation.primitive.name == "scan" else 1)
    return total


def transfers(compiled_text: str) -> list[Transfer]:
    """One for each array that a collective operation of the compiled program gives."""
    transfers = []
    for results, kind in _COLLECTIVE.findall(compiled_text):
        for dtype, sizes in _ARRAY.findall(results):
            shape = tuple(int(size) for size in sizes.split(",") if size)
            bits = int(re.sub(r"\D", "", dtype) or 8)
            transfers.append(Transfer(kind, shape, math.prod(shape) * bits // 8))
    return transfers
