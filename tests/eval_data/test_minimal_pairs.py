"""Minimal pairs in the formats that the field publishes, and from memory."""

import gzip
import json
import logging
from pathlib import Path

import pandas as pd
import pytest
from support import write

from syntaxjax import UserError
from syntaxjax.eval_data.minimal_pairs.reader import PairFiles

CASES = Path(__file__).parents[1] / "cases" / "pairs"
ROWS = [("He is.", "He are.", "agreement"), ("I saw myself.", "I saw itself.", "binding")]


def warnings_in(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno == logging.WARNING]


def paradigms(data, **options):
    return [pair.paradigm for pair in PairFiles(data, **options)]


@pytest.mark.parametrize(
    ("name", "first", "expected"),
    [
        ("sling.txt", ("我昨天修过自行车。", "我明天修过自行车。"), ["sling"] * 4),
        ("multiblimp.tsv", ("De bakker slaapt.", "De bakker slapen."), ["SV-#"] * 2),
        ("marvin.txt", ("the heron wades.", "the heron wade."), ["simple", "simple", "across_pp"]),
        ("clams.txt", ("the plumber sneezes", "the plumber sneeze"), ["clams"] * 2),
        ("climp.csv", ("邻居养了一只鹅", "邻居养了一本鹅"), ["classifier"]),
        ("nested", ("A crab waits.", "A crab wait."), ["simple", "progressive"]),
        ("letter_case.csv", ("The cats are here.", "The cats is here."), ["agreement"] * 10),
        (
            "two_paradigms",
            ("Suladı bahçıvan gülleri.", "Suladı bahçıvan güllere."),
            ["case_verb_first"] * 2 + ["case_verb_last"] * 2,
        ),
    ],
)
def test_each_suite_opens_as_it_is(name, first, expected, caplog):
    pairs = list(PairFiles(CASES / name))
    assert pairs[0][:2] == first
    assert [pair.paradigm for pair in pairs] == expected
    assert warnings_in(caplog) == []


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("merged_cells.csv", "paradigm is blank in 2 of 4 pairs, starting with line 3, line 5"),
        ("judgements.csv", "judgements or numbers.*--columns"),
        ("missing.jsonl", "line 1: no text in bad"),
    ],
)
def test_what_is_no_set_of_pairs_is_refused(name, message):
    with pytest.raises(UserError, match=message):
        PairFiles(CASES / name)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        (
            "ru.csv",
            "id,source_sentence,target_sentence,phenomenon,PID\n1,a,b,Aspect,duration",
            [("a", "b", "duration", "Aspect")],
        ),
        (
            "marvin.txt",
            "test case\tgrammatical\tungrammatical\nsimple--sing--0\ta\tb\nsimple--plur--0\tc\td",
            [("a", "b", "simple", "simple"), ("c", "d", "simple", "simple")],
        ),
        (
            "he.txt",
            "TRUE\ta\r\nFALSE\tb\r\n\r\nFALSE\tc\r\n",
            [("a", "b", "he", "he"), ("a", "c", "he", "he")],
        ),
        (
            "all.csv",
            ";0;1;2;3\n0;x;p;a;1\n1;x;p;b;0\n2;x;q;c;1\n3;x;q;d;0",
            [("a", "b", "p", "x"), ("c", "d", "q", "x")],
        ),
        ("ba_construction_1000.csv", "0,ba,a\n1,ba,b", [("a", "b", *["ba_construction_1000"] * 2)]),
        ("q.txt", 'True\t"Go," I say\nFalse\t"a ""b"""', [('"Go," I say', 'a "b"', "q", "q")]),
        (
            "p.csv",
            "good,bad,paradigm\na,b,caf\u00e9\na,b,caf\u00e9\na,b,Cafe\u0301.",
            [("a", "b", "caf\u00e9", "caf\u00e9")] * 3,
        ),
        ("p.txt", "Good,Bad\na,b", [("a", "b", "p", "p")]),
        ("p.csv", "good,bad,paradigm\na,b,", [("a", "b", "p", "p")]),
    ],
)
def test_other_files_of_those_kinds(tmp_path, name, text, expected):
    assert [pair[:4] for pair in PairFiles(write(tmp_path / name, text))] == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("p.txt", "a@@@b\nc\n", "line 2: expected two sentences"),
        ("p.txt", "a ||| b\nc ||| d\n", "line 1 looks like a table"),
        ("p.txt", "He is.,He are.\nI am.,I is.\n", "line 1 looks like a table"),
        ("p.txt", "False\ta\nTrue\tb\n", "line 1: a bad sentence comes before"),
        ("p.txt", "True\ta\nTrue\tb\nFalse\tc\n", "line 1: no bad sentence follows"),
        ("p.txt", "True\ta\nFalse\tb\nTrue\tc\n", "line 3: no bad sentence follows"),
        ("p.csv", "item,good,bad\na,6.5,1.2\nb,5,2", "judgements or numbers"),
        ("p.csv", "sentence,good,bad\na,Yes,No\nb,No,Yes", "judgements or numbers"),
        ("p.csv", "good,bad,phenomenon\na,b,x\nc,d,NA", "phenomenon is blank in 1 of 2"),
        ("p.csv", "source_sentence,target_sentence\na,b", "--columns"),
        ("p.jsonl", '{"good": ["a"], "bad": ["b"]}', "line 1: good holds"),
    ],
)
def test_other_faults_of_those_kinds(tmp_path, name, text, message):
    with pytest.raises(UserError, match=message):
        PairFiles(write(tmp_path / name, text))


def test_the_order_of_lines_is_never_guessed(tmp_path, caplog):
    good, bad = "The lamp near the chairs flickers", "The lamp near the chairs flicker"
    stated = PairFiles(CASES / "good_first.txt", order="good_first")
    assert ([pair[:2] for pair in stated], stated.read["order"]) == ([(good, bad)], "good_first")
    zorro = PairFiles(write(tmp_path / "irregular-verb.txt", f"{bad} .\n{good} .\n"))
    assert [pair[:4] for pair in zorro] == [
        (f"{good} .", f"{bad} .", "irregular-verb", "irregular")
    ]
    assert PairFiles(CASES / "good_first.txt", order="bad_first").hash != stated.hash
    assert warnings_in(caplog) == []

    namesake = write(tmp_path / "irregular-verb.txt", f"{good}.\n{bad}.\n")
    for file in (CASES / "good_first.txt", namesake, tmp_path):
        with pytest.raises(UserError, match=r"--order good_first.*probes\.pairs_order"):
            PairFiles(file)
    with pytest.raises(UserError, match="good_first, bad_first"):
        PairFiles(CASES / "good_first.txt", order="good")


@pytest.mark.slow
def test_zorro_is_known_by_its_sentences(public_data, tmp_path):
    published = public_data / "zorro" / "irregular-verb.txt.gz"
    lines = gzip.decompress(published.read_bytes()).decode().splitlines()[:20]
    renamed = write(tmp_path / "mine.txt", "\n".join(lines))
    for order in (None, "good_first"):
        assert [pair.good for pair in PairFiles(renamed, order=order)] == lines[1::2]
    turned = [line for pair in zip(lines[1::2], lines[::2], strict=True) for line in pair]
    with pytest.raises(UserError, match="--order"):
        PairFiles(write(tmp_path / "irregular-verb.txt", "\n".join(turned)))


@pytest.mark.parametrize(
    ("text", "order", "message"),
    [
        ("good,bad\na,b", "bad_first", "--order has no effect"),
        ("good,bad\na\tb c,a c", None, "line 2: only one sentence"),
    ],
)
def test_doubts_are_warnings(tmp_path, caplog, text, order, message):
    PairFiles(write(tmp_path / "p.csv", text), order=order)
    assert message in warnings_in(caplog)[0]


def test_a_limit_reaches_every_file_that_shares_a_phenomenon():
    pairs = PairFiles(CASES / "two_paradigms", limit=1)
    assert [pair[2:4] for pair in pairs] == [
        ("case_verb_first", "case"),
        ("case_verb_last", "case"),
    ]
    assert pairs.read["counts"]["pairs_beyond_the_limit"] == 2


def test_a_limit_counts_all_spellings_of_a_paradigm_together():
    rows = [("a", "b", "Wh island"), ("c", "d", "wh-island"), ("e", "f", "wh-island")]
    assert [pair[:3] for pair in PairFiles(rows, limit=2)] == [
        ("a", "b", "wh-island"),
        ("c", "d", "wh-island"),
    ]


def test_files_of_one_name_in_two_folders_are_two_paradigms(tmp_path):
    for language in ("de", "fr"):
        write(tmp_path / "clams" / language / "simple.txt", f"True\t{language}\nFalse\tb")
        rows = f"sen\twrong_sen\tphenomenon\n{language}\tb\tSV-#\n{language}\tc\tSV-P"
        write(tmp_path / "multiblimp" / language / "data.tsv", rows)
    assert paradigms(tmp_path / "clams") == ["de/simple", "fr/simple"]
    assert paradigms(tmp_path / "multiblimp") == [
        f"{language}/data/{name}" for language in ("de", "fr") for name in ("SV-#", "SV-P")
    ]


def test_pairs_left_in_a_sub_folder_are_named(tmp_path, caplog):
    write(tmp_path / "self.txt", "a@@@b")
    write(tmp_path / "notes" / "results.csv", "model,accuracy\na,1")
    assert (paradigms(tmp_path), warnings_in(caplog)) == (["self"], [])
    write(tmp_path / "plural" / "men.txt", "c@@@d")
    assert paradigms([tmp_path, tmp_path / "plural"]) == ["self", "men"]
    assert warnings_in(caplog) == []
    with pytest.raises(UserError, match=r"more in .*plural"):
        PairFiles(tmp_path)
    (tmp_path / "plural").rename(tmp_path / "old_plural")
    assert paradigms(tmp_path) == ["self"]


def test_a_set_in_two_formats_is_read_once(caplog):
    pairs = PairFiles(CASES / "twice")
    assert (pairs.count, pairs.hash) == (2, PairFiles(CASES / "twice" / "set.csv").hash)
    assert pairs.read["counts"]["pairs_in_repeated_files"] == 2
    assert "set.jsonl repeats" in warnings_in(caplog)[0]


def test_a_file_that_mostly_repeats_another_is_named(tmp_path, caplog):
    write(tmp_path / "raw.csv", "good,bad\na,b\nc,d\ne,f")
    write(tmp_path / "validated.csv", "good,bad\na,b\nc,d")
    assert PairFiles(tmp_path).count == 5
    assert "validated.csv repeats 2 pairs" in warnings_in(caplog)[0]
    write(tmp_path / "raw.csv", "good,bad,paradigm\na,b,x\nc,d,x\ne,f,y")
    write(tmp_path / "validated.csv", "good,bad,paradigm\na,b,x\nc,d,x")
    with pytest.raises(UserError, match=r"repeats 2 pairs.*same paradigm"):
        PairFiles(tmp_path)


def test_it_says_what_it_read(caplog):
    caplog.set_level(logging.INFO)
    read = PairFiles(CASES / "multiblimp.tsv").read
    assert json.loads(json.dumps(read)) == read
    assert read == {
        "format": "TSV",
        "columns_used": ["sen", "wrong_sen", "phenomenon"],
        "columns_unused": ["verb"],
        "counts": {"pairs": 2, "paradigms": 1, "phenomena": 1},
        "first_item": {
            "good": "De bakker slaapt.",
            "bad": "De bakker slapen.",
            "paradigm": "SV-#",
            "phenomenon": "SV-#",
        },
        "order": None,
    }
    summary, first = caplog.messages
    assert "unused: verb" in summary and "good 'De bakker slaapt.'" in first


def test_memory_and_parquet_give_the_pairs_of_the_file(tmp_path):
    frame = pd.DataFrame(ROWS, columns=["Good", "Bad", "paradigm"])
    frame.to_csv(tmp_path / "p.csv", index=False)
    frame.to_parquet(tmp_path / "p.parquet")
    # Stored studies hold this hash.
    stored = "2c9de3b6cf630782ffca902aa767b8b7a3ad7aeb372fddd7f43a0d573a53ffdd"
    with_an_empty_row = frame.reindex([0, 5, 1])
    for data in (
        tmp_path / "p.csv",
        tmp_path / "p.parquet",
        frame,
        with_an_empty_row,
        frame.set_index("paradigm"),
        frame.to_dict("records"),
        frame.itertuples(),
        frame.to_numpy(),
        ROWS,
        iter(ROWS),
    ):
        pairs = PairFiles(data)
        assert ([pair[:3] for pair in pairs], pairs.hash) == (ROWS, stored)
    assert PairFiles([(b, g, p) for g, b, p in ROWS], order="bad_first").hash == stored
    renamed = frame.set_axis(["right", "wrong", "kind"], axis=1)
    assert PairFiles(renamed, columns=["right", "wrong", "kind"]).hash == stored


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pd.DataFrame({"good": ["a", "b"], "bad": ["c", None]}), "row 2: no text in bad"),
        (pd.DataFrame({"good": [], "bad": []}), "no pairs in the DataFrame"),
        ([("a", "b"), ("c",)], r"row 2: expected a dictionary or \(good, bad\)"),
        ([("a", float("nan"))], "row 1: no text in bad"),
        ([{"good": "a", "Good": "b", "bad": "c"}], "two columns are named good"),
        ({"good": ["a"], "bad": ["b"]}, "pandas.DataFrame"),
        ([], "no minimal pairs"),
    ],
)
def test_faults_in_memory_are_named(data, message):
    with pytest.raises(UserError, match=message):
        PairFiles(data)


def test_first_pairs_are_read_again_if_the_file_or_the_options_change(tmp_path):
    def first(**options):
        return next(iter(PairFiles(file, limit=1, **options))).good

    (file := tmp_path / "pairs.csv").write_text("good,bad\nDogs bark.,Dogs barks.\n")
    assert first() == first() == "Dogs bark."
    assert first(columns=["bad", "good"]) == "Dogs barks."
    file.write_text("good,bad\nCats purr.,Cats purrs.\n")
    assert first(columns=["bad", "good"]) == "Cats purrs."
