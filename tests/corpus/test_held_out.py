"""Nothing that is trained sees held-out text, however the two are named or saved."""

import gzip
import itertools
import json
import os
import random
import tracemalloc
import unicodedata

import pytest
from support import command, write

import syntaxjax
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.corpus.overlap import find_overlap
from syntaxjax.corpus.parsing import parser_training
from syntaxjax.corpus.readers.treebank import format_sentence, read_treebank

LEAK = "The café's owner didn't sell the zyzzyva to any of us."


def lines(count, words=9, seed=0):
    draws = random.Random(seed)
    vocabulary = ["".join(letters) for letters in itertools.permutations("aeistn", 3)]
    return [" ".join(draws.choices(vocabulary, k=words)) + "." for _ in range(count)]


def texts(part):
    return [sentence.text for sentence in part]


@pytest.mark.parametrize(
    "way", ["dots", "glob", "link", "folder link", "hard link", "copy", "gzip"]
)
def test_a_held_out_file_is_known_under_any_name(prepared, tmp_path, monkeypatch, way):
    training, held_out = lines(20), ["Geese honk.", "Otters swim."]  # too short to be told as text
    write(tmp_path / "text/train.txt", "\n".join(training))
    inside, outside = write(tmp_path / "text/dev.txt", "\n".join(held_out)), tmp_path / "a.txt"
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    dev = {"dots": inside, "glob": tmp_path / "t*/d*.txt"}.get(way, outside)
    if way == "folder link":
        (tmp_path / "other").symlink_to(inside.parent)
        dev = tmp_path / "other/dev.txt"
    elif way == "gzip":
        dev = tmp_path / "a.txt.gz"
        dev.write_bytes(gzip.compress("\r\n".join(held_out).encode("utf-16")))
    elif way == "copy":
        outside.write_bytes(inside.read_bytes())
    else:
        (os.link if way == "hard link" else os.symlink)(inside, outside)
    dataset = prepared("../text", dev=dev)
    assert (texts(dataset.train), texts(dataset.dev)) == (training, held_out)
    assert dataset.manifest["read"]["passages"] == 22


def test_a_file_that_is_named_twice_is_read_once(prepared, tmp_path):
    file = write(tmp_path / "text/a.txt", "\n".join(lines(5)))
    os.link(file, tmp_path / "text/b.txt")
    assert texts(prepared([file.parent, file, tmp_path / "text/../text/a.txt"]).train) == lines(5)


@pytest.mark.parametrize(
    "copy",
    [
        LEAK,
        LEAK.upper(),
        unicodedata.normalize("NFD", LEAK).replace("'", "\u2019"),
        "The café 's owner did n't sell the zyzzyva to any of us .",
        f"It was late. \u201c{LEAK}\u201d So we left.",
    ],
    ids=["same", "capitals", "other characters", "tokenised", "in a paragraph"],
)
def test_a_held_out_sentence_leaves_training_and_a_short_one_stays(prepared, copy):
    training, common = lines(10), "I don't know what you mean."
    dataset = prepared([*training[:5], copy, *training[5:], common, copy], dev=[LEAK, common])
    assert (texts(dataset.train), texts(dataset.dev)) == ([*training, common], [LEAK, common])
    assert [at for at, s in enumerate(dataset.train) if s.starts_document] == [0, 5]
    expected = {"held_out_passages_also_in_training": 1, "training_passages_left_out": 2}
    assert dataset.manifest["repairs"] == expected


def test_chinese_and_a_run_of_short_lines_are_leaks_too(prepared):
    talk, chinese = lines(8, words=4, seed=1), "小猫今天早上在花园里面抓到了一条很大的鱼。"
    training = [*lines(10), talk[3], "你好。"]
    dataset = prepared([*training, chinese, *talk], dev=[*talk, "你好。", chinese])
    assert texts(dataset.train) == training


def test_the_vocabulary_is_not_trained_on_held_out_text(tmp_path, capsys):
    text = write(tmp_path / "a.txt", "\n".join([*lines(50), *[LEAK] * 50]))
    flags = "--input", text, "--dev", write(tmp_path / "b.txt", LEAK), "--vocab_size", 400
    result = command(capsys, "prepare", *flags, "--out", tmp_path / "out")
    assert result["training_passages_left_out"] == 50
    assert "zy" not in (tmp_path / "out/tokenizer/tokenizer.json").read_text()


@pytest.mark.parametrize(("copies", "loses"), [(2, "training"), (100, "held_out")])
def test_the_automatic_split_shares_no_passage(prepared, copies, loses):
    text = lines(1000 // copies) * copies + lines(1000, seed=1)
    random.Random(0).shuffle(text)
    dataset = prepared(text, dev=())
    training, held_out = texts(dataset.train), texts(dataset.dev)
    assert held_out and not set(held_out) & set(training)
    lost = len(text) - len(training) - len(held_out)
    assert 0 < lost == dataset.manifest["repairs"][f"{loses}_passages_left_out"] < 100


@pytest.fixture
def treebanks(synthetic, tmp_path):
    """A folder that has the held-out file, and whose training file has its long sentences too."""
    trees = list(itertools.islice(read_treebank(synthetic.train), 140))
    training, held_out = trees[:100], trees[100:]
    leaks = [tree for tree in held_out if len(tree.text.split()) >= 8]
    write(tmp_path / "ud/train.conllu", "".join(map(format_sentence, leaks + training)))
    dev = write(tmp_path / "ud/dev.conllu", "".join(map(format_sentence, held_out)))
    assert leaks
    return dev, texts(training)


def test_a_treebank_leaks_into_no_training_trees(prepared, treebanks):
    dev, training = treebanks
    assert texts(prepared(dev.parent, dev=dev).train) == training


@pytest.mark.parametrize("held_out", ["dev", "test"])
def test_a_parser_is_not_trained_on_held_out_trees(treebanks, tmp_path, monkeypatch, held_out):
    def stop(vocabulary, parts, *arguments, **options):
        raise StopIteration(parts)

    monkeypatch.setattr(parser_training, "_fit", stop)
    dev, training = treebanks
    with pytest.raises(StopIteration) as stopped:
        syntaxjax.train_parser(dev.parent, tmp_path / "parser", **{held_out: dev})
    seen = ["".join(word.form for word in tree) for tree in stopped.value.value["train"]]
    assert seen == [text.replace(" ", "") for text in training[: 100 if held_out == "dev" else 95]]


def test_text_that_is_all_held_out_is_refused(prepared):
    with pytest.raises(syntaxjax.UserError, match="no training text"):
        prepared(lines(5), dev=lines(6)[::-1])


def test_memory_does_not_grow_with_the_training_text():
    training = ((at, f"{LEAK} Line {at} is long enough to count as well.") for at in range(5000))
    tracemalloc.start()
    try:
        overlap = find_overlap([(5000, LEAK)], training, 5001)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(overlap.training) == 5000 and peak < 20_000


def test_a_stored_dataset_that_leaks_is_not_passed_as_prepared(prepared, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("syntaxjax.corpus.overlap.LEAST_SENTENCE_WORDS", 99)
        stored = prepared([*lines(5), LEAK], dev=[LEAK])
    with pytest.raises(syntaxjax.UserError, match="held-out text in its training part"):
        prepared([*lines(5), LEAK], dev=[LEAK])
    assert json.dumps(Dataset(stored.path).manifest) == json.dumps(stored.manifest)
