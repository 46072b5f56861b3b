"""A run that is too large for its devices splits its batch or recomputes, and learns the same."""

import math
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from support import BOTH_LOSSES, STEP, config_for, logged

import syntaxjax
from syntaxjax.hardware.compilation import planned
from syntaxjax.runs import fitting
from syntaxjax.training import hosts
from syntaxjax.training.memory import GIB, device_bytes, needed_bytes
from syntaxjax.training.microbatches import split_exactly
from syntaxjax.training.trainer import Trainer

NOISY = {"model.dropout": 0.3, "model.layers": 1, "train.steps": 2}


class Spread(syntaxjax.WeightedLoss):
    """It compares rows, so it depends on which of them are together."""

    name = "spread"

    def reads(self):
        return syntaxjax.Reads(hidden=[1])

    def terms(self, params, seen):
        return syntaxjax.LossTerm(seen.hidden[1].var(axis=0).sum(), 1)


@pytest.mark.slow
def test_a_run_in_little_memory_has_the_same_losses_and_settings(dataset, tmp_path):
    keys = BOTH_LOSSES | NOISY | {"train.devices": 2}
    whole = syntaxjax.train(config_for(dataset, keys | {"train.accumulate": 1}), tmp_path / "a").run
    little = config_for(dataset, keys | {"train.device_memory": 1e-5})
    split = syntaxjax.train(little, tmp_path / "b").run
    assert (whole.architecture.microbatches, whole.architecture.remat) == (1, False)
    assert (split.architecture.microbatches, split.architecture.remat) == (4, True)
    for key in ("loss", "attention_penalty", "gradient_norm", "dev_cross_entropy", "dev_targets"):
        np.testing.assert_allclose(logged(split.path, key), logged(whole.path, key), rtol=2e-5)
    assert split.identity.settings == whole.identity.settings


def test_a_t5s_parts_draw_the_dropout_of_the_whole(dataset):
    config = config_for(dataset, STEP | NOISY, "step:tiny")
    with planned(config, jax.devices()[:1]) as setup:
        task = setup.trainer.task
    batch = {name: rows[None, :2] for name, rows in task.pipeline.batch(0).items()}

    @jax.jit
    def totals(key):
        params = task.initial_params(key)

        def total(batch, key):
            return task.loss_terms(params, batch, 0, key, {})["cross_entropy"].total

        return [jax.vmap(total)(*split_exactly(batch, key[None], n)).sum() for n in (1, 2)]

    np.testing.assert_allclose(*totals(jax.random.key(0)), rtol=1e-6)


@pytest.mark.slow
def test_the_compiler_finds_a_split_that_fits_where_the_whole_batch_does_not():
    """The shipped config's rows and heads, in two narrow blocks."""
    keys = {"model.layers": 2, "model.width": 24, "model.feedforward": 24}
    config = syntaxjax.load_config("sudden_drops:baseline", keys | {"train.device_memory": 3})
    with planned(config, jax.devices()[:1], vocab_size=500) as setup:
        fitted = fitting.fit_in_memory(setup)
    maps, needed = 2 * 256 * 12 * 512 * 512 * 4, needed_bytes(fitted.trainer.trace(0).lower())
    assert 0 < needed < 3 * GIB < maps
    # A first estimate that is too high would skip splits that fit.
    assert maps / 2 < fitting._activation_bytes(setup) < needed * fitted.architecture.microbatches


@pytest.fixture
def compiled():
    """The splits that the compiler has been asked about."""
    return []


@pytest.fixture
def chosen(dataset, compiled, monkeypatch):
    """The choice for 16 rows of 1,024 tokens that take 16 GiB, or 4 with recomputation."""

    def choose(keys, most=math.inf):
        def needed(architecture):
            compiled.append((architecture.microbatches, architecture.remat))
            size = (4 if architecture.remat else 16) * GIB / architecture.microbatches
            return size if size < most else math.inf

        monkeypatch.setattr(fitting, "needed_bytes", needed)
        rows = {"data.batch_size": 16, "data.sequence_length": 1024, "model.max_positions": 1024}
        with planned(config_for(dataset, rows | keys), jax.devices()[:1]) as setup:
            architecture = fitting.fit_to_devices(setup).trainer.task.architecture
        return architecture.microbatches, architecture.remat

    def trace(trainer, step):
        return SimpleNamespace(lower=lambda: trainer.task.architecture)

    monkeypatch.setattr(Trainer, "trace", trace)
    monkeypatch.setattr(fitting, "_generous_bytes", lambda setup: math.inf)
    return choose


@pytest.mark.parametrize(
    ("memory", "keys", "expected"),
    [
        (20, {}, (1, False)),
        (5, {}, (4, False)),
        (3, {}, (2, True)),  # smaller microbatches would leave the device idle
        (3, {"model.remat": False}, (8, False)),
        (20, {"model.remat": True}, (1, True)),
        (5, {"train.accumulate": 1}, (1, True)),
        (5, {"train.accumulate": 2, "model.remat": False}, (1, False)),
        (5, {"components": [Spread], "spread.weight": 1}, (1, True)),
    ],
    ids=str,
)
def test_the_fastest_that_fits_is_chosen_and_what_the_user_set_stands(
    chosen, memory, keys, expected
):
    assert chosen(keys | {"train.device_memory": memory}) == expected


@pytest.mark.parametrize(
    ("memory", "estimate", "expected"),
    [
        (5, 16, [(4, False)]),
        (5, 1, [(1, False), (4, False)]),  # the compiler's first figure corrects a low estimate
        (5, 30, [(4, False)]),  # a high one does not bring recomputation
        (3, 16, [(4, False), (1, True), (2, True)]),
        (1.5, 16, [(1, True), (4, True)]),
    ],
    ids=str,
)
def test_splits_that_cannot_be_enough_are_not_compiled(
    chosen, compiled, monkeypatch, memory, estimate, expected
):
    monkeypatch.setattr(fitting, "_activation_bytes", lambda setup: estimate * GIB)
    assert chosen({"train.device_memory": memory}) == expected[-1]
    assert compiled == expected


def test_what_the_compiler_refuses_is_passed_over_and_in_the_end_is_an_error(chosen):
    assert chosen({"train.device_memory": 20}, most=5 * GIB) == (4, False)
    with pytest.raises(syntaxjax.UserError, match=r"does not fit.*mesh\.fsdp"):
        chosen({"train.device_memory": 20}, most=0)


def test_all_hosts_choose_for_the_one_with_the_least_memory(chosen, monkeypatch):
    monkeypatch.setattr(hosts, "exchange", lambda text: [text, str(min(5 * GIB, int(float(text))))])
    assert chosen({"train.device_memory": 20}) == (4, False)


def test_an_accelerator_is_asked_what_it_may_allocate():
    gpus = [SimpleNamespace(memory_stats=lambda n=n: {"bytes_limit": n}) for n in (60, 59)]
    assert device_bytes(SimpleNamespace(grid=SimpleNamespace(local_devices=gpus))) == 59
