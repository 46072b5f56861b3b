"""The arms of Chen et al. (2024), "Sudden Drops in the Loss", at their code's settings.

    syntaxjax train --config=sudden_drops:suppress --config.data.path=DATASET --workdir=RUN

Their data is BookCorpus and Wikipedia, with `--tokenizer bert-base-uncased`. Their weight of 0.001
on a sum over 64 sequences is 0.064 on our mean. The run's length and the release step come from
secondary accounts of the paper, and the weight that promotes is our choice.
"""

from ml_collections import ConfigDict

from syntaxjax import UserError, load_config

PAPER: dict[str, object] = {
    "data.sequence_length": 512,
    "data.context": "document",
    "train.steps": 300_000,
    "optimizer.warmup_steps": 10_000,
    "optimizer.decay_steps": 1_000_000,
    "checkpoint.every": 5000,
    "checkpoint.per_decade": 8,
    "eval.every": 1000,
}

VARIANTS: dict[str, dict[str, object]] = {
    "baseline": {},
    "suppress": {"attention_penalty.weight": 0.064},
    "promote": {"attention_penalty.weight": -0.064},
    "multistage": {"attention_penalty.weight": 0.064, "attention_penalty.release_step": 3000},
}


def get_config(variant: str = "baseline") -> ConfigDict:
    if variant not in VARIANTS:
        raise UserError(f"The variant of sudden_drops must be one of: {', '.join(VARIANTS)}.")
    return load_config("mlm:base", PAPER | VARIANTS[variant])
