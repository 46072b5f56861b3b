"""Repeating a `prepare` command on a folder that release 0.1 began or finished."""

import json

import pytest

import syntaxjax
from syntaxjax.corpus.datasets import writer

#: The recipes that release 0.1 stored for these commands.
RECIPES = {
    "text/plain.txt": "259ba0f6b460489677fdf0090601748bb653246c3a227a5b3caa44b92f8e118b",
    "text/speakers.train": "0f35940b784d39d05b2e150b36754a6a2804d7db743c994b61b7d34c1840af92",
    "treebanks/penn_tags.conll": "ec62088cf07f4ddfb56296d92cb36a417220bb58cc89c29d7bbc6cecc24a0fc6",
}
OF_THE_CASED_VOCABULARY = "b7ed6a176d7ee5ef1587a4cb77561adc58cbd85e1f5c3f7a39a10c1f28ea50e3"
OPTIONS = {"vocab_size": 300, "workers": 1}


def as_release_0_1_left_it(file, recipe):
    record = json.loads(file.read_text()) | {"recipe": recipe}
    del record["rules_version"]
    file.write_text(json.dumps(record))
    return record


def stop_after_one_chunk(monkeypatch, *arguments, **options):
    append = writer.DatasetWriter.append

    def append_and_stop(self, part, chunk):
        append(self, part, chunk)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(writer.DatasetWriter, "append", append_and_stop)
        syntaxjax.prepare(*arguments, **options)


@pytest.mark.parametrize("case", RECIPES)
def test_a_finished_dataset_is_kept(cases, tmp_path, caplog, case):
    syntaxjax.prepare(cases / case, tmp_path, **OPTIONS)
    stored = as_release_0_1_left_it(tmp_path / "manifest.json", RECIPES[case])
    assert syntaxjax.prepare(cases / case, tmp_path, **OPTIONS) == stored
    assert ("by other rules" in caplog.text) == (case != "text/plain.txt")
    with pytest.raises(syntaxjax.UserError, match="another dataset"):
        syntaxjax.prepare(cases / case, tmp_path, lowercase=True, **OPTIONS)


@pytest.mark.parametrize("case", RECIPES)
def test_chunks_of_two_rules_are_never_mixed(cases, tmp_path, monkeypatch, caplog, case):
    fresh = syntaxjax.prepare(cases / case, tmp_path / "fresh", **OPTIONS)
    stop_after_one_chunk(monkeypatch, cases / case, tmp_path / "half", **OPTIONS)
    as_release_0_1_left_it(tmp_path / "half" / "progress.json", RECIPES[case])
    chunk = tmp_path / "half" / "train" / "sentence_starts_document.bin"
    marked = bytes([2]) * chunk.stat().st_size  # to see whether it is kept
    chunk.write_bytes(marked)
    assert syntaxjax.prepare(cases / case, tmp_path / "half", **OPTIONS) == fresh
    assert (chunk.read_bytes() == marked) == (case == "text/plain.txt")
    assert ("Starting again" in caplog.text) == (case != "text/plain.txt")


def test_a_shard_of_other_rules_is_refused_by_merge_and_made_again(cases, tmp_path):
    case = "text/speakers.train"
    shards = [tmp_path / "0", tmp_path / "1"]
    for index, folder in enumerate(shards):
        syntaxjax.prepare(cases / case, folder, shard=f"{index}/2", **OPTIONS)
    as_release_0_1_left_it(shards[0] / "shard.json", RECIPES[case])
    with pytest.raises(syntaxjax.UserError, match="differ"):
        syntaxjax.merge_shards(shards, tmp_path / "merged")
    syntaxjax.prepare(cases / case, shards[0], shard="0/2", **OPTIONS)
    whole = syntaxjax.prepare(cases / case, tmp_path / "whole", **OPTIONS)
    assert syntaxjax.merge_shards(shards, tmp_path / "merged") == whole


def test_a_tokenizer_that_was_misread_is_warned_of(cases, tmp_path, caplog):
    folded, cased, text = tmp_path / "folded", cases / "tokenizers/cased", cases / "text/plain.txt"
    folded.mkdir()
    (folded / "vocab.txt").write_bytes((cased / "vocab.txt").read_bytes())
    (folded / "tokenizer_config.json").write_text('{"do_lower_case": true}')
    made = syntaxjax.prepare(text, tmp_path / "out", tokenizer=folded)
    assert made["recipe"] == OF_THE_CASED_VOCABULARY
    with pytest.raises(syntaxjax.UserError, match="another dataset"):
        syntaxjax.prepare(text, tmp_path / "out", tokenizer=cased)
    stored = as_release_0_1_left_it(tmp_path / "out" / "manifest.json", OF_THE_CASED_VOCABULARY)
    assert syntaxjax.prepare(text, tmp_path / "out", tokenizer=cased) == stored
    assert "by other rules" in caplog.text
