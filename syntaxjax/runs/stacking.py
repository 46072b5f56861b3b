"""Pre-training several runs at once: how many fit, and which of them can share a program."""

import collections
import contextlib
import dataclasses
import resource
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from syntaxjax.config.keys import Config
from syntaxjax.config.user_code import explained
from syntaxjax.objectives.mixture import parse_shares, parse_stages
from syntaxjax.runs.fitting import choose_attention, costliest_step
from syntaxjax.runs.run import Run
from syntaxjax.runs.setup import TrainingSetup, quiet, set_up_run
from syntaxjax.runs.train import ProbeCallback, fit_alone, opened_run, warn_of_poor_loss
from syntaxjax.storage.paths import PathLike
from syntaxjax.training.compiled import keep_compilations
from syntaxjax.training.loop import Training, fit_stack, stack_id
from syntaxjax.training.memory import is_out_of_memory, needed_bytes, step_budget
from syntaxjax.training.mesh import first_devices

_FILES_OF_A_DATASET = 64  # its columns, and its run's lock, logs and saves
_TOKENS_THAT_FILL_A_DEVICE = 4096


class PlannedRun(NamedTuple):
    config: Config
    workdir: PathLike
    probe: ProbeCallback | None


def runs_that_fit(config: Config, waiting: int) -> int:
    """How many runs like this one to stack on this machine's devices, by the compiler's figure.

    1 is for a run that does better alone, split over all the devices.
    """
    devices = len(first_devices(config.train.devices))
    most = _best_together(config, waiting, devices)
    if most == 1:
        return 1
    keep_compilations()
    with quiet():
        setup = choose_attention(_on_one_device(config, None))
    trainer = setup.trainer
    needed = needed_bytes(trainer.trace(costliest_step(setup)).lower())
    # A run is saved and measured from a copy of its state.
    copy = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(trainer.state_shapes))
    available = step_budget(trainer.mesh, config.train.device_memory) - copy
    return max(1, min(most, int(available // needed) * devices))


def _best_together(config: Config, waiting: int, devices: int) -> int:
    """How many of the waiting runs to stack so that the devices stay busy, if memory allows."""
    tokens = config.data.batch_size * config.data.sequence_length
    if tokens < _TOKENS_THAT_FILL_A_DEVICE or not _can_split(config, devices):
        return waiting
    if waiting >= devices:  # a device takes twice as long over two such runs as over one
        return waiting - waiting % devices
    return 1 if tokens >= _TOKENS_THAT_FILL_A_DEVICE * devices else waiting


def _can_split(config: Config, devices: int) -> bool:
    return config.data.batch_size % (devices * (config.train.accumulate or 1)) == 0


def pretrain_stacked(
    planned: Sequence[PlannedRun], devices: Sequence[Any]
) -> list[Exception | None]:
    """Those whose programs are equal train together. Returns what stopped each, if anything.

    A run that is left alone is split over its devices, as `train` would split it.
    An error that belongs to no one run, such as a lack of memory, is raised.
    """
    keys = [run.config.data for run in planned]
    datasets = sum(1 + len(parse_stages(x.stages)) + len(parse_shares(x.mixture)) for x in keys)
    _allow_open_files(_FILES_OF_A_DATASET * datasets)
    errors: list[Exception | None] = [None] * len(planned)
    runs: dict[int, Run] = {}
    trainings: dict[int, Training] = {}
    alike: dict[Hashable, list[int]] = collections.defaultdict(list)
    to_split: list[int] = []

    @contextlib.contextmanager
    def noting_error(index: int) -> Iterator[None]:
        try:
            with explained():
                yield
        except Exception as error:  # the other runs go on
            if is_out_of_memory(error):
                raise
            errors[index] = error

    with contextlib.ExitStack() as held:
        for index, (config, workdir, probe) in enumerate(planned):
            with noting_error(index):
                opened = opened_run(_on_one_device(config, workdir), workdir, probe)
                runs[index], trainings[index] = held.enter_context(opened)
                alike[stack_id(trainings[index])].append(index)

        for waiting in alike.values():
            while waiting:
                first, config = waiting[0], planned[waiting[0]].config
                size = _best_together(config, len(waiting), len(devices))
                stack, waiting = waiting[:size], waiting[size:]
                own_devices = config.train.devices or len(devices)
                if size > 1:
                    stopped = fit_stack([trainings.pop(index) for index in stack], devices)
                    for index, error in zip(stack, stopped, strict=True):
                        errors[index] = error
                elif own_devices > 1 and _can_split(config, own_devices):
                    to_split.append(first)
                else:
                    with noting_error(first):
                        fit_alone(trainings.pop(first))

    for index in to_split:  # each was opened for one device, so is opened again
        config, workdir, probe = planned[index]
        with noting_error(index):
            setup = set_up_run(config, workdir=workdir)
            with opened_run(setup, workdir, probe) as (runs[index], training):
                fit_alone(training)

    for index, run in runs.items():
        if not errors[index]:
            warn_of_poor_loss(run, f"{run.path}: ")
    return errors


def _on_one_device(config: Config, workdir: PathLike | None) -> TrainingSetup:
    setup = set_up_run(config.replace({"train.devices": 1}), workdir=workdir)
    if not setup.pretrained:
        return setup
    # The first device could not hold these for the runs of all the others.
    on_host = dataclasses.replace(setup.pretrained, params=jax.device_get(setup.pretrained.params))
    return dataclasses.replace(setup, pretrained=on_host)


def _allow_open_files(more: int) -> None:
    """The usual limit is 1,024 on Linux and 256 on macOS, and a process may raise its own."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 256 + more if hard == resource.RLIM_INFINITY else min(256 + more, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
