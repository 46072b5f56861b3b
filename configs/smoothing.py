"""The arms of Diehl Martinez et al. (2024), "Syntactic Smoothing", at the paper's settings.

    syntaxjax train --config=smoothing:low --config.data.path=DATASET --workdir=RUN

The paper's data is BabyLM 2023 strict-small, with 8,192 BPE pieces.
"""

from ml_collections import ConfigDict

from syntaxjax import UserError, load_config

PAPER: dict[str, object] = {
    "seed": 42,
    "model.max_positions": 510,  # a table of 512 rows, after RoBERTa's offset of 2
    "data.batch_size": 512,
    "data.context": "document",
    "train.steps": 200_000,
    "optimizer.warmup_fraction": 0.25,
    "checkpoint.every": 25_000,
    "eval.every": 5000,
}


def _arm(kind: str, alpha: float, pacing: str = "constant") -> dict[str, object]:
    return {"smoothing.kind": kind, "smoothing.alpha": alpha, "smoothing.pacing": pacing}


VARIANTS = {
    "baseline": {},
    "uniform_low": _arm("uniform", 0.2),
    "uniform_mid": _arm("uniform", 0.5),
    "low": _arm("syntactic", 0.2),
    "mid": _arm("syntactic", 0.5),
    "paced_low": _arm("syntactic", 0.2, "linear"),
    "paced_mid": _arm("syntactic", 0.5, "linear"),
    "paced_high": _arm("syntactic", 0.8, "linear"),
}


def get_config(variant: str = "low") -> ConfigDict:
    if variant not in VARIANTS:
        raise UserError(f"The variant of smoothing must be one of: {', '.join(VARIANTS)}.")
    return load_config("mlm:small", PAPER | VARIANTS[variant])
