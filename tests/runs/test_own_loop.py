"""The batches and the losses in a training loop of the user's own."""

import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
from support import SENTENCES, config_for, pipeline_for

import syntaxjax

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_loop.py"


def test_the_example_lowers_each_of_the_six_losses_on_one_batch(dataset, monkeypatch):
    monkeypatch.setattr(syntaxjax.TrainingBatches, "__iter__", lambda self: iter([self[0]] * 20))
    first, *_, last = runpy.run_path(str(EXAMPLE))["train"](config_for(dataset, name="causal:tiny"))
    assert last.pop("attention_penalty") > first["attention_penalty"]  # its weight is negative
    assert len(last) == 5 and all(last[name] < first[name] for name in last), (first, last)


@pytest.mark.parametrize("false_syntax", ["none", "wrong"])
def test_the_batches_are_those_of_a_run(dataset, false_syntax):
    keys = {"seed": 3, "data.false_syntax": false_syntax, "tag_head.weight": 1.0}
    batches = syntaxjax.TrainingBatches(config_for(dataset, keys))
    pipeline = pipeline_for(dataset, keys)
    assert len(batches) == len(list(batches)) == 4
    for step, batch in enumerate(batches):
        expected = pipeline.batch(step)
        for name in ("tokens", "labels", "scored", "segments", "word_ids", "parents", "tags"):
            np.testing.assert_array_equal(batch[name], expected[name])
    with pytest.raises(IndexError):
        batches[4]


def test_the_annotation_is_named_and_agrees_with_itself(dataset):
    batches = syntaxjax.TrainingBatches(config_for(dataset))
    batch = jax.device_get(batches[0])
    rows, words = np.nonzero(batch["parents"])
    parents = batch["parents"][rows, words] - 1
    assert len(words) and (batch["distances"][rows, words, parents] == 1).all()
    assert (batch["depths"][rows, words] == batch["depths"][rows, parents] + 1).all()
    determiners = batch["relations"] == batches.relations.index("det")
    assert {batches.tags[tag] for tag in batch["tags"][determiners]} == {"DET"}


def test_annotation_that_the_dataset_lacks_is_left_out(dataset, tmp_path):
    text = [f"{sentence} {number}" for number in range(20) for sentence in SENTENCES]
    syntaxjax.prepare(text, tmp_path / "plain", tokenizer=dataset, workers=1)
    batch = syntaxjax.TrainingBatches(config_for(tmp_path / "plain"))[0]
    assert "word_ids" in batch
    assert not {"tags", "parents", "relations", "distances", "brackets"} & set(batch)


def test_what_has_no_such_batches_is_refused(dataset):
    with pytest.raises(syntaxjax.UserError, match="takes a config"):
        syntaxjax.TrainingBatches(dataset)
    with pytest.raises(syntaxjax.UserError, match="masked, causal or hybrid"):
        syntaxjax.TrainingBatches(config_for(dataset, name="step:tiny"))
