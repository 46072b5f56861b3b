"""Fitting a run to its devices: the attention kernel, microbatches and recomputation.

None of these changes the losses by more than rounding, so none is among a run's settings.
"""

import dataclasses
import logging
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from syntaxjax.errors import UserError
from syntaxjax.models.batch import HostBatch
from syntaxjax.models.fused_attention import KERNELS, obstacle
from syntaxjax.models.kernel_check import disagreement
from syntaxjax.runs.record import code_hash, without_paths
from syntaxjax.runs.setup import TrainingSetup
from syntaxjax.training import hosts
from syntaxjax.training.memory import GIB, needed_bytes, step_budget
from syntaxjax.training.mesh import Mesh
from syntaxjax.training.train_step import Task

log = logging.getLogger(__name__)

MEMORY_ADVICE = (
    "Raise train.accumulate or mesh.fsdp, set model.remat, or use more chips. If the device is "
    "shared, give what is free as train.device_memory."
)
_MOST_STEPS_SEARCHED = 1_000_000
#: With fewer tokens in a microbatch, an accelerator idles for longer than recomputation takes.
_LEAST_TOKENS_ON_A_DEVICE = 4096
_ESTIMATE_MAY_BE_OVER = 2  # times the activations' true size


def fit_to_devices(setup: TrainingSetup) -> TrainingSetup:
    """Chooses what the config leaves open. All processes must call this, and they choose alike."""
    # Hosts with other configs would compile other programs, and wait for each other.
    hosts.require_same("config", without_paths(setup.config.values))
    return fit_in_memory(choose_attention(setup))


def choose_attention(setup: TrainingSetup, *, check: bool = True) -> TrainingSetup:
    """With a fused kernel, if one computes this model's attention and, on a `check`, rightly."""
    asked, mesh = setup.config.model.attention, setup.trainer.mesh
    length = setup.config.data.sequence_length
    if asked == "plain" or obstacle(setup.architecture, length, mesh.device, mesh.platform):
        return setup
    fused = setup.architecture.replace(attention=KERNELS[mesh.platform])
    found = disagreement(fused, length, mesh.grid.local_devices[0]) if check else ""
    if failure := next(filter(None, hosts.exchange(found)), None):
        if asked == "fused":
            raise UserError(f"model.attention cannot be fused: {failure}. Set it to plain.")
        log.info("Attention is plain, since %s.", failure)
        return setup
    return _with(setup, attention=fused.attention)


class _Split(NamedTuple):
    microbatches: int
    remat: bool


def fit_in_memory(setup: TrainingSetup, *, must_fit: bool = True) -> TrainingSetup:
    """With the fastest of `_splits` whose step fits, by the compiler's memory analysis.

    If none does, that is an error; or, without `must_fit`, the smallest is returned.
    """
    budget = step_budget(setup.trainer.mesh, setup.config.train.device_memory)
    splits = _splits(setup)
    if len(splits) == 1 or _generous_bytes(setup) < budget:
        return setup
    # Compiling is slow, so splits that would not be enough are skipped: first by an estimate, and
    # then by what the last one needed. Only the activations shrink with the microbatches.
    shapes = setup.trainer.state_shapes
    fixed = _bytes_on_a_device(shapes) + _bytes_on_a_device(shapes.params)  # with the gradient
    room = max(1, budget - fixed)
    too_few = {False: _activation_bytes(setup) / room, True: 0.0}  # microbatches, by remat
    most = max((split.microbatches for split in splits if not split.remat), default=0)
    if too_few[False] < _ESTIMATE_MAY_BE_OVER * most:  # a rough figure must not force recomputation
        too_few[False] = min(too_few[False], most - 1)

    log.info("Asking the compiler how much memory a step needs.")
    step = costliest_step(setup)
    for split in splits:
        if split.microbatches <= too_few[split.remat] and split != splits[-1]:
            continue
        tried = _with(setup, **split._asdict())
        needed = needed_bytes(tried.trainer.trace(step).lower())
        needed = max(map(float, hosts.exchange(str(needed))))
        if needed <= budget:
            log.info("%s needs %.1f GiB on each device.", _in_words(split), needed / GIB)
            return tried
        if math.isfinite(needed):
            log.info("%s would need %.1f GiB, which is too much.", _in_words(split), needed / GIB)
            too_few[split.remat] = split.microbatches * (needed - fixed) / room
    # The budget leaves room to spare, so the smallest may yet run.
    if must_fit and not math.isfinite(needed):
        raise UserError(f"{_in_words(splits[-1])} does not fit in memory. {MEMORY_ADVICE}")
    log.info("%s is the smallest, and may not fit. %s", _in_words(splits[-1]), MEMORY_ADVICE)
    return tried


def _splits(setup: TrainingSetup) -> list[_Split]:
    """Those that the config allows, the fastest first.

    Microbatches add no arithmetic, and recomputation adds a third. But a user's own code may
    compare rows or draw noise, so that it would learn something else from a split batch.
    """
    config, rows = setup.config, _rows_on_a_device(setup.tasks.main, setup.trainer.mesh)
    may_split = not (config.train.accumulate or any(map(code_hash, setup.components.used)))
    counts = [n for n in range(1, rows + 1) if rows % n == 0] if may_split else [1]
    if config.model.remat is not None:
        return [_Split(count, config.model.remat) for count in counts]
    most = max(1, rows * config.data.sequence_length // _LEAST_TOKENS_ON_A_DEVICE)
    without_remat = [_Split(count, False) for count in counts if count <= most]
    return without_remat + [_Split(count, True) for count in counts]


def _rows_on_a_device(task: Task, mesh: Mesh) -> int:
    """In one of the pipeline's own microbatches."""
    return len(task.pipeline.batch(0)["segments"]) // task.pipeline.microbatches // mesh.row_shards


def _bytes_on_a_device(shapes: Any) -> int:
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
        for leaf in jax.tree.leaves(shapes)
    )


def _activation_bytes(setup: TrainingSetup) -> float:
    """Roughly what the blocks keep on a device for the backward pass of an unsplit batch."""
    shape, mesh = setup.architecture, setup.trainer.mesh
    has_maps = shape.attention == "plain"
    blocks = shape.layers - 1  # the last may run at the scored positions alone
    numbers = max(_kept_numbers(task, mesh, blocks, has_maps) for task in setup.trainer.tasks)
    return numbers * jnp.dtype(shape.array_dtype).itemsize / mesh.tensor


def _kept_numbers(task: Task, mesh: Mesh, blocks: int, has_maps: bool, logits: int = 0) -> int:
    """For the backward pass on one device: arrays by token, and any attention maps and logits."""
    shape, batch = task.architecture, task.pipeline.batch(0)
    length = sum(rows.shape[1] for name, rows in batch.items() if name.endswith("segments"))
    in_a_block = 16 * shape.width + 2 * shape.feedforward + has_maps * 2 * shape.heads * length
    return _rows_on_a_device(task, mesh) * length * (blocks * in_a_block + logits)


def _generous_bytes(setup: TrainingSetup) -> float:
    """Several times what a step needs on a device, to spare a small model a second compilation."""
    shape, trainer = setup.architecture, setup.trainer
    numbers = sum(
        _kept_numbers(task, trainer.mesh, shape.layers, has_maps=True, logits=shape.vocab_size)
        for task in trainer.tasks
    )
    state = 4 * trainer.parameter_count  # with the gradient and two moments
    return 4 * (2 * state + 8 * numbers)


def costliest_step(setup: TrainingSetup) -> int:
    """The first at which the most losses are on."""
    steps = range(min(setup.config.train.steps, _MOST_STEPS_SEARCHED))
    return max(steps, key=lambda step: len(setup.trainer.loss_schedule(step)))


def _in_words(split: _Split) -> str:
    how = [f"{split.microbatches} microbatches"] * (split.microbatches > 1)
    how += ["recomputation"] * split.remat
    return f"A step with {' and '.join(how)}" if how else "A step"


def _with(setup: TrainingSetup, microbatches: int = 1, **changes: Any) -> TrainingSetup:
    """With these fields of the architecture changed, wherever the setup holds it."""
    tasks, mesh = setup.tasks, setup.trainer.mesh

    def changed(task: Task) -> Task:
        rows = _rows_on_a_device(task, mesh)  # an alternate task has its own number
        parts = next(n for n in range(min(microbatches, rows), rows + 1) if rows % n == 0)
        architecture = task.architecture.replace(microbatches=parts, **changes)
        return dataclasses.replace(task, architecture=architecture)

    def held_out() -> Iterator[HostBatch]:
        assert tasks.held_out
        for batch in tasks.held_out():
            parts = math.gcd(microbatches, len(batch["segments"]) // mesh.row_shards)
            for part in range(parts):
                yield {name: np.split(rows, parts)[part] for name, rows in batch.items()}

    main = changed(tasks.main)
    alternate: dict[str, Any] = {"alternate": changed(tasks.alternate)} if tasks.alternate else {}
    return dataclasses.replace(
        setup,
        architecture=main.architecture,
        tasks=dataclasses.replace(
            tasks, main=main, held_out=held_out if tasks.held_out else None, **alternate
        ),
        trainer=dataclasses.replace(setup.trainer, task=main, **alternate),
    )
