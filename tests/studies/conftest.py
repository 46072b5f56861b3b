import pytest
from support import write

import syntaxjax
from syntaxjax.studies import job, running


@pytest.fixture
def jobs(monkeypatch):
    done = []
    monkeypatch.setattr(running, "report", lambda *arguments, **options: {})
    monkeypatch.setattr(job.Job, "_complete", lambda self, _: done.append(self))
    return done


@pytest.fixture(scope="session")
def other_dataset(dataset, synthetic, tmp_path_factory):
    """Other training text than `dataset` has, with the same held-out text and tokenizer."""
    folder = tmp_path_factory.mktemp("other")
    trees = synthetic[0].read_text().strip().split("\n\n")
    text = write(folder / "train.conllu", "\n\n".join(reversed(trees[::2])) + "\n\n")
    syntaxjax.prepare(text, folder / "dataset", dev=synthetic[1], tokenizer=dataset, workers=1)
    return folder / "dataset"
