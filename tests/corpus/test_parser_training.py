import pytest
from support import STEP, command, config_for, write

import syntaxjax
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.corpus.parsing.parser_training import written_tokens
from syntaxjax.corpus.readers.treebank import read_treebank

FRENCH = """1 Vient venir VERB _ _ 0 root _ _
2-3 du _ _ _ _ _ _ _ _
2 de de ADP _ _ 4 case _ _
3 le le DET _ _ 4 det _ _
4 nord nord NOUN _ _ 1 obl _ SpaceAfter=No
5 . . PUNCT _ _ 1 punct _ _
""".replace(" ", "\t")


def test_a_contraction_is_one_token(tmp_path):
    (sentence,) = read_treebank(write(tmp_path / "fr.conllu", FRENCH))
    tokens = [(word.form, word.head, word.relation) for word in written_tokens(sentence)]
    assert tokens == [
        ("Vient", 0, "root"),
        ("du", 3, "case"),
        ("nord", 1, "obl"),
        (".", 1, "punct"),
    ]


def test_mistakes_are_named(tmp_path):
    trees = write(tmp_path / "fr.conllu", FRENCH)
    for data, options, message in [
        (trees, {}, "too few"),
        (trees, {"language": "klingon"}, "xx"),
        (write(tmp_path / "a.txt", "Text."), {}, "not CoNLL-U"),
    ]:
        with pytest.raises(syntaxjax.UserError, match=message):
            syntaxjax.train_parser(data, tmp_path / "parser", **options)


@pytest.mark.parametrize("case", ["chinese.conllu", "penn_tags.conll", "plus.conllup"])
@pytest.mark.parametrize("has_dev", [False, True])
def test_two_or_three_sentences_are_refused_in_a_line(cases, tmp_path, case, has_dev):
    trees = cases / "treebanks" / case
    with pytest.raises(syntaxjax.UserError, match=rf"^\S*{case} has too few trees.*: [0-3]\. .*$"):
        syntaxjax.train_parser(trees, tmp_path / "parser", dev=trees if has_dev else None)
    assert not (tmp_path / "parser").exists()


@pytest.mark.slow
def test_a_treebank_of_unknown_tags_trains_no_tagger(tmp_path, caplog):
    rows = (
        "1 Gänse Gans N _ _ 2 SB _ _\n2 rufen rufen V _ _ 0 ROOT _ _\n3 oft oft A _ _ 2 MO _ _\n\n"
    )
    trees = write(tmp_path / "a.conll", rows.replace(" ", "\t") * 40)
    result = syntaxjax.train_parser(trees, tmp_path / "parser", epochs=1)
    assert result["read"]["unknown_tags"] == ["N", "V", "A"]
    assert "fewer than two known tags" in caplog.text


@pytest.mark.slow
def test_trees_from_which_spacy_can_learn_no_label_are_refused(cases, tmp_path):
    trees = write(tmp_path / "a.conllu", (cases / "treebanks/dummy_trees.conllu").read_text() * 20)
    with pytest.raises(syntaxjax.UserError, match="too few trees"):
        syntaxjax.train_parser(trees, tmp_path / "parser", epochs=1)


@pytest.mark.slow
def test_a_parser_learns_penn_tags_as_uds(cases, prepared, tmp_path):
    trees = write(tmp_path / "a.conll", (cases / "treebanks/penn_tags.conll").read_text() * 20)
    result = syntaxjax.train_parser(trees, tmp_path / "parser", epochs=8)
    assert result["word_splitting"] == "spaCy's rules (en)"
    (sentence,) = prepared(["The otter swims."], parser=tmp_path / "parser").train
    assert [word.tag for word in sentence.words] == ["DET", "NOUN", "VERB", "PUNCT"]


@pytest.mark.slow
def test_a_trained_parser_feeds_prepare_and_step(synthetic, tmp_path, capsys):
    parser = tmp_path / "parser"
    flags = "--data", synthetic[0], "--test", synthetic[1], "--out", parser, "--epochs", 4
    scores = command(capsys, "parser", *flags)["scores"]["test"]
    assert min(scores[name] for name in ("uas", "las", "tags", "lemmas")) > 0.85

    text = write(tmp_path / "a.txt", "\n".join(each.text for each in read_treebank(synthetic[0])))
    syntaxjax.prepare(text, tmp_path / "data", vocab_size=420, parser=str(parser), workers=1)
    assert Dataset(tmp_path / "data").manifest["tree_schemes"] == ["UD"]
    model = syntaxjax.train(config_for(tmp_path / "data", STEP, "step:tiny"), tmp_path / "run")
    assert {"nsubj", "root"} < set(model.t5.relations)
    words = sum(len(sentence.words) for sentence in read_treebank(synthetic[0]))
    assert 0.9 * words < model.run.record["dataset"]["parser"]["training_words"] <= words
