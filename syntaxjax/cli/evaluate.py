"""`syntaxjax eval PROBE`."""

import argparse
from typing import Any

from syntaxjax.cli.flags import (
    COUNT,
    ENCODING_HELP,
    MODEL_HELP,
    PATHS,
    SWITCH,
    Commands,
    add_command,
    listed,
)

_TEXT = "text files or a dataset (default: the run's held-out text)"
_PAIRS = "BLiMP, Zorro, or JSON Lines, CSV or TSV with sentence_good and sentence_bad"
_SCORINGS = "original (default) or within_word_l2r; if causal, causal (default) or causal_no_bos"

# A name after a colon tells apart two flags that are spelled alike.
_FLAGS: dict[str, dict[str, Any]] = {
    "data": PATHS | {"help": _TEXT},
    "data:pairs": PATHS | {"help": _PAIRS, "required": True},
    "data:trees": PATHS | {"help": "CoNLL-U or a dataset (default: the run's held-out trees)"},
    "limit": COUNT | {"help": "the first N sentences of files; N evenly spaced ones of a dataset"},
    "limit:pairs": COUNT | {"help": "the first N pairs of each paradigm"},
    "encoding": {"help": ENCODING_HELP},
    "scoring": {"help": _SCORINGS},
    "per_token": SWITCH | {"help": "compare means over tokens, not sums"},
    "items": {"metavar": "FILE", "help": "write a JSON line for each pair"},
    "counts": PATHS | {"help": "a corpus to count tokens in (default: the run's training text)"},
    "control": {
        "action": argparse.BooleanOptionalAction,
        "help": "measure the untrained model too",
    },
    "seed": COUNT | {"help": "of the random draws (default: 0)"},
    "select_on": PATHS | {"help": "choose the heads on these trees (default: on --data)"},
    "variant": {"help": "standard (default), dependent_to_parent, symmetric or continuous"},
    "all_words": SWITCH | {"help": "score roots and punctuation too"},
    "pair_filter": {"help": "default, or authors to keep the pairs that the paper's code keeps"},
    "well_trained": COUNT
    | {"help": "the count from which a token is well trained (default: 1000)"},
    "share": {"type": float, "help": "of the vocabulary to list (default: 0.02)"},
    "verify": SWITCH | {"help": "ask a causal model to repeat each candidate"},
    "strengths": listed(float, "X") | {"help": "as in --strengths=-4,-2,-1,1,2,4, the default"},
    "pooling": {"help": "cls (a causal model's last token) or mean"},
    "distance": {"help": "euclidean (default) or cosine"},
    "fraction": {"type": float, "help": "of the points to fit (default: 0.9)"},
    "other": {"metavar": "MODEL", "help": "to compare with (default: the untrained model)"},
    "sizes": listed(int, "N") | {"help": "tokens of context (default: 1,2,4,8,16,32)"},
    "window": COUNT | {"help": "steps on either side (default: a sixtieth of the run)"},
    "data:tested": {"required": True, "metavar": "FILE", "help": "sources and targets"},
    "limit:examples": COUNT | {"help": "the first N examples"},
    "split": {"help": "of the run's examples: dev (default), test or easy_dev"},
    "heads_from": {"required": True, "metavar": "MODEL", "help": "the model before fine-tuning"},
    "trees": PATHS | {"help": "to find the heads on (default: that run's dev examples)"},
    "rules": {"help": "the task's, such as obj=rev (default: those of a transformation task)"},
    "min_count": COUNT | {"help": "look-ups that a head must make (default: 1)"},
    "min_share": {"type": float, "help": "of its confident attention (default: 0)"},
    "draws": COUNT | {"help": "of each control (default: 20)"},
    "whole_head": SWITCH | {"help": "zero a head at every key, not only on the prefix"},
    "pad_prefix": SWITCH | {"help": "pad the rules with fillers, as in training"},
}
_ON_TEXT, _ON_PAIRS = "data limit encoding", "data:pairs limit:pairs encoding scoring"
_MASKING = "limit:examples encoding min_count min_share draws whole_head pad_prefix seed"

#: Each probe's public function, summary and flags.
PROBES = {
    "pairs": ("minimal_pairs", "Accuracy on minimal pairs.", f"{_ON_PAIRS} per_token items"),
    "perplexity": ("perplexity", "Perplexity or pseudo-perplexity.", f"{_ON_TEXT} scoring counts"),
    "uas": (
        "attention_uas",
        "How often attention heads point at a word's parent.",
        "data:trees limit encoding select_on variant all_words control",
    ),
    "frequency_bias": (
        "frequency_bias",
        "How far token frequency decides minimal pairs.",
        f"{_ON_PAIRS} counts pair_filter control seed",
    ),
    "anisotropy": ("anisotropy", "The mean cosine of unrelated tokens.", f"{_ON_TEXT} control"),
    "frequency_direction": (
        "frequency_direction",
        "How well an embedding predicts its token's frequency.",
        "counts encoding well_trained seed",
    ),
    "undertrained": ("undertrained_tokens", "The least trained tokens.", "share verify"),
    "steering": (
        "frequency_steering",
        "How predictions shift along the frequency direction.",
        f"{_ON_TEXT} counts strengths seed",
    ),
    "twonn": (
        "intrinsic_dimension",
        "The intrinsic dimension of sentence vectors.",
        f"{_ON_TEXT} pooling distance fraction control",
    ),
    "weight_norm": ("weight_norm", "The L2 norm of all parameters.", "control"),
    "fisher": (
        "empirical_fisher",
        "The trace of the empirical Fisher.",
        f"{_ON_TEXT} control seed",
    ),
    "attention_entropy": ("attention_entropy", "How spread out attention is.", _ON_TEXT),
    "cka": ("cka", "How alike two models' sentence vectors are.", f"{_ON_TEXT} other pooling seed"),
    "context": ("context_window", "How much a wider context helps.", f"{_ON_TEXT} sizes seed"),
    "onsets": ("onsets", "When a run's UAS, accuracy and loss broke.", "window"),
    "step": (
        "step_accuracy",
        "How well a STEP model carries out transformations.",
        "data:trees split limit:examples encoding",
    ),
    "lookup_heads": (
        "lookup_heads",
        "The heads that find a word's rule, and what masking them costs.",
        f"data:trees {_MASKING}",
    ),
    "prefix_masking": (
        "prefix_masking",
        "What masking look-up heads costs a fine-tuned STEP model.",
        f"data:tested heads_from trees rules {_MASKING}",
    ),
    "read_prefix": ("read_prefix", "A tuned prefix, read back as rules.", "rules"),
}


def add_to(commands: Commands) -> None:
    summary = "Measure a model with one probe."
    parser = commands.add_parser("eval", help=summary, description=summary)
    probes = parser.add_subparsers(metavar="PROBE", required=True)
    for name, (function, about, flags) in PROBES.items():
        add = add_command(probes, name, about, function).add_argument
        add("--model", required=True, help="a run" if name == "onsets" else MODEL_HELP)
        for flag in flags.split():
            add(f"--{flag.partition(':')[0]}", **_FLAGS[flag])
