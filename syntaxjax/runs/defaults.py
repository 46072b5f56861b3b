"""Every config key, with its default. docs/configs.md describes them."""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder


def default_config() -> ConfigDict:
    """A tiny masked model with both syntactic losses off. It takes no new keys."""
    return ConfigDict(
        {
            "seed": 0,
            "data": {
                "path": "",
                "batch_size": 32,
                "sequence_length": 64,
                "target_length": 180,
                "context": "sentence",
            },
            "model": {
                "family": "roberta",
                "pretrained": "",
                "layers": 2,
                "decoder_layers": placeholder(int),
                "width": 128,
                "heads": 4,
                "feedforward": 512,
                "gated": False,
                "max_positions": 512,
                "pre_norm": True,
                "tie_embeddings": True,
                "norm_epsilon": 1e-5,
                "dropout": 0.0,
                "attention_dropout": placeholder(float),
                "dtype": "auto",
                "remat": False,
                "vocab_multiple": 0,
            },
            "mesh": {"fsdp": 1, "tensor": 1},
            "masking": {"rate": 0.15, "mask_share": 0.9, "random_share": 0.1},
            "smoothing": {
                "kind": "none",
                "alpha": 0.2,
                "temperature": 0.025,
                "pacing": "constant",
                "final_alpha": 0.0,
                "start_fraction": 0.0,
                "end_fraction": 1.0,
            },
            "attention_penalty": {
                "weight": 0.0,
                "kind": "max",
                "direction": "both",
                "normalize": "example",
                "release_step": placeholder(int),
                "release_fraction": placeholder(float),
                "changes": (),
            },
            "step": {
                "objective": "transform",
                "max_rules": 20,
                "pad_prefix": True,
                "freeze_embeddings": False,
                "held_out_examples": 1000,
                "alternate": "denoise",
                "alternate_batch_size": 50,
                "denoising_length": 80,
                "denoising_path": "",
            },
            "optimizer": {
                "kind": "adamw",
                "learning_rate": 2e-3,
                "warmup_fraction": 0.05,
                "warmup_steps": placeholder(int),
                "decay": "linear",
                "decay_steps": placeholder(int),
                "beta1": 0.9,
                "beta2": 0.999,
                "epsilon": 1e-8,
                "weight_decay": 0.0,
                "clip_norm": 1.0,
            },
            "train": {
                "steps": 5000,
                "log_every": 50,
                "accumulate": 1,
                "devices": 0,
                "branch_from": "",
            },
            "checkpoint": {"every": 1000, "per_decade": 0, "keep_state": ()},
            "eval": {"every": 500, "tokens": 50_000},
            "probes": {
                "names": "",
                "every": 0,
                "per_decade": 0,
                "limit": 200,
                "pairs": "",
                "treebank": "",
                "text": "",
                "counts": "",
            },
        }
    ).lock()
