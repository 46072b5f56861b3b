"""The floor of the held-out loss, and what a run is told about how it ended."""

import dataclasses

import jax
import numpy as np
import pytest
from support import config_for, logged

from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.objectives.unigram import unigram_losses
from syntaxjax.runs.run import plateau_warning, worsening_warning
from syntaxjax.runs.setup import set_up
from syntaxjax.runs.validation import validate


def tasks_of(dataset, name, keys=None):
    config = validate(config_for(dataset, {"eval.tokens": 1500} | (keys or {}), name))
    return set_up(config, Dataset(dataset), jax.devices()[:1]).tasks


def smoothed_frequencies(dataset):
    counts = Dataset(dataset).token_counts
    seen = np.count_nonzero(counts)
    return (counts + seen / len(counts)) / (counts.sum() + seen)


def held_out(tasks, name):
    return np.concatenate([batch[name] for batch in tasks.held_out()])


def unigram_loss(dataset, labels):
    """The end token is predicted as often as it occurs."""
    labels = labels[labels >= 0]
    is_end = labels == Dataset(dataset).tokenizer.special("end")
    text = (1 - is_end.mean()) * smoothed_frequencies(dataset)[labels]
    return -np.log(np.where(is_end, is_end.mean(), text)).mean()


@pytest.mark.parametrize("name", ["causal:tiny", "mlm:tiny"])
def test_the_floor_is_taken_on_the_held_out_targets(dataset, name):
    tasks = tasks_of(dataset, name)
    expected = unigram_loss(dataset, held_out(tasks, "labels"))
    assert tasks.unigram_losses() == pytest.approx({"dev_unigram_loss": expected}, abs=2e-3)


def test_a_hybrids_floor_is_weighted_as_its_loss_is(dataset):
    keys = {"masking.mask_share": 1, "masking.random_share": 0, "masking.rate": 0.2}
    tasks = tasks_of(dataset, "hybrid:tiny", keys)
    labels, is_causal = held_out(tasks, "labels"), held_out(tasks, "causal")
    losses = [unigram_loss(dataset, labels[rows]) for rows in (is_causal, ~is_causal)]
    weights = (labels[is_causal] >= 0).sum(), (labels[~is_causal] >= 0).sum() / 0.2
    expected = {
        "dev_unigram_loss": np.average(losses, weights=weights),
        "dev_masked_unigram_loss": losses[1],
    }
    assert tasks.unigram_losses() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", ["mlm:tiny", "hybrid:tiny"])
def test_a_target_that_is_left_unchanged_can_be_copied(dataset, name):
    keys = {"masking.mask_share": 0.5, "masking.random_share": 0}
    is_hybrid = name.startswith("hybrid")
    tasks = tasks_of(dataset, name, keys | ({"hybrid.causal_share": 0} if is_hybrid else {}))
    labels = held_out(tasks, "labels")
    shown = np.take_along_axis(held_out(tasks, "tokens"), held_out(tasks, "scored") + is_hybrid, 1)
    hidden = labels[(labels >= 0) & (shown != labels)]
    expected = -np.log(smoothed_frequencies(dataset)[hidden]).sum() / (labels >= 0).sum()
    assert tasks.unigram_losses()["dev_unigram_loss"] == pytest.approx(expected)


def test_unseen_tokens_of_a_large_vocabulary_take_little_mass(dataset):
    counts = np.pad([0] * 10 + [50, 50], (0, 50_000))
    tokenizer = Dataset(dataset).tokenizer

    def floor(*labels):
        batch = {"tokens": np.array([labels]), "labels": np.array([labels])}
        return unigram_losses([batch], counts, tokenizer, True, True)["dev_unigram_loss"]

    assert floor(10, 11) == pytest.approx(np.log(2), abs=0.03)
    assert np.log(50_000) < floor(99) < np.inf


def test_a_run_logs_its_floor(model, dataset):
    name = "causal:tiny" if model.objective.causal else "mlm:tiny"
    expected = unigram_loss(
        dataset, held_out(tasks_of(dataset, name, {"eval.tokens": 300}), "labels")
    )
    assert logged(model.run.path, "dev_unigram_loss")[-1] == model.run.unigram_loss
    assert model.run.unigram_loss == pytest.approx(expected, abs=2e-3)


def log_of(*losses, **last):
    lines = [{"dev_cross_entropy": loss, "dev_unigram_loss": 3.0} for loss in losses]
    return [*lines[:-1], lines[-1] | last]


def test_a_run_is_judged_by_the_floor_of_its_own_targets(causal):
    run = causal.run
    assert run.record["dataset"]["unigram_entropy"] > 4  # by which this run would pass
    assert "learned little else" in plateau_warning(run, log_of(6, 2.95))
    assert plateau_warning(run, log_of(6, 2.7)) is None
    masked_rows = {"dev_masked_cross_entropy": 2.0, "dev_masked_unigram_loss": 2.0}
    assert "of masked rows" in plateau_warning(run, log_of(6, 2.7, **masked_rows))
    older = [{"dev_cross_entropy": run.record["dataset"]["unigram_entropy"]}]
    assert "learned little else" in plateau_warning(run, older)


def test_a_run_that_got_worse_is_told_why_and_not_to_train_longer(causal):
    run, risen = causal.run, log_of(5.4, 14.9)
    assert plateau_warning(run, risen) is None
    assert "from 5.40 to 14.90. The learning rate" in worsening_warning(run, risen)
    assert worsening_warning(run, log_of(5.4, 5.3)) is None

    config = run.record["config"]
    config = config | {"model": config["model"] | {"pretrained": "gpt2"}}
    continued = dataclasses.replace(run, record=run.record | {"config": config})
    assert "`continued`" in worsening_warning(continued, risen)

    overfitted = {"cross_entropy": 0.2, "epochs": 30}
    assert "overfitted" in worsening_warning(continued, log_of(2, 2.5, **overfitted))
    assert "overfitted" in plateau_warning(run, log_of(6, 2, 3.5, **overfitted))
