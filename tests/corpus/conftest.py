from pathlib import Path

import pytest

import syntaxjax
from syntaxjax.corpus.datasets.dataset import Dataset


@pytest.fixture(scope="session")
def cases():
    return Path(__file__).parents[1] / "cases"


@pytest.fixture
def prepared(dataset, synthetic, tmp_path):
    """Prepares text with the synthetic dataset's tokenizer and held-out part, and opens it."""

    def prepare(inputs, name="out", **options):
        options = {"dev": synthetic[1], "tokenizer": dataset, "workers": 1} | options
        syntaxjax.prepare(inputs, tmp_path / name, **options)
        return Dataset(tmp_path / name)

    return prepare
