"""Folders written by earlier releases must keep opening, with the same content."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import logged

import syntaxjax
from syntaxjax.config.loading import flat_config
from syntaxjax.corpus.datasets.dataset import Dataset
from syntaxjax.corpus.parsing.segmenter import load_segmenter
from syntaxjax.studies import job

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """The samples of all versions lie side by side, as later runs use version 1's dataset."""
    for version in STORED.glob("v*"):
        shutil.copytree(version, tmp_path / "stored", dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path / "stored")
    return json.loads(Path("expected.json").read_text())


def test_the_dataset_opens_whole(expected):
    dataset = Dataset("dataset")
    for _, words, _ in expected["dev"]:
        for word in words:
            word += ["", "", -1]  # no fine tag, features or brackets
    assert json.loads(json.dumps(list(dataset.dev))) == expected["dev"]
    assert len(dataset.test) == 0
    assert dataset.token_counts.sum() == dataset.manifest["tokens"] == dataset.pos_counts.sum()


def test_the_run_scores_exports_and_resumes(expected):
    scores = syntaxjax.score_sentences("run", list(expected["scores"]))
    np.testing.assert_allclose(scores, list(expected["scores"].values()), atol=1e-4)
    assert syntaxjax.export("run", "exported")[0].is_dir()
    settings = flat_config(json.loads(Path("run/run.json").read_text())["config"])
    settings |= {"data.path": "dataset", "train.steps": len(expected["losses"])}
    syntaxjax.train(syntaxjax.load_config("mlm:tiny", settings), "run")
    np.testing.assert_allclose(logged(Path("run")), expected["losses"], rtol=1e-5)


def test_the_fine_tuning_folder_is_reused(expected):
    result = syntaxjax.finetune("run", "rows.csv", "tuned", dev="rows.csv", epochs=1)
    assert {key: result["task"][key] for key in expected["tuned"]} == expected["tuned"]


@pytest.fixture
def of_step(expected):
    return json.loads(Path("step_expected.json").read_text())


def test_the_step_run_scores_and_resumes(of_step):
    scores = syntaxjax.score_sentences("step_run", list(of_step["scores"]))
    np.testing.assert_allclose(scores, list(of_step["scores"].values()), atol=1e-4)
    settings = flat_config(json.loads(Path("step_run/run.json").read_text())["config"])
    settings |= {"train.steps": len(of_step["losses"])}
    syntaxjax.train(syntaxjax.load_config("step:tiny", settings), "step_run")
    np.testing.assert_allclose(logged(Path("step_run")), of_step["losses"], rtol=1e-5)


def test_the_tuned_t5_is_reused_and_keeps_its_prefix(of_step):
    options = {"test": "pairs.csv", "epochs": 1, "max_tokens": 8}
    result = syntaxjax.finetune_seq2seq("step_run", "pairs.csv", "step_tuned", **options)
    assert result["metrics"]["mean"] == pytest.approx(of_step["tuned"]["mean"])
    model = syntaxjax.load_model("step_tuned/own/seed_0/model")
    assert syntaxjax.read_prefix(model)["vectors"] == list(map(pytest.approx, of_step["prefix"]))
    scores = syntaxjax.score_sentences(model, list(of_step["scores"]))
    np.testing.assert_allclose(scores, of_step["tuned_scores"], atol=1e-4)


def test_the_shards_merge(expected):
    syntaxjax.merge_shards(["shards/0", "shards/1"], "merged")
    dataset = Dataset("merged")
    texts = [sentence.text for part in (dataset.train, dataset.dev) for sentence in part]
    assert texts == Path("shards/text.txt").read_text().splitlines()


def test_the_study_reports_the_same(expected):
    stored = json.loads(Path("study/report/report.json").read_text())["summary"]
    assert_has_rows(syntaxjax.report("study", "study/report")["summary"], stored, tolerance=None)


@pytest.fixture
def repeats(expected):
    samples = {}
    for name in ("repeats", "idea", "control", "measured"):
        samples |= json.loads(Path(f"{name}_expected.json").read_text())
    return samples


@pytest.mark.parametrize(
    "run",
    [
        "half_run",
        pytest.param("half_step_run", marks=pytest.mark.slow),
        "half_idea_run",
        "half_muon_run",
        pytest.param("half_averaged_step_run", marks=pytest.mark.slow),
        "measured_half_run",
    ],
)
def test_an_interrupted_run_goes_on_as_it_would_have(repeats, run):
    stored = repeats[run]
    assert len(logged(Path(run))) == stored["steps_done"] < len(stored["log"]["loss"])
    syntaxjax.train(syntaxjax.load_config(stored["config"], stored["keys"]), run)
    for key, values in stored["log"].items():
        np.testing.assert_allclose(logged(Path(run), key), values, rtol=2e-5, err_msg=key)
    for sentence, score in stored.get("scores", {}).items():  # of the weights' moving average
        assert syntaxjax.score_sentences(run, [sentence])[0] == pytest.approx(score, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("study", ["whole_study", "idea_study", "control_study"])
def test_repeating_the_study_trains_nothing(repeats, monkeypatch, study):
    monkeypatch.setattr(job, "train", lambda *_: pytest.fail("trained again"))
    stored = repeats[study]
    result = syntaxjax.study(stored["design"], study, pairs="minimal_pairs.csv")
    assert result["failed"] == []
    assert_has_rows(result["summary"], without_uas(stored["summary"]))


def test_a_study_of_a_users_probe_reports_without_its_file(repeats):
    Path("idea.py").unlink()
    summary = syntaxjax.report("idea_study", "report")["summary"]
    assert_has_rows(summary, without_uas(repeats["idea_study"]["summary"]), tolerance=None)


def test_a_measured_run_reports_without_its_data(repeats):
    shutil.rmtree("dataset")
    summary = syntaxjax.report("measured_half_run", "report")["summary"]
    assert_has_rows(summary, repeats["measured_half_run"]["summary"], tolerance=None)


def test_the_word_splitter_opens(expected):
    assert load_segmenter(Path("segmenter")).split("小猫睡觉") == [(0, 2), (2, 4)]


def without_uas(stored):
    """The stored UAS is in-sample, and this dataset has too few trees to cross-validate it."""
    return [row for row in stored if row["measure"] != "Attention UAS (%)"]


def assert_has_rows(summary, stored, tolerance=1e-4):
    """A later release may add rows, and columns."""
    rows = {(row["measure"], row["arm"]): row for row in summary}
    for row in stored:
        found = rows[row["measure"], row["arm"]]
        assert {key: found[key] for key in row} == pytest.approx(row, abs=tolerance)


def test_a_newer_format_is_refused(expected):
    record = Path("run/run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 99}))
    with pytest.raises(syntaxjax.UserError, match="Upgrade"):
        syntaxjax.load_model("run")
