import json
from pathlib import Path

import pytest
from support import SMALL, STEP

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
LAST_OUTPUTS = {
    "smoothing": "index.html",
    "own_loss": "depth\\\\_control",
    "hierarchy": "Seeds that generalise",
    "emergence": "image/png",
    "step": "exact_match",
    "probing": "Anisotropy",
    "patching": "image/png",
}


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_at_small_size(path, synthetic, dataset, masked, tmp_path, monkeypatch):
    import jax
    import nbclient
    import nbformat

    small = {
        "TREES": str(synthetic.train),
        "PAIRS": str(synthetic[2]),
        "VOCABULARY": 420,
        "SEEDS": [0],
        "LIMIT": 2,
        "SETTINGS": SMALL | (STEP if path.stem == "step" else {}),
        "DESIGN": "laptop,lines=500",
        "CONFIG": "step:tiny",
        "TOKENIZER": str(dataset),
        "MODEL": str(masked.run.path),
    }
    notebook = nbformat.read(path, as_version=4)
    (parameters,) = (cell for cell in notebook.cells if cell.metadata.get("tags") == ["parameters"])
    parameters.source += f"\nglobals().update({small!r})"
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", jax.config.jax_compilation_cache_dir)
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.2")
    nbclient.execute(notebook, cwd=tmp_path, timeout=600)
    assert LAST_OUTPUTS[path.stem] in str(notebook.cells[-1].outputs)


def test_every_notebook_installs_in_the_same_way():
    """CI runs one of these cells with `colab_kernel.py`."""
    cells = [cell for path in NOTEBOOKS for cell in json.loads(path.read_text())["cells"]]
    installs = [cell["source"] for cell in cells if cell["metadata"].get("tags") == ["install"]]
    assert installs == installs[:1] * len(NOTEBOOKS)
