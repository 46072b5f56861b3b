"""Causal language models of GPT-2's design, with no syntactic loss.

    syntaxjax train --config=causal:tiny --config.data.path=DATASET --workdir=RUN

tiny and small have the sizes of `mlm:tiny` and `mlm:small`; base has that of GPT-2.
"""

from ml_collections import ConfigDict

from syntaxjax import UserError, load_config

VARIANTS: dict[str, dict[str, object]] = {
    "tiny": {},
    "small": {},
    "base": {
        "model.max_positions": 1024,
        "model.norm_epsilon": 1e-5,
        "data.batch_size": 64,
        "data.sequence_length": 1024,
        "data.context": "document",
        "masking.mask_share": 0.9,
        "optimizer.learning_rate": 6e-4,
        "optimizer.beta2": 0.95,
        "optimizer.weight_decay": 0.1,
    },
}


def get_config(variant: str = "tiny") -> ConfigDict:
    if variant not in VARIANTS:
        raise UserError(f"The variant of causal must be one of: {', '.join(VARIANTS)}.")
    decoder = {"model.family": "gpt2", "model.pre_norm": True}
    return load_config(f"mlm:{variant}", decoder | VARIANTS[variant])
