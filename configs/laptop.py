"""The recipe that learns the most grammar in minutes of a CPU. It has no syntactic loss.

    syntaxjax train --config=laptop --config.data.path=DATASET --workdir=RUN

A causal model of Llama's design, trained with Muon. It is tuned for about 8M words and 4,096
pieces. docs/results.md has its scores, and docs/recipes.md what each ingredient is worth.
"""

from ml_collections import ConfigDict

from syntaxjax import load_config

RECIPE: dict[str, object] = {
    "model.family": "llama",
    "model.layers": 4,
    "model.width": 96,
    "model.heads": 3,
    "model.feedforward": 256,
    "model.tie_embeddings": False,
    "optimizer.kind": "muon",
    "optimizer.learning_rate": 1e-2,
    "optimizer.muon_factor": 0.4,
    "optimizer.beta2": 0.98,
    "optimizer.weight_decay": 0.1,
    "optimizer.warmup_fraction": 0.02,
    "optimizer.decay": "wsd",
    "optimizer.cooldown_fraction": 0.7,
    "train.steps": 6000,
    "eval.every": 1000,
}


def get_config() -> ConfigDict:
    return load_config("causal:tiny", RECIPE)
