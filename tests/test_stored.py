"""Folders written by earlier releases must keep opening, with the same content."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from support import logged

import syntaxjax
from syntaxjax.corpus.dataset import Dataset
from syntaxjax.runs.config import flat_config

VERSIONS = sorted((Path(__file__).parent / "stored").glob("v*"))


@pytest.fixture(params=VERSIONS, ids=lambda path: path.name)
def expected(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "stored"))
    return json.loads(Path("expected.json").read_text())


def test_the_dataset_opens_whole(expected):
    dataset = Dataset("dataset")
    assert json.loads(json.dumps(list(dataset.dev))) == expected["dev"]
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
    assert result["task"] == expected["tuned"]


def test_a_newer_format_is_refused(expected):
    record = Path("run/run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 99}))
    with pytest.raises(syntaxjax.UserError, match="Upgrade"):
        syntaxjax.load_model("run")
