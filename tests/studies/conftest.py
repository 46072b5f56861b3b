import pytest
from support import write

import syntaxjax


@pytest.fixture(scope="session")
def other_dataset(dataset, synthetic, tmp_path_factory):
    """Other training text than `dataset` has, with the same held-out text and tokenizer."""
    folder = tmp_path_factory.mktemp("other")
    trees = synthetic[0].read_text().strip().split("\n\n")
    text = write(folder / "train.conllu", "\n\n".join(reversed(trees[::2])) + "\n\n")
    syntaxjax.prepare(text, folder / "dataset", dev=synthetic[1], tokenizer=dataset, workers=1)
    return folder / "dataset"
