"""Treebanks and corpora in the formats that the field publishes."""

import logging

import pytest
from support import STEP, command, config_for, write

import syntaxjax
from syntaxjax import UserError
from syntaxjax.corpus.datasets.columns import UNTAGGED
from syntaxjax.corpus.readers.passages import PassageReader
from syntaxjax.corpus.readers.treebank import read_treebank
from syntaxjax.corpus.scripts import without_speaker
from syntaxjax.corpus.sentence import NO_HEAD, POS_COLUMNS, Word, is_punctuation
from syntaxjax.corpus.tokenizers.alignment import words_of_pieces


def table(text):
    return text.replace(" ", "\t")


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def test_penn_tags_are_counted_as_uds(prepared, cases, caplog):
    dataset = prepared(cases / "treebanks/penn_tags.conll")
    assert [word.tag for word in dataset.train[1].words] == ["NOUN", "VERB", "ADV", "PUNCT"]
    counted = {tag for tag, n in zip(POS_COLUMNS, dataset.pos_counts.sum(0), strict=True) if n}
    assert counted == {"DET", "NOUN", "VERB", "ADV", "."}
    assert dataset.manifest["read"]["tags_converted"] == 12
    assert warnings(caplog) == []


def test_fine_tags_stand_in_and_unknown_tags_are_named(prepared, tmp_path, caplog):
    rows = "1 Die _ ART ART _ 2 det _ _\n2 cats _ N nns _ 3 nsubj _ _\n3 can _ _ MD _ 0 root _ _\n"
    dataset = prepared(write(tmp_path / "old.conll", table(rows)))
    assert [word.tag for word in dataset.train[0].words] == ["ART", "NOUN", "AUX"]
    assert dataset.manifest["read"]["unknown_tags"] == ["ART"]
    assert "XPOS" in dataset.manifest["read"]["used"]
    assert "count as X: ART." in caplog.text


@pytest.mark.parametrize(
    ("form", "tag", "relation", "expected"),
    [
        (".", "PUNCT", "P", True),
        ("-LRB-", "-LRB-", "dep", True),
        (",", "PUNCT", "NMOD", True),
        ("。", "PU", "UNK", True),
        (",", "Z:", "Coord", True),
        ("%", "NOUN", "OBJ", False),
        ("&", "CCONJ", "cc", False),
        ("?", "PUNCT", "obj", False),
        ("of", "P", "prep", False),
    ],
)
def test_punctuation_is_known_in_any_scheme(form, tag, relation, expected):
    assert is_punctuation(Word(form, 0, 1, "", tag, 1, relation)) == expected


def test_uas_leaves_out_punctuation_of_another_label(masked, cases):
    assert syntaxjax.attention_uas(masked, cases / "treebanks/punctuation.conll")["words"] == 4


def test_conllu_plus_is_read_by_its_column_names(prepared, cases, tmp_path):
    dataset = prepared(cases / "treebanks/plus.conllup")
    assert [sentence.text for sentence in dataset.train] == ["Otters swim.", "Geese honk."]
    assert "NE" in dataset.manifest["read"]["unused"]
    reordered = "# global.columns = ID HEAD FORM\n" + table("1 2 Geese\n2 0 honk\n\n1 0 Go\n")
    folder = write(tmp_path / "in" / "few.conllup", reordered).parent
    found = [[(w.form, w.head) for w in s.words] for s in prepared(folder, "few").train]
    assert found == [[("Geese", 2), ("honk", 0)], [("Go", 0)]]


@pytest.mark.parametrize("renamed", [False, True])
@pytest.mark.parametrize(
    ("case", "name"), [("treebanks/brackets.mrg", "Penn"), ("text/transcript.cha", "CHAT")]
)
def test_markup_is_refused_by_its_name(prepared, cases, tmp_path, case, name, renamed):
    file = write(tmp_path / "a.txt", (cases / case).read_text()) if renamed else cases / case
    if name != "Penn":  # which has no arcs for the other two
        with pytest.raises(UserError, match=name):
            prepared(file)
    with pytest.raises(UserError, match=name):
        syntaxjax.train_parser(file, tmp_path / "parser")
    with pytest.raises(UserError, match=name):
        syntaxjax.transform(file, "obj=rev")


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ("# sent_id = 1\n", "CoNLL-U"),
        (table("1 Go go VERB _ _ 0 root _ _"), "CoNLL-U"),
        ('{"text": "Geese honk."}', "JSON Lines"),
        ("<?xml version='1.0'?>", "XML"),
        ("Geese/NNS honk/VBP ./.", "word/TAG"),
        ("Geese NNS B-NP", "one tagged word"),
    ],
)
def test_markup_in_a_text_file_is_refused(tmp_path, content, name):
    with pytest.raises(UserError, match=name):
        list(PassageReader().read(str(write(tmp_path / "a.train", content))))


@pytest.mark.parametrize(
    "line", ["(A) Geese honk.", "(laughs)", "# 1 fan", "@Begin with me", "I/O is slow."]
)
def test_prose_is_not_taken_for_markup(tmp_path, line):
    assert [s.text for s in PassageReader().read(str(write(tmp_path / "a.txt", line)))] == [line]


def test_placeholder_trees_are_warned_of(masked, prepared, cases, caplog):
    file = cases / "treebanks/dummy_trees.conllu"
    assert syntaxjax.attention_uas(masked, file)["read"]["placeholder_trees"] == 2
    assert prepared(file).manifest["read"]["placeholder_trees"] == 2
    assert sum("look like placeholders" in warning for warning in warnings(caplog)) == 2


def test_a_treebank_without_its_words_is_refused(masked, prepared, cases):
    for use in (prepared, lambda file: syntaxjax.attention_uas(masked, file)):
        with pytest.raises(UserError, match="underscores in place of their words"):
            use(cases / "treebanks/no_words.conllu")


def test_a_token_of_white_space_is_dropped_and_counted(prepared, cases, tmp_path):
    dataset = prepared(cases / "treebanks/space_token.conllu")
    first = dataset.train[0]
    assert first.text == "Otters swim"
    assert [(first.text[w.start : w.end], w.head) for w in first.words] == [
        ("Otters", 2),
        ("swim", 0),
    ]
    assert dataset.manifest["read"]["space_tokens_dropped"] == 1
    rows = "1 Go _ VERB _ _ 0 root _ SpaceAfter=No\n2  _ SPACE _ _ 1 dep _ _\n"
    rows += "3 on _ ADP _ _ 2 prt _ _\n"
    (sentence,) = read_treebank(write(tmp_path / "head.conllu", table(rows)))
    assert (sentence.text, [word.head for word in sentence.words]) == ("Go on", [0, 1])


def test_a_title_starts_a_document(prepared, cases):
    file = cases / "text/speakers.train"
    sentences = list(prepared(file).train)
    assert [s.text for s in sentences] == file.read_text().replace("\t", " ").splitlines()
    assert [index for index, s in enumerate(sentences) if s.starts_document] == [0, 5]


@pytest.mark.slow
def test_markers_stay_in_the_text_and_out_of_the_trees(prepared, cases, tmp_path):
    lines = (cases / "text/speakers.train").read_text() + "A:\tYes, it is. I saw it.\n*CHI:\n"
    dataset = prepared(write(tmp_path / "talk.train", lines), parser="en_core_web_sm")
    assert "".join(s.text for s in dataset.train) == lines.replace("\t", " ").replace("\n", "")
    in_trees = [w.form for s in dataset.train for w in s.words if w.tag or w.head != NO_HEAD]
    assert " ".join(in_trees) == (
        "where did the spoon go ? under the table . can you fetch it ? that tower is tall . "
        "I made it . Yes , it is . I saw it ."
    )
    question, part = dataset.train[1], dataset.train
    words = without_speaker(question.words)
    assert (words[2].form, words[words[2].head - 1].form) == ("the", "spoon")
    assert part.has_whole_tree().tolist() == [bool(sentence.words) for sentence in part]

    (encoding,) = dataset.tokenizer.encode([question.text])
    owners = words_of_pieces(encoding.offsets, [(w.start, w.end) for w in question.words])
    tokens = slice(*part.token_bounds[1:3])
    pieces = [index - owners.index(word) for index, word in enumerate(owners)]
    assert part.columns["token_piece"][tokens].tolist() == pieces
    assert (part.columns["token_pos"][tokens] == UNTAGGED).tolist() == [w == 0 for w in owners]


@pytest.mark.slow
def test_step_trains_on_the_trees_after_speakers(prepared, synthetic, tmp_path):
    lines = [f"*MOT: {sentence.text}" for sentence in read_treebank(synthetic[0])]
    dataset = prepared(lines[:200], parser="en_core_web_sm")
    config = config_for(
        dataset.path, STEP | {"train.steps": 1, "data.sequence_length": 32}, "step:tiny"
    )
    model = syntaxjax.train(config, tmp_path / "run")
    assert "nsubj" in model.t5.relations and "" not in model.t5.relations


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_without_a_mark_names_the_flag(prepared, cases, tmp_path, encoding):
    text = (cases / "text/utf16.txt").read_text("utf-16-le")
    file = write(tmp_path / "text.txt", text, encoding)
    with pytest.raises(UserError, match=r"line 1.*--encoding.*utf-16-le"):
        prepared(file)
    sentences = prepared(file, encoding=encoding, dev=["It woke up."]).train
    assert [sentence.text for sentence in sentences] == ["The cat sat.", "It slept."]


def test_commands_say_what_they_read(masked, dataset, cases, tmp_path, capsys, caplog):
    lines = write(tmp_path / "a.jsonl", '{"id": 1, "Text": "Geese honk."}\n{"text": "Go."}\n')
    expected = {"format": "JSON Lines", "used": ["text"], "unused": ["id"], "passages": 2}
    expected |= {"characters": 14, "first": "Geese honk."}
    flags = "--input", lines, "--tokenizer", dataset, "--out", tmp_path / "out"
    assert command(capsys, "prepare", *flags)["read"] == expected
    with caplog.at_level(logging.INFO, "syntaxjax"):
        assert syntaxjax.perplexity(masked, lines)["read"] == expected
        syntaxjax.transform(cases / "treebanks/plus.conllup", "nsubj=rev")
    of_text, of_trees = (line for line in caplog.messages if line.startswith("Read "))
    assert of_text == (
        "Read JSON Lines (used: text; unused: id): passages 2, characters 14. "
        "The first: 'Geese honk.'"
    )
    assert "trees 2." in of_trees and "Otters/NOUN/nsubj/2" in of_trees
