"""A run's later seeds trace nothing again, and learn what they would have learned alone."""

import gc
import weakref

import pytest
from support import BOTH_LOSSES, config_for, logged

import syntaxjax
from syntaxjax.objectives.task import LanguageModelTask
from syntaxjax.training.compiled import shared_traces


@pytest.fixture
def train(dataset, tmp_path, monkeypatch):
    """Gives a run's losses, and a weak reference to its pipeline if its loss was traced."""
    loss_terms, traced = LanguageModelTask.loss_terms, []

    def noting(task, *arguments, **options):
        traced.append(weakref.ref(task.pipeline))
        return loss_terms(task, *arguments, **options)

    def train(keys):
        traced.clear()
        folder = tmp_path / f"run {len(list(tmp_path.iterdir()))}"
        syntaxjax.train(config_for(dataset, BOTH_LOSSES | keys), folder)
        return logged(folder) + logged(folder, "dev_cross_entropy"), next(iter(traced), None)

    shared_traces.cache_clear()
    monkeypatch.setattr(LanguageModelTask, "loss_terms", noting)
    return train


def test_a_later_seed_learns_as_it_would_have_alone(train):
    _, first_pipeline = train({})
    after_another, traced = train({"seed": 1})
    assert traced is None
    gc.collect()
    assert first_pipeline() is None  # a kept trace does not keep its run's data
    shared_traces.cache_clear()
    assert train({"seed": 1})[0] == after_another


def test_false_tags_give_each_seed_counts_of_its_own(train):
    control = {"data.false_syntax": "permuted_tags", "train.steps": 1}
    assert all(train(control | {"seed": seed})[1] for seed in (0, 1))
