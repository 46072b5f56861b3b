"""SyntaxGym, reading times and BabyLM's tasks, on invented items in their formats."""

import itertools
import json

import numpy as np
import pandas
import pytest
import scipy.special
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from support import command, config_for, log_probabilities, surprisal_after, write, write_lines

import syntaxjax
from syntaxjax.eval_data.reading_times import read_reading_times
from syntaxjax.eval_data.syntaxgym import Formula
from syntaxjax.probes.dynamics.acquisition import crossing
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


@pytest.fixture(scope="module")
def reading(causal):
    """A table whose times depend on the model's surprisals, and those surprisals."""
    random, rows = np.random.default_rng(0), []
    for first, second, third in itertools.islice(itertools.permutations(NOUNS, 3), 0, None, 5):
        context, before = f"The {first} {second}", f"The {first}"
        rows.append(
            {"item": context, "word": third, "prev_item": before, "prev_word": second}
            | {"Subtlex_log10": random.normal(), "length": len(third), "prev_length": len(second)}
            | {
                "context_length": random.integers(9),
                "pred": surprisal_after(causal, context, third),
            }
            | {"prev_pred": surprisal_after(causal, before, second)}
        )
    table = pandas.DataFrame(rows)
    for name in ("RTfirstfix", "RTgopast", "self_paced_reading_time"):
        table[name] = 200 + 4 * table["pred"] + random.normal(0, 20, len(table))
    table.loc[3, "RTgopast"] = table.loc[5, ["prev_item", "prev_word", "prev_pred"]] = np.nan
    return table


def gain_by_two_regressions(table, times, predictors):
    table = table[[times, "pred", *predictors]].dropna()
    columns = [table[name] for name in predictors]
    baseline = [
        np.ones(len(table)),
        *columns,
        *(a * b for a, b in itertools.combinations(columns, 2)),
    ]
    without, with_it = (
        np.linalg.lstsq(np.stack(terms, 1), table[times])[1][0]
        for terms in (baseline, [*baseline, table["pred"]])
    )
    return 100 * (without - with_it) / without


def test_the_gain_in_fit_is_that_of_two_regressions(causal, reading, tmp_path):
    reading.drop(columns=["pred", "prev_pred"]).to_csv(tmp_path / "times.csv", sep=";", na_rep="NA")
    result = syntaxjax.reading_times(causal, [tmp_path / "times.csv"])
    usual = ["Subtlex_log10", "length", "context_length"]
    eye = [gain_by_two_regressions(reading, name, usual) for name in ("RTfirstfix", "RTgopast")]
    paced = gain_by_two_regressions(
        reading, "self_paced_reading_time", [*usual, "prev_length", "prev_pred"]
    )
    assert [each["gain"] for each in result["measures"].values()] == pytest.approx(
        [*eye, paced], rel=1e-4
    )
    assert [each["incomplete"] for each in result["measures"].values()] == [0, 1, 1]
    assert result["gain"] == pytest.approx(np.mean(eye), rel=1e-4)
    assert result["shuffled_gain"] < result["interval"][0] < result["gain"] < result["interval"][1]
    assert read_reading_times(reading.assign(item="NA"), (), 1, "utf-8").words == [("", "farmers")]
    with pytest.raises(syntaxjax.UserError, match="too few for a regression"):
        syntaxjax.reading_times(causal, reading, limit=8)


@pytest.fixture
def pipeline(reading, tmp_path):
    folder, pairs = tmp_path / "evaluation_data" / "full_eval", []
    for noun in NOUNS[:3]:
        pairs.append({"sentence_good": f"The {noun} sleep.", "sentence_bad": f"The {noun} sleeps."})
    write_lines(folder / "blimp_filtered" / "x.jsonl", [p | {"UID": "wh_island"} for p in pairs])
    tie = dict.fromkeys(("sentence_good", "sentence_bad"), "Who sang?")
    write_lines(folder / "supplement_filtered" / "turn_taking.jsonl", [tie])
    ewok = {"Context1": "Who sang?", "Context2": "No.", "Target1": "The dogs.", "Target2": "Zzz."}
    write_lines(folder / "ewok_filtered" / "agents.jsonl", [ewok | {"Domain": "agents"}])
    likely = {"input_prefix": "Who saw the ", "options": ["dogs", "qqq", "zzz"]}
    unlikely = likely | {"options": ["qqq", "dogs"]}
    items = [likely | {"numops": 0}, likely | {"numops": 0}, unlikely | {"numops": 1}]
    write_lines(folder / "entity_tracking" / "regular.jsonl", items)
    write_lines(folder / "entity_tracking" / "ambiref.jsonl", items[:1])
    wugs = [{"sentences": f"The {n}.\tThe {n}ed.", "ratio": str(len(n) / 10)} for n in NOUNS]
    write_lines(folder / "wug_past_tense" / "wugs.jsonl", wugs)
    (folder / "reading").mkdir()
    reading.to_csv(folder / "reading" / "reading_data.csv")
    return folder


def test_the_babylm_table_follows_the_pipeline_and_names_what_is_absent(causal, pipeline, capsys):
    result = command(capsys, "eval", "babylm", "--model", causal.name, "--data", pipeline.parent)
    tasks = result["tasks"]
    assert list(result["absent"]) == ["comps", "wug_adjectives", "age_of_acquisition"]
    assert result["mean_accuracy"] is None
    assert (tasks["supplement"]["score"], tasks["supplement"]["ties"]) == (0, 1)
    assert tasks["entity_tracking"]["score"] == pytest.approx(100 * ((1 + 0) / 2 + 1) / 2)
    assert tasks["entity_tracking"]["control"] == pytest.approx(
        100 * ((1 / 3 + 1 / 2) / 2 + 1 / 3) / 2
    )
    scores = [syntaxjax.score_sentences(causal, [f"The {n}.", f"The {n}ed."]) for n in NOUNS]
    shares = scipy.special.softmax(scores, axis=1)[:, 0]
    expected = scipy.stats.spearmanr(shares, list(map(len, NOUNS))).statistic
    assert tasks["wug_past_tense"]["score"] == pytest.approx(100 * expected)
    assert min(tasks[name]["score"] for name in ("eye_tracking", "self_paced_reading")) > 5

    comps = {
        "prefix_acceptable": "The dogs",
        "prefix_unacceptable": "Who",
        "property_phrase": "ran.",
    }
    write_lines(pipeline / "comps" / "comps_base.jsonl", [comps])
    (pipeline / "reading" / "reading_data.csv").unlink()
    result = syntaxjax.babylm_tasks(causal, pipeline)
    accuracies = [row["score"] for row in result["tasks"].values() if row["metric"] == "accuracy"]
    assert (len(accuracies), result["mean_accuracy"]) == (5, pytest.approx(np.mean(accuracies)))
    assert result["interval"][0] < result["mean_accuracy"] < result["interval"][1]

    write_lines(pipeline / "comps" / "comps_base.jsonl", [comps | {"property_phrase": ""}])
    result = syntaxjax.babylm_tasks(causal, pipeline, limit=1)
    assert "line 1: no text in property_phrase" in result["failed"]["comps"]
    assert (result["mean_accuracy"], result["tasks"]["blimp"]["items"]) == (None, 1)


@pytest.mark.parametrize(("level", "expected"), [(-8, 7.0), (-10, 7 - np.log(3) / 4), (-3, np.nan)])
def test_a_sigmoid_is_crossed_where_it_should_be(level, expected):
    x = np.linspace(6, 8, 10)
    found = crossing(x, -12 + 8 * scipy.special.expit(4 * (x - 7)), level)
    assert found == pytest.approx(expected, abs=1e-4, nan_ok=True)


@pytest.mark.slow
def test_age_of_acquisition_correlates_the_two_crossings(dataset, pipeline, tmp_path):
    keys = {"train.steps": 60, "checkpoint.every": 6, "optimizer.learning_rate": 1e-2}
    model = syntaxjax.train(config_for(dataset, keys, "causal:tiny"), tmp_path / "run")
    words, months = ["the", "dogs", "near", "that", "birds", "a"], [18, 20, 22, 24, 26, 99]
    contexts = {word: [{"context": "The teacher saw"}, {"context": "Who likes "}] for word in words}
    write(pipeline / "cdi_childes" / "cdi_childes.json", json.dumps(contexts))
    known = {str(age): scipy.special.expit((age - np.array(months)) / 2) for age in range(16, 31)}
    pandas.DataFrame({"word": words, **known}).to_csv(pipeline / "cdi_childes" / "cdi_human.csv")

    result = syntaxjax.age_of_acquisition(model, pipeline)
    table = pandas.DataFrame(result["by_word"]).set_index("word")
    np.testing.assert_allclose(table["child_months"], [*months[:-1], np.nan], atol=1e-2)
    last = np.mean(
        [surprisal_after(model, each, "the") for each in ("The teacher saw", "Who likes")]
    )
    assert table.loc["the", "last_surprisal"] == pytest.approx(last, rel=1e-5)
    both = table.dropna()
    assert result["words"] == len(both) > 2
    assert result["pearson"] == pytest.approx(both["log10_exposure"].corr(both["child_months"]))
    row = syntaxjax.babylm_tasks(model, pipeline, series=model.name)["tasks"]["age_of_acquisition"]
    assert row["score"] == pytest.approx(100 * result["pearson"])
