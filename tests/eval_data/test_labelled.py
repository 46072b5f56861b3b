"""Labelled and source-target rows in the formats that the field publishes, and from memory."""

import json
import logging
import shutil
from pathlib import Path

import pandas as pd
import pytest
from support import write

from syntaxjax import UserError
from syntaxjax.eval_data.glue import read_glue
from syntaxjax.eval_data.labelled import LabelledExample, read_own
from syntaxjax.eval_data.source_target import pairs_of
from syntaxjax.eval_data.tables import RowSource
from syntaxjax.finetuning.seq2seq_tasks import TaskFiles

CASES = Path(__file__).parents[1] / "cases" / "labelled"


def own(data, **options):
    return read_own(data, data, **options)


def read_pairs(path, columns=()):
    return pairs_of(RowSource(path), columns)


def warnings_in(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]


@pytest.mark.parametrize(
    ("name", "texts", "labels"),
    [
        ("text_pair.csv", ("A man runs.", "He moves."), ["yes", "no"]),
        ("list_text.jsonl", ("a good film",), ["1", "0"]),
        (
            "boolq.jsonl",
            ("do otters swim", "Otters live by rivers and swim well."),
            ["true", "false"],
        ),
        ("multirc.jsonl", ("The ferry left at noon.", "When did it leave? At noon"), ["1", "0"]),
        (
            "wsc.jsonl",
            ("The jar fell on the rug and it cracked.", 'Does "it" refer to "jar"?'),
            ["true", "false"],
        ),
    ],
)
def test_every_input_is_used(name, texts, labels, caplog):
    data = own(CASES / name)
    assert data.train[0].texts == texts != data.train[1].texts
    assert [data.classes[example.label] for example in data.train] == labels
    assert warnings_in(caplog) == []


def test_multirc_is_the_same_flat_and_columns_still_choose(tmp_path):
    rows = [f"The ferry left at noon.,When did it leave?,At {end}" for end in ("noon,1", "dusk,0")]
    file = write(tmp_path / "a.csv", "\n".join(["paragraph,question,answer,label", *rows]))
    assert own(file).train == own(pd.read_csv(file)).train == own(CASES / "multirc.jsonl").train
    chosen = own(file, columns=["question", "answer", "label"])
    assert chosen.train[0].texts == ("When did it leave?", "At noon")


def test_wics_word_is_part_of_the_input():
    row = {"word": "bank", "sentence1": "A bank.", "sentence2": "To bank."}
    data = own([row | {"label": label} for label in (True, False)])
    assert data.train[0].texts == ("bank : A bank.", "To bank.")


def test_a_second_target_is_named(caplog):
    caplog.set_level(logging.INFO)
    file = CASES / "label_and_score.csv"
    scores = own(file, columns=["sentence1", "sentence2", "score"], regression=True)
    assert ([example.label for example in scores.train], warnings_in(caplog)) == ([4.5, 0.5], [])
    assert "unused: label" in caplog.messages[0]
    assert json.loads(json.dumps(own(file).read)) == {
        "format": "CSV",
        "columns_used": ["sentence1", "sentence2", "label"],
        "columns_unused": ["score"],
        "counts": {"train_rows": 2, "dev_rows": 2, "classes": 2},
        "first_item": {"text": "a b", "second_text": "a c", "label": "1"},
        "classes": ["0", "1"],
    }
    assert "score" in warnings_in(caplog)[0] and "--columns" in warnings_in(caplog)[0]
    with pytest.raises(UserError, match=r"a column score.*--columns"):
        own(file, regression=True)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (CASES / "na_label.csv", "line 4: the label 'NA' stands for a missing value"),
        ([("a", "x"), ("b", "#N/A")], "row 2: the label '#N/A'"),
        ([("a", "x"), ("b", "nan")], "row 2: the label 'nan'"),
        ([("a", 1), ("b", float("nan"))], "row 2: no label"),
        ([("a", 1), (float("nan"), 0)], "row 2: no text"),
        ([("a", [0, 1])], "a row has one label"),
        ([([101, 7], 1)], "not text"),
        ([({"en": "a"}, 1)], "not text"),
        (["a", "b"], r"row 1: expected a dictionary or \(text, label\)"),
        (CASES / "id_first.tsv", "--columns"),
    ],
)
def test_what_is_no_label_or_text_is_refused(data, message):
    with pytest.raises(UserError, match=message):
        own(data)


@pytest.mark.parametrize("labels", ["a b " * 5 + "-", "a b " * 20 + "? ?", "-1" + " 0 1 2" * 10])
def test_a_mark_for_no_label_is_refused(labels):
    with pytest.raises(UserError, match="usually means that a row has no label"):
        own([("a", label) for label in labels.split()])


@pytest.mark.parametrize(
    "labels", ["+ -", "+ - 0", "none x", "-1 0 1 2", "1 2 3 5+ " * 3, ". , ?", "a a a a b b c"]
)
def test_unusual_classes_are_classes(labels):
    assert set(own([("a", label) for label in labels.split()]).classes) == set(labels.split())


@pytest.mark.parametrize("columns", [["text", "label"], ["text1", "text2", "label"]])
def test_labelled_rows_from_memory_and_parquet(tmp_path, columns):
    rows = [(*["a", "b"][: len(columns) - 1], label) for label in (1, 0)]
    frame = pd.DataFrame(rows, columns=columns)
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_parquet(tmp_path / "a.parquet")
    for data in (tmp_path / "a.csv", tmp_path / "a.parquet", frame, frame.to_dict("records"), rows):
        found = own(data)
        assert found.classes == ("0", "1")
        assert (
            found.train == found.dev["dev"] == [LabelledExample(row[:-1], row[-1]) for row in rows]
        )


def test_glue_as_the_hub_lays_it_out(tmp_path):
    (tmp_path / "cola").mkdir()
    for split in ("train", "validation"):
        frame = pd.DataFrame({"sentence": [split], "label": [1], "idx": [0]})
        frame.to_parquet(tmp_path / "cola" / f"{split}-00000-of-00001.parquet")
    data = read_glue("cola", tmp_path)
    assert (data.train, data.dev["dev"]) == ([(("train",), 1)], [(("validation",), 1)])
    assert data.read["first_item"] == {"text": "train", "label": "acceptable"}


@pytest.mark.parametrize(
    "text",
    [
        (CASES / "id_first.tsv").read_text(),
        "nl\tpl\nEen kat.\tTo kot.\n",
        "English sentence\tGerman sentence\nA cat.\tEine Katze.\n",
        "\tcs\tsk\n0\tPes.\tPes.\n",
        "1\tA cat.\tEine Katze.\n2\tA dog.\tEin Hund.\n",
        "id\ten\tde\tfr\n1\ta\tb\tc\n",
    ],
)
def test_an_unknown_header_or_an_id_is_no_pair(tmp_path, text):
    with pytest.raises(UserError, match="--columns"):
        read_pairs(write(tmp_path / "a.tsv", text))


def test_columns_are_chosen_by_name_or_by_number(tmp_path):
    expected = [("A cat.", "Eine Katze.")]
    assert [pair[:2] for pair in read_pairs(CASES / "id_first.tsv", ["en", "de"])] == expected
    headless = write(tmp_path / "a.tsv", "1\tA cat.\tEine Katze.\n")
    assert [pair[:2] for pair in read_pairs(headless, ["2", "3"])] == expected
    pd.DataFrame(expected).to_csv(tmp_path / "b.tsv", sep="\t")
    assert [pair[:2] for pair in read_pairs(tmp_path / "b.tsv", ["0", "1"])] == expected
    with pytest.raises(UserError, match="no column 4"):
        read_pairs(headless, ["2", "4"])


def test_cogs_own_folder(tmp_path):
    with pytest.raises(UserError, match=r"gen\.tsv, line 1: .* variable-free forms"):
        TaskFiles(CASES / "cogs").read("cogs")
    shutil.copy(CASES / "cogs" / "gen_case_notes.json", tmp_path)
    for split in ("train", "test", "cogs_gen"):
        rows = f"goat\tgoat\tprimitive\nA goat ran .\trun ( agent = goat )\t{split}\n"
        write(tmp_path / f"{split}.tsv", rows)
    task = TaskFiles(tmp_path).read("cogs")
    assert [pair.category for pair in task.splits(0).test] == ["primitive", "cogs_gen"]
    assert task.read["counts"] == {"train_rows": 2, "test_rows": 2}


def test_source_target_rows_from_memory_and_parquet(tmp_path):
    rows = [("a  b", "c", "Deep"), ("d", "e", "deep"), ("f", "g", "deep")]
    expected = [("a b", "c", "deep"), *rows[1:]]
    frame = pd.DataFrame(rows, columns=["src", "trg", "category"])
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_parquet(tmp_path / "a.parquet")
    for data in (tmp_path / "a.csv", tmp_path / "a.parquet", frame, frame.to_dict("records"), rows):
        task = TaskFiles(data, data, data).read("own")
        for part in task.splits(0)[:3]:
            assert [pair[:3] for pair in part] == expected
        assert task.read["first_item"] == {"source": "a b", "target": "c", "category": "deep"}
        pooled = TaskFiles(data).read("passivisation").splits(0)
        assert [pair[:3] for pair in pooled.train] == expected
    for task, message in (("cogs", "--test"), ("transformation", "treebank")):
        with pytest.raises(UserError, match=message):
            TaskFiles(frame).read(task)


def test_a_label_in_two_unicode_forms_is_one_class():
    assert own([("a", "n\u00e9"), ("b", "ne\u0301"), ("c", "x")]).classes == ("n\u00e9", "x")


def test_an_empty_second_text_is_counted(caplog):
    data = own([("a", None, 1), ("b", "c", 0)])
    assert data.read["counts"]["rows_with_an_empty_text"] == 2
    assert "the training data, row 1" in warnings_in(caplog)[0]


def test_categories_in_the_first_column_are_not_taken_for_sources(tmp_path):
    file = write(tmp_path / "gen.tsv", "passive\tsleep ( cat )\tA cat slept .")
    with pytest.raises(UserError, match="looks like categories"):
        read_pairs(file)
    (pair,) = read_pairs(file, ["3", "2", "1"])
    assert pair[:3] == ("A cat slept .", "sleep ( cat )", "passive")
    assert read_pairs(write(file, "run\tran\tpast tense"))[0].source == "run"
