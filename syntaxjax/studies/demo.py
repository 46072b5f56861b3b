"""A small study on built-in synthetic text, with no network."""

import logging
import math
from pathlib import Path
from typing import Any

from syntaxjax.corpus.datasets.prepare import prepare
from syntaxjax.corpus.synthetic import write_synthetic
from syntaxjax.errors import UserError, require_positive
from syntaxjax.evaluation.final import measure_run
from syntaxjax.evaluation.request import Request
from syntaxjax.probes.behaviour.pairs import minimal_pairs
from syntaxjax.probes.results import Result
from syntaxjax.reports.page import report
from syntaxjax.runs.loading import load_checkpoint
from syntaxjax.runs.series import open_run
from syntaxjax.storage.folders import claim
from syntaxjax.storage.paths import PathLike, local_path
from syntaxjax.storage.records import write_json
from syntaxjax.studies.running import study

log = logging.getLogger(__name__)

_MARK = "demo.json"
_LIMIT = 50
_BOTH = "smoothed_and_promoted"
_SHARED = {
    "eval.tokens": 3000,
    "eval.every": 100,
    "checkpoint.every": 0,
    "train.devices": 1,
    "train.updates_per_call": 10,
}
_MASKED = {
    "data.batch_size": 24,
    "data.sequence_length": 32,
    "model.width": 64,
    "model.feedforward": 256,
    "masking.rate": 0.25,
    "optimizer.learning_rate": 5e-3,
    "optimizer.warmup_fraction": 0.25,
    "probes.names": "uas,pairs,frequency_direction",
    "probes.every": 250,
    "probes.limit": 100,
    "probes.pairs_limit": 10,
}
_TRUE_AND_FALSE: dict[str, Any] = {
    "question": "Does true syntax help a tiny model more than false syntax does?",
    "overrides": _MASKED,
    "arms": {"baseline": {}, "parent_head": {"parent_head.weight": 0.5}},
    "controls": ["parent_head"],
    "labels": {
        "baseline": "Baseline",
        "parent_head": "True syntax",
        "parent_head_control": "False syntax",
    },
    "seeds": [0, 1, 2],
}
_BOTH_LOSSES = _MASKED | {"smoothing.kind": "syntactic", "attention_penalty.weight": -0.02}
_T5 = {
    "config": "step:tiny",
    "model.layers": 2,
    "model.decoder_layers": 1,
    "model.width": 64,
    "model.heads": 4,
    "data.batch_size": 24,
    "step.max_rules": 1,
    "step.held_out_examples": 100,
}


def demo(out: PathLike, *, steps: int = 1500) -> Result:
    """Generates text, compares true with false syntax on it, and reports.

    Two longer runs show other methods: smoothing with the attention penalty, and a T5 with STEP.
    The text is synthetic, so the figures show that the pipeline works, and nothing about English.
    Beside what `report` returns, `scores` are those of `run`, the first of those two.

    Args:
        out: A new folder, or an earlier demo's.
        steps: The length of the two longer runs. Those of the comparison are a sixth as long.
    """
    require_positive(steps=steps)
    folder = local_path(out)
    claim(folder, _MARK)
    if not (folder / _MARK).is_file():
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / _MARK, {})
    log.info("Generating and preparing synthetic text.")
    text, dev, pairs = write_synthetic(folder / "text")
    prepare(text, folder / "dataset", dev=dev, vocab_size=1024, workers=1)
    longer: dict[str, Any] = {
        "arms": {_BOTH: _BOTH_LOSSES, "t5_with_step": _T5},
        "labels": {_BOTH: "Smoothed and promoted", "t5_with_step": "T5 with STEP"},
        "seeds": [0],
    }
    designs = {"three_seeds": (_TRUE_AND_FALSE, math.ceil(steps / 6)), "one_seed": (longer, steps)}
    for name, (design, length) in designs.items():
        settings = _SHARED | {"data.path": folder / "dataset", "train.steps": length}
        done = study(
            design, folder / name, overrides=settings, pairs=pairs, limit=_LIMIT, shard="0/1"
        )
        if done["failed"]:
            raise UserError("{run}: {error}".format(**done["failed"][0]))
    run = folder / "one_seed" / _BOTH / "seed_0"
    if not (folder / "run").exists():
        (folder / "run").symlink_to(run.relative_to(folder), target_is_directory=True)
    summary = {"data": "synthetic", "run": str(run), "steps": steps, "scores": _scores(run, pairs)}
    summary |= report([folder / name for name in designs], folder / "report")
    write_json(folder / _MARK, summary)
    return summary


def _scores(path: Path, pairs: Path) -> dict[str, dict[str, float | str]]:
    run = open_run(path)
    measured = measure_run(run, Request(limit=_LIMIT, pairs=[str(pairs)]))
    losses = [line["dev_cross_entropy"] for line in measured.history.log if "dev_targets" in line]
    untrained = minimal_pairs(load_checkpoint(run, 0), pairs, limit=_LIMIT)["accuracy"]
    accuracy, uas = measured.results["pairs"].values["accuracy"], measured.results["uas"].values
    entropy, offsets = run.unigram_loss, "best offset for each relation"
    rows = {
        "held-out cross-entropy": (losses[0], losses[-1], entropy, "token frequencies alone"),
        "minimal-pair accuracy": (untrained, accuracy, 0.5, "chance"),
        "attention UAS": (uas["untrained_uas"], uas["uas"], uas["offset_floor"], offsets),
    }
    columns = "untrained", "trained", "baseline", "baseline_is"
    return {name: dict(zip(columns, row, strict=True)) for name, row in rows.items()}
