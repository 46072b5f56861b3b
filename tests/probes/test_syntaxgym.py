"""SyntaxGym, on invented suites and on the published ones."""

import dataclasses
import json

import numpy as np
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import command, log_probabilities, surprisal_after, write

import syntaxjax
from syntaxjax.corpus.derivation.reordering import Reordering
from syntaxjax.eval_data.syntaxgym import Formula
from syntaxjax.storage.records import read_records

NOUNS = ["dogs", "birds", "farmers", "children", "river", "teacher", "woman", "zebras"]
VALUES = {("a", 1): 3.0, ("b", 1): 2.0, ("a-b", 2): 2.0004, ("a", None): 9.0}


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ("(1;%a%) > (1;%b%)", True),
        ("[(1;%a%) - (1;%b%)] > 1.5", False),
        ("( (1; %a%) < (1;%b%) ) | ((1;%b%) = (2;%a-b%))", True),
        ("(1;%a%) = (1;%b%) + 0.99", False),
        ("(*;%a%) - (1;%a%) - (1;%b%) = 4", True),
        ("1 > 0 | 1 > 0 & 0 > 1", False),
        ("(1;%b%) - (1;%a%) > -2", True),
    ],
)
def test_a_formula_has_syntaxgyms_meaning(text, holds):
    assert Formula(text, "suite")(lambda *cell: VALUES[cell]) is holds


@pytest.mark.parametrize(
    "text",
    ["__import__('os').getcwd() > 0", "1 < 2 < 3", "(1;%a%)", "(1 > 2", "1 & 2", "", "(" * 999],
    ids=range(7),
)
def test_what_is_no_formula_is_refused(text):
    with pytest.raises(syntaxjax.UserError, match="suite: the formula"):
        Formula(text, "suite")


@given(st.lists(st.sampled_from(["(1;%a%)", "2", *"+-<>=&|()[]x"]), max_size=9))
def test_any_formula_is_refused_or_is_true_or_false(parts):
    try:
        formula = Formula(" ".join(parts), "suite")
    except syntaxjax.UserError:
        return
    assert formula(lambda *cell: VALUES[cell]) in (True, False)


def suite(name, nouns, predictions):
    def condition(name, *contents):
        regions = [{"region_number": n, "content": each} for n, each in enumerate(contents, 1)]
        return {"condition_name": name, "regions": regions}

    items = [
        [
            condition("match", f"The {n}", "", " sleep", "."),
            condition("mismatch", f"The {n}", "", "sleeps", "."),
        ]
        for n in nouns
    ]
    items = [{"item_number": n, "conditions": each} for n, each in enumerate(items, 1)]
    return json.dumps(
        {"meta": {"name": name, "metric": "sum"}, "predictions": predictions, "items": items}
    )


@pytest.fixture
def suites(tmp_path):
    formula = {"type": "formula", "formula": "(3;%match%) + (2;%match%) < (3;%mismatch%)"}
    old = {
        "region_number": 3,
        "l_operand": "match",
        "relation": "greaterthan",
        "r_operand": "mismatch",
    }
    write(tmp_path / "suites" / "a.json", suite("lower", NOUNS[:3], [formula]))
    write(tmp_path / "suites" / "b.json", suite("higher", NOUNS[:1], [old]))
    return tmp_path / "suites"


def test_a_suites_regions_are_in_bits_and_its_accuracy_counts_once(
    causal, suites, tmp_path, capsys
):
    flags = "--model", causal.name, "--data", suites, "--items", tmp_path / "items.jsonl"
    result = command(capsys, "eval", "syntaxgym", *flags)
    nats = np.array(
        [[surprisal_after(causal, f"The {n}", v) for v in ("sleep", "sleeps")] for n in NOUNS[:3]]
    )
    rows = read_records(tmp_path / "items.jsonl")
    found = [[row["bits"][name]["3"] for name in ("match", "mismatch")] for row in rows[:3]]
    np.testing.assert_allclose(found, nats / np.log(2), rtol=1e-5)
    is_lower = nats[:, 0] < nats[:, 1]
    assert result["accuracy"] == pytest.approx((is_lower.mean() + (not is_lower[0])) / 2)
    assert 0 <= result["untrained_accuracy"] <= 1

    write(suites / "b.json", suite("higher", NOUNS, ["(9;%match%) > 0"]))
    with pytest.raises(syntaxjax.UserError, match="item 1: a prediction reads region 9 of match"):
        syntaxjax.syntaxgym(causal, suites)


def test_a_masked_model_does_not_see_what_follows_a_region(masked, suites, tmp_path):
    syntaxjax.syntaxgym(masked, suites, limit=1, items=tmp_path / "items.jsonl", control=False)
    tokenizer, total = masked.tokenizer, 0
    start, mask, end = map(tokenizer.special, ("start", "mask", "end"))
    ids = [start, *tokenizer.encode(["The dogs"])[0].ids]
    for at in range(1, len(ids)):
        total -= log_probabilities(masked, [*ids[:at], mask, mask, mask, end])[at, ids[at]]
    bits = read_records(tmp_path / "items.jsonl")[0]["bits"]
    assert bits["match"]["1"] == bits["mismatch"]["1"] == pytest.approx(total / np.log(2), rel=1e-5)


ALWAYS, NEVER = "(3;%match%) > 0", "(3;%match%) < 0"


def test_a_model_of_another_word_order_is_marked_as_not_comparable(causal, suites):
    reordered = dataclasses.replace(causal, reordering=Reordering("reverse"))
    assert "not_comparable" not in syntaxjax.syntaxgym(causal, suites, control=False)
    assert "word order" in syntaxjax.syntaxgym(reordered, suites, control=False)["not_comparable"]


def test_the_first_prediction_counts_and_each_has_a_figure(causal, tmp_path):
    predictions = [ALWAYS, "(4;%match%) = (4;%mismatch%)", "(1;%match%) = (1;%mismatch%)"]
    path = write(tmp_path / "three.json", suite("three", NOUNS[:2], predictions))
    result = syntaxjax.syntaxgym(causal, path, control=False, items=tmp_path / "items.jsonl")
    row = result["suites"]["three"]
    assert (result["accuracy"], row["accuracy"], row["items"]) == (1, 1, 2)
    assert (row["predictions"], row["all_predictions"]) == ([1, 0, 1], 0)
    assert all(item["correct"] for item in read_records(tmp_path / "items.jsonl"))


def test_the_mean_leaves_out_the_suites_that_the_paper_does(causal, tmp_path):
    for name, formula in {"cleft": ALWAYS, "mvrr": NEVER, "fgd-embed3": NEVER}.items():
        write(tmp_path / f"{name}.json", suite(name, NOUNS[: 1 + (name == "mvrr")], [formula]))
    result = syntaxjax.syntaxgym(causal, tmp_path, control=False)
    assert (result["accuracy"], result["items"], len(result["suites"])) == (0.5, 3, 3)
    assert result["left_out_of_the_mean"] == ["fgd-embed3"]
    assert result["partial"] == "Part of SyntaxGym: 2 of 31 suites, 3 of 799 items"
    assert result["jackknife"] == pytest.approx([0, 2 / 3, 2 / 3])
    alone = syntaxjax.syntaxgym(causal, tmp_path / "fgd-embed3.json", control=False)
    assert (alone["accuracy"], alone["items"]) == (0, 1)


@pytest.mark.parametrize(("space", "text"), [(False, "."), (True, " .")])
def test_punctuation_touches_its_word_unless_a_space_is_asked_for(
    causal, suites, tmp_path, space, text
):
    items = tmp_path / "items.jsonl"
    syntaxjax.syntaxgym(causal, suites, items=items, control=False, space_before_punctuation=space)
    (score,) = syntaxjax.score_sentences(causal, [f"The dogs sleep{text}"])
    bits = read_records(items)[0]["bits"]["match"]
    assert sum(bits.values()) == pytest.approx(-score / np.log(2), rel=1e-5)


@pytest.mark.parametrize("depth", [500, 100_000])
@pytest.mark.parametrize("value", ['"sum"', '"match"', '"The dogs"', "1", f'"{ALWAYS}"'])
def test_deep_nesting_anywhere_in_a_suite_is_refused(tmp_path, value, depth):
    text = suite("dogs", NOUNS[:1], [ALWAYS]).replace(value, "[" * depth + "]" * depth, 1)
    with pytest.raises(syntaxjax.UserError, match=r"deep\.json"):
        syntaxjax.syntaxgym("no model is loaded", write(tmp_path / "deep.json", text))


@pytest.mark.slow
def test_gpt2_has_its_published_results(public_data, tmp_path):
    folder, names = public_data / "syntaxgym", ["fgd_hierarchy", "subordination", "nn-nv-rpl"]
    result = syntaxjax.syntaxgym(
        "openai-community/gpt2",
        [folder / "suites" / f"{name}.json" for name in names],
        limit=8,
        scoring="causal_no_bos",
        space_before_punctuation=True,
        control=False,
        items=tmp_path / "items.jsonl",
    )
    published = pandas.read_csv(folder / "published_gpt2.csv", index_col=["suite", "item"])
    ours = {
        (x["suite"], x["item"] - 1): x["correct"] for x in read_records(tmp_path / "items.jsonl")
    }
    theirs = published["correct"].loc[list(ours)]
    assert ours == theirs.to_dict()
    assert result["accuracy"] == pytest.approx(theirs.groupby("suite").mean()[names[:2]].mean())
