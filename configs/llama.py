"""Causal language models of Llama's design, with no syntactic loss.

    syntaxjax train --config=llama:tiny --config.data.path=DATASET --workdir=RUN

tiny and small have about the sizes of `causal:tiny` and `causal:small`; base has that of
SmolLM2-135M. Their settings are not tuned.
"""

from ml_collections import ConfigDict

from syntaxjax import UserError, load_config

# A gated feed-forward layer has three matrices, so it gets fewer units.
VARIANTS: dict[str, dict[str, object]] = {
    "tiny": {"model.feedforward": 352},
    "small": {"model.feedforward": 1408},
    "base": {
        "model.layers": 30,
        "model.width": 576,
        "model.heads": 9,
        "model.key_value_heads": 3,
        "model.feedforward": 1536,
        "model.dropout": 0.0,
    },
}


def get_config(variant: str = "tiny") -> ConfigDict:
    if variant not in VARIANTS:
        raise UserError(f"The variant of llama must be one of: {', '.join(VARIANTS)}.")
    return load_config(f"causal:{variant}", {"model.family": "llama"} | VARIANTS[variant])
