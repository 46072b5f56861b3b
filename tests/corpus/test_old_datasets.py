"""Folders that the first release finished still open. Those that it left unfinished are refused."""

import json

import pytest
from support import write

import syntaxjax
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.corpus.readers import treebank

#: The recipes that the first release stored. It read plain.txt as we do, and the titles otherwise.
RECIPES = {
    "text/plain.txt": "259ba0f6b460489677fdf0090601748bb653246c3a227a5b3caa44b92f8e118b",
    "text/speakers.train": "0f35940b784d39d05b2e150b36754a6a2804d7db743c994b61b7d34c1840af92",
}
OPTIONS = {"vocab_size": 300, "workers": 1}


def as_first_released(file, without=(), **changes):
    record = json.loads(file.read_text()) | changes
    for key in ("rules_version", "read", *without):
        record.pop(key, None)
    file.write_text(json.dumps(record))


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("[!.]*") if file.is_file()}


@pytest.mark.parametrize("case", RECIPES)
def test_repeating_prepare_leaves_a_finished_dataset_as_it_is(cases, tmp_path, case):
    made = syntaxjax.prepare(cases / case, tmp_path, **OPTIONS)
    as_first_released(tmp_path / "manifest.json", recipe=RECIPES[case])
    before = contents(tmp_path)
    if case == "text/plain.txt":
        again = syntaxjax.prepare(cases / case, tmp_path, **OPTIONS)
        assert again == made | {"rules_version": 1, "read": {}}
    else:
        with pytest.raises(syntaxjax.UserError, match=r"an earlier release.*Use it as it is"):
            syntaxjax.prepare(cases / case, tmp_path, **OPTIONS)
    assert contents(tmp_path) == before
    assert Dataset(tmp_path).manifest["fingerprint"] == made["fingerprint"]


@pytest.mark.parametrize("shard", [None, "0/2"])
def test_an_unfinished_folder_is_refused_and_loses_no_file(cases, tmp_path, shard):
    text = cases / "text/plain.txt"
    syntaxjax.prepare(text, tmp_path, shard=shard, **OPTIONS)
    if shard:
        as_first_released(tmp_path / "shard.json", without=["chunks", "description"])
    else:
        progress = (tmp_path / "manifest.json").rename(tmp_path / "progress.json")
        as_first_released(progress, without=["sources"])
    write(tmp_path / "train" / "notes.txt", "mine")
    before = contents(tmp_path)
    with pytest.raises(syntaxjax.UserError, match=r"begun by an earlier release"):
        syntaxjax.prepare(text, tmp_path, shard=shard, **OPTIONS)
    assert contents(tmp_path) == before


def test_tags_that_were_stored_as_written_are_corrected(cases, tmp_path, monkeypatch):
    trees = cases / "treebanks/penn_tags.conll"
    syntaxjax.prepare(trees, tmp_path / "new", **OPTIONS)
    with monkeypatch.context() as patch:
        patch.setattr(treebank, "universal_tag", lambda tag, fine_tag: tag)
        syntaxjax.prepare(trees, tmp_path / "old", **OPTIONS)
    as_first_released(tmp_path / "old" / "manifest.json")
    old, new = Dataset(tmp_path / "old").train, Dataset(tmp_path / "new").train
    assert old[0] != old.corrected(0) == new[0] == new.corrected(0)
