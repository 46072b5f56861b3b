"""GPT-BERT's mix of causal and masked rows, on ModernBERT's layers, with no syntactic loss.

    syntaxjax train --config=hybrid:tiny --config.data.path=DATASET --workdir=RUN
    syntaxjax export --model RUN --out DIR --as masked

tiny: 2 layers of width 128, for a laptop.
small: 8 layers of width 512, as in the best BabyLM entries that we know for 10M words.
base: 12 layers of width 768, GPT-BERT's size for 100M words.

The settings of small and base follow published recipes, and are not tuned on these layers.
"""

from ml_collections import ConfigDict

from syntaxjax import UserError, load_config

SHARED: dict[str, object] = {
    "objective": "hybrid",
    "model.family": "modernbert",
    "modernbert.global_every": 1,
    "masking.start_rate": 0.3,
    "masking.mask_share": 0.8,
    "optimizer.beta2": 0.98,
}
SMALL: dict[str, object] = {
    "model.layers": 8,
    "model.width": 512,
    "model.heads": 8,
    "model.feedforward": 1920,
    "model.dropout": 0.1,
    "data.batch_size": 128,
    "data.sequence_length": 128,
    "masking.unit": "span",
    "z_loss.weight": 1e-4,
    "optimizer.kind": "lamb",
    "optimizer.learning_rate": 7e-3,
    "optimizer.weight_decay": 0.1,
    "optimizer.clip_norm": 2.0,
    "optimizer.warmup_fraction": 0.016,
    "optimizer.decay": "cosine",
    "train.steps": 10_000,
}
VARIANTS: dict[str, dict[str, object]] = {
    "tiny": {
        "model.feedforward": 352,
        "optimizer.kind": "muon",
        "optimizer.learning_rate": 1e-2,
        "optimizer.muon_factor": 0.4,
        "optimizer.decay": "wsd",
        "optimizer.cooldown_fraction": 0.6,
    },
    "small": SMALL,
    "base": SMALL
    | {
        "model.layers": 12,
        "model.width": 768,
        "model.heads": 12,
        "model.feedforward": 2560,
        "data.batch_size": 1024,
        "checkpoint.every": 2000,
    },
}


def get_config(variant: str = "tiny") -> ConfigDict:
    if variant not in VARIANTS:
        raise UserError(f"The variant of hybrid must be one of: {', '.join(VARIANTS)}.")
    return load_config("mlm:tiny", SHARED | VARIANTS[variant])
