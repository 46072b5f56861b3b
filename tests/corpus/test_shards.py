import shutil

import pytest
from support import command, write

import syntaxjax
from syntaxjax.corpus.datasets import split
from syntaxjax.corpus.datasets.dataset import Dataset


@pytest.fixture(scope="module")
def options(synthetic, tmp_path_factory):
    raw = write(tmp_path_factory.mktemp("raw") / "raw.txt", "Raw text, with no tree.\n" * 300)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(split, "_CHUNK_CHARACTERS", 5000)
        yield {"inputs": [synthetic.train, raw], "vocab_size": 420, "workers": 1}


@pytest.fixture(scope="module")
def made(options, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for index in range(3):
        syntaxjax.prepare(**options, out=folder / str(index), shard=f"{index}/3")
    return folder


@pytest.fixture
def shards(made, tmp_path):
    return sorted(shutil.copytree(made, tmp_path / "shards").iterdir())


def contents(folder):
    return {f.relative_to(folder): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


def test_merged_shards_are_the_dataset_of_one_machine(options, shards, tmp_path, capsys):
    syntaxjax.prepare(**options, out=tmp_path / "whole")
    assert all(len(list(shard.glob("chunks/*"))) > 2 for shard in shards)
    command(capsys, "merge", "--input", *reversed(shards), "--out", tmp_path / "merged")
    assert contents(tmp_path / "merged") == contents(tmp_path / "whole")


def test_an_interrupted_shard_resumes(options, shards, tmp_path):
    before = syntaxjax.merge_shards(shards, tmp_path / "before")
    for file in sorted(shards[1].glob("chunks/*"), key=lambda file: int(file.stem))[2:]:
        file.unlink()
    with pytest.raises(syntaxjax.UserError, match="cannot be read"):
        syntaxjax.merge_shards(shards, tmp_path / "after")
    syntaxjax.prepare(**options, out=shards[1], shard="1/3")
    assert syntaxjax.merge_shards(shards, tmp_path / "after") == before


def test_more_shards_than_chunks_merge(dataset, tmp_path):
    text = write(tmp_path / "a.txt", "One.\nTwo.\n")
    for index in range(4):
        syntaxjax.prepare(text, tmp_path / str(index), tokenizer=dataset, shard=f"{index}/4")
    merged = syntaxjax.merge_shards(sorted(tmp_path.glob("[0-3]")), tmp_path / "merged")
    assert merged == syntaxjax.prepare(text, tmp_path / "whole", tokenizer=dataset)


def test_a_missing_repeated_or_foreign_shard_is_refused(options, shards, tmp_path):
    syntaxjax.prepare(**options | {"lowercase": True}, out=tmp_path / "other", shard="2/3")
    for given, message in (
        (shards[:2], "missing: 2"),
        ([*shards, shards[0]], "both shard 0"),
        ([*shards[:2], tmp_path / "other"], "differ"),
        ([tmp_path], "not a shard"),
    ):
        with pytest.raises(syntaxjax.UserError, match=message):
            syntaxjax.merge_shards(given, tmp_path / "merged")
    with pytest.raises(syntaxjax.UserError, match="another shard"):
        syntaxjax.prepare(**options, out=shards[0], shard="1/3")
    with pytest.raises(syntaxjax.UserError, match="I/N"):
        syntaxjax.prepare(**options, out=tmp_path / "new", shard="3/3")
    with pytest.raises(syntaxjax.UserError, match="syntaxjax merge"):
        Dataset(shards[0])
