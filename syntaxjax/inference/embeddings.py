"""A model's embedding tables, as float64 arrays."""

import numpy as np

from syntaxjax.runs.loading import Model


def embedding_tables(model: Model) -> dict[str, np.ndarray]:
    """[tokenizer size, D] by name: `tied`, or `input` and `output`."""
    tables = {"tied": model.params["body"]["tokens"]}
    if not model.architecture.tie_embeddings:
        tables = {"input": tables["tied"], "output": model.params["output"]}
    size = model.tokenizer.size
    return {name: np.asarray(t["embedding"], np.float64)[:size] for name, t in tables.items()}


def unit_rows(vectors: np.ndarray) -> np.ndarray:
    """A row of zeros stays so."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-300)


def ordinary_ids(model: Model) -> np.ndarray:
    return np.setdiff1d(np.arange(model.tokenizer.size), model.tokenizer.special_ids)
