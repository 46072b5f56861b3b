"""The recipes that learn the most grammar in minutes of a CPU. They have no syntactic loss.

    syntaxjax train --config=laptop --config.data.path=DATASET --workdir=RUN

causal (the default): a model of Llama's design, trained with Muon.
masked: the same layers, read in both directions. It exports as `EuroBertForMaskedLM`.

Both are tuned for about 8M words and 4,096 pieces. docs/results.md has their scores, and
docs/recipes.md what each ingredient is worth.
"""

from ml_collections import ConfigDict

from syntaxjax import UserError, load_config

CAUSAL: dict[str, object] = {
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
MASKED: dict[str, object] = CAUSAL | {
    "objective": "mlm",
    "masking.unit": "word",  # or a word's other pieces would give a masked one away
    "masking.split_share": 0.2,  # scoring hides one piece at a time, so train on that too
    "masking.start_rate": 0.35,
    "masking.rate": 0.2,
    "masking.mask_share": 1.0,
    "masking.random_share": 0.0,
    "model.tie_embeddings": True,
    "model.rotary_base": 100.0,  # so that most dimensions turn noticeably within a short row
    "optimizer.learning_rate": 1.5e-2,
    "train.steps": 8000,  # only masked tokens reach the output layer, so a step costs less
}
VARIANTS = {"causal": CAUSAL, "masked": MASKED}


def get_config(variant: str = "causal") -> ConfigDict:
    if variant not in VARIANTS:
        raise UserError(f"The variant of laptop must be one of: {', '.join(VARIANTS)}.")
    return load_config("causal:tiny", VARIANTS[variant])
