"""A report's answer, first figure, search and methods, on studies whose results are made up."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats
from support import write

import syntaxjax
from syntaxjax.cli.tables import render_report
from syntaxjax.evaluation.final import MeasuredRun
from syntaxjax.evaluation.measures import Measure
from syntaxjax.evaluation.request import Request
from syntaxjax.probes.records import History, ProbeRecord
from syntaxjax.reports import arms as report_arms
from syntaxjax.reports.answer import answer, power_of_answer
from syntaxjax.reports.methods import methods_text
from syntaxjax.reports.notes import all_notes
from syntaxjax.reports.summary import all_findings
from syntaxjax.reports.tidy import tidy_table
from syntaxjax.storage.records import read_json
from syntaxjax.storage.results import Inputs
from syntaxjax.storage.study_folder import Study, Trial, write_search, write_study

STORED_RUN = Path(__file__).parents[1] / "stored/v2/control_study/tags/seed_0/run.json"
RULE = syntaxjax.Headline("rule", "Generalisation accuracy (%)", 100, 1, "chance", "Chance")
KNOWN = syntaxjax.Headline("known", "In-distribution accuracy (%)", 100, 1, "chance", "Chance")
PRIMARY = {"name": "rules", "better": "higher"}
LOW, NEAR_LOW = [50, 52, 49, 51], [51, 50, 50, 50]
HIGH, NEAR_HIGH, LOWEST = [90, 93, 89, 90], [91, 90, 90, 89], [10, 13, 9, 10]


def measured_from_file(run, request, *_):
    """In place of `measure_run`: the score that `made_up_study` wrote, and a curve towards it."""
    stored, last = read_json(run.path / "made_up.json"), run.values["train.steps"]

    def record(step, control):
        rule = stored["score"] and 0.5 + (stored["score"] / 100 - 0.5) * step / last
        values = {"rule": rule, "known": 0.5 + 0.49 * step / last, "chance": 0.5, "items": 400}
        inputs = Inputs("weights", {}, "rules", {"control": control})
        return ProbeRecord(step, stored["data"], inputs, values, RULE, [KNOWN])

    steps = range(0, last + 1, last // 4)
    log = [{"step": n, "loss": 1, "guess_tags": 1 / n, "guess_tags_weight": 1} for n in steps[1:]]
    history = History.of(log, [record(step, False) for step in steps])
    return MeasuredRun(run, last, request, history, results={"rules": record(last, True)})


def made_up_study(folder, arms, primary=PRIMARY, other_data=(), **fields):
    """`arms` has each one's scores by seed. A run may be `failed`, or have None."""
    record, trials = read_json(STORED_RUN), []
    true_arms = [name for name in arms if not name.endswith("_control")]
    for name, scores in arms.items():
        for seed, score in enumerate(scores):
            trials.append(trial := Trial(folder, name, seed))
            if score == "failed":
                trial.record({"status": "failed", "error": "OOM"})
                continue
            config = record["config"]
            config["seed"], config["train"]["steps"] = seed, 1000
            config["guess_tags"]["weight"] = 1 + true_arms.index(name.removesuffix("_control"))
            config["data"]["false_syntax"] = "none" if name in true_arms else "wrong"
            write(trial.run / "run.json", json.dumps(record))
            made_up = {"score": score, "data": "other" if name in other_data else "same"}
            write(trial.run / "made_up.json", json.dumps(made_up))
            trial.record({"status": "finished"})
    primary = primary and Measure.of(primary).as_record()
    request = Request(limit=1, only_named=True).as_record()
    fields = {"request": request, "primary": primary, "planned_primary": primary} | fields
    write_study(folder, Study("Do trees help?", trials, **fields))
    return folder


@pytest.fixture(scope="module", autouse=True)
def made_up_results(quick_reports):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report_arms, "measure_run", measured_from_file)
        yield


def compared(study):
    comparison = report_arms.collect(study, None, Request())
    return comparison, all_findings(tidy_table(comparison), comparison)


@pytest.mark.parametrize(
    ("arms", "said"),
    [
        (
            {"a": HIGH, "a_control": NEAR_LOW},
            "a beats the baseline by 40.0 points, and beats its control by 40.2 points.",
        ),
        (
            {"a": HIGH, "a_control": NEAR_HIGH},
            "a beats the baseline by 40.0 points, but with no evidence that it beats its control.",
        ),
        (
            {"a": [70, 73, 69, 70], "a_control": NEAR_HIGH},
            "a beats the baseline by 20.0 points, but it does worse than its control by 19.5 "
            "points.",
        ),
        (
            {"a": HIGH, "a_control": [50]},
            "a beats the baseline by 40.0 points, but could not be tested against its control.",
        ),
        (
            {"a": NEAR_LOW, "a_control": LOWEST},
            "there is no evidence that a differs from the baseline, but it beats its control by "
            "39.8 points.",
        ),
        (
            {"a": LOWEST, "b": HIGH, "c": NEAR_HIGH, "d": NEAR_LOW, "e": LOW},
            "b and c beat the baseline by 40.0 and 39.5 points; a does worse than the baseline by "
            "40.0 points; there is no evidence that d or e differs from the baseline.",
        ),
        ({"a": [99]}, "a has too few seeds in common with the baseline for a test."),
        ({"elsewhere": HIGH}, "elsewhere is not comparable with the baseline."),
        ({}, "the only arm scores 50.5, and nothing is compared."),
        (
            {"a": [*HIGH[:3], None], "b": ["failed"] * 4},
            "a beats the baseline by 40.3 points; b has no result (4 of 12 runs failed or did not "
            "finish; 1 run gave no value).",
        ),
        (
            {"base": [None], "a": HIGH},
            "the baseline has no result, so there is no answer (1 run gave no value).",
        ),
    ],
)
def test_the_answer_claims_what_the_tests_show(tmp_path, arms, said):
    study = made_up_study(tmp_path, {"base": LOW} | arms, other_data=["elsewhere"])
    assert answer(*compared(study)) == f"On generalisation accuracy, {said}"


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"primary": {"name": "rules", "better": "lower"}}, "a does worse than the baseline by 40"),
        ({"primary": "rules"}, "a is higher than the baseline by 40"),
        ({"planned_primary": None}, "accuracy, which was chosen after results were seen, a beats"),
        ({"primary": None}, "is exploratory: a differs from the baseline on at least one of the 2"),
        ({"primary": {"name": "rules", "last": 9}}, "no run has a value of the primary measure"),
        ({"arms": {"base": ["failed"], "a": HIGH}}, "the baseline, base, has no finished run"),
        ({"primary": None, "arms": {"base": [1], "a": [2]}}, "nothing was tested"),
    ],
)
def test_the_answer_follows_the_design(tmp_path, options, said):
    study = made_up_study(tmp_path, **{"arms": {"base": LOW, "a": HIGH}} | options)
    assert said in answer(*compared(study))


def test_beside_no_evidence_stand_the_seeds_that_would_find_a_difference(tmp_path):
    study = made_up_study(tmp_path, {"base": LOW, "a": NEAR_LOW}, PRIMARY | {"difference": 1})
    comparison, findings = compared(study)
    seeds, effect = findings[0].rows[1].seeds_needed, 1 / np.subtract(NEAR_LOW, LOW).std(ddof=1)
    powers = [
        stats.nct.sf(stats.t.isf(0.025, n - 1), n - 1, effect * n**0.5) for n in (seeds - 1, seeds)
    ]
    assert powers[0] < 0.8 <= powers[1]
    assert f"of 1 point would take about {seeds} seeds" in power_of_answer(comparison, findings)


def test_a_share_of_seeds_gets_an_exact_test_and_a_late_mean_its_own_row(tmp_path):
    arms = {"base": [95, *[10] * 9], "a": [20, *[90] * 8, 89]}
    late = Measure.of({"name": "rules", "last": 2}).as_record()
    study = made_up_study(tmp_path, arms, PRIMARY | {"threshold": 90}, measures=[late])
    share, of_late, *_ = (of_measure.rows[1] for of_measure in compared(study)[1])
    assert (share.mean, share.difference, share.verdict) == (80, 70, "higher")
    assert share.p == pytest.approx(stats.binomtest(8, 9).pvalue)
    assert of_late.mean == pytest.approx(50 + (np.mean(arms["a"]) - 50) * (0.75 + 1) / 2)


def test_more_seeds_under_a_threshold_are_a_gain_where_lower_is_better(tmp_path):
    at_most = {"name": "rules", "better": "lower", "threshold": 20}
    arms = {"base": HIGH * 2, "a": LOWEST * 2}
    planned = Measure.of(at_most | {"better": "higher"}).as_record()
    said = answer(*compared(made_up_study(tmp_path, arms, at_most, planned_primary=planned)))
    assert "at most 20, which was chosen after results were seen, a beats the baseline" in said


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """A study with a control and a search, and what its report returned."""
    arms = {"base": LOW, "a": HIGH, "a_control": NEAR_LOW}
    study = made_up_study(tmp_path_factory.mktemp("study"), arms, labels={"a": "<b>$A$"})
    for arm, key, chosen in (("base", "optimizer.learning_rate", 1), ("a", "guess_tags.weight", 2)):
        candidates = [{"keys": {key: x}, "scores": [60, None], "mean": None} for x in (0.5, 1, 2)]
        search = {"measure": Measure.of(PRIMARY).as_record(), "seeds": [100, 101], "length": 0.5}
        search |= {"items": "the files in tuning", "candidates": candidates, "chosen": chosen}
        search["inherited"] = ["optimizer.learning_rate"] * (arm == "a")
        write_search(study, arm, search | {"ties": [], "at_edge": [key] * (chosen == 2)})
    return study, syntaxjax.report(study, study / "report")


def test_the_primary_measure_comes_first_and_the_rest_is_folded(whole):
    study, result = whole
    rows = [(row["measure"], row["exploratory"]) for row in result["summary"]]
    assert rows == [(RULE.label, False)] * 3 + [(KNOWN.label, True)] * 3
    tested = [row for row in (*result["summary"], *result["controls"]) if row["p"] is not None]
    smallest = min((row for row in tested if not row["exploratory"]), key=lambda row: row["p"])
    assert smallest["corrected_p"] == pytest.approx(3 * smallest["p"])
    assert result["answer"][:60] in render_report(result)

    page = (study / "report" / "index.html").read_text()
    unfolded = page[: page.index("<details")]
    assert unfolded.index("beats the baseline") < unfolded.index("<img") < unfolded.index("<table")
    assert (unfolded.count("<img"), unfolded.count("<table")) == (1, 1)
    assert "400 items" in unfolded and "Floor" in unfolded
    assert "<script" not in page and "<b>$A$" not in page and "against_baseline" not in page
    assert set(re.findall('href="#(.*?)"', page)) <= set(re.findall('id="(.*?)"', page))
    assert (study / "report" / "figures" / "rules_against_baseline.png").exists()


def test_the_first_figure_has_every_seed_and_the_floor(whole):
    axes = syntaxjax.draw(whole[0], "primary", Figure().add_subplot())
    drawn = [sorted(line.get_ydata()) for line in axes.lines]
    assert drawn == [pytest.approx(sorted(x)) for x in (LOW, HIGH, NEAR_LOW, [50, 50])]
    _, curves = syntaxjax.draw(whole[0], "primary").figure.axes
    assert curves.lines[1].get_ydata() == pytest.approx(np.linspace(50, np.mean(HIGH), 5))


def test_further_headlines_and_what_a_loss_logs_get_curves(whole):
    with (whole[0] / "report" / "tables" / "curves.csv").open() as file:
        measures = {row["measure"] for row in csv.DictReader(file)}
    assert measures == {RULE.label, KNOWN.label, "guess_tags, on training batches"}
    logged = syntaxjax.draw(whole[0], "logged_guess_tags_over_time").lines[0]
    assert logged.get_ydata() == pytest.approx(1 / np.array([250, 500, 750, 1000]))


def test_the_methods_name_the_held_out_text_the_primary_measure_and_the_search(whole):
    study, result = whole
    for phrase in (
        "The held-out text was ",
        "The primary measure, declared before any result, was generalisation accuracy, on 400",
        "3 candidates for 50% of the steps, each with 2 seeds (100 and 101)",
        "Every arm had this same budget",
        "choice of optimizer.learning_rate was also used for <b>$A$",
        "guess_tags.weight 2 (of 0.5, 1 and 2, at the edge of its range)",
        "differed from base: <b>$A$ (guess_tags.weight=2).",
    ):
        assert phrase in result["methods"]
    assert "edge of its range for <b>$A$ (guess_tags.weight)" in " ".join(result["notes"])
    assert "chosen, at the edge" in (study / "report" / "tables" / "search.csv").read_text()


def test_a_note_says_if_a_search_left_the_arms_with_other_learning_rates(whole):
    comparison, findings = compared(whole[0])
    assert "learning rates" not in " ".join(all_notes(comparison, findings))
    comparison.arms[1].runs[0].run.values["optimizer.learning_rate"] = 0.5
    assert "different learning rates" in " ".join(all_notes(comparison, findings))


def test_the_methods_have_no_none_no_hash_and_no_unchanged_key(tmp_path):
    study = made_up_study(tmp_path, {"base": [1], "a": [2]})
    base, other = (study / arm / "seed_0" / "run.json" for arm in ("base", "a"))
    record = read_json(base)
    record["config"]["guess_tags"]["weight"], record["dataset"]["fingerprint"] = 0, "f" * 64
    write(base, json.dumps(record | {"components": record["components"][:2]}))
    assert "release_step None" in other.read_text()
    methods = methods_text(*compared(study))
    assert "For a, the loss included guess_tags, with weight 0.5, layer 1." in methods
    assert "a (guess_tags.weight=2, another dataset)" in methods
    assert not re.search(r"None|[0-9a-f]{16}|release_step|changes", methods)
