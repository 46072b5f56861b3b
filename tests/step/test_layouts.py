"""How full a T5's batches are on accelerators."""

from types import SimpleNamespace

import cloudpickle
import jax
import numpy as np
import pytest
from support import STEP, config_for

import syntaxjax
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.hardware.compilation import planned
from syntaxjax.step.examples import ExampleMaker, FixedSource, TreeSource
from syntaxjax.step.packing import Example
from syntaxjax.step.task import layout_for
from syntaxjax.step.transformations import RuleSpace


def assert_full_and_even(source, chips, accumulate=1):
    layout = layout_for(source, SimpleNamespace(platform="tpu", row_shards=chips), accumulate)
    batches = [source.examples(step)[0] for step in range(24)]
    labels = np.stack([layout.pack(examples, 0)["labels"] for examples in batches])
    is_target = labels.reshape(len(batches), layout.microbatches, chips, -1) >= 0
    by_chip, is_run = is_target.sum(axis=(1, 3)), is_target.any(axis=(2, 3))
    assert by_chip.sum(axis=1).tolist() == [sum(len(e.target) for e in batch) for batch in batches]
    assert is_target[is_run].mean() >= 0.75
    assert np.median(is_run.sum(axis=1)) == accumulate
    assert np.mean(by_chip.min(axis=1) / by_chip.max(axis=1)) > 0.8


def drawn_examples(count):
    """With lengths that are skewed as those of sentences are, and STEP's prefix."""
    lengths = np.random.default_rng(0).gamma(2, 10, count).astype(int).clip(1, 90)
    return [Example([1] * n, [2] * 2 * n, range(20)) for n in lengths]


@pytest.mark.parametrize(
    ("batch_size", "chips", "accumulate"), [(80, 1, 1), (80, 8, 1), (160, 4, 2)]
)
def test_rows_are_full_and_chips_share_the_work(batch_size, chips, accumulate):
    source = FixedSource(drawn_examples(24 * batch_size), batch_size, seed=0)
    assert_full_and_even(source, chips, accumulate)


def test_a_batch_of_nothing_but_the_longest_examples_fits():
    examples = drawn_examples(500)
    mesh = SimpleNamespace(platform="gpu", row_shards=8)
    layout = layout_for(FixedSource(examples, 80, seed=0), mesh)
    longest = max(examples, key=lambda example: len(example.target))
    assert (layout.pack([longest] * 80, 0)["labels"] >= 0).sum() == 80 * len(longest.target)


def test_another_process_can_make_the_batches(dataset):
    with planned(config_for(dataset, STEP, "step:tiny"), jax.devices()[:1]) as setup:
        pipeline = setup.trainer.task.pipeline
        copied = cloudpickle.loads(cloudpickle.dumps(pipeline))
        jax.tree.map(np.testing.assert_array_equal, copied.batch(3), pipeline.batch(3))


@pytest.mark.slow
def test_the_papers_batches_fill_eight_chips(public_data, tmp_path):
    syntaxjax.prepare(public_data / "ud/en_ewt-ud-dev.conllu", tmp_path, vocab_size=4000, workers=1)
    dataset, config = Dataset(tmp_path), syntaxjax.load_config("step:base")
    space = RuleSpace(tuple(sorted(filter(None, dataset.manifest["relations"]))))
    limits = config.data.sequence_length, config.data.target_length
    maker = ExampleMaker(dataset.tokenizer.for_t5(), space, "transform", *limits)
    assert_full_and_even(TreeSource(dataset, maker, config.data.batch_size, 0, 0), chips=8)
