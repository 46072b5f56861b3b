"""The measures that a design can name: the margin, chosen paradigms, late checkpoints, seeds."""

import dataclasses

import numpy as np
import pytest
from support import config_for, logged

import syntaxjax
from syntaxjax.config.catalogue import Catalogue
from syntaxjax.evaluation.final import MeasuredRun
from syntaxjax.evaluation.measurement import LazyModel, Measurement
from syntaxjax.evaluation.measures import Measure
from syntaxjax.evaluation.request import Request
from syntaxjax.probes.behaviour.pairs import MinimalPairs
from syntaxjax.probes.records import parse_lines, run_history
from syntaxjax.runs.series import open_run
from syntaxjax.runs.validation import validate


@pytest.fixture(scope="module")
def scores(causal, synthetic):
    """With paradigms of unequal sizes, of which the first two are one phenomenon."""
    table = syntaxjax.score_pairs(causal, synthetic[2]).iloc[3:].reset_index(drop=True)
    first_two = table.paradigm.isin(table.paradigm.unique()[:2])
    table["phenomenon"] = np.where(first_two, "first", "rest")
    return table.assign(margin=table.good_score - table.bad_score)


@pytest.fixture(scope="module")
def request_(scores):
    return Request(pairs=scores[["sentence_good", "sentence_bad", "paradigm", "phenomenon"]])


@pytest.fixture(scope="module")
def measured(causal, request_):
    """Its curve has the run's four checkpoints. All its results have been stored and read."""
    run, measurement = open_run(causal), Measurement(MinimalPairs(), request_, {})
    points = parse_lines(measurement.run(LazyModel(run, step)).as_line() for step in run.steps)
    history = run_history(run)
    history = history._replace(points=history.points + points)
    return MeasuredRun(run, 60, request_, history, results={"pairs": points[-1]})


def over_paradigms(table, column):
    return table.groupby("paradigm")[column].mean().mean()


def test_the_margin_is_the_mean_over_paradigms_of_good_less_bad(measured, scores):
    result = measured.results["pairs"].values
    assert result["margin"] == pytest.approx(over_paradigms(scores, "margin"), abs=1e-4)
    assert result["margin"] != pytest.approx(scores.margin.mean(), abs=1e-4)
    of_paradigms = {name: row["margin"] for name, row in result["paradigms"].items()}
    expected = scores.groupby("paradigm").margin.mean().to_dict()
    assert of_paradigms == pytest.approx(expected, abs=1e-4)
    low, high = result["margin_interval"]
    assert (high - low) / 2 == pytest.approx(1.96 * scores.margin.sem(), rel=0.3)


@pytest.mark.parametrize(("name", "column"), [("pairs", "correct"), ("pairs.margin", "margin")])
def test_chosen_parts_score_as_those_pairs_alone_would(measured, scores, name, column):
    last = scores.paradigm.iloc[-1]
    chosen = scores[(scores.phenomenon == "first") | (scores.paradigm == last)]
    score, scale = Measure(name, ("first", last)).score(measured), 100 if name == "pairs" else 1
    assert score.value == pytest.approx(scale * over_paradigms(chosen, column), abs=1e-4)
    assert score.items == f"{len(chosen)} pairs"

    one = scores[scores.paradigm == last][column].to_numpy(float)
    without_each = [scale * np.delete(one, n).mean() for n in range(len(one))]
    jackknife = Measure(name, (last,)).score(measured).jackknife
    assert sorted(jackknife) == pytest.approx(sorted(without_each), abs=1e-4)


def test_late_checkpoints_thresholds_and_the_loss(measured):
    margins = [point.values["margin"] for point in measured.history.points[-4:]]
    assert Measure("pairs.margin", last=3).value(measured) == pytest.approx(np.mean(margins[1:]))
    assert Measure("pairs.margin", last=4).value(measured) is None  # step 0 is not late

    loss = logged(measured.run.path, "dev_cross_entropy")[-1]
    assert Measure.of("loss").value(measured) == loss
    for threshold, share in ((loss + 0.1, 100), (loss, 100), (loss - 0.1, 0)):
        measure = Measure.of({"name": "loss", "threshold": threshold})
        assert measure.checked(Catalogue(), Request()).value(measured) == share


def test_a_result_from_before_the_margin_has_its_accuracy_alone(measured):
    line = measured.results["pairs"].as_line()
    del line["headline"]["further_headlines"], line["margin"], line["tallies"]
    old = dataclasses.replace(measured, results={"pairs": parse_lines([line])[0]})
    measures = [Measure("pairs"), Measure("pairs.margin"), Measure("pairs", ("first",))]
    assert [measure.value(old) for measure in measures] == [100 * line["accuracy"], None, None]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("pair", "Did you mean pairs"),
        ("pairs.margins", r"Did you mean pairs\.margin"),
        ("finetune.rte", r"finetune\.cola"),
        ("undertrained", "must be one of"),
        ("syntaxgym", "--files syntaxgym=PATH"),
        (["pairs"], "Write a name"),
        ({"name": "pairs", "lats": 3}, "Did you mean last"),
        ({"name": "pairs", "last": "3"}, "whole number"),
        ({"name": "pairs", "last": 0}, "above 0"),
        ({"name": "pairs", "last": 3}, "would have 2. Set probes.every"),
        ({"name": "uas", "last": 2}, r"Add it to probes\.names"),
        ({"name": "pairs", "only": ["frist"]}, "Did you mean first"),
        ({"name": "uas", "only": ["first"]}, "no parts"),
        ({"name": "anisotropy", "threshold": 5}, "which way is better"),
    ],
)
def test_a_measure_that_would_have_no_value_is_refused(dataset, request_, given, message):
    config = validate(config_for(dataset, {"probes.names": "pairs", "probes.every": 2}))
    with pytest.raises(syntaxjax.UserError, match=message):
        Measure.of(given).checked(Catalogue(), request_, ["cola"], [config])


def test_a_checked_measure_has_its_usual_name_and_direction_and_can_be_stored(request_):
    checked = Measure.of({"name": "pairs.accuracy", "only": "rest"}).checked(Catalogue(), request_)
    assert Measure.of(checked.as_record()) == Measure("pairs", ("rest",), better="higher")
