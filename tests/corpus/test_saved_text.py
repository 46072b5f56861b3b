"""Text as people and spreadsheets save it reads as the clean file does, or is refused."""

import os

import pandas as pd
import pytest
from support import write

from syntaxjax import UserError
from syntaxjax.corpus.readers import files
from syntaxjax.corpus.readers.passages import PassageReader, text_sources

TEXT = 'The café shut.\nHe said "no", and left.\n\nGeese honk.\n'
TREES = "1\tCafés\t_\tNOUN\t_\t_\t2\tnsubj\t_\t_\n2\tshut\t_\tVERB\t_\t_\t0\troot\t_\t_\n\n" * 2
RECORDS = '{"text": "The café shut."}\n{"text": "Geese honk."}\n'
TABLE = pd.DataFrame({"item": [1, 2, 3], "line": ["Go on", 'He said "no", and left.', "It is."]})


def read(file, encoding="utf-8"):
    return list(PassageReader(encoding).read(str(file)))


@pytest.mark.parametrize("named", ["utf-8", "cp1252", "utf-16-le"])
@pytest.mark.parametrize(
    ("name", "text"), [("a.txt", TEXT), ("a.conllu", TREES), ("a.jsonl", RECORDS)], ids=range(3)
)
def test_marks_and_line_ends_change_nothing_whatever_encoding_is_named(tmp_path, name, text, named):
    clean = read(write(tmp_path / name, text))
    saved = [(text, "utf-8"), (text, named), (text.replace("\n", "\n\ufeff"), "utf-8-sig")]
    saved += [("\ufeff" + text, f"utf-{bits}-{end}") for bits in (16, 32) for end in ("le", "be")]
    saved += [(text.replace("\n", end), "utf-8-sig") for end in ("\r\n", "\r", "\r\r\n")]
    for content, encoding in [*saved, (text + "\x1a", "utf-8"), (text.strip(), "utf-8")]:
        assert read(write(tmp_path / name, content, encoding), named) == clean, (content, encoding)


@pytest.mark.parametrize("name", ["a.txt", "a.tok"])
@pytest.mark.parametrize(
    "content",
    [
        *(TABLE.to_csv(sep=sep, index=False) for sep in "\t,;| "),
        *(TABLE.to_csv(sep=sep, index=False, header=False) for sep in "\t,;|"),
        "My stories\n" + TABLE.to_csv(sep="\t"),
        TABLE["line"].to_csv(index=False, header=False),
        "Sentence\nGeese honk.\n",
        "".join(f'"Well, take {n}."\nGeese honk.\n' for n in range(10)),
        "Word\ndog\ncat\n",
        "token\tzone\titem\n" + "If\t1\t1\nyou\t2\t1\nwere\t3\n" * 3,
        "If\t1\t1\nyou\t2\t1\nwere\t3\n",
        "# a\n# b\nword\tzone\titem\nIf\t1\t1\nyou\t2\t1\n",
        "# a\n# b\nword zone item\nIf 1 1\nyou 2 1\n",
        "id, content, rating\n1, The dog sleeps, 5\n2, The cat runs, 4\n",
        "The\tDET\nDogs\tNOUN\n",
        "pos\tA fine film.\nneg\tA dull film.\n",
        "word\tzone\titem\nIf\t1\t1\nyou\t2\t1\n",
        "word   zone  item\nIf     1     1\nyou    2     1\n",
        '"word" "zone"\n"1" "If" 1\n"2" "you" 2\n',
        "good\tbad\nGeese honk.\tGeese honks.\nIt is.\tIt are.\n",
        "Geese honk.,Geese honks.\nIt is.,It are.\n",
    ],
    ids=lambda content: content[:12],
)
def test_a_table_is_refused_under_any_name(tmp_path, name, content):
    with pytest.raises(UserError, match=rf"{name}, line \d: this is a table"):
        read(write(tmp_path / name, content))


@pytest.mark.parametrize(
    "content",
    [
        "*MOT:\tlook at it\n*CHI:\tno\n",
        "\tIt was late.\n\tWe left.\n",
        "Well, go.\nNo, stay.\n",
        "It costs 1,000\nIt weighs 2,000\n",
        '"Go home."\n"Well, no."\n"Why, then?"\n"Because."\n',
        "I have 3 cats\nI have 4 dogs\nI have 5 hens\n",
        "你好,小猫。\n再见,小狗。\n",
        "Tell me, O Muse,\nof that hero,\n",
        "[laughs]\nYes.\n",
        "MOT\tlook\nCHI\tI saw the dog today.\n" * 20,
        "HAMLET.\tWho is there?\nFirst Clown.\tA friend.\n",
        "He said\tthat it rains.\nShe said\tthat it snows.\n",
        '"Come here, Tom."\nTom came.\n"Sit down, please."\nHe sat.\n',
        "Words, words, words\nSo he said, and left, alone.\n",
        "Words, sentences\nHe had none.\nHe left.\n",
        "Text\nThe dog sleeps.\nThe cat runs.\n",
        "# Geese\n# Part 1\nThey honk.\nThey fly.\n",
    ],
    ids=lambda content: content[:8],
)
def test_prose_is_not_taken_for_a_table(tmp_path, content):
    expected = [" ".join(line.split()) for line in content.splitlines()]
    assert [sentence.text for sentence in read(write(tmp_path / "a.txt", content))] == expected


@pytest.mark.parametrize("content", ["{\\rtf1\\ansi Go.}", '[\n"Go."\n]', '["Go.", "Stay."]'])
def test_rich_text_and_json_are_refused(tmp_path, content):
    with pytest.raises(UserError, match="not plain text"):
        read(write(tmp_path / "a.txt", content))


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r", "\r\r\n"])
def test_lines_do_not_depend_on_how_much_is_read_at_once(tmp_path, monkeypatch, end):
    file = write(tmp_path / "a.txt", TEXT.replace("\n", end))
    for size in range(1, 20):
        monkeypatch.setattr(files, "_CHARACTERS_AT_ONCE", size)
        assert list(files.read_lines(file)) == list(enumerate(TEXT.splitlines(), 1))


def test_only_prepare_cuts_a_long_line(tmp_path):
    line = " ".join(["Geese honk."] * 1000)
    assert [s.text for s in read(write(tmp_path / "a.txt", f"{line}\nGo."))] == [line, "Go."]


def test_leftovers_of_other_programs_are_not_read(tmp_path):
    for name in ("a.txt", "~$a.txt", "__MACOSX/a.txt"):
        write(tmp_path / name, TEXT)
    assert text_sources(tmp_path) == text_sources(tmp_path / "**/*.txt") == [f"{tmp_path}/a.txt"]


def test_a_pipe_is_refused(tmp_path):
    os.mkfifo(tmp_path / "a.txt")
    with pytest.raises(UserError, match="is a pipe"):
        text_sources(tmp_path / "a.txt")
