"""Reading times and BabyLM's tasks, on invented items in their formats."""

import itertools
import json

import numpy as np
import pandas
import pytest
import scipy.special
from support import command, config_for, surprisal_after, token_surprisals, write, write_lines

import syntaxjax
from syntaxjax.eval_data.babylm import read_child_words
from syntaxjax.eval_data.reading_times import read_reading_times
from syntaxjax.probes.dynamics.acquisition import crossing

NOUNS = ["dogs", "birds", "farmers", "children", "river", "teacher", "woman", "zebras"]
SOLUTIONS = ["q", "zzz", "dogs near the teacher that the children like", "qqq"]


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
    rest = reading.drop([0, 41])
    without_a_group = [gain_by_two_regressions(rest, x, usual) for x in ("RTfirstfix", "RTgopast")]
    assert result["jackknife"][0] == pytest.approx(np.mean(without_a_group), rel=1e-4)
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
    empty_box = likely | {"options": ["qqq", "dogs", "nothing."], "numops": 0}
    write_lines(folder / "entity_tracking" / "regular.jsonl", [empty_box, *items])
    write_lines(folder / "entity_tracking" / "ambiref.jsonl", items[:1])
    questions = [
        {
            "prompt": "Who saw the",
            "label": label,
            **{f"solution{n}": x for n, x in enumerate(SOLUTIONS)},
        }
        for label in (0, 1, 1, 2, 2, 2, 2)
    ]
    write_lines(folder / "global_piqa_parallel" / "eng_latn.jsonl", questions)
    (folder / "reading").mkdir()
    reading.to_csv(folder / "reading" / "reading_data.csv")
    return folder


def test_the_babylm_table_follows_the_pipeline_and_names_what_is_absent(causal, pipeline, capsys):
    result = command(capsys, "eval", "babylm", "--model", causal.name, "--data", pipeline.parent)
    tasks = result["tasks"]
    assert list(result["absent"]) == ["comps", "global_piqa_nonparallel", "age_of_acquisition"]
    assert result["mean_accuracy"] is None
    assert (tasks["supplement"]["score"], tasks["supplement"]["ties"]) == (0, 1)
    assert tasks["entity_tracking"]["score"] == pytest.approx(100 * ((1 + 0) / 2 + 1) / 2)
    assert tasks["entity_tracking"]["control"] == pytest.approx(
        100 * ((1 / 3 + 1 / 2) / 2 + 1 / 3) / 2
    )
    assert tasks["entity_tracking"]["items"] == 4
    prompt = len(causal.tokenizer.encode(["Who saw the"])[0])
    nats = [token_surprisals(causal, f"Who saw the {text}")[prompt:] for text in SOLUTIONS]
    by_mean, by_sum = (np.argmin([reduce(x) for x in nats]) for reduce in (np.mean, np.sum))
    assert by_mean == 2 != by_sum
    piqa = tasks["global_piqa_parallel"]
    assert (piqa["score"], piqa["control"]) == pytest.approx((100 * 4 / 7, 25))
    assert min(tasks[name]["score"] for name in ("eye_tracking", "self_paced_reading")) > 5

    comps = {
        "prefix_acceptable": "The dogs",
        "prefix_unacceptable": "Who",
        "property_phrase": "ran.",
    }
    write_lines(pipeline / "comps" / "comps_base.jsonl", [comps])
    two = {"prompt": "Who saw the", "solution0": "qqq", "solution1": "dogs", "label": "1"}
    write_lines(pipeline / "global_piqa_nonparallel" / "eng_latn.jsonl", [two])
    (pipeline / "reading" / "reading_data.csv").unlink()
    result = syntaxjax.babylm_tasks(causal, pipeline)
    *others, parallel, nonparallel = (row["score"] for row in result["tasks"].values())
    assert (len(others), nonparallel) == (5, 100)
    assert result["mean_accuracy"] == pytest.approx(np.mean([*others, (parallel + 100) / 2]))
    # Only the parallel part has a seventh item, and the model gets that right.
    assert result["jackknife"][6] == pytest.approx(result["mean_accuracy"] + (50 - parallel) / 12)
    assert result["interval"][0] < result["mean_accuracy"] < result["interval"][1]

    write_lines(pipeline / "comps" / "comps_base.jsonl", [comps | {"property_phrase": ""}])
    result = syntaxjax.babylm_tasks(causal, pipeline, limit=1)
    assert "line 1: no text in property_phrase" in result["failed"]["comps"]
    assert (result["mean_accuracy"], result["tasks"]["blimp"]["items"]) == (None, 1)


@pytest.mark.parametrize("column", ["word", "definition", "Item Definition", "lemma"])
def test_wordbanks_export_is_read_by_its_first_line(column, tmp_path):
    write(tmp_path / "cdi_childes.json", json.dumps({"kite": [{"context": "look at the"}]}))
    lines = [f"num_item_id,{column},type,{','.join(map(str, range(16, 31)))}"]
    lines += [f"{n},{'kite' if n == 17 else f'w{n}'},word{f',0.{n}' * 15}" for n in range(1, 20)]
    write(tmp_path / "cdi_human.csv", "\n".join(lines))
    if column == "lemma":
        with pytest.raises(syntaxjax.UserError, match=r"the columns word \(or definition\)"):
            read_child_words(tmp_path, "utf-8")
    else:
        assert read_child_words(tmp_path, "utf-8")[0]["kite"].known.tolist() == [0.17] * 15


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
