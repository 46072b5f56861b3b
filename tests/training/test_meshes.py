"""How a run is split over devices must not change its losses."""

import functools
from dataclasses import replace

import jax
import numpy as np
import pytest
from processes import finish, start_in_turn
from support import BOTH_LOSSES, SENTENCES, STEP, config_for, logged

import syntaxjax
from syntaxjax.cli.main import main
from syntaxjax.hardware.compilation import planned
from syntaxjax.inference import batches
from syntaxjax.step.even_layout import EvenLayout

# Every block is split alike, and each takes long to compile. test_hosts.py splits two.
ONE_BLOCK = {"model.layers": 1, "model.heads": 4}
FAMILIES = {
    "mlm:tiny": BOTH_LOSSES | ONE_BLOCK | {"model.dropout": 0.1},
    "causal:tiny": ONE_BLOCK | {"smoothing.kind": "uniform", "model.tie_embeddings": False},
    "step:tiny": STEP | ONE_BLOCK | {"model.gated": True, "optimizer.kind": "adafactor"},
}
MESHES = {
    "data": {},
    "fsdp": {"mesh.fsdp": 8},
    "tensor": {"mesh.tensor": 4},
    "all": {"mesh.fsdp": 2, "mesh.tensor": 2, "model.vocab_multiple": 128},
}


@pytest.fixture(scope="module", params=FAMILIES)
def alone(request, dataset, tmp_path_factory):
    """A config's name, and its run on one device."""
    config = config_for(dataset, FAMILIES[request.param], request.param)
    return request.param, syntaxjax.train(config, tmp_path_factory.mktemp("alone"))


def assert_same_losses(run, expected):
    assert logged(run, "dev_targets") == logged(expected, "dev_targets")
    for key in ("loss", "cross_entropy", "gradient_norm", "dev_cross_entropy"):
        found = logged(run, key)
        np.testing.assert_allclose(found, logged(expected, key), rtol=2e-5, err_msg=run.name)


@pytest.mark.slow
def test_a_split_model_with_a_padded_vocabulary_trains_alike(dataset, alone, tmp_path):
    name, expected = alone
    settings = FAMILIES[name] | MESHES["all"] | {"train.devices": 4}
    model = syntaxjax.train(config_for(dataset, settings, name), tmp_path)
    assert_same_losses(tmp_path, expected.run.path)
    stored = syntaxjax.load_model(tmp_path)
    jax.tree.map(np.testing.assert_array_equal, stored.params, model.params)
    assert stored.architecture == expected.architecture


@pytest.mark.slow
def test_eight_devices_train_as_one_does(dataset, alone, tmp_path):
    name, expected = alone
    settings = FAMILIES[name] | {"data.path": dataset}
    runs = {tmp_path / mesh: settings | keys for mesh, keys in MESHES.items()}
    (said,) = finish(start_in_turn(runs, name, devices=8))
    assert said.count("8 x cpu") == len(runs)
    for run in runs:
        assert_same_losses(run, expected.run.path)


def test_probes_that_split_their_rows_over_devices_score_alike(alone, monkeypatch):
    def measured():
        scores = syntaxjax.score_sentences(model, SENTENCES[:2])
        return scores, syntaxjax.generate(model, SENTENCES[:4], max_tokens=4) if t5 else None

    model, t5 = alone[1], alone[0] == "step:tiny"
    monkeypatch.setattr(batches, "_CPU_BATCH", 2**14)
    scores, outputs = measured()
    monkeypatch.setattr(batches, "_devices", lambda model: jax.devices())
    assert measured() == (pytest.approx(scores, rel=1e-6), outputs)


def test_the_state_is_made_split(dataset):
    config = config_for(dataset, {"mesh.fsdp": 2, "mesh.tensor": 2})
    with planned(config, jax.devices()) as setup:
        state = setup.trainer.initial_state({})
    large = [leaf for leaf in jax.tree.leaves(state) if leaf.shape in ((420, 16), (16, 32))]
    assert len(large) == 3 * (1 + 2)  # a weight and two moments; the tokens and two layers
    assert all(4 * leaf.addressable_data(0).size == leaf.size for leaf in large)


def test_a_host_makes_its_own_rows_as_they_are_in_the_whole_batch(dataset):
    with planned(config_for(dataset), jax.devices()[:1]) as setup:
        task, own = setup.trainer.task, np.arange(8) % 4 >= 2
        whole, mine = task.pipeline.batch(3), task.pipeline.batch(3, lambda rows: own)
    assert not mine["segments"][~own].any()
    for name in whole:
        np.testing.assert_array_equal(mine[name][own], whole[name][own])


def test_the_layout_for_accelerators_gives_t5_the_same_loss(dataset):
    def first_loss(task):
        params = task.initial_params(jax.random.key(0))
        return task.loss_terms(params, task.pipeline.batch(0), 0, None, {})["cross_entropy"][:2]

    with planned(config_for(dataset, STEP, "step:tiny"), jax.devices()[:1]) as setup:
        task = setup.trainer.task
        layout = EvenLayout.of(task.pipeline.source, devices=2)
        other = replace(task, pipeline=replace(task.pipeline, layout=layout))
        losses = [jax.jit(functools.partial(first_loss, t))() for t in (task, other)]
    np.testing.assert_allclose(*losses, rtol=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mesh.fsdp": 3}, "can be 1, 2, 4"),
        ({"mesh.tensor": 4}, r"2 heads.*can be 1, 2\."),
        ({"mesh.fsdp": 4, "model.width": 18}, r"width, 18. It can be 1, 2\."),
        ({"mesh.tensor": 2, "data.batch_size": 7}, "Use 6 or 8"),
        ({"mesh.tensor": 0}, "above 0"),
    ],
)
def test_a_mesh_that_does_not_divide_names_one_that_would(dataset, tmp_path, settings, message):
    with pytest.raises(syntaxjax.UserError, match=message):
        syntaxjax.train(config_for(dataset, settings | {"train.devices": 4}), tmp_path)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--processes=2"], "Give --coordinator"),
        (["--coordinator=localhost", "--processes=2", "--process_id=0"], "HOST:PORT"),
        (["--coordinator=localhost:1", "--processes=2", "--process_id=2"], "below 2"),
    ],
)
def test_incomplete_flags_for_hosts_are_refused(tmp_path, capsys, flags, message):
    assert main(["train", "--config=mlm:tiny", f"--workdir={tmp_path}", *flags]) == 1
    assert message in capsys.readouterr().err
