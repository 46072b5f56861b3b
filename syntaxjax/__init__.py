"""Train language models with syntax, and see what changed inside them.

The names below are the whole public API. Each is imported when it is first used.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_PUBLIC = {
    "errors": ["UserError"],
    "corpus.prepare": ["merge_shards", "prepare"],
    "corpus.parser_training": ["train_parser"],
    "losses.smoothing": ["smoothed_cross_entropy"],
    "losses.attention": ["attention_penalty"],
    "training.task": ["LossTerm"],
    "seq2seq.transformations": ["transform"],
    "runs.config": ["load_config"],
    "runs.compilation": ["compile_update"],
    "runs.models": ["load_model"],
    "runs.export": ["export"],
    "probes.activations": ["activations"],
    "probes.anisotropy": ["anisotropy"],
    "probes.complexity": ["attention_entropy", "empirical_fisher", "weight_norm"],
    "probes.context": ["context_window"],
    "probes.frequency_bias": ["frequency_bias"],
    "probes.frequency_direction": ["frequency_direction"],
    "probes.generation": ["generate"],
    "probes.geometry": ["cka", "intrinsic_dimension", "twonn"],
    "probes.lookup_heads": ["lookup_heads"],
    "probes.onsets": ["find_onset", "onsets"],
    "probes.pairs": ["minimal_pairs"],
    "probes.perplexity": ["perplexity"],
    "probes.scoring": ["score_sentences"],
    "probes.steering": ["frequency_steering"],
    "probes.step_accuracy": ["step_accuracy"],
    "probes.tracking": ["track"],
    "probes.tuned_prefix": ["prefix_masking", "read_prefix"],
    "probes.uas": ["attention_uas"],
    "probes.undertrained": ["undertrained_tokens"],
    "studies.demo": ["demo"],
    "studies.finetuning": ["finetune"],
    "studies.report.page": ["report"],
    "studies.running": ["study"],
    "studies.seq2seq_finetuning": ["finetune_seq2seq"],
    "studies.training": ["train"],
}
_MODULE_OF = {name: module for module, names in _PUBLIC.items() for name in names}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'syntaxjax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"syntaxjax.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
