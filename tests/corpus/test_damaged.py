"""A dataset's file that is missing, empty, cut or damaged is named, with no traceback."""

import json
import pickle
import shutil

import pytest
from support import SENTENCES

import syntaxjax
from syntaxjax.corpus.datasets.dataset import Dataset

NESTED = b"[" * 100_000 + b"]" * 100_000
DAMAGE = {
    "empty": lambda content: b"",
    "cut": lambda content: content[: len(content) // 2],
    "ones": lambda content: b"\xff" * len(content),
    "zeros": lambda content: bytes(len(content)),
    "nested": lambda content: NESTED,
}
#: A dataset may well have nothing but zeros in these.
MAY_BE_ZERO = ("sentence_source.bin", "sentence_starts_document.bin", "token_pos.bin")


def read_whole(folder):
    dataset = Dataset(folder)
    dataset.check()
    return dataset.train[0], dataset.dev[0]


@pytest.fixture
def copy(dataset, tmp_path):
    return shutil.copytree(dataset, tmp_path / "copy")


@pytest.mark.parametrize("damage", [*DAMAGE, "missing"])
def test_each_damaged_file_is_named(copy, damage):
    files = [*copy.glob("*.json"), *copy.glob("*.npy"), *copy.glob("train/*"), *copy.glob("tok*/*")]
    for file in files:
        content = file.read_bytes()
        is_unchanged = damage in DAMAGE and DAMAGE[damage](content) == content
        if is_unchanged or (damage == "zeros" and file.name in MAY_BE_ZERO):
            continue
        file.unlink() if damage == "missing" else file.write_bytes(DAMAGE[damage](content))
        is_optional = damage == "missing" and file.name == "tokenizer_config.json"
        if not is_optional:
            named = "tokenizer" if "tokenizer" in file.name else file.name
            with pytest.raises(syntaxjax.UserError, match=f"{named}|not a prepared dataset"):
                read_whole(copy)
        file.write_bytes(content)
    read_whole(copy)


def test_a_manifest_with_any_field_lost_is_refused(copy):
    file = copy / "manifest.json"
    whole = json.loads(file.read_text())
    for key in whole.keys() - {"rules_version", "read", "parser", "tree_schemes"}:
        for changed in (whole | {key: None}, {k: v for k, v in whole.items() if k != key}):
            file.write_text(json.dumps(changed))
            with pytest.raises(syntaxjax.UserError, match=r"manifest\.json"):
                Dataset(copy)


def test_repeating_prepare_does_not_pass_a_damaged_dataset(prepared):
    (prepared(SENTENCES).path / "token_counts.npy").write_bytes(b"")
    with pytest.raises(syntaxjax.UserError, match=r"token_counts\.npy is empty"):
        prepared(SENTENCES)


@pytest.mark.parametrize("content", [b"", b'{"format_version": 1}', NESTED], ids=range(3))
@pytest.mark.parametrize("name", ["progress.json", "shard.json"])
def test_a_damaged_record_of_unfinished_work_is_named(prepared, tmp_path, name, content):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / name).write_bytes(content)
    with pytest.raises(syntaxjax.UserError, match="out"):
        prepared(SENTENCES, shard="0/1" if name == "shard.json" else None)
    with pytest.raises(syntaxjax.UserError, match="out"):
        syntaxjax.merge_shards([tmp_path / "out"], tmp_path / "merged")


def test_deeply_nested_text_is_refused(prepared, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(b'{"text": "Go."}\n{"text": ' + NESTED + b"}")
    with pytest.raises(syntaxjax.UserError, match="line 2: the JSON is nested too deeply"):
        prepared(tmp_path / "a.jsonl")
    record = {"text": "Go."}
    for _ in range(2000):
        record = {"text": "Go.", "inner": record}
    with pytest.raises(syntaxjax.UserError, match="nested too deeply"):
        prepared([record])


def test_a_part_goes_to_another_process_without_its_contents(dataset):
    part = Dataset(dataset).train
    assert pickle.loads(sent := pickle.dumps(part))[3] == part[3]
    assert len(sent) < part.columns["token_id"].nbytes / 4
