"""The whole path on built-in synthetic text, with no network."""

import logging
from typing import Any

from syntaxjax.corpus.prepare import prepare
from syntaxjax.corpus.synthetic import write_synthetic
from syntaxjax.errors import require_positive
from syntaxjax.probes.pairs import minimal_pairs
from syntaxjax.probes.results import Result
from syntaxjax.probes.uas import attention_uas
from syntaxjax.runs.config import load_config
from syntaxjax.runs.models import Model, load_checkpoint
from syntaxjax.storage import PathLike, local_path, read_records, require_empty, write_json
from syntaxjax.studies.training import train
from syntaxjax.training.metrics_log import METRICS

log = logging.getLogger(__name__)

_MARK = "demo.json"
_SETTINGS = {
    "data.batch_size": 16,
    "data.sequence_length": 48,
    "model.width": 64,
    "model.feedforward": 256,
    "masking.rate": 0.25,
    "optimizer.learning_rate": 5e-3,
    "smoothing.kind": "syntactic",
    "smoothing.alpha": 0.2,
    "attention_penalty.weight": -0.02,
    "eval.tokens": 10_000,
}


def demo(out: PathLike, *, steps: int = 1500) -> Result:
    """Generates text, prepares it, trains a small model with both syntactic losses, and scores it.

    The text is synthetic, so the figures show that the pipeline works, and nothing about English.
    """
    require_positive(steps=steps)
    folder = local_path(out)
    if not (folder / _MARK).is_file():
        require_empty(folder)
        folder.mkdir(parents=True, exist_ok=True)
        write_json(folder / _MARK, {})
    log.info("1/3: Generating and preparing synthetic text.")
    text, dev, pairs = write_synthetic(folder / "text")
    manifest = prepare(text, folder / "dataset", dev=dev, vocab_size=1024, workers=1)
    log.info("2/3: Training with Syntactic Smoothing, and with attention syntax promoted.")
    settings = _SETTINGS | {"data.path": folder / "dataset", "train.steps": steps}
    model = train(load_config("mlm:tiny", settings), folder / "run")
    log.info("3/3: Scoring.")
    assert model.run
    losses = [r for r in read_records(model.run.path / METRICS) if "dev_cross_entropy" in r]

    def scores(model: Model, loss: dict[str, Any]) -> tuple[list[float], float]:
        uas = attention_uas(model, limit=300)
        accuracy = minimal_pairs(model, pairs)["accuracy"]
        return [loss["dev_cross_entropy"], accuracy, uas["uas"]], uas["offset_floor"]

    before, _ = scores(load_checkpoint(model.run, 0), losses[0])
    after, offset_floor = scores(model, losses[-1])
    rows = {
        "held-out cross-entropy": (manifest["unigram_entropy"], "token frequencies alone"),
        "minimal-pair accuracy": (0.5, "chance"),
        "attention UAS": (offset_floor, "best offset for each relation"),
    }
    table = {
        name: {"untrained": first, "trained": last, "baseline": floor, "baseline_is": meaning}
        for (name, (floor, meaning)), first, last in zip(rows.items(), before, after, strict=True)
    }
    summary = {"data": "synthetic", "run": str(model.run.path), "steps": steps, "scores": table}
    write_json(folder / _MARK, summary)
    return summary
