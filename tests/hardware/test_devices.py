"""What each kind of device gets by default, and what a run keeps when it moves to another."""

import itertools
import shutil
from types import SimpleNamespace

import jax
import pytest
from support import config_for

import syntaxjax
from syntaxjax.hardware.compilation import planned
from syntaxjax.runs.resuming import start_run
from syntaxjax.runs.setup import set_up_run
from syntaxjax.runs.train import new_record
from syntaxjax.runs.validation import validate
from syntaxjax.training.mesh import Mesh


def on_a_gpu(monkeypatch, capability):
    class Gpus(Mesh):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.platform, self.device = "gpu", SimpleNamespace(compute_capability=capability)

    monkeypatch.setattr("syntaxjax.runs.setup.Mesh", Gpus)


@pytest.mark.parametrize(
    ("capability", "asked", "dtype"),
    [
        ("7.5", "auto", "float32"),
        ("7.5", "bfloat16", "bfloat16"),
        ("8.0", "auto", "bfloat16"),
        ("12.0", "auto", "bfloat16"),
        ("gfx90a", "auto", "bfloat16"),
    ],
)
def test_only_a_gpu_that_has_bfloat16_gets_it(dataset, monkeypatch, capability, asked, dtype):
    on_a_gpu(monkeypatch, capability)
    with planned(config_for(dataset, {"model.dtype": asked}), jax.devices()[:1]) as setup:
        assert setup.architecture.dtype == dtype


def test_float32_on_a_gpu_is_exact_and_has_none_of_the_cpus_tuning(dataset, monkeypatch):
    on_a_gpu(monkeypatch, "7.5")
    with planned(config_for(dataset, {"model.layers": 1}), jax.devices()[:1]) as setup:
        text = setup.trainer.trace(0).lower(lowering_platforms=("cuda",)).as_text()
    matmuls = [line for line in text.splitlines() if "dot_general" in line]
    assert matmuls and all("HIGHEST" in line for line in matmuls)
    assert text.count("optimization_barrier") <= 3  # those that keep activations from being stored


@pytest.mark.parametrize("is_branch", [False, True])
def test_a_run_keeps_its_precision_on_other_hardware_and_records_both(
    masked, dataset, tmp_path, monkeypatch, is_branch
):
    folder = tmp_path / "run"
    keys = {"train.steps": 80, "optimizer.learning_rate": 1e-2}
    if is_branch:
        keys["train.branch_from"] = masked.run.path
        folder.mkdir()
    else:
        shutil.copytree(masked.run.path, folder)
    on_a_gpu(monkeypatch, "9.0")
    config = validate(config_for(dataset, keys))
    setup = set_up_run(config, workdir=folder)
    run = start_run(folder, new_record(setup) | {"device": "H100"}, setup.dataset, setup.tokenizer)
    assert setup.architecture.dtype == "float32"
    assert run.record["hardware"] == [
        {"from_step": 0, "device": "cpu", "dtype": "float32", "attention": "plain"},
        {"from_step": 60, "device": "H100", "dtype": "float32", "attention": "plain"},
    ]
    afresh = set_up_run(config.replace({"train.branch_from": ""}), workdir=tmp_path / "new")
    assert afresh.architecture.dtype == "bfloat16"


@pytest.mark.parametrize(("count", "advice"), [(3, "1, 2, or"), (5, "1, 2, 4, or")])
def test_tpu_chips_that_form_no_rectangle_are_refused(count, advice):
    kind = {"platform": "tpu", "device_kind": "TPU v5 lite", "core_on_chip": 0}
    places = itertools.product(range(4), range(2))
    chips = [SimpleNamespace(coords=(x, y, 0), **kind) for y, x in places]
    with pytest.raises(syntaxjax.UserError, match=f"train.devices to {advice}"):
        Mesh(chips[:count])
