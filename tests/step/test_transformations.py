import collections
import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import reference, write

import syntaxjax
from syntaxjax.cli.main import main
from syntaxjax.corpus.sentence import Word
from syntaxjax.step.transformations import OPERATIONS, apply_rules

REFERENCE = reference("step_transformations")
ROW = "{id}\t{form}\t{lemma}\t_\t_\t_\t{head}\t{deprel}\t_\t_\n"


def treebank(path, tokens):
    return write(path, "".join(ROW.format(**token) for token in tokens))


def test_the_command_gives_the_reference_outputs(tmp_path, capsys):
    assert list(OPERATIONS) == REFERENCE["operations"]
    for case in REFERENCE["cases"]:
        rules = ",".join(map("=".join, case["transformation"].items()))
        file = treebank(tmp_path / "tree.conllu", case["tokens"])
        assert main(["transform", "--data", str(file), "--rules", rules]) == 0
        assert capsys.readouterr().out == case["expected"] + "\n", case["name"]


@st.composite
def trees(draw):
    order = draw(st.permutations(range(1, draw(st.integers(1, 12)) + 1)))
    heads = {word: draw(st.sampled_from(order[:at] or [0])) for at, word in enumerate(order)}
    relations = st.sampled_from("xyz")
    return [Word(f"w{i}", 0, 0, f"l{i}", "", heads[i], draw(relations)) for i in sorted(order)]


KEEPING = [name for name in OPERATIONS if "triple" not in name and name != "ignore-dep"]


@given(trees(), st.dictionaries(st.sampled_from("xyz"), st.sampled_from(KEEPING)))
def test_every_word_comes_out_once_in_balanced_brackets(words, rules):
    output = apply_rules(words, rules)
    forms = [item for item in output if item[0] == "w"]
    assert collections.Counter(forms) == collections.Counter(word.form for word in words)
    depths = list(itertools.accumulate((item == "(") - (item == ")") for item in output))
    assert min(depths) >= 0 == depths[-1]


@given(trees())
def test_reversing_every_arc_mirrors_and_ignoring_every_arc_leaves_the_root(words):
    assert apply_rules(words, dict.fromkeys("xyz", "rev")) == apply_rules(words, {})[::-1]
    root = [word.form for word in words if word.head == 0]
    assert apply_rules(words, dict.fromkeys("xyz", "ignore-dep")) == root


def test_a_chain_of_2000_words():
    words = [Word(str(i), 0, 0, head=i, relation="dep") for i in range(2000)]
    assert apply_rules(words, {"dep": "rev"}) == [str(i) for i in reversed(range(2000))]


@pytest.mark.parametrize(
    ("rules", "head", "message"),
    [
        ("obj=reverse", 1, "rev"),
        ("obj", 1, "RELATION=OPERATION"),
        ("obj=rev,obj=concat", 1, "two rules"),
        ("obj=improved-triple", 1, "sentence 1.*lemmas"),
        ("obj=rev", "_", "sentence 1.*no head"),
    ],
)
def test_mistakes_are_named(tmp_path, rules, head, message):
    tokens = [
        {"id": 1, "form": "Feed", "lemma": "_", "head": 0, "deprel": "root"},
        {"id": 2, "form": "cats", "lemma": "_", "head": head, "deprel": "obj"},
    ]
    with pytest.raises(syntaxjax.UserError, match=message):
        syntaxjax.transform(treebank(tmp_path / "tree.conllu", tokens), rules)


@pytest.mark.slow
def test_the_empty_transformation_reorders_31_ewt_sentences(public_data):
    from syntaxjax.corpus.readers.treebank import read_treebank

    file = public_data / "ud" / "en_ewt-ud-dev.conllu"
    originals = [" ".join(word.form for word in each.words) for each in read_treebank(file)]
    assert sum(map(str.__ne__, syntaxjax.transform(file, ""), originals)) == 31
