import collections
import gzip
import json
import logging

import conllu
import numpy as np
import pytest
from support import SENTENCES, write

import syntaxjax
from syntaxjax.corpus.datasets import writer
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.corpus.sentence import pos_column

TEXT = "\n".join(SENTENCES) + "\n"
ROW = "{}\t{}\t_\t{}\t_\t_\t{}\t{}\t_\t_\n"


def test_gold_trees_are_those_that_another_reader_finds(dataset, synthetic):
    opened, gold = Dataset(dataset), conllu.parse(synthetic[0].read_text())
    fields = ("form", "lemma", "upos", "head", "deprel")
    expected = [[tuple(word[field] for field in fields) for word in tree] for tree in gold]
    found = [[(w.form, w.lemma, w.tag, w.head, w.relation) for w in s.words] for s in opened.train]
    assert found == expected
    assert opened.manifest["words"] == sum(map(len, gold))
    assert (opened.manifest["synthetic"], opened.manifest["tree_schemes"]) == (True, ["UD"])


def test_each_piece_is_counted_under_its_words_tag(dataset):
    opened, expected = Dataset(dataset), collections.Counter()
    for sentence in opened.train:
        (encoding,) = opened.tokenizer.encode([sentence.text])
        for token, (_, end) in zip(encoding.ids, encoding.offsets, strict=True):
            word = next(word for word in sentence.words if word.end >= end)
            expected[token, pos_column(word.tag)] += 1
    counts = opened.pos_counts
    assert {tuple(at): counts[tuple(at)] for at in np.argwhere(counts)} == expected
    np.testing.assert_array_equal(counts.sum(1), opened.token_counts)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("crlf.TXT", ("\ufeff" + TEXT.replace("\n", "\r\n\r\n")).encode()),
        ("spaces.txt", TEXT.replace(" ", " \t ").encode()),
        ("zipped.txt.gz", gzip.compress(TEXT.encode(), mtime=0)),
        ("lines.jsonl", "\n\n".join(json.dumps({"Text": text}) for text in SENTENCES).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_as_users_save_it_gives_the_clean_result(prepared, tmp_path, name, content):
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / name).write_bytes(content)
    assert [sentence.text for sentence in prepared(tmp_path / "in").train] == SENTENCES


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("latin.txt", "café".encode("cp1252"), "--encoding"),
        ("cut.txt.gz", gzip.compress(TEXT.encode(), mtime=0)[:-9], "gzip"),
        ("broken.jsonl", b'{"text": "a"}\n{"text"', "line 2"),
        ("field.jsonl", b'{"body": "a"}', "--text_field"),
        ("head.conllu", ROW.format(1, "a", "X", 5, "dep").encode(), "line 1.*--skip_bad"),
        ("table.csv", b"a,b", "not plain text"),
        ("empty.txt", b"\n", "no "),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named(prepared, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(syntaxjax.UserError, match=message):
        prepared(tmp_path / name)


def test_a_small_share_is_held_out_and_nothing_is_lost(prepared, synthetic, dataset):
    split = prepared(synthetic[0], dev=())
    assert 0 < len(split.dev) < 0.1 * len(split.train)
    texts = [sentence.text for part in (split.train, split.dev) for sentence in part]
    assert sorted(texts) == sorted(sentence.text for sentence in Dataset(dataset).train)


def test_an_interrupted_dataset_resumes_to_the_same_bytes(prepared, tmp_path, monkeypatch):
    for number in range(3):
        write(tmp_path / "in" / f"{number}.txt", TEXT * (number + 1))
    whole, append = prepared(tmp_path / "in", "whole", workers=2), writer.DatasetWriter.append

    def stop_at_the_third(self, part, chunk):
        if self.chunks == 2:
            with (tmp_path / "cut" / "train" / "token_id.bin").open("ab") as file:
                file.write(b"half a chunk")
            raise KeyboardInterrupt
        append(self, part, chunk)

    with monkeypatch.context() as patch:
        patch.setattr(writer.DatasetWriter, "append", stop_at_the_third)
        with pytest.raises(KeyboardInterrupt):
            prepared(tmp_path / "in", "cut")
    with pytest.raises(syntaxjax.UserError, match="unfinished"):
        Dataset(tmp_path / "cut")
    resumed = prepared(tmp_path / "in", "cut")
    assert resumed.manifest == whole.manifest
    for name, column in whole.train.columns.items():
        np.testing.assert_array_equal(resumed.train.columns[name], column)


def test_mixed_tree_schemes_are_recorded_with_a_warning(prepared, tmp_path, caplog):
    tree = ROW.format(1, "in", "ADP", 0, "ROOT") + ROW.format(2, "it", "PRON", 1, "pobj")
    with caplog.at_level(logging.WARNING):
        mixed = prepared(write(tmp_path / "clear.conllu", tree))
    assert mixed.manifest["tree_schemes"] == ["ClearNLP", "UD"]
    assert "mix the schemes" in caplog.text


def test_a_missing_parser_comes_with_its_command(prepared, tmp_path):
    with pytest.raises(syntaxjax.UserError, match="python -m spacy download xx_none_sm"):
        prepared(write(tmp_path / "text.txt", TEXT), parser="xx_none_sm")


@pytest.mark.slow
def test_spacy_splits_tags_and_parses(prepared, tmp_path):
    text = write(tmp_path / "text.txt", "The dog chased a cat. It didn't stop.")
    first, second = prepared(text, parser="en_core_web_sm").train
    assert [(w.form, w.tag, w.head) for w in first.words[:3]] == [
        ("The", "DET", 2),
        ("dog", "NOUN", 3),
        ("chased", "VERB", 0),
    ]
    assert [second.text[w.start : w.end] for w in second.words] == ["It", "did", "n't", "stop", "."]
    assert (first.words[2].fine_tag, first.words[1].features) == ("VBD", "Number=Sing")


@pytest.mark.slow
@pytest.mark.parametrize("treebank", ["en_ewt-ud-dev.conllu", "fr_partut*.conllu*"])
def test_real_treebanks_keep_every_word(prepared, public_data, treebank):
    file = sorted(public_data.glob(f"ud/**/{treebank}"))[0]
    content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
    gold = [tree.filter(id=lambda i: isinstance(i, int)) for tree in conllu.parse(content.decode())]
    found = [[(word.form, word.head) for word in s.words] for s in prepared(file).train]
    assert found == [[(word["form"], word["head"]) for word in tree] for tree in gold]


def test_a_book_on_one_line_loses_no_word(prepared, tmp_path):
    line = " ".join(SENTENCES * 300)
    book = prepared(write(tmp_path / "book.txt", line))
    assert " ".join(sentence.text for sentence in book.train) == line
    assert book.manifest["repairs"]["long_lines_cut"] == 1


def test_files_left_unread_are_named(prepared, tmp_path, caplog):
    for name in ("text.txt", "README.txt", "LICENSE", ".hidden.txt"):
        write(tmp_path / "in" / name, TEXT)
    with caplog.at_level(logging.INFO, "syntaxjax"):
        assert len(prepared(tmp_path / "in").train) == len(SENTENCES)
    assert ".hidden.txt, LICENSE, README.txt" in caplog.text


def test_a_small_corpus_reports_its_vocabulary_and_is_never_overwritten(tmp_path, caplog):
    text = write(tmp_path / "text.txt", TEXT * 3)
    size = syntaxjax.prepare(text, tmp_path / "out")["vocab_size"]
    assert f"yields {size} pieces, not the 8192" in caplog.text
    with pytest.raises(syntaxjax.UserError, match="already holds another dataset"):
        syntaxjax.prepare(write(text, TEXT), tmp_path / "out")
