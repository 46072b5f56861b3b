"""A table of reading times, as people and spreadsheets save it, is read rightly or refused."""

import io

import numpy as np
import pandas
import pytest
from support import write

import syntaxjax
from syntaxjax.eval_data.reading_times import read_reading_times

SENTENCES = [
    "Nan baked warm bread",
    "None came, true or not",
    'NA said "null" twice',
    "Null results; NA is TRUE",
    "Total silence fell",
    "nan is no number",
]


def clean_table(first=0):
    """`first` is the context_length of a sentence's first word."""
    random, rows = np.random.default_rng(0), []
    for words in map(str.split, SENTENCES):
        for n, word in enumerate(words):
            before = words[n - 1] if n else ""
            rows.append(
                {"item": " ".join(words[:n]), "word": word}
                | {"prev_item": " ".join(words[: max(0, n - 1)]), "prev_word": before}
                | {"Subtlex_log10": random.integers(1000, 6000) / 1000, "length": len(word)}
                | {"context_length": n + first, "prev_length": len(before) or np.nan}
                | {"self_paced_reading_time": random.integers(2000, 12000) / 10}
            )
    return pandas.DataFrame(rows)


CLEAN = clean_table()


def assert_reads_as(data, table, encoding="utf-8"):
    read = read_reading_times(data, (), None, encoding)
    assert read.words == list(zip(table["item"], table["word"], strict=True))
    previous = zip(table["prev_item"], table["prev_word"], strict=True)
    assert read.previous == [pair if pair[0] else None for pair in previous]
    for name, column in read.numbers.items():
        np.testing.assert_array_equal(column, table.rename(columns=str.lower)[name])


def saved(table=CLEAN, **options):
    return table.to_csv(**{"index": False} | options)


WAYS_TO_SAVE = {
    "plain": saved(),
    "with an index": saved(index=True),
    "semicolons and decimal commas": saved(sep=";", decimal=","),
    "quoted decimal commas": saved(decimal=","),
    "tabs": saved(sep="\t"),
    "all in quotes": saved(quoting=1),
    "BOM and CRLF": "\ufeff" + saved(lineterminator="\r\n"),
    "CR": saved(lineterminator="\r"),
    "a title": "Study 1: reading times,,,,,,,,\n\n" + saved(),
    "empty rows": saved().replace("\n", "\n,,,,,,,,\n\n"),
    "capitals in the header": saved(CLEAN.rename(columns=str.upper)),
    "odd spaces": saved().replace(" ", "\u00a0 ").replace("bread", "bre\u00adad"),
    "by R": saved(CLEAN.replace("", np.nan), na_rep="NA"),
    "by a database": saved(CLEAN.replace("", np.nan), na_rep="NULL"),
}


@pytest.mark.parametrize("way", WAYS_TO_SAVE)
def test_any_way_of_saving_gives_the_same_words_and_numbers(way, tmp_path):
    assert_reads_as(write(tmp_path / "times.csv", WAYS_TO_SAVE[way]), CLEAN)


def test_a_context_such_as_nan_is_a_word_however_the_words_before_are_counted(tmp_path):
    assert_reads_as(CLEAN, CLEAN)
    from_one = clean_table(first=1)
    text = saved(from_one.replace("", np.nan), na_rep="NA")
    assert_reads_as(write(tmp_path / "times.csv", text, "utf-16"), from_one, "utf-16")
    in_characters = CLEAN.assign(context_length=CLEAN["item"].str.len())[:4]
    text = saved(in_characters.replace("", np.nan), na_rep="NA")
    assert_reads_as(write(tmp_path / "times.csv", text), in_characters)


def with_row(word, item, summary):
    numbers = CLEAN.select_dtypes("number").agg(summary).round(1).to_dict()
    return saved(pandas.concat([CLEAN, pandas.DataFrame([{"item": item, "word": word} | numbers])]))


FAULTS = {
    "a total": (with_row("Total", "", "sum"), "line 27 is a total"),
    "a total in German": (with_row("Summe", "", "sum"), "line 27 is a total"),
    "a mean": (with_row("Average", "Average", "mean"), "line 27 is a total or a mean"),
    "a mean without a word": (with_row("", "Mean", "mean"), "line 27"),
    "true in capitals": (saved().replace(",true,", ",TRUE,", 1), "line 8: the word is TRUE"),
    "a formula": (saved().replace(",bread,", ",#NAME?,"), "line 5: word is #NAME?"),
    "a formula as context": (saved().replace("\nNan,", "\n#NAME?,"), "line 3: item is #NAME?"),
    "a lost context": (saved().replace("\nNan baked,", "\nNA,"), "line 4: item is missing"),
    "points of thousands": (
        saved(CLEAN.assign(length="1.000"), sep=";", decimal=","),
        "line 2: length is '1.000', with a point",
    ),
    "commas of thousands": (saved(CLEAN.assign(length="1,000")), "line 2: length is '1,000'"),
    "numbers of stories": (saved(CLEAN.assign(item=7)), "item holds numbers"),
    "whole sentences": (saved(CLEAN.assign(item=" ".join(SENTENCES))), "holds the word itself"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_what_would_change_the_figures_is_refused_with_its_line(fault, tmp_path):
    text, message = FAULTS[fault]
    with pytest.raises(syntaxjax.UserError, match=message):
        read_reading_times(write(tmp_path / "times.csv", text), (), None, "utf-8")


def test_a_context_that_pandas_took_for_a_missing_value_is_refused():
    table = pandas.read_csv(io.StringIO(saved(CLEAN[CLEAN["item"] != ""][:7])))
    with pytest.raises(syntaxjax.UserError, match=r"row 4: item is missing.*keep_default_na"):
        read_reading_times(table, (), None, "utf-8")
