"""The TPU kernel runs here in Pallas's interpreter. `syntaxjax check` tests the GPU's."""

import dataclasses
import functools
from types import SimpleNamespace

import jax
import pytest
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from support import BOTH_LOSSES, config_for

import syntaxjax
from syntaxjax.hardware import compilation
from syntaxjax.hardware.check import errors, loss_and_gradients, sharpened
from syntaxjax.models.architecture import Architecture
from syntaxjax.models.fused_attention import obstacle, splash_block
from syntaxjax.training.mesh import Mesh

ROWS = BOTH_LOSSES | {"data.sequence_length": 128, "model.max_positions": 128}


@pytest.mark.parametrize(("name", "length"), [("mlm:tiny", 256), ("causal:tiny", 640)])
def test_splash_gives_the_plain_loss_and_gradients_with_the_penalty(
    dataset, name, length, monkeypatch
):
    """In one wide block, and in five narrow ones."""
    interpreted = functools.partial(splash.make_splash_mha_single_device, interpret=True)
    monkeypatch.setattr(splash, "make_splash_mha_single_device", interpreted)
    keys = {"data.batch_size": 1, "data.sequence_length": length, "model.max_positions": length}
    config, cpu = config_for(dataset, ROWS | keys | {"model.layers": 1}, name), jax.devices()[0]
    with compilation.planned(config, [cpu]) as plain:
        task = plain.trainer.task
    with_kernel = dataclasses.replace(
        task, architecture=task.architecture.replace(attention="splash")
    )
    fused = dataclasses.replace(plain, trainer=dataclasses.replace(plain.trainer, task=with_kernel))
    params = sharpened(jax.jit(task.initial_params)(jax.random.key(0)))
    found = errors(*(loss_and_gradients(each, params) for each in (fused, plain)))
    assert found["loss_error"] < 1e-6 and 0 < found["gradient_error"] < 1e-4


def test_splash_takes_the_widest_blocks_that_divide_a_row():
    assert [*map(splash_block, (128, 256, 640, 768, 2048))] == [128, 256, 128, 384, 512]


def test_the_fused_update_lowers_for_a_tpu_mesh(dataset, monkeypatch):
    class Tpus(Mesh):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.platform = "tpu"

    monkeypatch.setattr("syntaxjax.runs.setup.Mesh", Tpus)
    config = config_for(dataset, ROWS | {"model.attention": "fused", "mesh.tensor": 2})
    with compilation.planned(config, jax.devices()) as setup:
        trainer = dataclasses.replace(setup.trainer, updates_per_call=4)
        text = trainer.trace(0).lower(lowering_platforms=("tpu",)).as_text()
    assert "tpu_custom_call" in text


@pytest.mark.parametrize(
    ("changes", "capability", "reason"),
    [
        ({}, "9.0", None),
        ({}, "7.5", "Ampere"),
        ({"attention_dropout": 0.1}, "9.0", "attention_dropout"),
        ({"dtype": "float32"}, "9.0", "bfloat16"),
        ({"heads": 16}, "9.0", "head width"),
        ({"positions": "relative"}, "9.0", "relative positions"),
    ],
)
def test_a_kernel_is_used_only_where_it_is_exact(changes, capability, reason):
    shape = Architecture("bert", 100, 2, 64, 2, 64, 64, False, dtype="bfloat16")
    gpu = SimpleNamespace(compute_capability=capability, device_kind="NVIDIA")
    found = obstacle(dataclasses.replace(shape, **changes), 64, gpu, "gpu")
    assert reason in found if reason else found is None


def test_asking_for_a_kernel_on_a_cpu_is_an_error(dataset, tmp_path):
    with pytest.raises(syntaxjax.UserError, match="GPU or a TPU"):
        syntaxjax.train(config_for(dataset, {"model.attention": "fused"}), tmp_path / "run")
