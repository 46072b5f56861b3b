"""Datasets of both versions: what the first lacks, and that a run knows its text in either."""

import json
import shutil
from pathlib import Path

import pytest

import syntaxjax
from syntaxjax.corpus.datasets.dataset import Dataset

OPTIONS = {"dev": "trees/dev.conllu", "tokenizer": "dataset"}
#: What the release that wrote half_dataset gave the whole of it.
FINGERPRINT = "74ba6560a24c5a96240e95190e075163e0d840cb6b36bcea8dd880c6b72b0c1c"


@pytest.fixture(autouse=True)
def samples(tmp_path, monkeypatch):
    stored = Path(__file__).parents[1] / "stored"
    for name in ("v1/dataset", "v1/half_dataset", "v1/trees", "v2/whole_dataset", "v2/whole_shard"):
        shutil.copytree(stored / name, tmp_path / Path(name).name)
    monkeypatch.chdir(tmp_path)


def test_the_second_version_opens_and_merges():
    syntaxjax.merge_shards(["whole_shard"], "merged")
    for dataset in map(Dataset, ("whole_dataset", "merged")):
        seen = dataset.train[1].words[2]
        assert (seen.fine_tag, seen.features) == ("VBN", "VerbForm=Part|Voice=Pass")
        assert [word.shared_brackets for word in dataset.test[0].words] == [0, 2, 1, 1]
        dataset.require_morphology("features", "A pattern")


def test_the_first_version_is_finished_and_then_left_as_it_is(caplog):
    for _ in range(2):
        with caplog.at_level("INFO", "syntaxjax"):
            manifest = syntaxjax.prepare("trees/train.conllu", "half_dataset", **OPTIONS)
        assert (manifest["format_version"], manifest["fingerprint"]) == (1, FINGERPRINT)
    assert "kept no features" in caplog.text
    dataset = Dataset("half_dataset")
    assert [word.features for word in dataset.dev[0].words] == ["", "", ""]
    with pytest.raises(syntaxjax.UserError, match=r"A pattern needs morph.*An earlier release"):
        dataset.require_morphology("features", "A pattern")


def test_the_same_text_keeps_its_fingerprint_and_an_edited_feature_is_noticed():
    file = Path("trees/train.conllu")
    assert syntaxjax.prepare(file, "new", **OPTIONS)["fingerprint"] == FINGERPRINT
    assert Dataset("new").dev[0].words[1].features == "Tense=Past"
    file.write_text(file.read_text().replace("Voice=Pass", "Voice=Act"))
    with pytest.raises(syntaxjax.UserError, match="holds another dataset"):
        syntaxjax.prepare(file, "new", **OPTIONS)


def test_a_treebank_is_hashed_as_when_the_second_version_was_stored():
    made = syntaxjax.prepare("trees/train.conllu", "new", **OPTIONS)
    stored = Dataset("whole_dataset").manifest["sources"][:2]
    assert [source["sha256"] for source in made["sources"]] == [s["sha256"] for s in stored]


def test_a_shard_of_the_first_version_gives_no_features_in_only_some_chunks():
    record = json.loads((file := Path("whole_shard/shard.json")).read_text())
    file.write_text(json.dumps(record | {"format_version": 1}))
    syntaxjax.merge_shards(["whole_shard"], "merged")
    assert not any(word.features for word in Dataset("merged").train[1].words)
