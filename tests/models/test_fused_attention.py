"""The TPU kernel runs here in Pallas's interpreter. cuDNN's is lowered, and XLA's stands in."""

import dataclasses
import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from support import BOTH_LOSSES, config_for

import syntaxjax
from syntaxjax.hardware import compilation
from syntaxjax.hardware.check import errors, loss_and_gradients, sharpened
from syntaxjax.models import fused_attention, kernel_check
from syntaxjax.models.architecture import Architecture
from syntaxjax.models.attention_mask import AttentionMask, segment_mask
from syntaxjax.models.fused_attention import obstacle, splash_block
from syntaxjax.runs.fitting import choose_attention
from syntaxjax.training.mesh import Mesh

ROWS = BOTH_LOSSES | {"data.sequence_length": 128, "model.max_positions": 128}
LOCAL_BLOCKS = {"modernbert.global_every": 2, "modernbert.local_window": 3}
SHAPE = Architecture("bert", 100, 2, 16, 2, 64, 64, False, dtype="bfloat16", attention="cudnn")
H100 = SimpleNamespace(compute_capability="9.0", device_kind="NVIDIA H100")


def pretend(monkeypatch, platform):
    class Accelerators(Mesh):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.platform, self.device = platform, H100

    monkeypatch.setattr("syntaxjax.runs.setup.Mesh", Accelerators)


def in_place_of_cudnn(monkeypatch, change=lambda *arrays: arrays):
    """XLA's form of the function that we call, after a `change` to q, k, v and the mask."""
    attend = jax.nn.dot_product_attention

    def by_xla(*arrays, mask, is_causal, implementation):
        *arrays, mask = change(*arrays, mask)
        return attend(*arrays, mask=mask, is_causal=is_causal)

    monkeypatch.setattr(jax.nn, "dot_product_attention", by_xla)


@pytest.fixture(autouse=True)
def nothing_remembered():
    yield
    kernel_check.disagreement.cache_clear()
    kernel_check._errors.clear_cache()


@pytest.mark.parametrize(
    ("name", "length", "keys"),
    [
        ("causal:tiny", 640, {"data.batch_size": 1, "model.layers": 1}),  # in five narrow blocks
        ("hybrid:tiny", 256, {"data.batch_size": 2, **LOCAL_BLOCKS}),  # in one wide block
    ],
)
def test_splash_gives_the_plain_loss_and_gradients_with_the_penalty(
    dataset, name, length, keys, monkeypatch
):
    interpreted = functools.partial(splash.make_splash_mha_single_device, interpret=True)
    monkeypatch.setattr(splash, "make_splash_mha_single_device", interpreted)
    keys = keys | {"data.sequence_length": length, "model.max_positions": length}
    with compilation.planned(config_for(dataset, ROWS | keys, name), jax.devices()[:1]) as plain:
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


@pytest.mark.parametrize(
    ("platform", "lowered_for", "call"),
    [("tpu", "tpu", "tpu_custom_call"), ("gpu", "cuda", "__cudnn$fmhaScaleBiasSoftmaxBackward")],
)
def test_by_default_a_hybrid_lowers_to_the_kernel_on_a_mesh_and_in_microbatches(
    dataset, monkeypatch, platform, lowered_for, call
):
    pretend(monkeypatch, platform)
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 91000)
    keys = ROWS | {"mesh.tensor": 2, "train.accumulate": 2, "model.layers": 1}
    with compilation.planned(config_for(dataset, keys, "hybrid:tiny"), jax.devices()) as setup:
        trainer = choose_attention(setup, check=False).trainer
    traced = dataclasses.replace(trainer, updates_per_call=4).trace(0)
    assert call in traced.lower(lowering_platforms=(lowered_for,)).as_text()


def test_mapped_over_runs_the_gpus_kernel_gives_each_its_own_gradients(monkeypatch):
    in_place_of_cudnn(monkeypatch)
    random = np.random.default_rng(0)
    arrays = random.standard_normal((3, 3, 2, 8, 2, 8), np.float32)  # runs, then q, k and v
    segments = np.sort(random.integers(0, 3, (3, 2, 8)))

    def gradients(attend, arrays, segments):
        causal = jnp.array([True, False])
        mask = AttentionMask(segment_mask(segments, causal), segments=segments, causal=causal)
        return jax.grad(lambda arrays: jnp.sum(attend(*arrays, mask) ** 2))(arrays)

    def by_hand(q, k, v, mask):
        scores = jnp.einsum("bmhd,bthd->bhmt", q, k) / 8**0.5
        return jnp.einsum("bhmt,bthd->bmhd", jax.nn.softmax(scores, where=mask.visible[:, None]), v)

    found, expected = (
        jax.jit(jax.vmap(functools.partial(gradients, attend)))(arrays, segments)
        for attend in (functools.partial(fused_attention.fused_attention, SHAPE), by_hand)
    )
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("change", "attention"),
    [
        (lambda q, k, v, mask: (q, k, v, mask), "cudnn"),
        (lambda q, k, v, mask: (q, k, v, mask | jnp.roll(mask, 1, -1)), "plain"),
        (lambda q, k, v, mask: (q, (k + jax.lax.stop_gradient(k)) / 2, v, mask), "plain"),
    ],
    ids=["right", "one key too many", "right but for a gradient"],
)
def test_a_kernel_is_used_only_if_it_agrees_on_the_device(dataset, monkeypatch, change, attention):
    pretend(monkeypatch, "gpu")
    in_place_of_cudnn(monkeypatch, change)
    with compilation.planned(config_for(dataset), jax.devices()[:1]) as setup:
        assert choose_attention(setup).trainer.task.architecture.attention == attention


def test_a_kernel_that_does_not_run_is_left_out_or_refused_if_asked_for(dataset, monkeypatch):
    def attention(asked):
        config = config_for(dataset, {"model.attention": asked})
        with compilation.planned(config, jax.devices()[:1]) as setup:
            return choose_attention(setup).architecture.attention

    pretend(monkeypatch, "gpu")
    assert attention("auto") == attention("plain") == "plain"
    with pytest.raises(syntaxjax.UserError, match="cuDNN is not detected"):
        attention("fused")


@pytest.mark.parametrize(
    ("changes", "capability", "reason"),
    [
        ({}, "9.0", None),
        ({}, "7.5", "Ampere"),
        ({}, "gfx90a", "NVIDIA"),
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
