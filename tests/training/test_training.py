"""What must not change a run's losses: devices, accumulation, interruptions and probes."""

import logging
import os
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import BOTH_LOSSES, config_for, logged, write
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import syntaxjax
from syntaxjax.runs.setup import set_up_run
from syntaxjax.runs.train import pretrain
from syntaxjax.runs.validation import validate
from syntaxjax.storage.records import read_records

STEPS = 6
BASE = BOTH_LOSSES | {"train.steps": STEPS, "checkpoint.keep_state": (3,)}


@pytest.fixture(scope="module")
def plain_run(dataset, tmp_path_factory):
    return syntaxjax.train(config_for(dataset, BASE), tmp_path_factory.mktemp("plain")).run.path


@pytest.mark.parametrize(
    "change",
    [
        pytest.param({"train.devices": 4}, marks=pytest.mark.slow),
        pytest.param({"train.accumulate": 4}, marks=pytest.mark.slow),
        {"train.devices": 2, "train.accumulate": 2, "model.remat": True},
    ],
    ids=str,
)
def test_splitting_the_batch_keeps_the_losses(dataset, plain_run, tmp_path, change):
    syntaxjax.train(config_for(dataset, BASE | change), tmp_path)
    for key in ("loss", "cross_entropy", "attention_penalty", "gradient_norm", "dev_cross_entropy"):
        np.testing.assert_allclose(logged(tmp_path, key), logged(plain_run, key), rtol=2e-5)


@pytest.mark.slow
def test_several_updates_a_call_keep_the_losses_across_stages_and_resumption(dataset, tmp_path):
    settings = BASE | {"model.dropout": 0.1, "attention_penalty.release_step": 5}
    settings |= {"train.steps": 11, "train.log_every": 4, "train.accumulate": 2}
    settings |= {"optimizer.decay": "constant", "optimizer.warmup_steps": 2}
    one = syntaxjax.train(config_for(dataset, settings), tmp_path / "one")
    several = settings | {"train.updates_per_call": 3, "train.profile": (1, 2)}
    for steps in (8, 11):
        last = syntaxjax.train(
            config_for(dataset, several | {"train.steps": steps}), tmp_path / "3"
        )
    for key in ("step", "loss", "attention_penalty", "gradient_norm", "tokens_seen"):
        expected, found = (
            [r.get(key, 0) for r in read_records(each.run.path / "metrics.jsonl") if "loss" in r]
            for each in (one, last)
        )
        np.testing.assert_allclose(found, expected, rtol=2e-5)
    assert len(list((tmp_path / "3" / "profile").rglob("*.xplane.pb"))) == 1


def test_the_log_has_one_training_line_for_each_step(plain_run):
    lines = [r for r in read_records(plain_run / "metrics.jsonl") if "loss" in r]
    assert [line["step"] for line in lines] == list(range(1, STEPS + 1))
    for line in lines:
        total = line["smoothed_cross_entropy"] + 0.1 * line["attention_penalty"]
        assert line["loss"] == pytest.approx(total, rel=1e-5)
        assert line["tokens_per_second"] > 0


def test_an_interrupted_run_resumes_exactly(dataset, tmp_path):
    def config(**more):
        return config_for(dataset, BASE | {"model.dropout": 0.1} | more)

    def interrupt(model):
        if model.step == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        return []

    whole = syntaxjax.train(config(), tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        pretrain(
            set_up_run(validate(config(**{"probes.every": 1}))), tmp_path / "cut", probe=interrupt
        )
    assert len(logged(tmp_path / "cut")) < STEPS
    resumed = syntaxjax.train(config(), tmp_path / "cut")
    assert logged(tmp_path / "cut") == logged(tmp_path / "whole")
    jax.tree.map(np.testing.assert_array_equal, resumed.params, whole.params)


def test_a_run_does_not_resume_under_other_settings(dataset, plain_run):
    with pytest.raises(syntaxjax.UserError, match=r"smoothing\.alpha"):
        syntaxjax.train(config_for(dataset, BASE | {"smoothing.alpha": 0.7}), plain_run)


def test_a_branch_equals_the_multistage_run(dataset, plain_run, tmp_path):
    released = BASE | {"attention_penalty.release_step": 3}
    syntaxjax.train(config_for(dataset, released), tmp_path / "whole")
    branch = released | {"train.branch_from": plain_run / "checkpoints" / "3"}
    syntaxjax.train(config_for(dataset, branch), tmp_path / "branch")
    assert logged(tmp_path / "branch") == logged(tmp_path / "whole") != logged(plain_run)
    assert len(logged(tmp_path / "branch", "attention_penalty")) == 3


def test_probing_changes_no_loss_and_reaches_tensorboard(dataset, synthetic, plain_run, tmp_path):
    probes = {"probes.names": "uas,pairs,fisher", "probes.every": 3, "probes.limit": 4}
    syntaxjax.train(config_for(dataset, BASE | probes | {"probes.pairs": synthetic[2]}), tmp_path)
    assert logged(tmp_path) == logged(plain_run)
    assert logged(tmp_path, "uas")[-1] == syntaxjax.attention_uas(tmp_path, limit=4)["uas"]
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in board.Scalars("pairs/accuracy")] == [0, 3, 6]
    assert [event.value for event in board.Scalars("loss")] == pytest.approx(logged(tmp_path))


def test_a_longer_run_compiles_nothing_more(dataset, tmp_path, caplog):
    def compilations(steps):
        caplog.clear()
        settings = BOTH_LOSSES | {"train.steps": steps, "eval.every": 2, "checkpoint.every": 2}
        settings |= {"model.layers": 1, "model.feedforward": 24}  # which no other test compiles
        with jax.log_compiles(), caplog.at_level(logging.WARNING):
            syntaxjax.train(config_for(dataset, settings), tmp_path / str(steps))
        return sum("Finished XLA compilation" in message for message in caplog.messages)

    assert compilations(1) > 0
    assert compilations(9) == 0


def test_a_loss_term_of_ones_own_is_trained_on_and_logged(dataset, tmp_path):
    def shrink(params, batch, outputs, step):
        real = batch["segments"] > 0
        size = jnp.square(outputs.layers[-1]).mean(-1)
        return {"size": syntaxjax.LossTerm(jnp.sum(size * real), real.sum(), weight=1000.0)}

    syntaxjax.train(config_for(dataset, {"train.steps": 20}), tmp_path, extra_loss=shrink)
    sizes = logged(tmp_path, "size")
    assert sizes[-1] < sizes[0]
    expected = np.add(logged(tmp_path, "cross_entropy"), np.multiply(1000, sizes))
    np.testing.assert_allclose(logged(tmp_path), expected, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mlm:tiny", "causal:tiny"])
def test_the_sign_of_the_weight_suppresses_or_promotes(dataset, tmp_path, name):
    def last_penalty(weight):
        settings = {"attention_penalty.weight": weight, "train.steps": 40}
        settings |= {"optimizer.learning_rate": 1e-2, "smoothing.kind": "syntactic"}
        syntaxjax.train(config_for(dataset, settings, name), tmp_path / str(weight))
        return np.mean(logged(tmp_path / str(weight), "attention_penalty")[-5:])

    assert last_penalty(-1.0) > 2 * last_penalty(1.0)


def test_training_learns(model):
    losses = logged(model.run.path, "dev_cross_entropy")
    assert losses[0] == pytest.approx(np.log(420), abs=0.1)
    assert losses[-1] < losses[0] - 1


def test_a_batch_with_no_target_or_arc_from_a_tiny_dataset_gives_no_nan(dataset, tmp_path):
    word = "{}\tHi\t_\tINTJ\t_\t_\t{}\tdep\t_\t_\n".format
    trees = write(tmp_path / "tiny.conllu", f"{word(1, 0)}\n" * 40 + word(1, 0) + word(2, 1))
    syntaxjax.prepare(
        trees, tmp_path / "tiny", dev=write(tmp_path / "d.txt", "Hi"), tokenizer=dataset
    )
    settings = BOTH_LOSSES | {"masking.rate": 1e-6, "attention_penalty.normalize": "arc"}
    settings |= {"optimizer.warmup_steps": 0, "data.batch_size": 2, "train.steps": 8}
    syntaxjax.train(config_for(tmp_path / "tiny", settings), tmp_path / "run")
    assert logged(tmp_path / "run", "cross_entropy") == [0] * 8
    assert min(logged(tmp_path / "run", "attention_penalty")) == 0
    assert np.isfinite(logged(tmp_path / "run", "gradient_norm")).all()


def test_a_run_that_ends_at_the_unigram_loss_is_marked(dataset, plain_run, caplog):
    syntaxjax.train(config_for(dataset, BASE), plain_run)
    assert "learned little else" in caplog.text
