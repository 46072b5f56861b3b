"""STEP (Lindemann et al., 2024) and its baselines.

    syntaxjax train --config=step:small --config.data.path=DATASET --workdir=RUN

base: the paper's settings, from t5-base. Its one epoch is two examples a sentence, so set
    train.steps to a fortieth of your sentences.
small: from t5-small, in batches that suit a CPU.
tiny: from scratch, with short sentences and few rules, for the synthetic treebank.

Add _simple (Simple STEP), _dep_parse (T5+Dep Parse) or _t5 (denoising alone) to any of them.
The paper's T5 baseline is not trained further: fine-tune t5-base itself.
"""

from ml_collections import ConfigDict

from syntaxjax import UserError, load_config

PAPER: dict[str, object] = {
    "model.family": "t5",
    "model.pretrained": "google-t5/t5-base",
    "model.dropout": 0.1,
    "data.batch_size": 80,
    "data.sequence_length": 90,
    "step.freeze_embeddings": True,
    "optimizer.kind": "adafactor",
    "optimizer.learning_rate": 3e-4,
    "optimizer.warmup_fraction": 0.0,
    "optimizer.decay": "constant",
    "train.steps": 50_000,
    "checkpoint.every": 10_000,
}

SIZES: dict[str, dict[str, object]] = {
    "base": PAPER,
    "small": PAPER
    | {
        "model.pretrained": "google-t5/t5-small",
        "data.batch_size": 16,
        "step.alternate_batch_size": 4,
        "train.steps": 1000,
        "train.log_every": 10,
        "checkpoint.every": 250,
    },
    "tiny": {
        "model.family": "t5",
        "model.layers": 3,
        "model.decoder_layers": 2,
        "model.width": 96,
        "model.heads": 6,
        "model.feedforward": 192,
        "model.norm_epsilon": 1e-6,
        "data.batch_size": 48,
        "data.sequence_length": 16,
        "data.target_length": 47,
        "step.max_rules": 3,
        "step.alternate": "none",
        "step.denoising_length": 32,
        "optimizer.learning_rate": 3e-3,
        "train.steps": 8000,
        "checkpoint.every": 2000,
    },
}

_BASELINE: dict[str, object] = {"step.freeze_embeddings": False}
# The authors' baselines drop no long target, so their rows are as long as T5 allows.
_LONG = {"data.target_length": 511}
ARMS: dict[str, dict[str, object]] = {
    "": {},
    "_simple": _BASELINE | {"step.objective": "simple"},
    "_dep_parse": _BASELINE | {"step.objective": "parse"},
    "_t5": _BASELINE | {"step.objective": "denoise", "step.alternate": "none"},
}
VARIANTS = {size + arm: SIZES[size] | ARMS[arm] for size in SIZES for arm in ARMS}
VARIANTS["base_simple"] |= _LONG | {"data.batch_size": 30}
VARIANTS["base_dep_parse"] |= _LONG | {"data.batch_size": 48}


def get_config(variant: str = "small") -> ConfigDict:
    if variant not in VARIANTS:
        raise UserError(f"The variant of step must be one of: {', '.join(VARIANTS)}.")
    return load_config("mlm:tiny", VARIANTS[variant])
