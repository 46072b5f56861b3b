"""The test part: it shares no text with the others, and changes nothing that is trained."""

import numpy as np
import pytest
from support import SENTENCES, command, task_for, write

import syntaxjax
from syntaxjax.corpus.datasets import prepare
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.inference.text import content_hash

TRAINED, TUNED_ON, NEW = (
    f"The {animal} did not want to go into the water at all." for animal in ("hen", "cat", "fox")
)


def texts(part):
    return [sentence.text for sentence in part]


def test_it_loses_what_the_other_parts_have(dataset, tmp_path, capsys):
    write(tmp_path / "text/train.txt", "\n".join([TRAINED, *SENTENCES]))
    dev = write(tmp_path / "text/dev.txt", TUNED_ON)
    test = write(tmp_path / "test.txt", f"{TRAINED.upper()}\n{NEW}\n{TUNED_ON}\nBirds fly.")
    write(tmp_path / "text/copy.txt", test.read_text())
    flags = "--input", tmp_path / "text", "--dev", dev, "--test", test, "--tokenizer", dataset
    result = command(capsys, "prepare", *flags, "--out", tmp_path / "out")
    assert result["test_passages_left_out"] == 2 == result["parts"]["test"]["sentences"]
    made = Dataset(tmp_path / "out")
    assert texts(made.train) == [TRAINED, *SENTENCES]
    assert (texts(made.dev), texts(made.test)) == ([TUNED_ON], [NEW, "Birds fly."])


@pytest.mark.parametrize(
    ("test", "message"),
    [([TUNED_ON], "--dev and --test name the same"), ([TRAINED], "No test text would remain")],
)
def test_a_test_part_of_known_text_is_refused(prepared, test, message):
    with pytest.raises(syntaxjax.UserError, match=message):
        prepared([TRAINED, NEW], dev=[TUNED_ON], test=test)


def test_it_changes_nothing_that_training_reads(prepared, synthetic, tmp_path, monkeypatch):
    monkeypatch.setattr(prepare, "_VOCABULARY_SAMPLE_CHARACTERS", 5000)
    rows = "1\tZyzzyva\t_\tSYM\t_\t_\t0\tnew\t_\t_\n\n" * 400
    options = {"dev": (), "tokenizer": None, "vocab_size": 350}
    without = prepared(synthetic[0], "without", **options)
    made = prepared(synthetic[0], test=write(tmp_path / "test.conllu", rows), **options)
    assert len(made.test) == 400
    assert made.tokenizer.fingerprint == without.tokenizer.fingerprint
    assert list(made.dev) == list(without.dev)
    paths = without.path, made.path, made.path / "test"
    first, *others = (task_for(path, {"tag_head.weight": 1}) for path in paths)
    for task in others:
        np.testing.assert_equal(task.pipeline.batch(0), first.pipeline.batch(0))
        ours, theirs = (each.losses.by_name["tag_head"].context for each in (task, first))
        assert (ours.tags, ours.relations) == (theirs.tags, theirs.relations)


def test_its_path_puts_it_in_the_place_of_the_held_out_text(prepared, masked, dataset):
    made = prepared([TRAINED], dev=[TUNED_ON], test=[NEW])
    path = made.path / "test"
    assert syntaxjax.read_sentences(masked, made.path) == [TUNED_ON]
    assert syntaxjax.read_sentences(masked, path) == [NEW]
    assert content_hash(path, "utf-8") != content_hash(made.path, "utf-8")
    opened = Dataset(path)
    assert (texts(opened.train), texts(opened.test)) == ([TRAINED], [])
    assert [source["part"] for source in opened.manifest["sources"]] == ["train", "unused", "dev"]
    with pytest.raises(syntaxjax.UserError, match=r"has no test part.*--test"):
        Dataset(dataset / "test")
