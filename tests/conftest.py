import os
from pathlib import Path

import pytest
from support import STEP, config_for

import syntaxjax
from syntaxjax.config.catalogue import Catalogue
from syntaxjax.corpus.synthetic import write_synthetic

# Scripts for other environments. Looking for doctests in them would import what this one may lack.
collect_ignore = ["manual/colab_kernel.py", "runs/as_the_pipeline.py"]


@pytest.fixture(scope="session")
def synthetic(tmp_path_factory):
    """Paths of the training trees, the held-out trees and the minimal pairs."""
    return write_synthetic(tmp_path_factory.mktemp("text"), sentences=1200, pairs_per_paradigm=8)


@pytest.fixture(scope="session")
def dataset(synthetic, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dataset")
    syntaxjax.prepare(synthetic[0], folder, dev=synthetic[1], vocab_size=420, workers=1)
    return folder


def _trained(name, dataset, folder):
    settings = {"train.steps": 60, "checkpoint.every": 20, "optimizer.learning_rate": 1e-2}
    return syntaxjax.train(config_for(dataset, settings, name), folder)


@pytest.fixture(scope="session")
def masked(dataset, tmp_path_factory):
    return _trained("mlm:tiny", dataset, tmp_path_factory.mktemp("masked"))


@pytest.fixture(scope="session")
def causal(dataset, tmp_path_factory):
    return _trained("causal:tiny", dataset, tmp_path_factory.mktemp("causal"))


@pytest.fixture(scope="session")
def step(dataset, tmp_path_factory):
    settings = STEP | {"train.steps": 300, "train.log_every": 50, "optimizer.learning_rate": 1e-2}
    config = config_for(dataset, settings, "step:tiny")
    return syntaxjax.train(config, tmp_path_factory.mktemp("step"))


@pytest.fixture(params=["masked", "causal"])
def model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def public_data():
    folder = Path(os.environ.get("SYNTAXJAX_TEST_DATA", ""))
    assert (folder / "blimp").is_dir(), "Set SYNTAXJAX_TEST_DATA; see docs/development.md."
    return folder


@pytest.fixture(scope="module")
def few_probes():
    """Studies measure two probes unasked. The others have tests of their own."""
    with pytest.MonkeyPatch.context() as patch:
        for probe in Catalogue().all(syntaxjax.Probe):
            patch.setattr(probe, "in_every_study", probe.name in ("pairs", "anisotropy"))
        yield


@pytest.fixture(scope="module")
def quick_reports(few_probes):
    """No figure is rendered, either."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(syntaxjax.Plot, "files", lambda plot: {f"figures/{plot.name}.png": b""})
        yield
