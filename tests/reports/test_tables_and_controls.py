"""What a report gives for a paper: controls, corrections, the main table, labels and figures."""

import csv
import json
import shutil

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats
from support import SMALL, command, logged

import syntaxjax
from syntaxjax.evaluation import statistics
from syntaxjax.evaluation.curves import ArmHistories, curves_and_onsets
from syntaxjax.probes.records import History
from syntaxjax.studies.design import load_design

LABEL = r"=Tags & 50% | $x_1$ α"
LOSS = "Held-out cross-entropy (nats)"


def test_one_line_adds_a_control_after_its_arm():
    arms = {"base": {}, "a": {"treereg.weight": 1}, "b": {}}
    plan = load_design({"arms": arms, "controls": {"a": "chains"}, "labels": {"a": "A"}})
    assert list(plan.arms) == ["base", "a", "a_control", "b"]
    assert plan.arms["a_control"] == {"treereg.weight": 1, "data.false_syntax": "chains"}
    assert plan.labels == {"a": "A", "a_control": "A (control)"}
    for key, value in (("controls", ["c"]), ("labels", {"c": "C"}), ("labels", ["A"])):
        with pytest.raises(syntaxjax.UserError, match=key[:-1]):
            load_design({"arms": arms, key: value})


@pytest.fixture(scope="module")
def study(dataset, synthetic, tmp_path_factory, quick_reports):
    design = {
        "arms": {"plain": {}, "tags": {"tag_head.weight": 1}, "causal": {"config": "causal:tiny"}},
        "controls": ["tags"],
        "labels": {"tags": LABEL},
        "overrides": SMALL | {"data.path": dataset, "eval.every": 2, "model.layers": 1},
        "seeds": [0, 1],
    }
    folder = tmp_path_factory.mktemp("study")
    assert not syntaxjax.study(design, folder, pairs=synthetic[2], limit=1)["failed"]
    return folder


def losses(study, arm):
    return np.array([logged(study / arm / f"seed_{n}", "dev_cross_entropy") for n in (0, 1)])


def table(study, name):
    with (study / "report" / "tables" / f"{name}.csv").open() as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_an_arm_is_compared_with_its_control_and_with_other_objectives(study):
    result = json.loads((study / "report" / "report.json").read_text())
    (row,) = (each for each in result["controls"] if each["measure"] == LOSS)
    expected = stats.ttest_rel(losses(study, "tags")[:, -1], losses(study, "tags_control")[:, -1])
    assert (row["arm"], row["against"]) == ("tags", "tags_control")
    low, high = expected.confidence_interval()  # of the seeds alone
    assert row["noise"] == "seeds and items" and row["high"] - row["low"] > high - low - 1e-9
    assert row["low"] + row["high"] == pytest.approx(low + high)
    tested = [x for x in (*result["summary"], row) if x["measure"] == LOSS and x["p"] is not None]
    assert [x["corrected_p"] for x in tested] == statistics.holm([x["p"] for x in tested])

    loss, pairs, *_ = (each for each in result["summary"] if each["arm"] == "causal")
    assert (loss["verdict"], len(tested)) == ("not comparable", 3)
    assert pairs["paired_seeds"] == 2 and pairs["caveat"] == "scoring: causal, against original"
    assert "The seeds were 0 and 1." in result["methods"] and "t-tests" in result["methods"]
    assert f"differed from plain: {LABEL} (tag_head.weight=1" in result["methods"]
    assert "For causal, sentences were compared by their log-probability" in result["methods"]


@pytest.mark.slow
def test_the_tables_have_the_runs_figures_and_keep_labels_as_text(study):
    row, last = table(study, "results")[1], losses(study, "tags")[:, -1]
    assert row["Arm"] == f"'{LABEL}" and float(row[LOSS]) == pytest.approx(last.mean())
    expected = stats.ttest_1samp(last, 0).confidence_interval()
    assert (float(row[f"{LOSS}: low"]), float(row[f"{LOSS}: high"])) == pytest.approx(expected)
    tex, markdown = ((study / f"report/tables/results.{x}").read_text() for x in ("tex", "md"))
    assert rf"=Tags \& 50\% \textbar{{}} \$x\_1\$ $\alpha$ & ${last.mean():.3f} \pm" in tex
    assert rf"| =Tags \& 50% \| \$x\_1\$ α | {last.mean():.3f} ±" in markdown

    points = (x for x in table(study, "curves") if (x["arm"], x["measure"]) == ("tags", LOSS))
    curve = [float(point["value"]) for point in points]
    assert curve == losses(study, "tags").ravel().tolist()
    assert list(table(study, "phenomena")[0])[2:4] == ["plain", f"'{LABEL}"]


@pytest.mark.slow
def test_a_figure_is_drawn_on_a_users_axes(study, tmp_path, capsys):
    left, right = Figure().subplots(1, 2)
    assert syntaxjax.draw(study, "loss_over_time", left, labels={"plain": "Base"}) is left
    np.testing.assert_allclose(left.lines[0].get_ydata(), losses(study, "plain").mean(axis=0))
    assert left.get_legend().get_texts()[0].get_text() == "Base"
    assert not right.lines and not left.figure.legends
    assert syntaxjax.draw(study, "pairs_by_phenomenon", right).get_xlabel() == "Accuracy (%)"
    with pytest.raises(syntaxjax.UserError, match="loss_over_time"):
        syntaxjax.draw(study, "loss")

    copy = shutil.copytree(study, tmp_path / "study")
    command(capsys, "report", "--runs", copy, "--out", copy / "report", "--labels", "plain=a = b")
    assert table(copy, "results")[0]["Arm"] == "a = b"


@pytest.mark.slow
def test_a_figure_has_each_difference_and_a_control_keeps_its_arms_colour(study):
    axes = syntaxjax.draw(study, "loss_against_baseline", labels={"tags": "Tags"})
    assert [each.get_text() for each in axes.get_yticklabels()] == ["Tags"]  # causal has none
    drawn = zip(("tags", "tags_control"), axes.lines[1:], axes.collections, strict=True)
    for arm, point, bar in drawn:
        paired = losses(study, arm)[:, -1] - losses(study, "plain")[:, -1]
        assert point.get_xdata() == pytest.approx([paired.mean()])
        (row,) = (x for x in table(study, "summary") if (x["Measure"], x["Arm"]) == (LOSS, arm))
        assert bar.get_segments()[0][:, 0] == pytest.approx([float(row["Low"]), float(row["High"])])

    ranked = syntaxjax.draw(study, "pairs_against_baseline").lines[1:]
    filled = [each.get_xdata()[0] for each in ranked if each.get_markerfacecolor() != "white"]
    assert len(filled) == 2 and filled == sorted(filled, reverse=True)

    plain, tags, control, *_ = syntaxjax.draw(study, "loss_over_time").lines
    assert plain.get_color() != tags.get_color() == control.get_color()
    assert tags.get_linestyle() != control.get_linestyle()


@pytest.mark.parametrize(("every", "scale"), [(50, "symlog"), (250, "linear")])
def test_steps_are_logarithmic_only_where_early_ones_were_measured(every, scale):
    records = [{"step": n, "dev_cross_entropy": 5.0} for n in range(0, 1501, every)]
    (plot,) = curves_and_onsets([ArmHistories("arm", 0, {0: History.of(records, [])})], "Step")
    assert plot.axes.get_xscale() == scale
