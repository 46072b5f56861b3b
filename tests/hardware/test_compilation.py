import functools
import importlib.util
import math
from types import SimpleNamespace

import jax
import pytest
from numpy.testing import assert_allclose
from support import BOTH_LOSSES, SMALL, STEP, command, config_for

import syntaxjax
from syntaxjax.hardware import compilation
from syntaxjax.training.mesh import Mesh
from syntaxjax.training.trainer import Trainer

ROWS, LENGTH, VOCABULARY = 8, 40, 1001
SHAPE = SMALL | {"data.batch_size": ROWS, "data.sequence_length": LENGTH, "train.devices": 0}
FAMILIES = {"mlm:tiny": BOTH_LOSSES, "causal:tiny": BOTH_LOSSES, "step:tiny": STEP}
TOO_MANY_TEMPORARIES = (
    "RESOURCE_EXHAUSTED: the total memory required for HLO temporaries (21.67G) exceeds available "
    "HBM (15.75G)."
)


def test_the_command_reports_a_cost_that_agrees_with_a_count_by_formula(capsys):
    flags = [f"--config.{key}={value}" for key, value in SHAPE.items()]
    flags += ["--config.train.accumulate=2", f"--vocab_size={VOCABULARY}"]
    report = command(capsys, "compile", "--config=causal:tiny", "--topology=cpu:2", *flags)
    width, hidden, layers = 16, 32, 2
    per_token = (
        layers * (4 * width**2 + 2 * width * hidden + 2 * LENGTH * width) + width * VOCABULARY
    )
    assert report["flops"] == 3 * 2 * ROWS * LENGTH * per_token
    assert 3 * 4 * report["parameters"] < report["state_and_batch_bytes"] < report["peak_bytes"]
    assert report["fits"] is True
    # Data parallelism sums gradients, and sends nothing else of any size.
    assert list(report["collectives"]) == ["all-reduce"]


def test_what_needs_more_than_a_device_has_does_not_fit(monkeypatch):
    small = compilation.find_topology("cpu:1")._replace(memory_bytes=100_000)
    monkeypatch.setattr(compilation, "find_topology", lambda name: small)
    keys = SHAPE | {"model.remat": False, "train.accumulate": 1, "model.layers": 1}
    report = syntaxjax.compile_update(syntaxjax.load_config("mlm:tiny", keys), "cpu:1")
    assert report["fits"] is False and report["peak_bytes"] > 100_000


def test_a_refusal_by_the_compiler_gives_the_memory_that_it_names():
    report = compilation.refusal("RESOURCE_EXHAUSTED: out of memory. Used 20.50G of 15.75G hbm.")
    assert (report["peak_bytes"], report["fits"]) == (20.5 * 2**30, False)
    assert compilation.refusal("RESOURCE_EXHAUSTED")["peak_bytes"] is None
    assert compilation.refusal(TOO_MANY_TEMPORARIES)["peak_bytes"] == round(21.67 * 2**30)


def test_a_chip_has_less_memory_to_use_than_it_is_sold_with(monkeypatch):
    from jax.experimental import topologies

    monkeypatch.setattr(importlib.util, "find_spec", lambda name: True)
    monkeypatch.setattr(topologies, "get_topology_desc", lambda *_: SimpleNamespace(devices=[0]))
    assert compilation.find_topology("v5e:1x1").memory_bytes == 15.75 * 2**30


def test_training_that_runs_out_of_memory_gets_the_same_advice(dataset, tmp_path, monkeypatch):
    def refuse(*_):
        raise jax.errors.JaxRuntimeError(TOO_MANY_TEMPORARIES)

    monkeypatch.setattr(Trainer, "initial_state", refuse)
    with pytest.raises(syntaxjax.UserError, match=r"train\.accumulate.*21\.67G"):
        syntaxjax.train(config_for(dataset), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize("mesh", [{"fsdp": 4}, {"fsdp": 2, "tensor": 2}], ids=str)
def test_no_device_is_sent_logits_attention_maps_or_others_rows(name, mesh):
    settings = SHAPE | FAMILIES[name] | {f"mesh.{axis}": size for axis, size in mesh.items()}
    config = syntaxjax.load_config(name, settings | {"model.width": 24, "model.feedforward": 56})
    with compilation.planned(config, jax.devices(), VOCABULARY) as setup:
        step = compilation.costliest_step(setup)
        text = setup.trainer.trace(step).lower().compile().as_text()
    found = compilation.transfers(text)
    assert {"all-gather", "all-reduce"} <= {each.kind for each in found}
    padded = setup.architecture.vocab_size + setup.architecture.vocab_padding
    widths = {24, 24 // mesh["fsdp"], 1}
    for each in found:
        sizes = [size for size in each.shape if size > 1]
        if wide := {VOCABULARY, padded, math.ceil(padded / mesh.get("tensor", 1))} & set(sizes):
            assert math.prod(sizes) // max(wide) in widths, each  # a table or its bias
        assert sizes.count(LENGTH) < 2 or each.kind != "all-gather", each
        assert ROWS * LENGTH not in sizes and sizes[:2] != [ROWS, LENGTH], each


@pytest.mark.parametrize("name", FAMILIES)
def test_the_update_lowers_for_a_tpu_and_a_gpu_with_their_defaults(name, monkeypatch):
    class Accelerators(Mesh):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.platform = "tpu"

    monkeypatch.setattr("syntaxjax.runs.setup.Mesh", Accelerators)
    config = syntaxjax.load_config(name, SHAPE | FAMILIES[name] | {"mesh.tensor": 2})
    with compilation.planned(config, jax.devices(), VOCABULARY) as setup:
        step = compilation.costliest_step(setup)
        traced = setup.trainer.trace(step)
    for platform in ("tpu", "cuda"):
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        assert "1024x" in text
        assert "xbf16>" in text


def test_the_cpu_compiler_keeps_the_barriers_and_they_change_no_result(dataset, monkeypatch):
    def after_an_update():
        config = config_for(dataset, {"model.dropout": 0.1, "optimizer.warmup_steps": 0})
        with compilation.planned(config, jax.devices()[:1]) as setup:
            update = setup.trainer.trace(0).lower().compile()
            batch = setup.trainer.mesh.place_batch(setup.trainer.batch(0))
            state, constants = setup.trainer.initial_state({}), setup.trainer.program(0).constants
            state, metrics = update(state, constants, batch, setup.trainer.inputs(0))
        return update.as_text().count(" opt-barrier("), (state.opt_state, metrics)

    barriers, ours = after_an_update()
    monkeypatch.setattr("syntaxjax.models.cpu_kernels.COMPILER_OPTIONS", {})
    by_default, expected = after_an_update()
    assert barriers > 0 == by_default
    jax.tree.map(functools.partial(assert_allclose, rtol=1e-4, atol=1e-8), ours, expected)


def test_a_penalty_that_starts_later_is_compiled():
    config = syntaxjax.load_config("mlm:tiny", {"attention_penalty.changes": ((100, 0.1),)})
    with compilation.planned(config, jax.devices()[:1]) as setup:
        assert setup.trainer.loss_schedule(compilation.costliest_step(setup))


def test_a_budget_in_epochs_needs_no_dataset_however_large_the_batch():
    with compilation.planned(syntaxjax.load_config("babylm:hybrid_strict"), jax.devices()) as setup:
        assert setup.trainer.task.pipeline.batch(0)["tokens"].shape == (256, 512)


@pytest.mark.slow
@pytest.mark.parametrize("size", ["small", "base"])
def test_the_papers_t5_needs_no_download(size):
    config = syntaxjax.load_config(f"step:{size}_t5")
    with compilation.planned(config, jax.devices()[:1]) as setup:
        count = sum(leaf.size for leaf in jax.tree.leaves(setup.trainer.state_shapes.params))
    assert count == {"small": 60_506_624, "base": 222_903_552}[size]


def test_mistakes_are_named(monkeypatch):
    config = syntaxjax.load_config("mlm:tiny")
    with pytest.raises(syntaxjax.UserError, match="such as v5e:2x4"):
        syntaxjax.compile_update(config, "v5litepod-8")
    with pytest.raises(syntaxjax.UserError, match="Use 30 or 33"):
        syntaxjax.compile_update(config, "cpu:3")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(syntaxjax.UserError, match=r"\[tpu\]"):
        syntaxjax.compile_update(config, "v5e:2x4")
