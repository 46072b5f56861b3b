"""Five ways of giving a model syntax, on equal terms, each beside a control with false syntax.

The weights are the papers' own, or 0.1 where a paper gives none. They have not been tuned.
"""

from typing import Any

from syntaxjax.configs.studies import at_scale

ARMS: dict[str, dict[str, Any]] = {
    "baseline": {},
    "smoothing": {"smoothing.kind": "syntactic"},
    "parent_head": {"parent_head.weight": 1.0},
    "tree_planting": {"tree_planting.weight": 0.5},
    "tag_head": {"tag_head.weight": 0.1},
    "treereg": {"treereg.weight": 1.0},
}
SHARED: dict[str, Any] = {
    "arms": ARMS,
    "controls": [name for name in ARMS if name != "baseline"],
    "probes": ["structural"],
    "labels": {
        "baseline": "Baseline",
        "smoothing": "Smoothing",
        "parent_head": "Parent head",
        "tree_planting": "Tree planting",
        "tag_head": "Tag head",
        "treereg": "TreeReg",
    },
}


def get_study(scale: str = "laptop") -> dict[str, Any]:
    laptop = {
        "train.steps": 1500,
        "eval.every": 250,
        "eval.tokens": 20_000,
        "checkpoint.every": 500,
    }
    return at_scale(
        scale,
        "Which way of giving a model syntax helps, and does it help more than false syntax?",
        laptop=SHARED | {"config": "laptop", "overrides": laptop},
        paper=SHARED | {"config": "babylm:hybrid", "limit": 0},
    )
