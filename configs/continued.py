"""Going on with a published model's pre-training, at a rate that keeps what it has learned.

    syntaxjax prepare --input TEXT --out DATASET --tokenizer MODEL
    syntaxjax train --config=continued:causal --config.model.pretrained=MODEL \\
        --config.data.path=DATASET --workdir=RUN

causal: for GPT-2, Pythia, Llama, Qwen and the like; by default Pythia-70M.
masked: for BERT, RoBERTa, ModernBERT and the like; by default BERT-base.
t5: T5's own denoising; by default T5-small. `step:small` and `step:base` go on with syntax.

The model decides the family and the shape. The rate is of the size that is usual in fine-tuning,
and is not tuned. It has no syntactic loss.
"""

from ml_collections import ConfigDict

from syntaxjax import UserError, load_config

RECIPE: dict[str, object] = {
    "data.batch_size": 16,
    "data.sequence_length": 128,
    "optimizer.learning_rate": 1e-5,
    "optimizer.beta2": 0.98,
    "optimizer.weight_decay": 0.01,
    "optimizer.warmup_fraction": 0.1,
    "train.steps": 2000,
    "eval.every": 200,
}
VARIANTS: dict[str, dict[str, object]] = {
    "causal": {"model.family": "gpt2", "model.pretrained": "EleutherAI/pythia-70m"},
    "masked": {
        "model.family": "bert",
        "model.pretrained": "bert-base-uncased",
        "model.dropout": 0.1,
        "masking.mask_share": 0.8,
    },
    "t5": {
        "model.family": "t5",
        "model.pretrained": "google-t5/t5-small",
        "model.dropout": 0.1,
        "step.objective": "denoise",
        "step.alternate": "none",
        "optimizer.learning_rate": 1e-4,
    },
}


def get_config(variant: str = "causal") -> ConfigDict:
    if variant not in VARIANTS:
        raise UserError(f"The variant of continued must be one of: {', '.join(VARIANTS)}.")
    return load_config("mlm:tiny", RECIPE | VARIANTS[variant])
