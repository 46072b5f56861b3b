"""Five ways of giving a model syntax, on equal terms, each beside a control with false syntax.

Each loss has the strength that scored best on BLiMP in `which_syntax:search`. That tries the
papers' own (or 0.1, where a paper gives none), a quarter of it and four times it, in shorter runs.
The paper's scale uses the same strengths, though they were not searched for there.
"""

from typing import Any

from syntaxjax.configs.studies import at_scale

#: Each loss's key of strength, and the value from which its search starts.
_STARTS = {
    "smoothing": ("alpha", 0.2),
    "parent_head": ("weight", 1.0),
    "tree_planting": ("weight", 0.5),
    "tag_head": ("weight", 0.1),
    "treereg": ("weight", 1.0),
}
#: The factors that the search chose.
_CHOSEN = {
    "smoothing": 0.25,
    "parent_head": 0.25,
    "tree_planting": 1,
    "tag_head": 4,
    "treereg": 0.25,
}


def _arm(loss: str, factor: float) -> dict[str, Any]:
    key, start = _STARTS[loss]
    kind = {"smoothing.kind": "syntactic"} if loss == "smoothing" else {}
    return kind | {f"{loss}.{key}": start * factor}


ARMS: dict[str, Any] = {"baseline": {}} | {loss: _arm(loss, _CHOSEN[loss]) for loss in _STARTS}
_TRIED = {f"{loss}_x{factor}": _arm(loss, factor) for loss in _STARTS for factor in (0.25, 1, 4)}
SHARED: dict[str, Any] = {
    "arms": ARMS,
    "controls": [name for name in ARMS if name != "baseline"],
    "probes": ["beyond_offsets", "structural"],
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
        laptop=SHARED | {"config": "laptop", "overrides": laptop, "limit": 100},
        paper=SHARED | {"config": "babylm:hybrid", "limit": 0},
        search={
            "question": "How strong should each syntactic loss be?",
            "config": "laptop",
            "overrides": laptop | {"train.steps": 500},
            "arms": {"baseline": {}} | _TRIED,
            "seeds": [100],
            "limit": 100,
        },
    )
