"""Minimal pairs and labelled rows, from files as people really save them."""

import csv
import io
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import write

from syntaxjax import UserError
from syntaxjax.eval_data.glue import GLUE, read_glue
from syntaxjax.eval_data.labelled import LabelledExample, read_own
from syntaxjax.eval_data.minimal_pairs.reader import PairFiles

PAIRS = [('"Go," he said.', '"Go," he say.'), ("Cats; dogs run.", "Cats; dogs runs.")]


def saved(rows, separator, **options):
    file = io.StringIO()
    csv.writer(file, delimiter=separator, **options).writerows(rows)
    return file.getvalue()


def sentences(path):
    return [(pair.good, pair.bad) for pair in PairFiles(path)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.csv", saved([("good", "bad"), *PAIRS], ",")),
        ("p.CSV", "\ufeffMy pairs;\r\n\r\n" + saved([("Good", " BAD"), ("", ""), *PAIRS], ";")),
        ("p.csv", saved([("Sentence Good", "Sentence Bad"), *PAIRS], "\t", quoting=csv.QUOTE_ALL)),
        ("p.tsv", "bad\tgood\n" + "".join(f"{bad}\t{good}\n" for good, bad in PAIRS)),
        ("p.csv", saved([("Item, no.", "good", "bad", "x"), *((1, *p, 2) for p in PAIRS)], ",")),
        ("p.txt", "bad@@@good\n" + "".join(f"{bad}@@@{good}\r\n\r\n" for good, bad in PAIRS)),
    ],
)
def test_pairs_in_any_spelling_have_the_same_content_and_hash(tmp_path, name, content):
    file = write(tmp_path / "messy" / name, content)
    assert sentences(file) == PAIRS
    clean = write(tmp_path / "p.csv", saved([("good", "bad"), *PAIRS[::-1]], ","))
    other = write(tmp_path / "other" / "p.csv", saved([("bad", "good"), *PAIRS], ","))
    assert PairFiles(file).hash == PairFiles(clean).hash != PairFiles(other).hash


CELL = st.text('ab ,;"\t\n', max_size=6).map(lambda text: f"x{re.sub(' +', ' ', text)}y")


@given(rows=st.lists(st.tuples(CELL, CELL), min_size=1), separator=st.sampled_from(",;\t"))
def test_what_a_spreadsheet_writes_is_read_back(tmp_path_factory, rows, separator):
    file = tmp_path_factory.getbasetemp() / "sheet.csv"
    assert sentences(write(file, saved([("good", "bad"), *rows], separator))) == rows


def test_na_and_numbers_stay_text_and_an_id_column_is_no_paradigm(tmp_path):
    file = write(tmp_path / "p.csv", "uid,paradigm,good,bad\n1,p,NA,null\n2,p,007,1e3")
    assert [pair[:3] for pair in PairFiles(file)] == [("NA", "null", "p"), ("007", "1e3", "p")]


def test_empty_cells_after_the_last_column_are_ignored(tmp_path):
    file = write(tmp_path / "p.csv", "good,bad\na,b,\nc,d,, ,,\n,,,,,,,,")
    assert sentences(file) == [("a", "b"), ("c", "d")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.csv", "good,bad\nJose\u0301 is.,b"),
        ("p.txt", "\nJose\u0301 is.@@@b"),
        ("p.jsonl", '\n{"good": "Jose\\u0301 is.", "bad": "b"}'),
    ],
)
def test_an_accent_apart_from_its_letter_is_composed(tmp_path, name, content):
    assert sentences(write(tmp_path / name, content)) == [("Jos\xe9 is.", "b")]


def test_a_stray_quote_in_a_tsv_joins_no_rows(tmp_path):
    file = write(tmp_path / "p.tsv", 'good\tbad\n"Open\ta\nclose"\tb\n')
    assert sentences(file) == [('"Open', "a"), ('close"', "b")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.csv", "one,two\na,b", "sentence_good"),
        ("p.csv", "good,bad\na,b\nWell, a,b", "line 3.*3 cells"),
        ("p.csv", 'good,bad\n"a,b\nc,d', "line 2"),
        ("p.csv", "good,bad\n1,a,b\n2,c,d", "line 2: 3 cells under 2"),
        ("p.csv", 'Title\n\ngood,bad\n"a\n\nb",c\n\nd,e,,,,,f', "line 8: 7 cells under 2"),
        ("p.csv", 'good,bad\n"a\nb",c\n"Go," he said.,d', "line 4: .*double quotes"),
        ("p.csv", 'good,bad\na,b\n"c,d\ne,f\n"g",h', "line 3: .*double quotes"),
        ("p.csv", "good,bad\na,", "line 2: no text in bad"),
        ("p.csv", "good,bad,good\na,b,c", "two columns"),
        ("p.csv", "good,bad\n", "no pairs"),
        ("p.jsonl", '{"good": "a", "bad": null}', "line 1: no text in bad"),
        ("p.txt", "a\nb\nc", "odd number"),
        ("p.txt", "one\ttwo\na\tb", "looks like a table"),
        ("p.csv", "good,bad\na,b\n\ufeffGood,Bad\nc,d", "line 3 repeats the header"),
        ("p.tsv", '"good"\t"bad"\n"a \\"b\\""\t"c"', "line 2"),
    ],
)
def test_bad_pairs_are_named(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        PairFiles(write(tmp_path / name, content))


GLUE_FILES = {
    "CoLA": ("", 'gj04\t1\t\t"A', 1),
    "SST-2": ("sentence\tlabel", '"A\t1', 1),
    "MRPC": ("\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String", '1\t7\t8\t"A\tB', 1),
    "STS-B": ("index\tgenre\tsentence1\tsentence2\tscore", '0\tnews\t"A\tB\t3.800', 3.8),
    "QQP": ("id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate", '0\t1\t2\t"A\tB\t1', 1),
    "MNLI": ("sentence1\tsentence2\tlabel1\tgold_label", '"A\tB\tneutral\tcontradiction', 2),
    "QNLI": ("index\tquestion\tsentence\tlabel", '0\t"A\tB\tnot_entailment', 1),
    "RTE": ("index\tsentence1\tsentence2\tlabel", '0\t"A\tB\tentailment', 0),
    "WNLI": ("index\tsentence1\tsentence2\tlabel", '0\t"A\tB\t1', 1),
}


@pytest.mark.parametrize(("task", "folder"), list(zip(GLUE, GLUE_FILES, strict=True)))
def test_each_glue_layout(tmp_path, task, folder):
    header, row, label = GLUE_FILES[folder]
    for split in ("train", *GLUE[task].dev_splits):
        write(tmp_path / folder / f"{split}.tsv", f"{header}\n{row}\n{row}\n".lstrip("\n"))
    expected = [LabelledExample(('"A', "B")[: len(GLUE[task].texts)], label)] * 2
    for path in (tmp_path, tmp_path / folder):
        data = read_glue(task, str(path))
        assert [data.train, *data.dev.values()] == [expected] * (3 if task == "mnli" else 2)


def own(tmp_path, train, dev, columns=(), regression=False):
    paths = (str(write(tmp_path / name, text)) for name, text in (("t.csv", train), ("d.csv", dev)))
    return read_own(*paths, columns, regression)


def test_own_labels_ignore_case_and_number_format(tmp_path):
    data = own(tmp_path, "Text,Label\na,Yes\nb,yes \nc,1.0", "label;text\n1;d")
    assert data.classes == ("1", "yes")
    assert [example.label for example in data.train + data.dev["dev"]] == [1, 1, 0, 0]
    scores = own(tmp_path, "x;y;Z\na;b;3,5", "x,y,z\na,b,3.5", ("x", "y", "z"), regression=True)
    with pytest.raises(UserError, match="1,000 is ambiguous"):
        own(tmp_path, "text;score\na;1,000", "text;score\na;1", regression=True)
    assert scores.train == scores.dev["dev"] == [LabelledExample(("a", "b"), 3.5)]


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ("text,label\na,x\nb,y", "line 2: the label 'z'"),
        ("text,label\na,0.5\nb,1", "--regression"),
        ("text,label\na,z\nb,", "line 3: no label"),
        ("text,label\na,z", "Every row"),
    ],
)
def test_bad_labels_are_named(tmp_path, train, message):
    with pytest.raises(UserError, match=message):
        own(tmp_path, train, "text,label\nc,z")


@pytest.mark.slow
def test_the_public_files_load_whole(public_data):
    sizes = {"mrpc": (3668, 408), "cola": (8551, 1043), "sst2": (67349, 872), "rte": (2490, 277)}
    for task, expected in sizes.items():
        data = read_glue(task, str(public_data / "glue"))
        assert (len(data.train), len(data.dev["dev"])) == expected
    suites = [PairFiles(public_data / name) for name in ("blimp", "zorro")]
    assert suites[1].read["format"] == "Zorro"
    assert [suite.partial for suite in suites] == [None, None]
    sample = PairFiles(public_data / "zorro", limit=100)
    assert sample.partial == "Part of Zorro: 23 of 23 paradigms, 2,300 of 46,000 pairs"
    blimp, zorro = map(list, suites)
    assert (len(blimp), len({pair.phenomenon for pair in blimp})) == (67_000, 12)
    assert (len(zorro), len({pair.phenomenon for pair in zorro})) == (46_000, 13)
    these = [
        pair for pair in zorro if "between_neighbors" in pair.paradigm and "those" in pair.good
    ]
    assert sum(pair.good.split("those ")[1].split()[0].endswith("s") for pair in these) > 0.8 * len(
        these
    )
