"""Runs a notebook's install cell as Colab would: in a kernel that has imported an older NumPy.

    python colab_kernel.py NOTEBOOK GIT_URL

The environment needs ipykernel, nbclient and NumPy 2.1.3, and must not have syntaxjax.
"""

import sys

import nbclient
import nbformat

BEFORE = """
import importlib.util, numpy
assert numpy.__version__ == "2.1.3" and not importlib.util.find_spec("syntaxjax")
"""
AFTER = """
import syntaxjax
assert importlib.metadata.version("numpy") == numpy.__version__
syntaxjax.study, syntaxjax.prepare  # these import JAX, SciPy, pandas and Matplotlib
import spacy
"""

if __name__ == "__main__":
    notebook = nbformat.read(sys.argv[1], as_version=4)
    (install,) = (cell for cell in notebook.cells if cell.metadata.get("tags") == ["install"])
    sources = BEFORE, f"REPOSITORY = {sys.argv[2]!r}", install.source, AFTER
    notebook.cells = list(map(nbformat.v4.new_code_cell, sources))
    nbclient.execute(notebook, timeout=1200)
