"""Runs that train in one program learn what they would learn alone."""

import contextlib
import os
import re
import signal
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from processes import without_times
from support import BOTH_LOSSES, STEP, config_for, logged

import syntaxjax
from syntaxjax.losses.function import FunctionLoss
from syntaxjax.pretraining import train_stacked
from syntaxjax.runs.setup import set_up_run
from syntaxjax.runs.stacking import PlannedRun, pretrain_stacked, runs_that_fit
from syntaxjax.runs.validation import validate
from syntaxjax.training import checkpoints
from syntaxjax.training.batch_workers import batch_maker
from syntaxjax.training.memory import GIB, peak_bytes
from syntaxjax.training.stack import Stack

SHARED = BOTH_LOSSES | {
    "model.layers": 1,
    "model.dropout": 0.1,
    "optimizer.learning_rate": 2e-2,
    "train.steps": 6,
    "train.updates_per_call": 2,
    "train.log_every": 2,
    "checkpoint.every": 0,
}
RUNS = {
    "true": {},
    "diverges": {"optimizer.learning_rate": 1e30, "seed": 2},
    # Other counts for smoothing, other inputs, and pauses that the others do not have.
    "control": {"data.false_syntax": "wrong", "seed": 1, "smoothing.alpha": 0.6, "eval.every": 3},
}


def trainer_for(dataset, settings, name="mlm:tiny", losses=()):
    return set_up_run(validate(config_for(dataset, settings, name)), losses).trainer


@pytest.fixture(scope="module")
def alone(dataset, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    for name in ("true", "control"):
        syntaxjax.train(config_for(dataset, SHARED | RUNS[name]), folder / name)
    return folder


def assert_alike(run, expected):
    assert without_times(run) == [pytest.approx(line, rel=1e-4) for line in without_times(expected)]
    assert all(rate > 0 for rate in logged(run, "tokens_per_second"))


def test_three_runs_on_two_devices_are_as_alone_and_one_diverges(dataset, alone, tmp_path, caplog):
    caplog.set_level("INFO", "syntaxjax")
    configs = [config_for(dataset, SHARED | keys | {"train.devices": 2}) for keys in RUNS.values()]
    errors = train_stacked(configs, [tmp_path / name for name in RUNS])
    assert "Training 3 runs in one program, on 2 device(s)." in caplog.messages
    assert errors[::2] == [None, None] and "so training stops" in str(errors[1])
    assert checkpoints.resumable_step(tmp_path / "diverges") == 0
    for name in ("true", "control"):
        assert_alike(tmp_path / name, alone / name)
        ours, expected = (syntaxjax.load_model(f / name).params for f in (tmp_path, alone))
        # Adam magnifies the rounding in a gradient that should be 0, as a key's bias has.
        for mine, theirs in zip(jax.tree.leaves(ours), jax.tree.leaves(expected), strict=True):
            if mine.ndim > 1:
                np.testing.assert_allclose(mine, theirs, atol=1e-4)


def test_a_stopped_stack_goes_on_in_another_grouping(dataset, alone, tmp_path):
    def interrupt(model):
        if model.step == 2 and model.run.path.name == "first":
            os.kill(os.getpid(), signal.SIGTERM)
        return []

    def config(name, **more):
        return config_for(dataset, SHARED | RUNS[name] | {"train.devices": 2} | more)

    names = {"first": "true", "second": "control", "third": "control", "fourth": "true"}
    probed = [validate(config(name, **{"probes.every": 2})) for name in names.values()]
    planned = [PlannedRun(c, tmp_path / f, interrupt) for c, f in zip(probed, names, strict=True)]
    with pytest.raises(KeyboardInterrupt):
        pretrain_stacked(planned[:3], jax.devices()[:2])
    assert {checkpoints.resumable_step(run.workdir) for run in planned[:3]} == {3}
    # The new run is at another step than the three, which also change places.
    order = ["third", "fourth", "first", "second"]
    errors = train_stacked([config(names[f]) for f in order], [tmp_path / f for f in order])
    assert errors == [None] * 4
    for folder, name in names.items():
        assert_alike(tmp_path / folder, alone / name)


def test_saves_by_the_clock_leave_the_series_and_the_log_as_they_are(dataset, alone, tmp_path):
    def crash(model):
        if model.step == 6:
            raise RuntimeError("as if the machine were taken away")
        return []

    config = config_for(dataset, SHARED | {"checkpoint.minutes": 1e-9})
    (error,) = pretrain_stacked([PlannedRun(validate(config), tmp_path, crash)], jax.devices())
    assert "taken away" in str(error) and checkpoints.resumable_step(tmp_path) == 4
    assert syntaxjax.train(config, tmp_path).run.steps == [0, 6]
    assert without_times(tmp_path) == without_times(alone / "true")


def test_only_what_is_an_input_may_differ_within_a_program(dataset):
    def program_with(wrap, table):
        lookup = wrap(lambda x: (x * np.float32(table)).sum())

        def loss(params, batch, outputs, step):
            return {"own": syntaxjax.LossTerm(lookup(jnp.float32(batch["tokens"][0, :2])), None)}

        return trainer_for(dataset, {"model.layers": 1}, losses=[FunctionLoss(loss)]).program_id(0)

    def on_host(function):
        return lambda x: jax.pure_callback(function, jax.ShapeDtypeStruct((), "float32"), x)

    assert program_with(lambda f: f, [1, 2]) == program_with(lambda f: f, [3, 4])
    for hides_its_array in (jax.jit, on_host):
        assert program_with(hides_its_array, [1, 2]) != program_with(hides_its_array, [3, 4])


def test_programs_that_read_other_inputs_of_one_shape_are_not_shared(dataset, tmp_path):
    def pulled_to(which):
        def loss(params, batch, outputs, step):
            zeros = 0.0 * batch["tokens"][0, :2]
            gaps = [zeros + np.float32([1, 2]), zeros + np.float32([30, 40])]
            return {"own": syntaxjax.LossTerm(gaps[which].sum(), None)}

        config = config_for(dataset, {"model.layers": 1, "train.steps": 1})
        syntaxjax.train(config, tmp_path / str(which), extra_loss=loss)
        return logged(tmp_path / str(which), "own")

    assert (pulled_to(0), pulled_to(1)) == ([3], [70])


def test_runs_whose_losses_have_parameters_of_other_shapes_follow_each_other(dataset, tmp_path):
    for target in ("tags", "relations"):
        keys = {"model.layers": 1, "train.steps": 1, "tag_head.weight": 1}
        syntaxjax.train(config_for(dataset, keys | {"tag_head.target": target}), tmp_path / target)
    assert logged(tmp_path / "tags", "tag_head") != logged(tmp_path / "relations", "tag_head")


def test_as_many_runs_are_stacked_as_the_memory_holds(dataset, alone):
    one_run = peak_bytes(trainer_for(dataset, SHARED).trace(0).lower().compile())

    def fitting(runs_in_memory, waiting=100, **more):
        keys = {"train.device_memory": runs_in_memory * one_run / GIB, "train.devices": 2}
        return runs_that_fit(validate(config_for(dataset, SHARED | keys | more)), waiting)

    assert fitting(3) == 2 * 2 and fitting(0.9) == 1
    # Two runs would leave two of four devices idle, which a large batch keeps busy.
    assert fitting(1000, 2, **{"train.devices": 4, "data.batch_size": 1024}) == 1


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("laptop", SHARED | {"train.accumulate": 2, "model.dtype": "bfloat16"}),
        ("step:tiny", STEP | {"model.layers": 1}),
    ],
)
def test_a_stack_lowers_for_accelerators_whose_chips_never_talk(dataset, name, settings):
    traced = Stack([trainer_for(dataset, settings, name)] * 7, jax.devices()).trace(0)
    for platform in ("cuda", "tpu"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "mhlo.num_partitions = 4" in text and "manual_computation" in text
        assert not re.search("all_reduce|all_gather|all_to_all|collective_permute", text)


def test_a_stack_keeps_a_tpus_attention_kernel(dataset):
    keys = {"model.layers": 1, "data.sequence_length": 128, "model.max_positions": 128}
    trainer = trainer_for(dataset, keys, "hybrid:tiny")
    fused = trainer.task.architecture.replace(attention="splash", attention_dropout=0.0)
    trainer = replace(trainer, task=replace(trainer.task, architecture=fused))
    lowered = Stack([trainer] * 8, jax.devices()).trace(0).lower(lowering_platforms=("tpu",))
    assert "tpu_custom_call" in lowered.as_text()


@pytest.mark.slow
def test_worker_processes_make_the_batches_of_this_one(dataset, caplog):
    caplog.set_level("INFO", "syntaxjax")
    trainers = [trainer_for(dataset, SHARED | keys) for keys in RUNS.values()]
    trainers += [trainer_for(dataset, STEP, "step:tiny"), trainer_for(dataset, {}, "hybrid:tiny")]
    pipelines = [trainer.task.pipeline for trainer in trainers]
    with contextlib.ExitStack() as held:
        makers = [held.enter_context(batch_maker(pipelines, 3, workers)) for workers in (0, 2)]
        jax.tree.map(np.testing.assert_array_equal, *(make(range(1, 3)) for make in makers))
    assert "One thread" not in caplog.text
