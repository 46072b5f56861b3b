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
from syntaxjax.runs.fitting import choose_attention, costliest_step
from syntaxjax.runs.run import Run
from syntaxjax.runs.setup import TrainingSetup, quiet, set_up_run
from syntaxjax.runs.train import ProbeCallback, fit_alone, opened_run, warn_of_poor_loss
from syntaxjax.storage.paths import PathLike
from syntaxjax.training.compiled import keep_compilations
from syntaxjax.training.loop import Training, fit_stack, stack_id
from syntaxjax.training.memory import needed_bytes, step_budget
from syntaxjax.training.mesh import first_devices

_FILES_OF_A_RUN = 64  # its dataset's columns, its lock, its logs and its saves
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
    tokens = config.data.batch_size * config.data.sequence_length
    if waiting == 1 or (waiting < devices and tokens >= _TOKENS_THAT_FILL_A_DEVICE * devices):
        return 1
    keep_compilations()
    with quiet():
        setup = choose_attention(_on_one_device(config, None))
    trainer = setup.trainer
    needed = needed_bytes(trainer.trace(costliest_step(setup)).lower())
    # A run is saved and measured from a copy of its state.
    copy = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(trainer.state_shapes))
    available = step_budget(trainer.mesh, config.train.device_memory) - copy
    return max(1, int(available // needed) * devices)


def pretrain_stacked(
    planned: Sequence[PlannedRun], devices: Sequence[Any]
) -> list[Exception | None]:
    """Those whose programs are equal train together. Returns what stopped each, if anything.

    An error that belongs to no one run, such as a lack of memory, is raised.
    """
    _allow_open_files(_FILES_OF_A_RUN * len(planned))
    errors: list[Exception | None] = [None] * len(planned)
    runs: dict[int, Run] = {}
    stacks: dict[Hashable, dict[int, Training]] = collections.defaultdict(dict)

    @contextlib.contextmanager
    def noting_error(index: int) -> Iterator[None]:
        try:
            with explained():
                yield
        except Exception as error:  # the other runs go on
            errors[index] = error

    with contextlib.ExitStack() as held:
        for index, (config, workdir, probe) in enumerate(planned):
            with noting_error(index):
                setup = _on_one_device(config, workdir)
                runs[index], training = held.enter_context(opened_run(setup, workdir, probe))
                stacks[stack_id(training)][index] = training

        while stacks:
            stack = stacks.pop(next(iter(stacks)))
            if len(stack) == 1:
                ((index, training),) = stack.items()
                with noting_error(index):
                    fit_alone(training)
            else:
                for index, error in zip(stack, fit_stack([*stack.values()], devices), strict=True):
                    errors[index] = error
            for index in stack:
                if not errors[index]:
                    warn_of_poor_loss(runs[index], f"{runs[index].path}: ")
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
