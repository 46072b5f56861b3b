"""Text from memory and from Parquet gives what the same text gives from a file."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from support import SENTENCES, write

from syntaxjax import UserError
from syntaxjax.cli.main import main
from syntaxjax.corpus.readers.passages import text_sources
from syntaxjax.inference.text import Text, content_hash, counts_source, token_counts

RECORDS = [{"id": number, "Text": text} for number, text in enumerate(SENTENCES)]
JSON_LINES = "\n".join(map(json.dumps, RECORDS))


@pytest.fixture(params=["list", "Series", "dictionaries", "DataFrame", "Parquet"])
def data_and_file(request, tmp_path):
    lines = write(tmp_path / "a.txt", "\n".join(SENTENCES))
    records = write(tmp_path / "a.jsonl", JSON_LINES)
    (tmp_path / "tables").mkdir()
    pd.DataFrame(RECORDS).to_parquet(tmp_path / "tables" / "a.parquet")
    return {
        "list": (SENTENCES, lines),
        "Series": (pd.Series(SENTENCES, index=[9, 7, 5, 3, 1]), lines),
        "dictionaries": (RECORDS, records),
        "DataFrame": (pd.DataFrame(RECORDS), records),
        "Parquet": (tmp_path / "tables", records),
    }[request.param]


def test_prepare_makes_the_same_dataset(prepared, data_and_file):
    data, file = data_and_file
    for key in ("fingerprint", "recipe"):
        assert prepared(data, "a").manifest[key] == prepared(file, "b").manifest[key]
    held_out = prepared(["Geese honk."], "c", dev=data).dev
    assert [sentence.text for sentence in held_out] == SENTENCES


def test_probes_read_the_same_text(masked, data_and_file):
    data, file = data_and_file
    texts = [Text(masked, each, None) for each in (data, file)]
    ours, expected = ([framed.tokens.tolist() for _, framed in t.sequences(masked)] for t in texts)
    assert ours == expected
    reads = [text.summary()["read"] | {"format": ""} for text in texts]
    assert reads[0] == reads[1]
    np.testing.assert_array_equal(token_counts(masked, data), token_counts(masked, file))
    assert counts_source(data)["counts"] == texts[0].name


def test_another_column_can_be_named(prepared):
    frame = pd.DataFrame({"body": SENTENCES})
    with pytest.raises(UserError, match=r"row 1.*The fields are body.*--text_field"):
        prepared(frame)
    assert [sentence.text for sentence in prepared(frame, text_field="body").train] == SENTENCES


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pd.Series(["Geese honk.", None]), "Item 2 of the Series"),
        (["Geese honk.", ["a", "b"]], "Item 2 of the list"),
        (pd.DataFrame({"text": ["Geese honk.", np.nan]}), "row 2: no text"),
        (pd.DataFrame({"text": []}), "no training text"),
        ({"text": "Geese honk."}, "cannot be read from a dict"),
    ],
)
def test_bad_items_are_named(prepared, data, message):
    with pytest.raises(UserError, match=message):
        prepared(data)


@pytest.mark.parametrize(
    "names",
    [
        "Geese honk loudly.",
        ["tarin.txt"],
        ["corpus"],
        ["my corpus"],
        ["my old corpus.txt"],
        ["data/my old corpus"],
        ["a.txt", "my old corpus"],
        ["shard?"],
    ],
)
def test_a_mistyped_path_is_never_a_sentence(tmp_path, monkeypatch, names):
    monkeypatch.chdir(write(tmp_path / "a.txt", "Go.").parent)
    with pytest.raises(UserError, match="no such file or folder"):
        text_sources(names)


def test_a_list_that_names_files_means_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    file = write(tmp_path / "my old corpus" / "a.txt", "Go.")
    assert text_sources(["my old corpus"]) == text_sources(["my old */a.txt"]) == [str(file)]
    for sentences in (["the cat sleeps", "Go", "."], ["小猫喜欢鱼。"], ["It is and/or."]):
        assert text_sources(sentences)[0].items == sentences


def test_the_command_line_takes_only_paths(tmp_path, capsys):
    assert main(["prepare", "--input", "my old corpus", "--out", str(tmp_path / "out")]) == 1
    assert capsys.readouterr().err == "Error: my old corpus: no such file or folder.\n"


def test_a_copy_in_parquet_is_not_read_beside_its_text(prepared, tmp_path):
    write(tmp_path / "in" / "a.jsonl", JSON_LINES)
    pd.DataFrame(RECORDS).to_parquet(tmp_path / "in" / "a.parquet")
    assert len(prepared(tmp_path / "in").train) == len(SENTENCES)


def test_the_content_hash_follows_the_contents_and_not_the_place(dataset, prepared, tmp_path):
    write(tmp_path / "here" / "a.txt", "Geese honk.\n")
    pd.DataFrame(RECORDS).to_parquet(tmp_path / "a.parquet")
    for original in (tmp_path / "here", dataset):
        moved = shutil.copytree(original, tmp_path / "moved" / original.name)
        assert content_hash(moved, "utf-8") == content_hash(original, "utf-8")
    assert content_hash(pd.Series(SENTENCES), "utf-8") == content_hash(SENTENCES, "utf-8")
    different = [
        tmp_path / "here",
        write(tmp_path / "a.txt", "Geese honk!\n"),
        tmp_path / "a.parquet",
        dataset,
        prepared(SENTENCES).path,
        SENTENCES,
        SENTENCES[::-1],
        pd.DataFrame(RECORDS[1:]),
    ]
    assert len({content_hash(data, "utf-8") for data in different}) == len(different)
