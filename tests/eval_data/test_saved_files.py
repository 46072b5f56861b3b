"""A file as people save it gives what a clean one gives, or a message that names the cause."""

import csv
import io
import json
import sys
import unicodedata

import pandas as pd
import pytest
from support import write, write_lines

from syntaxjax import UserError
from syntaxjax.eval_data.labelled import read_own
from syntaxjax.eval_data.minimal_pairs.reader import PairFiles
from syntaxjax.eval_data.source_target import pairs_of
from syntaxjax.eval_data.tables import RowSource

NOUNS = ["café", "ferry", "goat", "lamp", "heron", "kettle", "mule", "plumber", "jar", "crab"]
PAIRS = [("good", "bad", "paradigm")]
PAIRS += [(f"Well, the {n} is here.", f"Well, the {n} are here.", "number") for n in NOUNS]
LABELLED = [("text", "label"), *((f'A "{n}", I say.', str(i % 2)) for i, n in enumerate(NOUNS))]
SOURCE_TARGET = [("source", "target"), *((f"a {n} left", f"leave ( {n} )") for n in NOUNS)]


def read_pairs(data):
    pairs = PairFiles(data)
    return [pair[:4] for pair in pairs], pairs.hash


def read_labelled(data):
    task = read_own(data, data)
    return task.classes, task.train


def read_source_target(data):
    return [pair[:3] for pair in pairs_of(RowSource(data))]


each_kind = pytest.mark.parametrize(
    ("rows", "read"),
    [(PAIRS, read_pairs), (LABELLED, read_labelled), (SOURCE_TARGET, read_source_target)],
    ids=["pairs", "labelled", "source_target"],
)


def saved(rows, **options):
    file = io.StringIO()
    csv.writer(file, **{"lineterminator": "\n"} | options).writerows(rows)
    return file.getvalue()


def with_cells(rows, change):
    """Every second row is changed, and the header."""
    return saved(row if n % 2 else map(change, row) for n, row in enumerate(rows))


HABITS = {
    "semicolons": lambda rows: "sep=;\r\n" + saved(rows, delimiter=";", lineterminator="\r\n"),
    "tabs and quotes": lambda rows: saved(rows, delimiter="\t", quoting=csv.QUOTE_ALL),
    "old Mac lines": lambda rows: "\ufeff" + saved(rows, lineterminator="\r"),
    "titles": lambda rows: "By Ann, Bo, and Cy\nMay,,\n,,\n" + saved(rows),
    "empty rows": lambda rows: saved([*rows[:3], (), ("", " "), *rows[3:], ("", "")]),
    "capitals": lambda rows: saved([map(str.upper, rows[0]), *rows[1:]]),
    "spaces around": lambda rows: with_cells(rows, lambda cell: f" {cell}\u00a0"),
    "spaces within": lambda rows: with_cells(rows, lambda cell: cell.replace(" ", "  ")),
    "no-break spaces": lambda rows: with_cells(rows, lambda cell: cell.replace(" ", "\u00a0")),
    "decomposed accents": lambda rows: unicodedata.normalize("NFD", saved(rows)),
    "invisible characters": lambda rows: with_cells(rows, lambda cell: f"\ufeff{cell}\u200b"),
}


@each_kind
@pytest.mark.parametrize("habit", HABITS)
def test_a_habit_changes_nothing(tmp_path, rows, read, habit):
    assert read(write(tmp_path / "a.csv", HABITS[habit](rows))) == read(rows[1:])


@each_kind
@pytest.mark.parametrize(
    "stray",
    [
        ("Total", "5"),
        ("TOTAL:", "1"),
        ("Mean", "0.5"),
        ("Accuracy", "85%"),
        ("Total", "10 rows"),
        ("10", "5"),
        ("Note: checked by Ann", "1"),
        ("Source: Smith", "2020"),
        ("Checked by Ann", ""),
        ("#REF!", "1"),
        "header",
    ],
)
def test_a_row_at_the_foot_that_is_no_data_is_named(tmp_path, rows, read, stray):
    table = [row[:2] for row in rows]
    table.append(table[0][::-1] if stray == "header" else stray)
    with pytest.raises(UserError, match="line 12"):
        read(write(tmp_path / "a.csv", saved(table)))
    with pytest.raises(UserError, match="row 11"):
        read(pd.DataFrame(table[1:], columns=table[0]))


@each_kind
def test_a_subtotal_or_a_header_among_the_rows_is_named(rows, read):
    table = [row[:2] for row in rows]
    with pytest.raises(UserError, match="row 5: 'Subtotal"):
        read([*table[1:5], ("Subtotal", "1"), *table[5:]])
    with pytest.raises(UserError, match="row 1 repeats the header"):
        read(table)


def test_words_that_only_look_like_a_total_or_a_missing_value_stay():
    rows = [("total", 1), ("NA", 0), ("mean", 0), ("TRUE", 1), ("kind", 1)]
    assert [example.texts[0] for example in read_labelled(rows)[1]] == [row[0] for row in rows]
    for sums in ([("1", "2"), ("2", "4"), ("3", "6")], [("sum 1,2", "3"), ("sum 4,4", "8")]):
        assert [row[:2] for row in read_source_target(sums)] == sums


@pytest.mark.parametrize("label", ["total", "57", "l", "TRUE", "0.5", "unsure"])
def test_a_stray_label_is_no_class(label):
    with pytest.raises(UserError, match=f"row 4: the label '{label.lower()}'"):
        read_labelled([*LABELLED[1:4], ("A stray row.", label), *LABELLED[4:]])


def rows_with(counts):
    return [("A row.", label) for label, count in counts.items() for _ in range(count)]


@pytest.mark.parametrize(
    "counts",
    [
        {"pos": 50, "neg": 50, "mixed": 2},
        {"a": 5, "b": 6, "c": 1},
        {"1": 200, "2": 200, "3+": 8},
        {"1": 9, "2": 9, "5": 1},
        {"ok": 20, "?": 20, "bad": 20},
        {"poor": 30, "average": 3, "good": 30},
        {"none": 30, "partial": 30, "total": 3},
        {"nnp": 90, "nnps": 1, "nn": 90},
    ],
)
def test_a_rare_or_odd_class_is_a_class(counts):
    assert set(read_labelled(rows_with(counts))[0]) == set(counts)


@pytest.mark.parametrize(
    ("rows", "label"),
    [
        (rows_with({"0": 30, "total": 3, "1": 30}), "total"),
        (rows_with({"0": 30, "1": 30, "mean": 30}), "mean"),
        (rows_with({"pos": 30, "total": 3, "neg": 30}), "total"),
        (rows_with({"positive": 50, "postive": 2, "negative": 50}), "postive"),
        (rows_with({"pos": 30, "neg": 30, "summe": 1}), "summe"),
        ([*LABELLED[1:], ("All of them", "5")], "5"),
    ],
)
def test_a_summary_a_slip_or_a_footer_is_no_class(rows, label):
    with pytest.raises(UserError, match=f"the label '{label}'"):
        read_labelled(rows)


def test_a_mean_is_no_score_to_regress_on():
    rows = [("A cat.", 0.5), ("Fine", 1.5), ("Average", 1.0)]
    with pytest.raises(UserError, match=r"row 3: 'Average.* looks like a total"):
        read_own(rows, rows, regression=True)


@pytest.mark.parametrize(
    "spellings",
    [
        ["1", "1", "1.0", "1,0", "01", "+1", "'1", " 1"],
        ["not_entailed", "not_entailed", "Not entailed.", "NOT-ENTAILED", '"not entailed"'],
    ],
)
def test_spellings_of_a_label_are_one_class(spellings):
    rows = [("a b", label) for label in [*spellings, "0"]]
    assert read_labelled(rows)[0] == ("0", spellings[0])


def test_a_linguists_asterisk_is_not_scored():
    starred = [(good, f"*{bad}", paradigm) for good, bad, paradigm in PAIRS[1:]]
    assert read_pairs(starred) == read_pairs(PAIRS[1:])
    with pytest.raises(UserError, match=r"row 1: the good sentence starts with \*"):
        PairFiles(starred, order="bad_first")


@pytest.mark.parametrize(
    "marks",
    [("?", "*"), ("", "(*)"), ("(?) ", "?*"), ("(1a) ", "(1b) *"), ("(1) a. ", "b. * "), ("", "%")],
)
def test_numbers_and_judgements_are_not_scored(marks):
    marked = [(marks[0] + good, marks[1] + bad, paradigm) for good, bad, paradigm in PAIRS[1:]]
    assert read_pairs(marked) == read_pairs(PAIRS[1:])


def test_a_continuation_is_read_as_a_sentence_is():
    clean = {"prefix": "The caf\xe9", "continuation_good": "is.", "continuation_bad": "are."}
    marked = clean | {"prefix": "(1) The cafe\u0301", "continuation_bad": "*are."}
    assert read_pairs([marked]) == read_pairs([clean])


@pytest.mark.parametrize("context", ["He", "formal", "", "12"])
def test_a_context_column_that_adds_no_text_is_unused(context):
    row = {"context": context, "good": "He is.", "bad": "He are."}
    assert read_pairs([row]) == read_pairs([("He is.", "He are.")])


@pytest.mark.parametrize(
    "pair",
    [
        ("Oui\u00a0!", "Oui !"),
        ("Un caf\xe9.", "Un cafe\u0301."),
        ("3. Mai ist gut.", "3. Mai sind gut."),
        ("#MeToo is big.", "#MeToo are big."),
        ("*sigh* He is.", "*sigh* He are."),
    ],
)
def test_what_is_the_contrast_or_part_of_the_text_stays(pair):
    assert [read[:2] for read in PairFiles([pair])] == [pair]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("good,bad\nHe is.,He are.\nI am.,NA\nWe go.,We goes.", "line 3: 'NA' is no sentence"),
        ("prefix,good,bad\nHe,is,are", "continuation_good"),
        ("context,good,bad\nThe keys,are here.,is here.", "line 2: .* column context"),
        ("context,good,bad\nAnn left.,She ran.,Her ran.", "line 2: .* column context"),
        ("good,bad\nHe is.,He are.\nI am.,I is.\nRichtig,17/20", "line 4: '17/20' is no sentence"),
        ("prefix,continuation_good,continuation_bad\nNA,is,are", "line 2: NA"),
        ("start,right,wrong\nIt was,fine,fines\nIt was,good,bad\nHe,is,are", "line 1 lacks"),
        ("word,opposite\nhot,cold\ngood,bad\nup,down", "line 1 lacks"),
    ],
)
def test_what_would_be_scored_as_a_sentence_and_is_none(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        PairFiles(write(tmp_path / "a.csv", text))


def test_a_row_of_data_is_never_the_header(tmp_path):
    file = write(tmp_path / "a.csv", "id,definition,type,16\n15,kite,word,0.2\n16,jar,word,0.2")
    with pytest.raises(UserError, match="the columns word, 16: line 1 lacks"):
        list(RowSource(file).rows_with("word", "16"))


def test_lines_that_a_spreadsheet_quoted_or_a_title_put_out_of_step(tmp_path):
    lines = [sentence for pair in PAIRS[1:] for sentence in pair[:2]]
    file = write(tmp_path / "a.txt", saved([line] for line in lines))
    assert [pair[:2] for pair in PairFiles(file, order="good_first")] == [p[:2] for p in PAIRS[1:]]
    lines = ["My pairs", "A dog barks.", "A dog bark.", "We were out.", "We was out.", "The end"]
    with pytest.raises(UserError, match="line 1: from here"):
        PairFiles(write(file, "\n".join(lines)), order="good_first")


def test_copies_and_hidden_files_in_a_folder_change_nothing(tmp_path):
    text = saved(row[:2] for row in PAIRS)
    clean = read_pairs(write(tmp_path / "set.csv", text))
    for name in ("set (1).csv", "set - Copy.csv", "Copy of set.csv"):
        write(tmp_path / name, text)
    for name in ("._set.csv", ".~lock.set.csv#", "~$set.csv", ".ipynb_checkpoints/set.csv"):
        write(tmp_path / name, "\0Ann")
    assert read_pairs(tmp_path) == clean


def test_repeated_rows_are_counted():
    assert PairFiles(PAIRS[1:] + PAIRS[1:3]).read["counts"]["repeated_pairs"] == 2
    assert read_own(LABELLED[1:] + LABELLED[1:3], LABELLED[1:]).read["counts"]["repeated_rows"] == 2


def test_files_that_share_a_paradigm_are_a_paradigm_each_in_any_format(tmp_path):
    for name, (good, bad, _) in zip(
        ("Plural/men", "Plural/boys", "single"), PAIRS[1:], strict=False
    ):
        row = {"sentence_good": good, "sentence_bad": bad, "phenomenon": "Anaphor", "pair_ID": 0}
        row["paradigm"] = name.partition("/")[0]
        write(tmp_path / "jsonl" / "Anaphor" / f"{name}.jsonl", json.dumps(row))
        write(tmp_path / "txt" / "Anaphor" / f"{name}.txt", f"{good}@@@{bad}")
    pairs, _ = read_pairs(tmp_path / "jsonl")
    assert [pair[2] for pair in pairs] == ["boys", "men", "single"]
    assert read_pairs(tmp_path / "jsonl") == read_pairs(tmp_path / "txt")


def test_shards_of_one_paradigm_stay_one(tmp_path):
    records = [dict(zip(PAIRS[0], row, strict=True)) for row in PAIRS[1:]]
    for shard in (0, 1):
        write_lines(tmp_path / f"test-0000{shard}-of-00002.jsonl", records[5 * shard :][:5])
    assert read_pairs(tmp_path) == read_pairs(records)


@pytest.mark.parametrize("name", ["question.train", "question.gen", "question", "a.txt", "a.csv"])
def test_tabs_need_no_header_under_any_name(tmp_path, name):
    file = write(tmp_path / name, saved(SOURCE_TARGET[1:], delimiter="\t"))
    assert read_source_target(file) == read_source_target(SOURCE_TARGET[1:])


@each_kind
@pytest.mark.parametrize("depth", [600, 930, 100_000])
def test_deeply_nested_json_is_refused(tmp_path, rows, read, depth):
    first, second = rows[0][:2]
    line = f'{{"{first}": {"[" * depth}{"]" * depth}, "{second}": "a"}}'
    with pytest.raises(UserError, match="line 1"):
        read(write(tmp_path / "a.jsonl", line))
    nested = []
    for _ in range(min(depth, 2000)):
        nested = [nested]
    with pytest.raises(UserError, match="row 1"):
        read([(nested, "a")])


@each_kind
def test_a_spreadsheets_unicode_text_is_read(tmp_path, rows, read):
    assert read(write(tmp_path / "a.txt", saved(rows, delimiter="\t"), "utf-16")) == read(rows[1:])


def test_a_workbook_is_named(tmp_path):
    with pytest.raises(UserError, match="Save its sheet as CSV"):
        PairFiles(write(tmp_path / "a.xlsx", "PK\3\4\0"))


def test_the_work_of_reading_is_in_proportion_to_the_paradigms(tmp_path):
    def calls(count):
        for name in "ab":
            rows = ({"good": f"{name} {n}", "bad": "b c", "phenomenon": n} for n in range(count))
            write_lines(tmp_path / f"{name}.jsonl", rows)
        events = []
        sys.setprofile(lambda *_: events.append(None))
        try:
            assert PairFiles(tmp_path).read["counts"]["paradigms"] == 2 * count
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(300) < 11 * calls(30)
