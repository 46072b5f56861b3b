"""Constituency trees, as treebanks and parsers write them."""

import gzip

import pytest
from support import write

import syntaxjax
from syntaxjax.corpus.readers.passages import PassageReader
from syntaxjax.corpus.readers.treebank import format_sentence, read_treebank

FIRST = "(S (NP (DT The) (NN hen)) (VP (VBD was) (VP (VBN fed) (PP (IN by) (NP (PRP us))))) (. .))"
SECOND = "(NP (-LRB- -LRB-) (NP (CD 1\\/2) (NN cup)) (-RRB- -RRB-))"
TEXTS = ["The hen was fed by us .", "( 1/2 cup )"]
SHARED = [[0, 2, 1, 2, 3, 4, 1], [0, 1, 2, 1]]
TAGS = ["DET NOUN VERB VERB ADP PRON PUNCT", "PUNCT NUM NOUN PUNCT"]
WALL_STREET = f"""
*x* A notice (of copyright *x*

( (S
    (NP-SBJ-1 (DT The) (NN-HLN hen) )
    (VP (VBD was)
      (VP (VBN fed)
        (NP (-NONE- *-1) )
        (SBAR (-NONE- 0) (S (-NONE- *T*-2) ))
        (PP (IN by)
          (NP-LGS (PRP us) ))))
    (. .) ))
( {SECOND} )
"""
SAVED = {
    "a.mrg": WALL_STREET,
    "windows.MRG": "\ufeff" + WALL_STREET.replace("\n", "\r\n"),
    "unindented.mrg": "\n".join(map(str.strip, WALL_STREET.splitlines())),
    "wsj.txt": WALL_STREET,
    "02-21.10way.clean": f"(TOP {FIRST})\n(TOP {SECOND})",
    "stanford.ptb": f"(ROOT\n  {FIRST})\n\n(ROOT\n  {SECOND}\n)\n",
    "failed_parse.trees": f"( {FIRST} )\n(())\n( {SECOND} )\n",
    "one_line.mrg": FIRST + SECOND,
    "sgml.mrg": f"<S ID=1>\n( {FIRST} )\n</S>\n<S ID=2>\n( {SECOND} )\n</S>\n",
}


def read(file, **options):
    return list(PassageReader(**options).read(str(file)))


def shared(sentences):
    return [[word.shared_brackets for word in sentence.words] for sentence in sentences]


@pytest.mark.parametrize("name", SAVED)
def test_any_layout_gives_the_same_trees(tmp_path, name):
    sentences = read(write(tmp_path / name, SAVED[name]))
    assert [sentence.text for sentence in sentences] == TEXTS
    assert shared(sentences) == SHARED
    assert [" ".join(word.tag for word in sentence.words) for sentence in sentences] == TAGS
    assert [word.fine_tag for word in sentences[0].words[:4]] == ["DT", "NN", "VBD", "VBN"]


@pytest.mark.parametrize(
    ("content", "text", "expected"),
    [
        ("((the hen) (was fed))", "the hen was fed", [0, 2, 1, 2]),
        ("( ( I ( saw it ) ) . )", "I saw it .", [0, 2, 3, 1]),
        ("(the (hen (was fed)))", "the hen was fed", [0, 1, 2, 3]),
        ("(S (NP the hen) (VP was fed :\\))", "the hen was fed :\\", [0, 2, 1, 2, 2]),
    ],
)
def test_brackets_without_labels_or_without_tags(tmp_path, content, text, expected):
    (sentence,) = read(write(tmp_path / "trees.txt", content))
    assert (sentence.text, shared([sentence])) == (text, [expected])
    assert not any(word.tag for word in sentence.words)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("( (S (NN a)\n    (NN b) )", "opens 4 brackets and closes 3"),
        ("( (S (NN a)) )\n    (NN b) ))", "opens 4 brackets and closes 6"),
        ("( (S (PUNCT () (NN a) (PUNCT ))) )", "no word in it.*-LRB-"),
        ("Some prose.", "'Some' stands outside the brackets"),
        ("(S " * 2000 + "a" + ")" * 2000, "nested too deeply"),
        ("(S " + "(NN a)" * 5001 + ")", "over 5,000 words"),
    ],
    ids=["unclosed", "closed early", "bare bracket", "prose", "deep", "long"],
)
def test_a_bad_tree_is_an_error_or_is_skipped_alone(tmp_path, bad, message):
    file = write(tmp_path / "bad.mrg", f"( {FIRST} )\n\n{bad}\n( {SECOND} )\n")
    with pytest.raises(syntaxjax.UserError, match=f"bad.mrg, line 3: .*{message}.*--skip_bad"):
        read(file)
    assert [sentence.text for sentence in read(file, skip_bad=True)] == TEXTS


def test_a_folder_of_trees_is_stored_with_its_brackets(prepared, tmp_path):
    (tmp_path / "wsj/02").mkdir(parents=True)
    (tmp_path / "wsj/02/a.mrg.gz").write_bytes(gzip.compress(WALL_STREET.encode()))
    dataset = prepared(tmp_path / "wsj")
    assert list(dataset.train) == read(write(tmp_path / "a.mrg", WALL_STREET))
    counts = dataset.train.counts
    assert (counts["sentences_with_brackets"], counts["sentences_with_trees"]) == (2, 0)
    assert dataset.pos_counts.sum() == counts["tokens"]

    flat = write(tmp_path / "a.mrg", WALL_STREET.replace("(PP (IN by)", "(IN by) (PP"))
    assert prepared(flat, "flat").manifest["fingerprint"] != dataset.manifest["fingerprint"]
    with pytest.raises(syntaxjax.UserError, match="holds another dataset"):
        prepared(flat)


@pytest.mark.parametrize("tree", ["(ROOT (S (NP (DT a) (NN hen)) (VBD sang)))", "((a hen) sang)"])
def test_conllu_may_have_brackets_beside_its_arcs(tmp_path, tree):
    words = [(1, "a", 2), (2, "hen", 3), (3, "sang", 0)]
    rows = "".join(f"{n}\t{form}\t_\tX\t_\t_\t{head}\tdep\t_\t_\n" for n, form, head in words)
    (sentence,) = read_treebank(write(tmp_path / "a.conllu", f"# constituency = {tree}\n{rows}"))
    assert [(w.head, w.shared_brackets) for w in sentence.words] == [(2, 0), (3, 2), (0, 1)]
    assert [*read_treebank(write(tmp_path / "b.conllu", format_sentence(sentence)))] == [sentence]
    with pytest.raises(syntaxjax.UserError, match="line 1: the brackets are not one tree over"):
        read(write(tmp_path / "c.conllu", f"# constituency = (S (NN hen) (VBD sang))\n{rows}"))


def test_a_source_and_its_target_stay_one_sentence(prepared, tmp_path):
    lines = ["the goat does sing . quest\tdoes the goat sing ?", "we do . decl\twe do ."]
    dataset = prepared(write(tmp_path / "question.train", "\n".join(lines)))
    assert [s.text for s in dataset.train] == [line.replace("\t", " ") for line in lines]
