"""From runs' results to verdicts and the paper's table, with seeds missing."""

import csv
import io
from types import SimpleNamespace

import pandas
import pytest
from scipy import stats

from syntaxjax.evaluation.measures import Measure, Score
from syntaxjax.probes.base import Headline
from syntaxjax.probes.records import ProbeRecord
from syntaxjax.reports import summary, tables
from syntaxjax.reports.arms import Comparison
from syntaxjax.reports.tidy import ReportedMeasure

NO_EVIDENCE, TOO_FEW = "no evidence of a difference", "too few shared seeds to tell"


def reported(arms, absent=None, basis="same", **noise):
    """`arms` has each one's scores by seed. The first is the baseline."""

    def arm(name):
        return SimpleNamespace(
            name=name,
            label=name,
            runs=[SimpleNamespace(step=9, seed=seed) for seed in arms[name]],
            absent=(absent or {}).get(name, {}),
            is_uniform=True,
            earlier_lengths=[],
            dtypes=[],
            is_control_of=lambda other: False,
        )

    measure, baseline = ReportedMeasure(Measure("score"), "Score", "score"), next(iter(arms))
    rows = [
        {"measure": measure, "arm": name, "seed": seed}
        | Score(None, value, "same" if name == baseline else basis, **noise)._asdict()
        for name in arms
        for seed, value in arms[name].items()
    ]
    comparison = Comparison([arm(name) for name in arms if arms[name]], baseline)
    comparison.without_runs = [arm(name) for name in arms if not arms[name]]
    findings = summary.all_findings(pandas.DataFrame(rows), comparison)
    files = tables.results_table(comparison, findings)[1]
    texts = {name.split(".")[1]: content.decode() for name, content in files.items()}
    return SimpleNamespace(rows=findings[0].rows, **texts)


def test_a_mean_and_its_difference_are_over_the_shared_seeds():
    arms = {"base": {0: 1.0, 1: 5.0, 2: 9.0, 3: 99.0}, "other": {2: 10.5, 0: 2.0, 1: 6.2, 7: -50.0}}
    row = reported(arms).rows[1]
    expected = stats.ttest_rel([2.0, 6.2, 10.5], [1.0, 5.0, 9.0]).confidence_interval()
    assert (row.low, row.high) == pytest.approx(expected)
    assert (row.seeds, row.paired_seeds, row.verdict) == (3, 3, "higher")
    assert (row.mean, row.against_mean) == pytest.approx((18.7 / 3, 5))
    assert row.missing == "seed 7: not in base"


@pytest.mark.parametrize(
    ("other", "basis", "verdict"),
    [
        ({0: 0.0, 1: 0.99}, "same", "lower"),
        ({0: 2.0, 1: 1.5}, "same", NO_EVIDENCE),
        ({0: 1.0, 1: 2.0}, "same", NO_EVIDENCE),
        ({0: 2.0, 1: 3.0}, "same", NO_EVIDENCE),
        ({0: 50.0}, "same", TOO_FEW),
        ({0: 50.0, 1: None}, "same", TOO_FEW),
        ({5: 50.0, 6: 50.0}, "same", TOO_FEW),
        ({0: None, 1: None}, "same", "no seed has a value"),
        ({0: 0.0, 1: 1.0}, "other data", "not comparable"),
        ({5: 0.0, 6: 1.0}, "other data", "not comparable"),
    ],
)
def test_the_verdict_claims_no_more_than_the_seeds_show(other, basis, verdict):
    arms = {"base": {0: 1.0, 1: 2.0}, "other": other}
    assert reported(arms, basis=basis).rows[1].verdict == verdict


@pytest.mark.parametrize(("trials", "verdict"), [(20, NO_EVIDENCE), (67_000, "higher")])
def test_equal_gains_of_five_points_need_enough_items(trials, verdict):
    headline = Headline("share", scale=100, trials="count")
    record = ProbeRecord(0, "", None, {"share": 0.6, "count": trials}, headline)
    assert record.standard_error == pytest.approx(100 * (0.24 / trials) ** 0.5, rel=0.1)
    arms = {"base": {0: 55.0, 1: 60.0, 2: 60.0}, "other": {0: 60.0, 1: 65.0, 2: 65.0}}
    row = reported(arms, standard_error=record.standard_error, resolution=record.resolution).rows[1]
    assert (row.verdict, row.noise) == (verdict, "seeds and items")
    assert row.low < 5 < row.high and row.p > 0


def test_the_rows_and_the_marks_have_the_corrected_verdict():
    gains = {"clear": (5.0, 5.1, 4.9), "doubtful": (1.0, 1.4, 0.7), "none": (1.0, -1.0, 0.0)}
    report = reported({"base": dict.fromkeys(range(3), 0.0)} | {
        name: dict(enumerate(values)) for name, values in gains.items()
    })  # fmt: skip
    assert report.rows[2].p < 0.05 < report.rows[2].corrected_p
    assert [row.verdict for row in report.rows[1:]] == ["higher", NO_EVIDENCE, NO_EVIDENCE]
    marks = [row["Score: marks"] for row in csv.DictReader(io.StringIO(report.csv))]
    assert marks == ["", "*", "", ""]


def test_every_form_of_the_table_gives_n_and_says_what_is_missing():
    arms = {"base": {0: 1.0, 1: 2.0, 2: 9.0, 3: 8.0}, "a": {0: 2.0, 1: 4.0, 2: None}, "b": {}}
    report = reported(arms, absent={"a": {3: "failed"}, "b": {0: "failed", 1: "unfinished"}})
    rows = list(csv.DictReader(io.StringIO(report.csv)))
    assert [(row["Score: n"], row["Score: missing"]) for row in rows] == [
        ("4", ""),
        ("2", "seed 2: undefined; seed 3: failed"),
        ("0", "seed 0: failed; seed 1: unfinished"),
    ]
    for text in (report.md, report.tex.replace("\n% ", " ")):
        assert "(n = 2)" in text and "Missing from a: seed 2: undefined; seed 3: failed." in text
        assert "On the seeds of a, the baseline has: Score 1.5." in text
        assert "Missing from b" in text
