"""Masked language models, with no syntactic loss.

    syntaxjax train --config=mlm:tiny --config.data.path=DATASET --workdir=RUN

tiny: 2 layers of width 128, for a laptop.
small: the Syntactic Smoothing paper's pre-LayerNorm RoBERTa, 8 layers of width 256.
base: BERT-base.
"""

from syntaxjax import UserError

VARIANTS: dict[str, dict[str, object]] = {
    "tiny": {},
    "small": {
        "model.layers": 8,
        "model.width": 256,
        "model.heads": 8,
        "model.feedforward": 2048,
        "model.dropout": 0.1,
        "data.batch_size": 128,
        "data.sequence_length": 128,
        "optimizer.learning_rate": 1e-3,
        "train.steps": 10_000,
    },
    "base": {
        "model.family": "bert",
        "model.pre_norm": False,
        "model.layers": 12,
        "model.width": 768,
        "model.heads": 12,
        "model.feedforward": 3072,
        "model.norm_epsilon": 1e-12,
        "model.dropout": 0.1,
        "masking.mask_share": 0.8,
        "data.batch_size": 256,
        "data.sequence_length": 128,
        "optimizer.learning_rate": 1e-4,
        "optimizer.weight_decay": 0.01,
        "train.steps": 100_000,
        "checkpoint.every": 10_000,
    },
}


def get_config(variant: str = "tiny") -> dict[str, object]:
    if variant not in VARIANTS:
        raise UserError(f"The variant of mlm must be one of: {', '.join(VARIANTS)}.")
    return VARIANTS[variant]  # the defaults are those of tiny
