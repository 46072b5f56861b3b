"""All that a report needs from a run's last weights, kept in the run's folder."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from syntaxjax.corpus.files import Paths
from syntaxjax.corpus.pairs import PairFiles
from syntaxjax.errors import UserError
from syntaxjax.probes.anisotropy import anisotropy
from syntaxjax.probes.embeddings import embedding_tables, ordinary_ids
from syntaxjax.probes.frequency_bias import frequency_bias
from syntaxjax.probes.frequency_direction import frequency_direction, held_out_predictions
from syntaxjax.probes.head_views import head_views
from syntaxjax.probes.lookup_heads import lookup_heads
from syntaxjax.probes.pairs import minimal_pairs
from syntaxjax.probes.step_accuracy import step_accuracy
from syntaxjax.probes.text import token_counts
from syntaxjax.probes.uas import attention_uas
from syntaxjax.probes.undertrained import undertrained_tokens
from syntaxjax.runs.folder import Run
from syntaxjax.runs.models import Model, load_checkpoint
from syntaxjax.seq2seq.examples import TREE_OBJECTIVES
from syntaxjax.storage import plain, read_versioned, write_json

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
FINAL = Path("probes/final.json")
DEFAULT_LIMIT = 200
_SENTENCES_PER_PAIR = 10
_MOST_POINTS = 5000


def final_measurements(run: Run, pairs: Paths | None, limit: int | None) -> dict[str, Any]:
    """Measured again only for a later step, other pairs or another limit.

    `limit` counts each paradigm's pairs, and a tenth of the sentences; 0 is all. Without `pairs`
    or `limit`, whatever is stored will do.
    """
    path = run.path / FINAL
    stored = read_versioned(path, FORMAT_VERSION) if path.is_file() else {}
    limit = stored.get("limit", DEFAULT_LIMIT) if limit is None else limit
    identity: dict[str, Any] = {"step": max(run.steps, default=stored.get("step")), "limit": limit}
    read = PairFiles(pairs, limit or None) if pairs else None
    identity |= {"pairs_hash": read.hash} if read else {}
    if stored and identity.items() <= stored.items():
        return stored
    if stored.get("pairs_hash") and not pairs:
        raise UserError(f"{run.path} must be measured again. Name its minimal pairs with --pairs.")
    log.info("Measuring %s.", run.path)
    results, missing = {}, {}
    for name, probe in _probes(load_checkpoint(run), read, limit or None).items():
        try:
            results[name] = probe()
        except UserError as error:  # such as a dataset without trees
            missing[name] = str(error)
    record = plain(
        {"format_version": FORMAT_VERSION, **identity, "results": results, "missing": missing}
    )
    path.parent.mkdir(exist_ok=True)
    write_json(path, record)
    return record


def _probes(model: Model, pairs: Any, limit: int | None) -> dict[str, Callable[[], Any]]:
    assert model.run
    sentences = limit and _SENTENCES_PER_PAIR * limit
    probes: dict[str, Callable[[], Any]] = {
        "uas": lambda: attention_uas(model, limit=sentences, control=True),
        "heads": lambda: head_views(model, sentences),
        "anisotropy": lambda: anisotropy(model, limit=sentences),
    }
    if model.architecture.seq2seq:
        objective = model.run.config["step"]["objective"]
        if objective in TREE_OBJECTIVES:
            probes["step"] = lambda: step_accuracy(model, limit=limit)
        if objective == "transform":
            probes["lookup_heads"] = lambda: lookup_heads(model, limit=limit, draws=0)
        return probes
    if pairs:
        probes["pairs"] = lambda: minimal_pairs(model, pairs)
        probes["frequency_bias"] = lambda: frequency_bias(model, pairs)
    return probes | {
        "frequency_direction": lambda: frequency_direction(model),
        "undertrained": lambda: undertrained_tokens(model),
        "frequency_points": lambda: _frequency_points(model),
    }


def _frequency_points(model: Model) -> dict[str, Any]:
    """Each token's count, and the ridge probe's held-out guess at log10(count + 1)."""
    ids = ordinary_ids(model)
    counts, table = token_counts(model, None)[ids], next(iter(embedding_tables(model).values()))
    guesses = held_out_predictions(table[ids], np.log10(counts + 1), seed=0)
    suspects = [each["id"] for each in undertrained_tokens(model)["candidates"]]
    is_suspect = np.isin(ids, suspects)
    kept = is_suspect | (np.arange(len(ids)) % -(-len(ids) // _MOST_POINTS) == 0)
    points = {"count": counts, "guess": guesses.round(3), "undertrained": is_suspect.astype(int)}
    return {"tokens": len(ids)} | {name: values[kept] for name, values in points.items()}
