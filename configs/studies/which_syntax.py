"""Six ways of giving a model syntax, on equal terms, each beside a control with false syntax.

Each loss tries three strengths, and the baseline three learning rates, in shorter runs with a seed
of their own. Every arm then takes the baseline's rate, so that the arms differ in their losses
alone. They are tuned on a tenth of each paradigm of `--pairs`, and the study reports the rest.
Add SyntaxGym with `--files syntaxgym=SUITES`.

The ranges are centred on what did best in a pilot, which read the first 100 pairs of each of
BLiMP's paradigms, as the tuning of the `laptop` recipe did.
"""

from typing import Any

from syntaxjax.configs.studies import at_scale

from syntaxjax import load_config

ARMS: dict[str, dict[str, Any]] = {
    "baseline": {},
    "smoothing": {"smoothing.kind": "syntactic"},
    "promotion": {"attention_penalty.normalize": "arc"},
    "parent_head": {},
    "tree_planting": {},
    "tag_head": {},
    "treereg": {},
}
LABELS = {
    "baseline": "Baseline",
    "smoothing": "Smoothing",
    "promotion": "Promoted attention",
    "parent_head": "Parent head",
    "tree_planting": "Tree planting",
    "tag_head": "Tag head",
    "treereg": "TreeReg",
}
STRENGTHS = {
    "smoothing": {"smoothing.alpha": [0.0125, 0.05, 0.2]},
    "promotion": {"attention_penalty.weight": [-0.025, -0.1, -0.4]},
    "parent_head": {"parent_head.weight": [0.0625, 0.25, 1.0]},
    "tree_planting": {"tree_planting.weight": [0.125, 0.5, 2.0]},
    "tag_head": {"tag_head.weight": [0.1, 0.4, 1.6]},
    "treereg": {"treereg.weight": [0.0625, 0.25, 1.0]},
}


def _design(config: str, search_length: float, overrides: dict[str, Any]) -> dict[str, Any]:
    rate = load_config(config).optimizer.learning_rate
    rates = {"baseline": {"optimizer.learning_rate": [rate / 2, rate, rate * 2]}}
    return {
        "config": config,
        "overrides": {"probes.names": "pairs", "probes.pairs_limit": 20, **overrides},
        "arms": ARMS,
        "controls": list(STRENGTHS),
        "labels": LABELS,
        "seeds": [0, 1, 2, 3, 4],
        "primary": {"name": "pairs", "difference": 1},
        "search": {
            "arms": rates | STRENGTHS,
            "inherit": True,
            "seeds": [100],
            "length": search_length,
        },
        "probes": ["beyond_offsets"],
        "limit": 0,
    }


def get_study(scale: str = "laptop") -> dict[str, Any]:
    laptop = {"train.steps": 1500, "eval.every": 250, "eval.tokens": 20_000, "probes.every": 250}
    return at_scale(
        scale,
        "Which way of giving a model syntax helps, and does it help more than false syntax?",
        laptop=_design("laptop", 1 / 3, laptop),
        paper=_design("babylm:hybrid", 0.2, {"probes.every": 500}),
    )
