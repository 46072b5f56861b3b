"""Results that earlier releases stored are reused, or shown where nothing can be measured."""

import csv
import json
import re
import shutil
from pathlib import Path

import pytest

import syntaxjax
from syntaxjax.config.catalogue import Catalogue
from syntaxjax.evaluation.measurement import Measurement
from syntaxjax.probes.records import run_history
from syntaxjax.runs.series import open_run

ROOT = Path(__file__).parents[2]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """The study of version 2 with a control, in a folder with the data that it was made from."""
    for version in (ROOT / "tests" / "stored").glob("v*"):
        shutil.copytree(version, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(syntaxjax.Plot, "files", lambda plot: {f"figures/{plot.name}.png": b""})
    return json.loads(Path("control_expected.json").read_text())["control_study"]


def figures(summary):
    keys = ("measure", "arm", "seeds", "mean", "difference", "control", "verdict")
    return [{key: row[key] for key in keys} for row in summary]


@pytest.fixture
def probes_unchanged(monkeypatch):
    for probe in Catalogue().all(syntaxjax.Probe):
        monkeypatch.setattr(probe, "version", 1)


def test_results_of_unchanged_probes_are_reused(stored, probes_unchanged, monkeypatch):
    monkeypatch.setattr(Measurement, "run", lambda *_: pytest.fail("measured again"))
    summary = syntaxjax.report("control_study", "report")["summary"]
    assert figures(summary) == [pytest.approx(row) for row in figures(stored["summary"])]


@pytest.mark.parametrize("gone", [("dataset", "minimal_pairs.csv"), ("*/*/*/checkpoints",)])
def test_version_2_is_reported_whole_where_it_cannot_be_measured_again(stored, gone):
    for path in [path for pattern in gone for path in Path().glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    for _ in range(2):  # the second reads what the first has written
        result = syntaxjax.report("control_study", "report")
        assert figures(result["summary"]) == [pytest.approx(x) for x in figures(stored["summary"])]
        assert "as an earlier release stored them" in " ".join(result["notes"])
        with Path("report/tables/curves.csv").open() as file:
            measures = {row["measure"] for row in csv.DictReader(file)}
        assert len(measures - {"guess_tags, on training batches"}) == 4


def test_a_changed_probe_is_measured_again(stored):
    result = syntaxjax.report("control_study", "report")
    assert "earlier release" not in " ".join(result["notes"])
    # Its one held-out sentence gave an in-sample UAS, and leaves none to choose heads on.
    assert "in no table: beyond_offsets, frequency_bias, uas." in " ".join(result["notes"])
    others = [row for row in figures(stored["summary"]) if "UAS" not in row["measure"]]
    but_margins = [row for row in result["summary"] if "margin" not in row["measure"]]
    assert len(but_margins) < len(result["summary"])
    assert figures(but_margins) == [pytest.approx(row, abs=1e-3) for row in others]


def test_the_manuals_script_gives_the_results_of_final_json(stored, probes_unchanged):
    syntaxjax.report("control_study", "report")
    script = re.search(
        r"```python\n(.*?)```", (ROOT / "docs" / "formats.md").read_text(), re.DOTALL
    )
    exec(script[1].replace("studies/smoothing/baseline", "control_study/tags"), names := {})
    final = json.loads(Path("control_study/tags/seed_0/probes/final.json").read_text())["results"]
    assert names["results"].keys() == final.keys()
    for probe, old in final.items():
        del old["inputs"], old["series"]
        assert {key: names["results"][probe][key] for key in old} == old


def test_a_curve_of_version_2_goes_on_as_one(stored, probes_unchanged):
    run = "control_study/tags/seed_0"
    before = run_history(open_run(run)).curves("uas").keys()
    assert {line["series"] for line in syntaxjax.track(run, "uas")} == before


def test_version_1_is_shown_where_it_cannot_be_measured_again(stored):
    shutil.rmtree("dataset")
    old = json.loads(Path("whole_study/plain/seed_0/probes/final.json").read_text())["results"]
    for _ in range(2):
        result = syntaxjax.report("whole_study", "report")
        means = {row["measure"]: row["mean"] for row in result["summary"] if row["arm"] == "plain"}
        assert means["Anisotropy (x 100)"] == 100 * old["anisotropy"]["anisotropy"]
        assert "as an earlier release stored them" in " ".join(result["notes"])
    other_limit = syntaxjax.report("whole_study", "report", limit=1)["summary"]
    assert "Anisotropy (x 100)" not in {row["measure"] for row in other_limit}
