import pytest
from support import write

from syntaxjax import UserError
from syntaxjax.corpus.readers.passages import PassageReader
from syntaxjax.corpus.readers.treebank import read_treebank


def rows(*words):
    """Each word is (ID, form, head)."""
    return "".join(f"{i}\t{form}\t_\tX\t_\t_\t{head}\tdep\t_\t_\n" for i, form, head in words)


FRENCH = rows(
    (1, "Près", 0), ("2-3", "du", "_"), (2, "de", 4), (3, "le", 4), (4, "lac", 1), (4.1, "est", "_")
)


@pytest.mark.parametrize(
    "content",
    [
        f"# sent_id = 1\n# text = Près du lac\n{FRENCH}\n",
        FRENCH.rstrip(),
        "\ufeff\r\n" + FRENCH.replace("\n", " \r\n") + " \r\n\r\n",
        f"# text = Something else\n{FRENCH}",
    ],
    ids=["clean", "bare", "windows", "wrong text"],
)
def test_contractions_and_empty_nodes(tmp_path, content):
    (sentence,) = read_treebank(write(tmp_path / "dossier à part" / "fr.CONLLU", content))
    assert sentence.text == "Près du lac"
    found = [(w.form, sentence.text[w.start : w.end], w.head) for w in sentence.words]
    assert found == [("Près", "Près", 0), ("de", "du", 4), ("le", "", 4), ("lac", "lac", 1)]


def test_odd_forms_stay_text_and_tags_need_no_tree(tmp_path):
    content = rows((1, "10 000", "_"), (2, "_", "_"), (3, "#", "_"))
    (sentence,) = read_treebank(write(tmp_path / "odd.conllu", content))
    assert (sentence.text, sentence.has_tree) == ("10 000 _ #", False)
    assert [word.tag for word in sentence.words] == ["X"] * 3


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (rows((1, "a", 2), (2, "b", 1)), "line 3: the heads form a cycle"),
        (rows((1, "a", 0), (2, "b", 3)), "line 4: the head is 3"),
        (rows((1, "a", 0), (3, "b", 1)), "line 4: the ID"),
        (rows((1, "a", 0)) + "2\tb\t_\n", "line 4: 3 tab-separated"),
        (rows(*((i, "a", i - 1) for i in range(1, 5002))), "over 5,000 words"),
    ],
    ids=["cycle", "head", "id", "cut", "long"],
)
def test_a_bad_sentence_is_an_error_or_is_skipped_and_counted(tmp_path, bad, message):
    good = rows((1, "Fine", 0))
    file = str(write(tmp_path / "bad.conllu", f"{good}\n{bad}\n{good}"))
    with pytest.raises(UserError, match=f"bad.conllu, .*{message}"):
        list(PassageReader().read(file))
    reader = PassageReader(skip_bad=True)
    assert [sentence.text for sentence in reader.read(file)] == ["Fine", "Fine"]
    assert reader.counts["bad_sentences_skipped"] == 1


@pytest.mark.slow
def test_the_public_treebanks_load_whole(public_data):
    sizes = {
        "en_ewt-ud-train.conllu.gz": (12_544, 204_577),
        "en_ewt-ud-test.conllu": (2077, 25_094),
        "en_gum-ud-train.conllu.gz": (10_224, 177_410),
        "en_gum-ud-dev.conllu.gz": (1575, 28_119),
        "en_gum-ud-test.conllu.gz": (1464, 28_397),
    }
    for name, expected in sizes.items():
        lengths = [len(sentence.words) for sentence in read_treebank(public_data / "ud" / name)]
        assert (len(lengths), sum(lengths)) == expected


def test_a_treebank_that_is_read_in_parts_gives_the_same(prepared, tmp_path, monkeypatch):
    header, bad = "# global.columns = ID HEAD FORM\n", "1\t9\tNo\n\n"
    trees = "".join(f"1\t2\tGeese\n2\t0\thonk{number}\n\n" for number in range(20))
    file = write(tmp_path / "a.conllup", header + bad * 5 + trees + bad)
    whole = prepared(file, "whole", skip_bad=True)
    monkeypatch.setattr("syntaxjax.corpus.datasets.survey._CHARACTERS_PER_JOB", 30)
    assert prepared(file, "parts", skip_bad=True).manifest == whole.manifest
    sentences = list(PassageReader(skip_bad=True).read(str(file)))
    assert list(whole.train) == sentences
    with pytest.raises(UserError, match="line 2: the head is 9"):
        prepared(file, "refused")
