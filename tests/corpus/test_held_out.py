"""Nothing that is trained sees held-out text, however the two are named or saved."""

import gzip
import itertools
import os
import random
import tracemalloc
import unicodedata

import pytest
from support import command, write

import syntaxjax
from syntaxjax.corpus.datasets import split, writer
from syntaxjax.corpus.overlap import find_leaks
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
def test_a_trained_sentence_leaves_the_held_out_text_and_a_short_one_stays(prepared, copy):
    common, (other,) = "I don't know what you mean.", lines(1, seed=1)
    training = [*lines(5), copy, common, copy]
    dataset = prepared(training, dev=[common, LEAK, other])
    assert (texts(dataset.train), texts(dataset.dev)) == (training, [common, other])
    assert [sentence.starts_document for sentence in dataset.dev] == [True, True]
    assert dataset.manifest["repairs"] == {"held_out_passages_left_out": 1}


def test_chinese_and_a_run_of_short_lines_are_leaks_too(prepared):
    talk, chinese = lines(8, words=4, seed=1), "小猫今天早上在花园里面抓到了一条很大的鱼。"
    dataset = prepared(
        [*lines(10), "你好。", chinese, *talk], dev=[*talk, "你好。", chinese, talk[3]]
    )
    assert texts(dataset.dev) == ["你好。", talk[3]]


def test_a_sentence_that_ends_most_lines_takes_no_training_text(prepared, tmp_path, capsys):
    training = [f"{line} {LEAK}" for line in lines(50)]
    held_out = write(tmp_path / "b.txt", f"Town X is big. {LEAK}\nTown Y is small.")
    flags = "--input", write(tmp_path / "a.txt", "\n".join(training)), "--dev", held_out
    result = command(capsys, "prepare", *flags, "--vocab_size", 400, "--out", tmp_path / "out")
    assert result["held_out_passages_left_out"] == 1
    assert [part["sentences"] for part in result["parts"].values()] == [50, 1]


@pytest.mark.parametrize("copies", [2, 100])
def test_the_automatic_split_shares_no_passage(prepared, copies):
    text = lines(1000 // copies) * copies + lines(1000, seed=1)
    random.Random(0).shuffle(text)
    dataset = prepared(text, dev=())
    training, held_out = texts(dataset.train), texts(dataset.dev)
    assert len(training) == 0.98 * len(text)
    assert held_out and not set(held_out) & set(training)
    assert len(held_out) + dataset.manifest["repairs"]["held_out_passages_left_out"] == 40


@pytest.fixture
def treebanks(synthetic, tmp_path):
    """A folder that has the held-out file, and whose training file has three of its sentences."""
    trees = list(itertools.islice(read_treebank(synthetic.train), 140))
    training, held_out = trees[:100], trees[100:]
    long = [tree for tree in held_out if len(tree.text.split()) >= 8]
    training = long[:3] + training[3:]
    write(tmp_path / "ud/train.conllu", "".join(map(format_sentence, training)))
    dev = write(tmp_path / "ud/dev.conllu", "".join(map(format_sentence, held_out)))
    return dev, texts(training), texts(tree for tree in held_out if tree not in long[:3])


def test_no_held_out_tree_is_a_training_tree(prepared, treebanks):
    dev, training, held_out = treebanks
    dataset = prepared(dev.parent, dev=dev)
    assert (texts(dataset.train), texts(dataset.dev)) == (training, held_out)


@pytest.mark.parametrize("part", ["dev", "test"])
def test_a_parser_is_not_scored_on_training_trees(treebanks, tmp_path, monkeypatch, part):
    def stop(vocabulary, parts, *arguments, **options):
        raise StopIteration(parts)

    monkeypatch.setattr(parser_training, "_fit", stop)
    dev, training, held_out = treebanks
    with pytest.raises(StopIteration) as stopped:
        syntaxjax.train_parser(dev.parent, tmp_path / "parser", **{part: dev})
    for name, expected in (("train", training[: 100 if part == "dev" else 95]), (part, held_out)):
        seen = ["".join(word.form for word in tree) for tree in stopped.value.value[name]]
        assert seen == [text.replace(" ", "") for text in expected]

    joined = write(tmp_path / "all.conllu", dev.read_text() * 3)
    with pytest.raises(syntaxjax.UserError, match=f"all of --{part} also occurs in --data"):
        syntaxjax.train_parser(joined, tmp_path / "parser", **{part: dev})


@pytest.mark.parametrize("words", [1, 3, 9])
def test_a_training_file_that_contains_the_held_out_file_is_refused(prepared, tmp_path, words):
    held_out = lines(30, words, seed=1)
    dev = write(tmp_path / "dev.txt", "\n".join(held_out))
    with pytest.raises(syntaxjax.UserError, match=r"all of \S*dev.txt also occurs.*joined"):
        prepared([*lines(5), *held_out, *lines(5, seed=2)], dev=dev)


def test_text_that_only_repeats_itself_gives_no_held_out_text(prepared, caplog):
    dataset = prepared(lines(5) * 20, dev=())
    assert (len(dataset.train), len(dataset.dev)) == (98, 0)
    assert "--input repeats itself" in caplog.text


def test_memory_does_not_grow_with_the_training_text():
    training = (f"{LEAK} Line {at} is long enough to count as well." for at in range(5000))
    tracemalloc.start()
    try:
        leaks = find_leaks(["Geese honk.", LEAK], training)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert leaks == {1} and peak < 20_000


@pytest.mark.parametrize("dev", [(), [LEAK, "Geese honk."]], ids=["automatic", "named"])
@pytest.mark.parametrize("is_finished", [True, False])
def test_a_stored_dataset_keeps_its_held_out_text(prepared, monkeypatch, caplog, dev, is_finished):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    text = [*lines(5), LEAK] * 2
    with monkeypatch.context() as patch:
        patch.setattr(split, "find_leaks", lambda held_out, training: set())
        stored = prepared(text, "out" if is_finished else "whole", dev=dev).manifest
        if not is_finished:
            patch.setattr(writer.DatasetWriter, "finish", interrupt)
            with pytest.raises(KeyboardInterrupt):
                prepared(text, dev=dev)
    assert prepared(text, dev=dev).manifest == stored
    assert "1 also occur in the training text" in caplog.text


def test_a_stored_dataset_that_was_trained_on_its_held_out_file_is_refused(
    prepared, tmp_path, monkeypatch
):
    write(tmp_path / "text/a.txt", "\n".join(lines(5)))
    dev, _ = (write(tmp_path / name, "Geese honk.") for name in ("dev.txt", "text/copy.txt"))
    with monkeypatch.context() as patch:
        patch.setattr(split, "_without_copies", lambda training, held_out: training)
        prepared(tmp_path / "text", dev=dev)
    with pytest.raises(syntaxjax.UserError, match=r"includes its held-out file, \S*copy.txt"):
        prepared(tmp_path / "text", dev=dev)
